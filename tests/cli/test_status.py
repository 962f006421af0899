"""`shardgym status` and `shardgym logs`, with no Ray."""

import contextlib
import io
import os
import socket
import stat
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

import shardgym as sg
from shardgym.cli import status as status_command
from shardgym.cli.app import main
from shardgym.cli.status_view import render
from shardgym.cluster import visiting
from shardgym.cluster.embedded import notes
from shardgym.status import finding
from shardgym.status.overview import ReplicaView
from shardgym.testing import FakeCluster
from tests.envs import config, shard
from tests.status.support import jobs_of, posted, watched  # noqa: F401
from tests.support import python

HOSTILE = "\x1b[2J\x1b]0;title\x07\r[red]x[/red] [/nothing] :smile: 数学\nsecond line"


@pytest.fixture(autouse=True)
def own_notes(tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "_temp_folders", lambda: [str(tmp_path)])


@pytest.fixture(scope="module")
def job():
    cluster = FakeCluster([{"CPU": 16}] * 2)
    with sg.build_sharded_gym_actors(config(shard("math"), shard("code")), cluster=cluster) as gym:
        list(gym.run_rollouts([{"do": "raise", "n": HOSTILE}, {"n": 1}], route="math"))
        return jobs_of(cluster)[0]


def shown(*arguments):
    console = Console(file=io.StringIO(), width=1000)
    console.print(render(*arguments))
    return console.file.getvalue()


def crowded(job):
    replicas = [ReplicaView(n, "ready", f"node-{n // 2}", 0, "") for n in range(200)]
    replicas[150] = ReplicaView(150, "failed", "node-75", 3, "ImportError: sympy\n  File ...")
    math = replace(job.parts[0], replicas=replicas, rows=123_456_789, queued=54_321, wait_seconds=7)
    return replace(job, parts=[math, *(replace(math, name=f"a_long_name_of_a_shard_{n}") for n in range(4))])


def test_an_environments_text_stays_text(job):
    text = shown([job], 200)
    assert r"bad row \x1b[2J\x1b]0;title\x07\r[red]x[/red] [/nothing] :smile: 数学 second line" in text
    assert "\x1b" not in text


def test_every_host_of_200_replicas_shows_within_80_columns(job):
    text = shown([crowded(job)], 80)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(f"node-{n} #" in text for n in range(100))
    assert "199/200" in text and "123.5M" in text and "REWARD" in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 15), (20, 5), (1, 1)])
def test_the_live_view_fits_the_screen_and_keeps_the_trouble(job, width, height):
    text = shown([crowded(job)], width, height)
    assert len(text.splitlines()) <= height and max(map(cell_len, text.splitlines())) <= width
    if height > 10:
        assert "Bottleneck: math" in text and "#150 on node-75: ImportError: sympy\n" in text
        assert "more lines do not fit" in text


@pytest.mark.parametrize("command", [["status"], ["logs", "math"]])
def test_no_job(cli, command):
    done = cli(*command)
    assert (done.code, done.out) == (1, "") and "No shardgym job" in done.err and "--address" in done.err


@pytest.mark.parametrize("listens", [False, True])
def test_an_address_that_does_not_answer(cli, monkeypatch, listens):
    monkeypatch.setattr(visiting, "_KNOCK_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        done = cli("status", "--watch", "--address", address := f"127.0.0.1:{server.getsockname()[1]}")
    assert done.code == 1 and f"Cannot read Ray at {address}" in done.err
    assert ("has answered there for 0.2 s" if listens else "refused") in done.err


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1:port", "http://me:hunter2@127.0.0.1:1"])
def test_what_is_no_address(cli, address):
    done = cli("status", "--address", address)
    assert done.code == 1 and "address" in done.err and "hunter2" not in done.err


def test_a_note_is_private_and_counts_only_while_its_process_lives(tmp_path):
    script = f"""
import os
from shardgym.cluster.embedded import notes
notes._temp_folders = lambda: [{str(tmp_path)!r}]
with notes.published("127.0.0.1:1", "old"):
    os.kill(os.getpid(), 9)
"""
    assert python("-c", script).returncode == -9
    assert len(list(tmp_path.rglob("note.json"))) == 1 and notes.tokens() == {}
    with notes.published("127.0.0.1:2", "a"), notes.published("127.0.0.1:3", "b"):
        assert notes.tokens() == {"127.0.0.1:2": "a", "127.0.0.1:3": "b"}
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("note.json")] == [0o600] * 2
        (root := tmp_path / f"shardgym-{os.getuid()}").chmod(0o777)
        assert notes.tokens() == {}
    assert list(root.iterdir()) == []


@pytest.fixture
def two_jobs(cluster, monkeypatch):
    """Both have a shard `math`. Gives their ids."""
    with contextlib.ExitStack() as undo:
        for other in ("code", "tools"):
            undo.enter_context(
                sg.build_sharded_gym_actors(config(shard("math"), shard(other)), cluster=cluster)
            )
        (job,) = jobs_of(cluster)
        found = finding.Found({visiting.Visit("fake", ""): posted(cluster)}, [job])
        monkeypatch.setattr(finding, "find", lambda address: found)
        yield job.parts[0].job, job.parts[2].job


def test_logs_names_what_there_is(cli, two_jobs):
    first, second = two_jobs
    for arguments, words in [
        (["mth"], "no live job has a shard or pool 'mth'. did you mean 'math'"),
        (["code/7"], "there is no code/7"),
        (["code/x"], "neither shard nor shard/replica"),
        (["code", "--job", "zzz"], f"these do: {first}"),
        (["code", "--tail=-1"], "--tail"),
        (["math"], f"--job {first}"),
        (["math"], f"--job {second}"),
    ]:
        done = cli("logs", *arguments)
        assert done.code == 2 and words in done.err.lower(), done.err
    for job_id in two_jobs:
        assert cli("logs", "math", "--job", job_id[-6:]).code != 2


def test_an_output_that_is_not_utf_8(job, monkeypatch):
    monkeypatch.setattr(finding, "find", lambda address: finding.Found({}, [job]))
    monkeypatch.setenv("COLUMNS", "200")
    with contextlib.redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "ascii")) as out:
        assert main(["status"]) == 0
    out.flush()
    assert "数学".encode("ascii", "backslashreplace") in written.getvalue()


@pytest.mark.parametrize("state", ["paused", "held", "restarting", "failed"])
def test_a_shard_that_takes_no_rows_is_no_bottleneck(job, state):
    part = replace(job.parts[0], replicas=[ReplicaView(0, state, "node", 0, "")], queued=9, wait_seconds=7)
    assert f"No bottleneck: math takes no rows now ({state})." in shown([replace(job, parts=[part])], 200)


def test_watch_outlasts_the_ray_that_auto_stood_for(cli, monkeypatch):
    asked = []

    def latest_address():
        if asked:
            raise ConnectionError
        return "127.0.0.1:1"

    def notices(visit, prefix):
        asked.append(visit.address)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(visiting.private, "latest_address", latest_address)
    monkeypatch.setattr(visiting.Visit, "notices", notices)
    monkeypatch.setattr(status_command, "_WATCH_SECONDS", 0)
    with pytest.raises(SystemExit, match="130"):
        cli("status", "--watch", "--address", "auto")
    assert asked == ["127.0.0.1:1"] * 3


def test_the_restarts_of_replicas_that_have_left(job):
    part = replace(job.parts[0], restarts=2)
    assert "2, of replicas that have left" in shown([replace(job, parts=[part])], 200)
