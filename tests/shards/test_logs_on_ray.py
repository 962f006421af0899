import asyncio
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

import shardgym as sg
from shardgym.process.child import spawn
from shardgym.process.log_files import FILE_BYTES
from shardgym.process.scribe import ECHO_BYTES
from shardgym.shards.actor.worker_handle import log_folder
from tests.envs import by_index, kinds
from tests.process.disks import chatter, fill, modes, small_disk
from tests.support import eventually, restarted

HOST = socket.gethostname()


def chatty(entrypoint="tests.process.disks:Chatty", **keys):
    return {"shards": [{"name": "env", "backend": "python", "entrypoint": entrypoint}], **keys}


def warnings(caplog):
    return [line for line in caplog.messages if "missing from the logs" in line and "->" not in line]


def test_a_full_log_disk_fails_no_start_row_or_restart_and_is_told_once(ray_cluster, caplog):
    with small_disk() as disk:
        fill(disk)
        with sg.build_sharded_gym_actors(chatty(nemo_gym_log_dir=str(disk))) as gym:
            assert kinds(gym.run_rollouts([{"kib": 1500}] * 4)) == ["ok"] * 4
            (saver,) = gym.run_rollouts([{"save": f"{disk}/env/result"}])
            assert f"The disk of {disk}/env on {HOST} is full" in saver.failure.message
            (crash,) = gym.run_rollouts([{"say": "last words", "exit": 7}], retries=0)
            assert "last words" in crash.failure.message and "the disk is full" in crash.failure.message
            restarted(gym)
            assert kinds(gym.run_rollouts([{"kib": 30}])) == ["ok"]
    (warning,) = warnings(caplog)
    assert f"{disk}/env on {HOST}: the disk is full" in warning and "nemo_gym_log_dir" in warning


class WithServer:
    async def run(self, row):
        return await asyncio.wait_for(spawn(["echo", "hello"], log=Path(row["log"])).exited(), 30)


def test_trouble_with_a_servers_log_reaches_the_driver(ray_cluster, caplog):
    with sg.build_sharded_gym_actors(chatty(f"{__name__}:WithServer")) as gym:
        assert [out.value for out in by_index(gym.run_rollouts([{"log": "/proc/no/a.log"}] * 3))] == [0] * 3
        (warning,) = eventually(lambda: warnings(caplog))
    assert f"/proc/no on {HOST}: it cannot be written" in warning


def test_a_pools_output_is_bounded_in_its_own_log_and_in_rays(ray_cluster, caplog):
    with sg.WorkerPool(chatter, workers=1, timeout=60) as pool:
        assert pool.map([{"say": "first words"}, {"kib": 40 * 1024}])[1].ok
        (worker,) = pool.status()
        folder, rays = Path(worker.log_dir), Path(os.readlink(f"/proc/{worker.host_pid}/fd/1"))
        eventually(lambda: f"the rest is only in {folder}/worker.log on {HOST}" in rays.read_text())
        assert "first words" in rays.read_text() and rays.stat().st_size < ECHO_BYTES + 1000
        eventually((folder / "worker.log.1").exists)
        assert all(file.stat().st_size <= FILE_BYTES for file in folder.iterdir())
        assert modes(folder.parents[1]) == {(True, 0o700), (False, 0o600)}

        folder.rename(folder.with_name("moved"))
        folder.touch()
        eventually(lambda: pool.map([{"kib": 3}])[0].value and warnings(caplog))
    assert len(warnings(caplog)) == 1 and f"{folder} on {HOST}" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("driver", "actor", "base"),
    [
        ("project", "runtime_resources/copy", "project"),
        ("not here", "runtime_resources/copy", "home"),
        ("runtime_resources/copy", "runtime_resources/copy", "home"),
        ("not here", "node", "node"),
    ],
)
def test_a_relative_log_folder_is_never_in_rays_copy_of_a_working_dir(
    tmp_path, monkeypatch, driver, actor, base
):
    for name in ("project", "runtime_resources/copy", "home", "node"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / actor)
    assignment = SimpleNamespace(log_dir="logs/env", cwd=str(tmp_path / driver))
    assert log_folder(assignment) == f"{tmp_path}/{base}/logs/env"
