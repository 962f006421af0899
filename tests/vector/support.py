import contextlib

import numpy as np

import shardgym as sg
from shardgym.testing import FakeCluster


def config(env_id, num_envs=5, replicas=2, options=None, **block):
    env_id = env_id if "-v" in env_id else f"tests.vector.envs:{env_id}-v0"
    shard = {"name": "envs", "backend": "gymnasium", "env_id": env_id, "num_envs": num_envs}
    return {"shards": [{**shard, "replicas": replicas, "options": options or {}}], **block}


@contextlib.contextmanager
def on_fake(*args, **kwargs):
    """Shards on a fake cluster. Their envs and sockets are real."""
    cluster = FakeCluster()
    with sg.build_sharded_gym_actors(config(*args, **kwargs), cluster=cluster) as gym:
        yield gym, cluster
    assert cluster.is_empty()


def assert_identical(ours, theirs, path="result"):
    """Equal in type, dtype, shape, key order and every bit."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        if ours.dtype == object:
            assert_identical(list(ours), list(theirs), path)
        else:
            assert ours.tobytes() == theirs.tobytes(), path
            assert ours.flags.writeable, path
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs), path
        for key in ours:
            assert_identical(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, list | tuple):
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(*pair, f"{path}[{position}]")
    else:
        assert ours == theirs, path


def run_side_by_side(ours, theirs, steps, seed=7):
    """Give both the same seeds and actions. Returns how many episodes ended."""
    assert_identical(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(1)
    episodes = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        result = theirs.step(actions)
        assert_identical(ours.step(actions), result)
        ended = result[2] | result[3]
        episodes += ended.sum()
        if ended.any() and theirs.metadata["autoreset_mode"].name == "DISABLED":
            assert_identical(*(env.reset(options={"reset_mask": ended}) for env in (ours, theirs)))
    return episodes
