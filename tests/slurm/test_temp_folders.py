import contextlib
import signal

from shardgym.slurm import temp_folders
from tests.support import python

KILLED_STEP = """
import contextlib, os, signal
from shardgym.slurm import temp_folders
temp_folders._LONGEST_ROOT = 4096
with contextlib.ExitStack() as until:
    temp_folders.make_temp_folder(until)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_step_removes_the_folder_of_a_killed_one_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(temp_folders, "_LONGEST_ROOT", 4096)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (strangers := tmp_path / "sg-notes").mkdir()
    with contextlib.ExitStack() as until:
        running = temp_folders.make_temp_folder(until)
        assert python("-c", KILLED_STEP, env={"RAY_TMPDIR": str(tmp_path)}).returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 3
        later = temp_folders.make_temp_folder(until)
        assert set(tmp_path.iterdir()) == {strangers, running, later}
    assert list(tmp_path.iterdir()) == [strangers]
