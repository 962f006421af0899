import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shardgym.outcome import Failure
from shardgym.process import log_folders, scribe, spool
from shardgym.process.child import spawn
from shardgym.process.forking import ForkServer
from shardgym.process.log_files import FILE_BYTES
from shardgym.process.log_folders import default_folder, new_job_id
from tests.process.disks import LINE, fill, modes, small_disk
from tests.support import eventually, need, python

HOST = socket.gethostname()
PRIVATE = {(True, 0o700), (False, 0o600)}


def flood(mib):
    return f"set -e; yes {LINE} | head -c {mib * 2**20}; echo last words; exit 3"


@pytest.fixture(params=["spawned", "forked"])
def start(request):
    """Starts a script. The child's `troubles` has what its owner is told."""
    parent = ForkServer("os:getpid") if request.param == "forked" else None

    def start(script, log):
        if parent is None:
            child = spawn(["sh", "-c", script], log=log)
        else:
            child = parent.fork("os:execvp", ["sh", ["sh", "-c", script]], log=log)
        child.troubles = []
        child.on_trouble = child.troubles.append
        return child

    yield start
    if parent is not None:
        parent.close()
        parent.process.wait(10)


@pytest.mark.parametrize(("start", "mib"), [("spawned", 476), ("forked", 40)], indirect=["start"])
def test_a_flood_leaves_two_private_files_that_end_with_the_last_line(start, mib, tmp_path):
    log = tmp_path / "a/b/env.log"
    child = start(flood(mib), log)
    assert child.wait(100) == 3 and child.log_tail(1) == "last words"
    files = sorted(log.parent.iterdir())
    assert [file.name for file in files] == ["env.log", "env.log.1"]
    assert all(file.stat().st_size <= FILE_BYTES and file.read_bytes().endswith(b"\n") for file in files)
    assert child.troubles or log.read_bytes().endswith(b"\nlast words\n")  # A busy machine may drop some.
    assert modes(tmp_path / "a") == PRIVATE


def test_lines_keep_their_order_across_restarts_and_an_older_log_is_rotated_and_made_private(start, tmp_path):
    log = tmp_path / "env.log"
    log.write_bytes(bytes(FILE_BYTES - 10))
    log.chmod(0o644)
    for first in (1, 50_001):
        assert start(f"seq {first} {first + 49_999}", log).wait(10) == 0
    text = (tmp_path / "env.log.1").read_text()[FILE_BYTES - 10 :] + log.read_text()
    assert text.split() == [str(n) for n in range(1, 100_001)]
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("full_at_first", [False, True])
def test_a_full_disk_fails_no_write_and_is_named_once_beside_the_true_tail(start, full_at_first):
    with small_disk() as disk:
        if full_at_first:
            fill(disk)
        child = start(flood(6), disk / "logs/env.log")
        assert child.wait(30) == 3
        (trouble,) = child.troubles
        assert f"{disk}/logs on {HOST}: the disk is full. Free space there" in trouble
        assert trouble in child.obituary("It") and child.obituary("It").endswith("last words")


def test_logs_leave_room_on_the_disk_for_the_work():
    with small_disk() as disk:
        script = f"for n in $(seq 60); do head -c 30000 /dev/zero; sleep 0.02; done; seq 9999 > {disk}/result"
        assert spawn(["sh", "-c", script], log=disk / "env.log").wait(30) == 0
        assert (disk / "env.log").stat().st_size > 500_000


def test_a_log_goes_on_when_there_is_room_again_and_marks_the_gap(tmp_path):
    with small_disk() as disk:
        fill(disk)
        script = f"echo lost; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo kept"
        child = spawn(["sh", "-c", script], log=disk / "env.log")
        eventually(lambda: child.poll() is None and "is full" in child.obituary("It"))
        (disk / "filler").unlink()
        (tmp_path / "go").touch()
        assert child.wait(10) == 0
        assert (disk / "env.log").read_text().endswith("up to 5 bytes of output were dropped here]\nkept\n")


@pytest.mark.parametrize("fault", ["a file in the way", "read-only", "a link"])
def test_a_log_that_cannot_be_made_fails_nothing(start, tmp_path, fault):
    (tmp_path / "file").write_text("precious")
    (tmp_path / "link.log").symlink_to(tmp_path / "file")
    log = {
        "a file in the way": tmp_path / "file/env.log",
        "read-only": Path("/proc/shardgym/env.log"),
        "a link": tmp_path / "link.log",
    }[fault]
    child = start(flood(1), log)
    assert child.wait(10) == 3 and child.log_tail(1) == "last words"
    (trouble,) = child.troubles
    assert f"{log.parent} on {HOST}: it cannot be written" in trouble
    assert (tmp_path / "file").read_text() == "precious"


def test_a_hung_disk_blocks_neither_the_start_nor_the_output_nor_the_end(start, tmp_path):
    os.mkfifo(tmp_path / "env.log")  # Opening it never returns.
    child = start(flood(40), tmp_path / "env.log")
    assert child.wait(30) == 3 and child.log_tail(1) == "last words"
    (trouble,) = child.troubles
    assert f"{tmp_path} on {HOST}: the disk is hung" in trouble


def test_a_hung_disk_is_told_of_a_quiet_child_too(tmp_path, monkeypatch):
    monkeypatch.setattr(scribe, "_HUNG_SECONDS", 0.1)
    os.mkfifo(tmp_path / "env.log")
    (pipe, output), troubles = os.pipe(), []
    taker = scribe.Scribe(pipe, str(tmp_path / "env.log"), troubles.append)
    assert "the disk is hung" in eventually(lambda: troubles)[0]
    taker.close()
    for fd in (pipe, output):
        os.close(fd)


def test_a_child_that_makes_the_output_non_blocking_fails_no_other_write(start, tmp_path):
    code = 'import os; os.set_blocking(1, False); os.write(1, b"x" * 5_000_000); os.fsync(1)'
    assert start(f"set -e; {sys.executable} -c '{code}'; seq 200000", tmp_path / "a.log").wait(30) == 0
    assert (tmp_path / "a.log").read_text() == "x" * 5_000_000 + "".join(f"{n + 1}\n" for n in range(200_000))


def test_a_log_goes_on_after_a_shell_opens_the_output_anew(tmp_path):
    log, lines = tmp_path / "a.log", ["first", "2", "2", "longer-than-all-before"]
    script = "".join(
        f"echo {line} > /dev/stderr; until [ $(wc -l < {log}) = {count} ]; do sleep 0.02; done; "
        for count, line in enumerate(lines, 1)
    )
    assert spawn(["sh", "-c", f"{script} echo last"], log=log).wait(10) == 0
    assert log.read_text().split() == [*lines, "last"]


def test_a_spool_frees_what_is_read_and_skips_what_is_too_far_behind():
    ours, theirs = spool.open_output()
    with open(ours, "rb"), open(theirs, "wb", buffering=0) as output:
        output.write(b"old" + b"x" * spool.UNREAD_BYTES)
        assert spool.Spool(ours).read(spool.UNREAD_BYTES) == (3, b"x" * spool.UNREAD_BYTES)
        assert os.fstat(ours).st_blocks * 512 <= 2**21


def test_a_pipe_stands_in_where_a_spool_cannot_be_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_fallocate", lambda *args: -1)
    ours, theirs = spool.open_output()
    with open(ours, "rb"), open(theirs, "wb", buffering=0) as output:
        taker = scribe.Scribe(ours, str(tmp_path / "a.log"), print)
        output.write(b"x" * 10**6)
        taker.close()
        assert not output.seekable() and (tmp_path / "a.log").read_bytes() == b"x" * 10**6


def test_a_deleted_folder_comes_back(start, tmp_path):
    folder = tmp_path / "logs"
    child = start(
        f"set -e; touch {folder}/own; while [ -e {folder} ]; do sleep 0.02; done; echo on", folder / "a.log"
    )
    eventually((folder / "own").exists)
    shutil.rmtree(folder)
    assert child.wait(10) == 0 and (folder / "a.log").read_text() == "on\n" and not child.troubles


def test_only_the_start_of_a_log_is_echoed(tmp_path, capfd):
    assert spawn(["sh", "-c", flood(3)], log=tmp_path / "a.log", echo=True).wait(10) == 3
    out = capfd.readouterr().out
    assert out.startswith(LINE) and len(out) < scribe.ECHO_BYTES + 500
    assert out.endswith(f"the rest is only in {tmp_path}/a.log on {HOST}]\n")


def test_what_fails_for_a_full_disk_names_it(tmp_path, monkeypatch):
    with small_disk() as disk:
        fill(disk)
        child = spawn(["cp", sys.executable, f"{disk}/copy"], log=tmp_path / "a.log")
        assert child.wait(10) == 1 and f"The disk of {disk} on {HOST} is full." in child.obituary("It")
        monkeypatch.setenv("TMPDIR", str(disk))
        with pytest.raises(OSError, match="No space") as caught:
            (disk / "more").write_bytes(bytes(9999))
        hint = f"The disk of {disk} on {HOST} is full. Free space there."
        assert Failure.from_exception(caught.value).message == f"{caught.value}. {hint}"
    assert Failure.from_exception(OSError("The sandbox is gone")).message == "The sandbox is gone"


def test_a_local_pool_starts_and_works_with_its_temp_folder_full():
    script = (
        "import sys, tempfile, shardgym; tempfile.tempdir = sys.argv[1]\n"
        "with shardgym.WorkerPool.local(len, 1) as pool: print(pool.map([bytes(10**5)])[0].value)"
    )
    with small_disk() as disk:
        fill(disk)
        done = python("-c", script, disk)
    assert done.stdout == "100000\n", done.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_local_pools_print_to_a_full_disk_fails_no_item(unbuffered):
    script = "import shardgym\nwith shardgym.WorkerPool.local(print, 1) as pool: pool.map(['hello'])[0].value"
    env = {"PYTHONUNBUFFERED": unbuffered}
    with open("/dev/full", "w") as full:
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | env, stdout=full, check=True, timeout=60
        )
    assert python("-c", script, env=env).stdout == "hello\n"


def test_a_slurm_service_has_a_bounded_log(tmp_path):
    command = ["-m", "shardgym.slurm.agent", "service", f"--log={tmp_path}/s.log", f"--shell={flood(40)}"]
    with subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE) as agent:
        assert agent.wait(60) == 3
    assert sorted(file.stat().st_size <= FILE_BYTES for file in tmp_path.iterdir()) == [True, True]


# The default folders.


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"shardgym-{os.getuid()}"


def log_of_a_job(script="echo hello"):
    log = Path(default_folder(new_job_id(), "env", 0), "worker.log")
    child = spawn(["sh", "-c", script], log=log)
    eventually(lambda: log.exists() and log.read_text())
    return child, log.parents[2]


def age(folder, days):
    then = time.time() - days * 24 * 3600
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (then, then))


def test_a_root_that_an_older_release_left_open_is_closed(root):
    root.mkdir()
    root.chmod(0o755)
    assert log_of_a_job()[0].wait(10) == 0 and modes(root) == PRIVATE


@pytest.mark.parametrize("trap", ["link", "folder"])
def test_a_root_that_is_not_ours_is_passed_over_and_never_written_to(root, tmp_path, trap):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    if trap == "link":
        root.symlink_to(theirs)
    else:
        need(os.getuid() == 0, "only root can make another user's folder")
        os.chown(theirs := theirs.rename(root), 54321, 54321)
    child, folder = log_of_a_job()
    assert child.wait(10) == 0 and folder.parent.name == f"{root.name}-1"
    late = spawn(["echo", "secret"], log=root / new_job_id() / "env/0/worker.log")
    assert late.wait(10) == 0 and "is a link, or another user's" in late.obituary("It")
    assert not list(theirs.iterdir())


def test_a_new_job_removes_the_folders_of_jobs_that_ended_a_week_ago_and_no_others(root, tmp_path):
    jobs = {name: log_of_a_job() for name in ("old", "recent", "written to")}
    jobs["live"] = log_of_a_job("echo hello; exec sleep 600")
    chosen, elsewhere = root / "chosen", tmp_path / new_job_id()
    for folder in (chosen, elsewhere):
        assert spawn(["echo", "hello"], log=folder / "worker.log").wait(10) == 0
        age(folder, 100)
    (root / new_job_id()).symlink_to(elsewhere)
    for name, (child, folder) in jobs.items():
        assert name == "live" or child.wait(10) == 0
        age(folder, 6.9 if name == "recent" else 7.1)
    (jobs["written to"][1] / "env/0/worker.log").touch()
    (root / f"{new_job_id()}.old/env").mkdir(parents=True)

    new, _ = log_of_a_job("echo hello; exec sleep 600")
    eventually(lambda: not jobs["old"][1].exists() and not list(root.glob("*.old")))
    log_folders.remove_old(str(root))  # To its end.
    assert [name for name, (_, folder) in jobs.items() if folder.exists()] == ["recent", "written to", "live"]
    assert (chosen / "worker.log").exists() and (elsewhere / "worker.log").exists()
    for child in (new, jobs["live"][0]):
        child.stop()
        child.wait(10)


def test_a_silent_job_keeps_its_folder_young(root):
    log = Path(default_folder(new_job_id(), "env", 0), "worker.log")
    script = (
        "import os, sys; from shardgym.process import scribe; scribe._IDLE_SECONDS = 0.05\n"
        "scribe.Scribe(0, sys.argv[1], print)._reader.join()"
    )
    with subprocess.Popen([sys.executable, "-c", script, log], stdin=subprocess.PIPE) as job:
        try:
            eventually(log.exists)
            age(log.parents[2], 30)
            eventually(lambda: log.parents[2].stat().st_mtime > time.time() - 3600)
        finally:
            job.kill()
