import contextlib
import os
import re
import signal
import sys
import textwrap

import pytest

import shardgym as sg
from tests.envs import kinds
from tests.process.disks import Chatty
from tests.support import eventually


def on(host, **keys):
    entrypoint = f"{Chatty.__module__}:Chatty"
    return {
        "shards": [
            {"name": "env", "backend": "python", "entrypoint": entrypoint, "nodes": {"host": host}, **keys}
        ]
    }


def test_a_failed_start_names_its_host_and_its_log_is_there(hosts):
    with pytest.raises(sg.ShardSetupError) as caught:
        sg.build_sharded_gym_actors(on("node1", options={"say": "last words", "exit": 7}))
    (failure,), text = caught.value.failures, str(caught.value)
    assert failure.host == "node1" and "env/0 on node1, while constructing" in text
    assert failure.node_id[:8] not in text
    folder, where = text.rpartition("Log: ")[2].split(" on ")
    assert where == "node1" and hosts.path("node1", f"{folder}worker.log").read_text() == "last words\n"


def test_a_full_disk_is_named_with_its_host_and_fails_no_row(hosts, caplog):
    script = "mkdir -p /tmp/small && mount -t tmpfs -o size=1m small /tmp/small"
    hosts.run("node2", "sh", "-c", script, check=True)
    try:
        with sg.build_sharded_gym_actors({**on("node2"), "nemo_gym_log_dir": "/tmp/small"}) as gym:
            assert kinds(gym.run_rollouts([{"kib": 3000}] * 4)) == ["ok"] * 4
            eventually(lambda: "/tmp/small/env on node2: the disk is full" in caplog.text)
    finally:
        hosts.run("node2", "umount", "--lazy", "/tmp/small")


def test_a_start_or_restart_that_rays_own_full_disk_fails_points_at_that_disk(hosts):
    logs, hint = "/tmp/ray/session_latest/logs", r"disk of Ray's temp folder .* on node1 is full"
    script = f"mount -t tmpfs -o size=4k full {logs} && head -c 4096 /dev/zero > {logs}/filler"
    # Ray's idle workers have their output open already, and would not see the mount.
    config = on("node1", runtime_env={"env_vars": {"NO_IDLE_WORKER": "1"}}) | {"max_restarts": 1}
    with contextlib.ExitStack() as undo:
        with sg.build_sharded_gym_actors(config) as gym:
            hosts.run("node1", "sh", "-c", script, check=True)
            undo.callback(hosts.run, "node1", "umount", "--lazy", logs)
            assert kinds(gym.run_rollouts([{"kib": 30}])) == ["ok"]
            os.kill(gym.status()[0].worker_pid, signal.SIGKILL)
            eventually(lambda: gym.status()[0].state == "failed")
            assert re.search(hint, gym.status()[0].detail)
        with pytest.raises(sg.ShardSetupError, match=hint):
            sg.build_sharded_gym_actors(config)


def test_a_relative_log_folder_outlasts_a_working_dir(hosts, tmp_path):
    config = {**on("node1"), "nemo_gym_log_dir": "logs"}
    script = f"""
        import ray, shardgym
        ray.init(runtime_env={{"working_dir": "."}})
        with shardgym.build_sharded_gym_actors({config}) as gym:
            list(gym.run_rollouts([{{"say": "hello"}}]))
            print(gym.status()[0].log_dir)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    done = hosts.run("head", sys.executable, "job.py", cwd=tmp_path)
    assert done.stdout.splitlines()[-1:] == ["/tmp/home/logs/env"], done.stderr
    logged = hosts.path("node1", "/tmp/home/logs/env/worker.log").read_text()
    assert re.fullmatch(r"\[[0-9a-f]{16}\] hello\n", logged)
