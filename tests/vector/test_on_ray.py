"""What takes real processes: crashes, stuck C code, signals, and other actors."""

import os
import re
import signal
import threading
import time

import gymnasium
import pytest
from gymnasium.error import ResetNeeded

import shardgym as sg
from shardgym.vector.errors import ReplicaLostError
from tests.support import alive, all_gone, eventually, python
from tests.vector import envs
from tests.vector.envs import COUNT, DAWDLE, SEGFAULT, STICK
from tests.vector.support import config, run_side_by_side

GO = [COUNT] * 3


def test_real_replicas_equal_sync_from_the_driver_and_from_a_task(ray_cluster):
    import ray

    def compare(gym):
        theirs = gymnasium.make_vec("CartPole-v1", 5, "sync")
        return run_side_by_side(gym.vector_env("envs"), theirs, 100)

    with sg.build_sharded_gym_actors(config("CartPole-v1")) as gym:
        assert ray.get(ray.remote(compare).remote(gym), timeout=60) == compare(gym) > 10
        rows = [{"seed": 0, "policy": envs.lean}, {"policy": lambda _: time.sleep(60)}, {"seed": 0}]
        outcomes = sorted(gym.run_rollouts(rows, timeout=1), key=lambda out: out.index)
        assert [out.ok or out.failure.kind for out in outcomes] == [True, "timeout", True]
        assert outcomes[0].value["reward"] > 100


def test_a_segfault_and_a_stuck_step_each_get_the_replica_replaced(ray_cluster, tmp_path):
    diary = tmp_path / "diary"
    with sg.build_sharded_gym_actors(
        config("Obedient", 3, 2, {"diary": str(diary)}, health_timeout=4)
    ) as gym:
        env = gym.vector_env("envs", timeout=1.5)
        env.reset()
        (survivor, on_main_thread), _, (first, _) = env.call("whereabouts")
        assert on_main_thread and [survivor, first] == [status.worker_pid for status in gym.status()]
        with pytest.raises(ReplicaLostError, match=r"envs/1 \(envs 2-2\).*SIGSEGV"):
            env.step([COUNT, COUNT, SEGFAULT])

        env.reset()
        second = env.call("whereabouts")[2][0]
        with pytest.raises(ReplicaLostError, match="(?s)No answer within 1.5 s.*Raise timeout") as caught:
            env.step([COUNT, COUNT, STICK])
        assert [failure.kind for failure in caught.value.failures] == ["timeout"]
        eventually(lambda: not alive(second), 10)  # Sooner than an unanswered check would end it.

        env.reset()
        assert env.step(GO)[0].ravel().tolist() == [1, 1, 1]
        pids = [pid for pid, _ in env.call("whereabouts")]
        assert pids[0] == survivor and [status.restarts for status in gym.status()] == [0, 2]
        assert [diary.read_text().count(f"step {action}\n") for action in (SEGFAULT, STICK)] == [1, 1]
    all_gone(pids)


def test_long_steps_ctrl_c_and_shutdown(ray_cluster, tmp_path):
    def during_the_next_long_step(action):
        before = diary.read_text().count(f"step {DAWDLE}\n")

        def act():
            eventually(lambda: diary.read_text().count(f"step {DAWDLE}\n") > before)
            action()

        (thread := threading.Thread(target=act)).start()
        return thread

    diary = tmp_path / "diary"
    cfg = config("Obedient", 3, 2, {"dawdle_seconds": 4.5, "diary": str(diary)}, health_timeout=1)
    with sg.build_sharded_gym_actors(cfg) as gym:
        env = gym.vector_env("envs")
        env.reset()
        # Longer than the three health timeouts for which an idle worker may leave a check unanswered.
        assert env.step([COUNT, COUNT, DAWDLE])[0].ravel().tolist() == [1, 1, 1]

        env.set_attr("dawdle_seconds", 3)
        during_the_next_long_step(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            env.step([COUNT, COUNT, DAWDLE])
        with pytest.raises(ResetNeeded, match="did not finish"):
            env.step(GO)
        assert env.get_attr("count") == (2, 2, 2)  # The same envs, and the step ran once.
        assert env.reset()[0].ravel().tolist() == [0, 0, 0]
        assert env.step(GO)[0].ravel().tolist() == [1, 1, 1]
        assert [status.restarts for status in gym.status()] == [0, 0]

        env.set_attr("dawdle_seconds", 600)
        stopper = during_the_next_long_step(gym.shutdown)
        with pytest.raises(sg.ClosedError):
            env.step([COUNT, COUNT, DAWDLE])
        stopper.join()


def test_a_replica_that_goes_silent_is_noticed_long_before_the_timeout(ray_cluster):
    """As on a node that has died, the socket stays open."""
    with sg.build_sharded_gym_actors(config("Obedient", 1, 1, health_timeout=1)) as gym:
        env = gym.vector_env("envs", on_replica_lost="truncate")
        env.reset()
        (frozen,) = gym.status()
        os.kill(frozen.worker_pid, signal.SIGSTOP)
        assert env.step([COUNT])[4]["replica_lost"].tolist() == [True]
        all_gone([frozen.worker_pid])


def test_the_example_learns_cartpole(ray_cluster):
    done = python("examples/cartpole.py", env={"RAY_ADDRESS": ray_cluster.address})
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"(?:before|after) training: ([\d.]+)", done.stdout))
    assert before < 50 and after >= 475
