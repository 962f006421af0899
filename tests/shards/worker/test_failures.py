"""Whatever a backend raises or reports, its row has an outcome, and its neighbours theirs."""

import threading

import pytest

import shardgym as sg
from shardgym.backends.base import Backend, Catalog, RowFailedError
from tests.envs import by_index, config, kinds


class Mute(Exception):
    def __str__(self):
        raise TypeError("no text")


def local_text():
    class Text(str):
        def __str__(self):
            return self

    return Text("of a class that only the worker has")


FAILURES = {
    "an exception as the message": (lambda: sg.Failure("error", KeyError("judge")), "error", "'judge'"),
    "no message": (lambda: sg.Failure("timeout", None), "timeout", "None"),
    "a message with no text": (lambda: sg.Failure("error", Mute()), "error", ""),
    "a subclass of str": (
        lambda: sg.Failure("error", local_text()),
        "error",
        "of a class that only the worker has",
    ),
    "locks": (lambda: sg.Failure("masked", "odd", *[threading.Lock()] * 6), "masked", "odd"),
    "an unknown kind": (lambda: sg.Failure("broken", "odd"), "error", "odd"),
    "text for a failure": (lambda: "the judge is away", "error", "the judge is away"),
    "no failure": (lambda: None, "error", "None"),
}


class Blocking(Backend):
    serial = True

    async def start(self):
        self.context.note(KeyError("not text"))
        self.context.progress(None, 3)
        if self.context.shard.options.get("bad catalog"):
            return Catalog(self.context.shard.routes, extra={"lock": threading.Lock()})
        return self.own_routes()

    def run(self, row, route):
        if row == "give up":
            self.context.fail(OSError("the sandbox is gone"))
        elif row in FAILURES:
            raise RowFailedError(FAILURES[row][0]())
        return row


class Awaiting(Blocking):
    serial = False

    async def run(self, row, route):
        return super().run(row, route)


@pytest.fixture(params=["fake", "ray"])
def build(request, cluster, ray_cluster):
    cluster = cluster if request.param == "fake" else None

    def build(*kinds, **keys):
        shards = ({"name": kind, "backend": f"{__name__}:{kind}", **keys} for kind in kinds)
        return sg.build_sharded_gym_actors(config(*shards), cluster=cluster)

    return build


def test_a_failure_of_any_shape_is_an_outcome(build):
    with build("Blocking", "Awaiting") as gym:
        for route in ("Blocking", "Awaiting"):
            *failed, fine = by_index(gym.run_rollouts([*FAILURES, "fine"], route=route))
            assert [(out.failure.kind, out.failure.message) for out in failed] == [
                (kind, message) for _, kind, message in FAILURES.values()
            ]
            assert fine.value == "fine"
        assert [status.restarts for status in gym.status()] == [0, 0]
        (outcome,) = gym.run_rollouts(["give up"], route="Blocking")
        assert outcome.ok or "the sandbox is gone" in outcome.failure.message
        assert kinds(gym.run_rollouts(["fine"], route="Blocking", retries=1)) == ["ok"]
        assert gym.status()[0].restarts == 1


def test_a_catalog_that_cannot_cross_fails_the_start_at_once(build):
    with pytest.raises(sg.ShardSetupError, match="cannot pickle") as caught:
        build("Blocking", options={"bad catalog": True})
    assert caught.value.failures[0].kind == "error"
