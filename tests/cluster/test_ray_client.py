"""Ray Client is refused, in the same words everywhere."""

import socket
import sys

import pytest

import shardgym as sg
from shardgym.process.child import spawn
from tests.envs import config
from tests.support import eventually, python

REFUSAL = "is a Ray Client address. Run on a node of the cluster"
CLIENT = """
import sys, types
import ray, shardgym as sg
from shardgym.cluster.ray.cluster import RayCluster
from shardgym.integrations.nemo_rl import spinup_nemo_gym_actor
from shardgym.integrations.verl.sharing import Shared
from tests.envs import config

ray.init(sys.argv[1])
size, group = sg.CPUResourcesConfig(), object()
tokenizer = types.SimpleNamespace(batch_decode=print)
for call in [
    lambda: sg.build_sharded_gym_actors(config()),
    lambda: sg.WorkerPool(abs),
    lambda: sg.local_cluster(),
    lambda: sg.CPUActorLauncher.build_placement_group(size),
    lambda: sg.CPUActorLauncher.build_actor(dict),
    lambda: sg.CPUActorLauncher.build_actors(dict, pg=group),
    lambda: sg.AutoCPUWorkers.from_config(dict, {}, size),
    lambda: sg.AutoCPUWorkers.from_placement_group(dict, {}, group),
    lambda: sg.AutoCPUWorkers.release([]),
    lambda: sg.CPUResourceManager().register("judge", size),
    lambda: sg.CPUResourceManager().log_initial_snapshot(),
    RayCluster,  # As when a copy of shards or of a pool is unpickled.
    lambda: Shared.of({}, print),
    lambda: spinup_nemo_gym_actor({"nemo_gym": config()}, ["http://127.0.0.1:1/v1"], "m", tokenizer=tokenizer),
]:
    try:
        call()
    except sg.ShardGymError as error:
        print(error)
with sg.WorkerPool.local(abs, 1) as pool:
    assert pool.map([-1])[0].value == 1
"""


def test_every_entry_point_refuses_a_connected_client(ray_cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--mode=legacy", "--host=127.0.0.1", f"--port={port}", f"--address={ray_cluster.address}"]
    server = spawn([sys.executable, "-m", "ray.util.client.server", *options], log=tmp_path / "log")

    def listens():
        assert server.poll() is None, server.log_tail()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        eventually(listens)
        done = python("-c", CLIENT, f"ray://127.0.0.1:{port}")
    finally:
        server.stop()
        server.wait(10)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"ray://127.0.0.1:{port} {REFUSAL}") == 14, done.stdout


@pytest.mark.parametrize(
    "call",
    [
        lambda: sg.build_sharded_gym_actors(config()),
        lambda: sg.WorkerPool(abs),
        lambda: sg.CPUActorLauncher.build_actor(dict),
        lambda: sg.AutoCPUWorkers.from_config(dict, {}, sg.CPUResourcesConfig()),
        lambda: sg.CPUResourceManager().log_initial_snapshot(),
    ],
)
def test_a_clients_address_is_refused(monkeypatch, call):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(sg.ShardGymError, match=f"ray://127.0.0.1:1 {REFUSAL}"):
        call()
