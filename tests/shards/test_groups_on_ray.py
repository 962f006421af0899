import asyncio
import time
from pathlib import Path

import ray

import shardgym as sg
from tests.envs import config, numbered, shard
from tests.support import eventually, python


class InTurn:
    """Blocks, and so is sent rows ahead. Each result says how many rows came before it."""

    def __init__(self, folder):
        self.folder, self.ran = Path(folder), 0

    def run(self, row):
        if "until" in row:
            (self.folder / f"began-{row['until']}").touch()
            while not (self.folder / row["until"]).exists():
                time.sleep(0.01)
        self.ran += 1
        return self.ran


def test_an_urgent_row_overtakes_those_sent_ahead_to_a_blocking_replica(ray_cluster, tmp_path):
    env = {"name": "env", "backend": "python", "entrypoint": f"{__name__}:InTurn"}
    with sg.build_sharded_gym_actors(config(env | {"options": {"folder": str(tmp_path)}})) as gym:
        stuck = gym.submit({"until": "go"}, repeats=6)
        eventually((tmp_path / "began-go").exists)
        queued, urgent = gym.submit({}), gym.submit({}, priority=1)
        (connection,) = gym._dispatcher._queues["env"]._connections
        eventually(lambda: gym.status()[0].in_flight == 7 and connection._sender is None)
        (tmp_path / "go").touch()
        assert urgent.result().rewards == [2]
        assert stuck.result().rewards == [1, 3, 4, 5, 6, 7] and queued.result().rewards == [8]


def test_groups_work_from_another_actor(ray_cluster, tmp_path):
    @ray.remote(num_cpus=0)
    class Trainer:
        async def train(self, gym):
            stale = gym.submit({"n": 9, "sleep": 1000}, repeats=2)
            groups = [group async for group in gym.arun_groups(numbered(3), repeats=2)]
            groups.append(await gym.asubmit({"n": 3}, repeats=2, priority=1))
            await asyncio.to_thread(eventually, (tmp_path / "began-9").exists)
            late = await asyncio.wrap_future(gym.submit({"sleep": 1000}, deadline=0.05))
            return groups, late, stale.cancel()

    with sg.build_sharded_gym_actors(config(shard(options={"folder": str(tmp_path)}))) as gym:
        trainer = Trainer.remote()
        groups, late, cancelled = ray.get(trainer.train.remote(gym))
        assert sorted(group.rewards for group in groups) == [[n, n] for n in range(4)]
        assert late.outcomes[0].failure.kind == "timeout" and cancelled
        eventually((tmp_path / "cancelled-9").exists)
        ray.kill(trainer)


def test_the_asynchronous_example(ray_cluster):
    done = python("examples/async_loop.py", env={"RAY_ADDRESS": ray_cluster.address})
    assert done.returncode == 0, done.stderr
    *steps, last = done.stdout.splitlines()
    assert len(steps) == 6 and all("validation" in line for line in steps)
    assert int(last.split()[0]) > 0 and last.endswith("rollouts of stale groups were cancelled")
