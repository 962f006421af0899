"""What an actor sees of a node's GPUs, which are simulated."""

import json
import os

import shardgym as sg
from tests.cluster.ray.judge import Judge
from tests.envs import by_index, config, shard
from tests.support import python

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
# As verl and NeMo RL set a job up: Ray is told to leave the variable alone, and it names all the GPUs.
DRIVER = """
import json, os, sys
import ray, shardgym as sg
from tests.envs import by_index, config, shard

variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "4,5"}
ray.init(sys.argv[1], _node_ip_address="127.0.0.1", runtime_env={"env_vars": variables})
shards = shard("none", nodes="gpu"), shard("one", actor_gpus=1)
with sg.build_sharded_gym_actors(config(*shards, placement_strategy="PACK")) as gym:
    rows = [{"do": "environ", "task_source": name} for name in ("none", "one")]
    seen = [out.value["CUDA_VISIBLE_DEVICES"] for out in by_index(gym.run_rollouts(rows))]
with sg.WorkerPool(os.getenv) as pool:
    seen.append(pool.map(["CUDA_VISIBLE_DEVICES"])[0].value)
print(json.dumps(seen))
"""


def test_a_shard_or_pool_with_no_gpu_sees_none_unless_its_runtime_env_says_so(ray_cluster):
    chosen = shard("chosen", nodes="gpu", runtime_env={"env_vars": {CUDA: "1"}})
    cfg = config(shard("none", nodes="gpu"), chosen, placement_strategy="PACK")
    with sg.build_sharded_gym_actors(cfg) as gym:
        rows = [{"do": "environ", "task_source": name} for name in ("none", "chosen")]
        seen = [(out.value.get(CUDA), out.value.get(HIP)) for out in by_index(gym.run_rollouts(rows))]
    assert seen == [("", ""), ("1", None)]
    with sg.WorkerPool(os.getenv) as pool:
        assert [out.value for out in pool.map([CUDA, HIP])] == ["", ""]


def test_a_jobs_variables_show_a_shard_no_gpu_but_its_own_and_are_a_pools_runtime_env(ray_cluster):
    done = python("-c", DRIVER, ray_cluster.address)
    assert done.returncode == 0, done.stderr
    none, one, pool = json.loads(done.stdout.splitlines()[-1])
    assert (none, pool) == ("", "4,5") and one in ("4", "5")


def test_a_cpu_actor_sees_no_gpu_from_its_first_import_and_its_handle_hides_none(ray_cluster):
    import ray

    chosen = ray.remote(runtime_env={"env_vars": {CUDA: "1"}})(Judge)
    actors = [sg.CPUActorLauncher.build_actor(each) for each in (Judge, chosen)]
    actors.append(ray.remote(Judge).remote())
    try:
        seen = ray.get([actor.seen.remote(actors[0]) for actor in actors], timeout=60)
    finally:
        for actor in actors:
            ray.kill(actor)
    assert seen == [("", ""), ("1", "1"), (os.environ.get(CUDA),) * 2]
