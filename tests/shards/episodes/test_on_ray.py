"""Episodes in real workers, with their threads, signals and sockets."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import psutil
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
        for name in "stopped-0", "home-0", "closed-0", "closed-1":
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


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_timeout_kills_the_processes_that_its_call_started_and_no_others(tmp_path):
    with build(folder=tmp_path) as gym:
        (episode,) = opened(gym, 1, timeout=1)
        helper = episode.call("start_helper").value  # Other episodes may be using it.
        assert kind_of(episode.step({"run": 1000})) == "timeout"
        eventually(lambda: is_gone(int((tmp_path / "child").read_text())))
        eventually((tmp_path / "closed-0").exists)
        assert not is_gone(helper) and not (tmp_path / "went on-0").exists()


def test_what_an_async_call_gave_to_threads_ends_with_it(tmp_path):
    with build("AsyncCounter", folder=tmp_path) as gym:
        actions = [{"in a thread": "spin"}, {"in a thread": {"run": 1000}}]
        assert list(map(kind_of, together(opened(gym, 2, timeout=1), actions))) == ["timeout"] * 2
        eventually((tmp_path / "stopped-0").exists)
        eventually(lambda: is_gone(int((tmp_path / "child").read_text())))
        assert gym.status()[0].restarts == 0


def test_async_calls_are_not_charged_for_their_neighbours_turns():
    with build("AsyncCounter") as gym:
        episodes = opened(gym, 150, timeout=1)
        assert set(map(kind_of, together(episodes, [{"later": {"compute": 0.015}}] * 150))) == {"ok"}


def test_a_loop_that_is_blocked_for_good_is_found_though_calls_keep_coming():
    with build("AsyncCounter", keys={"health_timeout": 1}) as gym:
        assert opened(gym, 1)[0].step("leave a task that blocks").ok

        def restarted():
            gym.episode({}, timeout=0.1).reset()
            return gym.status()[0].restarts

        eventually(restarted, 30)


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
