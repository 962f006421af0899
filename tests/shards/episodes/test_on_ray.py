"""Episodes in real workers, with their threads, signals and sockets."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import pytest

from shardgym.backends.models import url_variable
from tests.shards.episodes.envs import build, kind_of
from tests.shards.episodes.test_lives import opened
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("ray_cluster")


def together(episodes, actions):
    async def main():
        return await asyncio.gather(*(e.astep(action) for e, action in zip(episodes, actions, strict=True)))

    return asyncio.run(main())


def test_blocking_calls_that_hang_cost_their_own_episodes(tmp_path):
    with build(folder=tmp_path) as gym:
        episodes = opened(gym, 300, timeout=1)
        actions = ["spin", {"sleep": 1000}, *[1] * 298]
        outcomes = together(episodes, actions)
        assert list(map(kind_of, outcomes[:2])) == ["timeout"] * 2
        assert [outcome.value[0] for outcome in outcomes[2:]] == list(range(3, 301))
        for name in "stopped-0", "closed-0", "closed-1":
            eventually((tmp_path / name).exists)
        # Each takes a fifth of its timeout, but all of them twice that timeout.
        assert all(outcome.ok for outcome in together(episodes[2:12], [{"compute": 0.2}] * 10))
        assert episodes[2].call("later", 5).value == (5, True)
        one, two = gym.episode({"seed": 1}), gym.episode({"seed": 1})
        assert one.reset().ok and two.reset().ok and one.call("draw").value == two.call("draw").value
        assert gym.status()[0].restarts == 0
    assert (tmp_path / "closed-299").exists()


def test_async_calls_that_block_the_loop_cost_their_own_episodes():
    with build("AsyncCounter") as gym:
        outcomes = together(opened(gym, 4, timeout=0.5), [{"sleep": 0.1}, "spin", "block in a task", 1])
        assert list(map(kind_of, outcomes)) == ["ok", "timeout", "timeout", "ok"]
        assert gym.status()[0].restarts == 0


def test_a_call_that_takes_the_worker_down_costs_its_replicas_episodes():
    with build(replicas=3, keys={"max_restarts": 1, "health_timeout": 4}) as gym:
        episodes = sorted(opened(gym, 6, timeout=1), key=lambda episode: episode.replica)
        segfault, stuck = together(episodes[0:3:2], ["segfault", "stick"])
        assert "SIGSEGV" in segfault.failure.message and kind_of(stuck) == "crashed"
        assert list(map(kind_of, together(episodes, [1] * 6))) == ["crashed"] * 4 + ["ok"] * 2
        eventually(lambda: [status.restarts for status in gym.status()] == [1, 1, 0])


class Trainer:
    def open(self, gym):
        self.episodes = opened(gym, 2)
        if not (child := os.fork()):  # As a data loader does.
            time.sleep(60)
            os._exit(0)
        return os.getpid(), child


def test_episodes_end_when_their_holder_dies(tmp_path):
    import ray

    with build(folder=tmp_path) as gym:
        trainer = ray.remote(num_cpus=0)(Trainer).remote()
        pid, child = ray.get(trainer.open.remote(gym))
        try:
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: len(list(tmp_path.glob("closed-*"))) == 2, 20)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)


def test_a_judge_that_is_down_never_passes_as_a_reward():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        judges = {"judges": {"grader": {"base_urls": f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"}}}
        with build(keys={"endpoint_timeout": 0.5}, shard_keys=judges) as gym:
            careless, other = opened(gym, 2)
            failure = careless.step({"post": url_variable("grader")}).failure
            assert (failure.kind, failure.type_name) == ("crashed", "EndpointDown")
            assert other.step(1).ok
