"""Mistakes, envs that raise, and the end of a vector env's life."""

import copy
import dataclasses
import gc
import pickle
import signal
import socket
import sys
import threading

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

import shardgym as sg
from shardgym.backends.wire import SECRET_BYTES, packet
from shardgym.testing import FakeCluster
from shardgym.vector.errors import RemoteEnvError, ReplicaLostError
from tests.support import eventually
from tests.vector import envs
from tests.vector.support import config, on_fake

GO = [envs.COUNT] * 5
SECRET = "sk-not-to-be-seen"


@pytest.fixture(scope="module")
def gym():
    with on_fake("Obedient", options={"api_key": SECRET}) as (gym, _):
        yield gym


@pytest.fixture
def env(gym):
    env = gym.vector_env("envs")
    env.reset(seed=0)
    yield env
    env.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_lost": "raise"}, "Did you mean 'on_replica_lost'"),
        ({"on_replica_lost": "ignore"}, "raise, truncate"),
        ({"autoreset_mode": "never"}, "NextStep"),
        ({"observation_mode": ("a", "b")}, "same, different"),
        ({"timeout": 0}, "timeout: must be a positive number"),
        ({"restart_timeout": float("inf")}, "restart_timeout: must be a positive number"),
        ({"wrappers": print}, "must be a list"),
        ({"wrappers": [threading.Lock().acquire]}, "cannot be pickled"),
    ],
)
def test_bad_options(gym, options, message):
    with pytest.raises(sg.ShardConfigError, match=message):
        gym.vector_env("envs", **options)


def test_a_shard_that_is_absent_or_of_another_kind(gym):
    with pytest.raises(sg.ShardConfigError, match="no shard 'env'. Did you mean 'envs'"):
        gym.vector_env("env")
    cluster = FakeCluster()
    cluster.host("plain", run=print)
    shards = [{"name": "plain", "backend": "python", "entrypoint": "a:B"}]
    with (
        sg.build_sharded_gym_actors({"shards": shards}, cluster=cluster) as other,
        pytest.raises(sg.ShardConfigError, match="does not have backend: gymnasium"),
    ):
        other.vector_env("plain")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda env: env.step(GO[:4]), ValueError, "4 actions for 5 envs"),
        (lambda env: env.step(np.zeros(6, int)), ValueError, "6 actions for 5 envs"),
        (lambda env: env.step(0), TypeError, "iterate"),
        (lambda env: env.step([*GO[:4], threading.Lock()]), TypeError, "pickle"),
        (lambda env: env.reset(seed=[1]), ValueError, "1 seeds for 5 envs"),
        (lambda env: env.reset(seed=1.5), ValueError, "seed must be"),
        (lambda env: env.reset(options={"reset_mask": [True] * 5}), TypeError, "numpy array of bools"),
        (lambda env: env.reset(options={"reset_mask": np.ones(5)}), TypeError, "float64"),
        (lambda env: env.reset(options={"reset_mask": np.ones(2, bool)}), ValueError, r"shape \(5,\)"),
        (lambda env: env.reset(options={"reset_mask": np.zeros(5, bool)}), ValueError, "no True"),
        (lambda env: env.set_attr("level", [1, 2]), ValueError, "2 values for 5 envs"),
        (copy.deepcopy, TypeError, "Pass the ShardSet"),
    ],
)
def test_a_bad_argument_moves_no_env(env, mistake, error, message):
    env.step(GO)
    with pytest.raises(error, match=message):
        mistake(env)
    assert env.step(GO)[0].ravel().tolist() == [2] * 5


def test_a_signal_handler_can_close_the_env_in_the_middle_of_a_step(env):
    class Signalling:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return int, (envs.COUNT,)

    def handler(*_):
        with pytest.raises(sg.ShardGymError, match="inside a call"):
            env.get_attr("level")
        env.close()

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert env.step([Signalling(), *GO[1:]])[1].tolist() == [1] * 5
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(sg.ClosedError):
        env.step(GO)


def test_a_step_before_the_first_reset(gym):
    with pytest.raises(ResetNeeded, match="not been reset"):
        gym.vector_env("envs").step(GO)


def test_an_envs_own_exception_arrives_with_its_index_and_traceback(gym, env):
    with pytest.raises(KeyError, match="no such move") as caught:
        env.step([*GO[:4], envs.RAISE])
    cause = pickle.loads(pickle.dumps(caught.value.__cause__))
    assert isinstance(cause, RemoteEnvError) and (cause.env_index, cause.failure.replica) == (4, 1)
    assert 'raise KeyError("no such move")' in str(cause)
    with pytest.raises(ResetNeeded, match="moved unseen"):
        env.step(GO)
    env.reset()
    assert env.step([envs.RUN_LOOP] * 5)[0].ravel().tolist() == [1] * 5
    assert [status.restarts for status in gym.status()] == [0, 0]


def test_an_exception_that_cannot_travel(env):
    with pytest.raises(RemoteEnvError, match="Env 0 on envs/0 raised LockedError during step.*jammed"):
        env.step([envs.RAISE_LOCKED, *GO[1:]])


def test_an_info_that_cannot_travel(env):
    with pytest.raises(TypeError, match="cannot pickle") as caught:
        env.step([envs.LOCK_IN_INFO, *GO[1:]])
    assert caught.value.__cause__.env_index is None


def test_a_secret_option_stays_out_of_errors(env):
    with pytest.raises(RemoteEnvError, match=r"\*\*\* was refused") as caught:
        env.step([envs.LEAK] * 5)
    assert SECRET not in str(caught.value) + caught.value.failure.traceback


def test_a_wrapper_that_raises_leaves_no_env_open(tmp_path):
    diary = tmp_path / "diary"
    with on_fake("Obedient", 2, 2, {"diary": str(diary)}) as (gym, _):
        with pytest.raises(ZeroDivisionError):
            gym.vector_env("envs", wrappers=[lambda env: 1 / 0])
        assert diary.read_text() == "close\n" * 2


def test_every_env_is_closed_once_however_its_life_ends(tmp_path):
    diary = tmp_path / "diary"
    with on_fake("Obedient", options={"diary": str(diary)}) as (gym, _):
        closed, forgotten, kept = (gym.vector_env("envs") for _ in range(3))
        closed.close(), closed.close()
        assert diary.read_text() == "close\n" * 5
        with pytest.raises(ClosedEnvironmentError) as caught:
            closed.reset()
        assert isinstance(caught.value, sg.ClosedError)
        del forgotten
        gc.collect()
        eventually(lambda: diary.read_text() == "close\n" * 10)
    assert diary.read_text() == "close\n" * 15
    with pytest.raises(sg.ClosedError, match="shut down"):
        kept.reset()
    kept.close()


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean.*CartPole.*'pkg.mod:CartPol-v1'"),
        ("no.such.module:Env-v0", {}, "No module named"),
        ("CartPole-v1", {"gravity": 1}, "gravity"),
    ],
)
def test_a_broken_env_fails_at_start_up(env_id, options, message):
    with pytest.raises(sg.ShardSetupError, match=message):
        sg.build_sharded_gym_actors(config(env_id, options=options), cluster=FakeCluster())


def test_a_node_without_gymnasium(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, "shardgym.backends.gymnasium.backend", raising=False)
    with pytest.raises(sg.ShardSetupError, match=r"Install shardgym\[gymnasium\]"):
        sg.build_sharded_gym_actors(config("CartPole-v1"), cluster=FakeCluster())


def test_a_replica_whose_ports_are_all_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cfg = config("CartPole-v1", 1, 1, port_range_low=port, port_range_high=port)
        with pytest.raises(sg.ShardSetupError, match=f"{port}-{port}.*port_range_low"):
            sg.build_sharded_gym_actors(cfg, cluster=FakeCluster())


@pytest.mark.parametrize(
    "greeting",
    [packet(bytes(SECRET_BYTES)), packet(pickle.dumps(("call", "count", (), {}))), b"GET / HTTP/1.1\r\n\r\n"],
)
def test_a_caller_without_the_key_is_hung_up_on(gym, env, greeting):
    endpoint = gym.catalogs["envs"].extra["gymnasium"].endpoint
    assert endpoint.host == "127.0.0.1" and repr(endpoint.key) not in repr(endpoint)
    with socket.create_connection((endpoint.host, endpoint.port), 5) as caller:
        caller.sendall(greeting)
        assert caller.recv(100) == b""
    assert env.step(GO)[0].ravel().tolist() == [1] * 5


@pytest.mark.parametrize("fault", ["refused", "wrong proof"])
def test_a_replica_that_is_ready_but_out_of_reach(fault):
    with on_fake("Obedient", 1, 1, health_timeout=0.05) as (gym, _), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        extra = gym._dispatcher.table.records["envs/0"].extra
        change = {"port": deaf.getsockname()[1]} if fault == "refused" else {"proof": bytes(SECRET_BYTES)}
        offer = extra["gymnasium"]
        extra["gymnasium"] = dataclasses.replace(
            offer, endpoint=dataclasses.replace(offer.endpoint, **change)
        )
        why = "refused" if fault == "refused" else "A stranger answered"
        with pytest.raises(ReplicaLostError, match=f"(?s)is ready, but not at 127.0.0.1.*{why}.*port range"):
            gym.vector_env("envs")
