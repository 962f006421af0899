"""One suite for the `Cluster` protocol, run on real Ray and on the fake."""

import asyncio
import threading

import pytest

from shardgym.cluster import protocol
from shardgym.cluster.protocol import ActorSpec, Request
from shardgym.placement.resources import NODE_ID_LABEL, Resources
from shardgym.testing import FakeCluster
from tests.envs import KeywordError, LockedError
from tests.support import SHARED_NODES


class Probe:
    def __init__(self, site, fail=False):
        if fail:
            raise ValueError("bad constructor")
        self.site = site

    async def node(self):
        return self.site.node_id

    async def append(self, items):
        items.append(1)
        return items

    async def sleep(self):
        await asyncio.sleep(600)

    async def fail(self, how):
        if how == "inner get":
            from ray.exceptions import GetTimeoutError

            raise GetTimeoutError("inner get")
        raise {
            "timeout": TimeoutError("timeout"),
            "lock": LockedError("lock"),
            "keywords": KeywordError(text="keywords", status_code=1),
        }[how]


@pytest.fixture(params=["ray", "fake"])
def check(request, ray_cluster):
    """Runs an async scenario, which is given the cluster."""
    from shardgym.cluster.ray.cluster import RayCluster

    cluster = RayCluster() if request.param == "ray" else FakeCluster(SHARED_NODES)
    yield lambda scenario: cluster.loop_thread.run(asyncio.wait_for(scenario(cluster), 100))
    cluster.loop_thread.run(cluster.close())


async def placed(cluster, group, seconds=20):
    for _ in range(int(seconds / 0.05)):
        if all(node_ids := await cluster.locate(group)):
            return node_ids
        await asyncio.sleep(0.05)
    return None


async def actor_in_group(cluster, *args, **options):
    group = await cluster.reserve([Request(Resources(1.5, 0, 2**20))], "PACK")
    (node_id,) = await placed(cluster, group)
    return (
        await cluster.spawn(ActorSpec(Probe, args, group, 0, Resources(1.5, 0, 2**20), **options)),
        group,
        node_id,
    )


def test_nodes_selectors_and_what_is_free(check):
    async def scenario(cluster):
        nodes = await cluster.nodes()
        assert sorted(node.total[:2] for node in nodes) == [(4, 0), (4, 0), (4, 2)]
        assert not await cluster.autoscales()
        zoned = next(node.id for node in nodes if node.labels.get("zone") == "b")
        gpu = next(node.id for node in nodes if node.total.gpus)
        selectors = [{"zone": "b"}, {NODE_ID_LABEL: gpu}, {NODE_ID_LABEL: f"!in({zoned},{gpu})"}]
        group = await cluster.reserve([Request(Resources(3), selector) for selector in selectors], "PACK")
        node_ids = await placed(cluster, group)
        assert node_ids[:2] == [zoned, gpu] and len(set(node_ids)) == 3
        while [node.free.cpus for node in await cluster.nodes()] != [1, 1, 1]:
            await asyncio.sleep(0.05)
        waiting = await cluster.reserve([Request(Resources(2))], "PACK")
        assert await placed(cluster, waiting, 0.3) is None
        await cluster.release(group)
        assert await placed(cluster, waiting)

    check(scenario)


def test_an_impossible_group_just_stays_pending(check):
    async def scenario(cluster):
        group = await cluster.reserve([Request(Resources(1))] * 4, "STRICT_SPREAD")
        assert await placed(cluster, group, 0.5) is None
        assert await cluster.locate(group) == [None] * 4

    check(scenario)


def test_calls_are_copied_and_errors_keep_their_kind_and_text(check):
    async def scenario(cluster):
        actor, _, node_id = await actor_in_group(cluster)
        items = []
        assert (await cluster.call(actor, "append", items), items) == ([1], [])
        for how in ("timeout", "inner get", "lock", "keywords"):
            with pytest.raises(protocol.MethodError, match=how) as caught:
                await cluster.call(actor, "fail", how)
            assert isinstance(caught.value, protocol.MethodTimeoutError) == (how in ("timeout", "inner get"))
        with pytest.raises(TimeoutError) as ours:
            await asyncio.wait_for(cluster.call(actor, "sleep"), 0.1)
        assert not isinstance(ours.value, protocol.ClusterError)
        with pytest.raises((TypeError, protocol.ClusterError), match="pickle|serialize"):
            await cluster.call(actor, "append", threading.Lock())
        assert await cluster.call(actor, "node") == node_id

    check(scenario)


@pytest.mark.parametrize("how", ["kill", "release"])
def test_a_dead_actor_fails_open_calls_and_later_ones(check, how):
    async def scenario(cluster):
        actor, group, _ = await actor_in_group(cluster)
        await cluster.call(actor, "node")
        parked = asyncio.ensure_future(cluster.call(actor, "sleep"))
        await asyncio.sleep(0.1)
        await (cluster.kill(actor) if how == "kill" else cluster.release(group))
        for call in (parked, cluster.call(actor, "node")):
            with pytest.raises(protocol.ActorLostError):
                await call

    check(scenario)


def test_a_constructors_error_arrives_as_a_methods(check):
    async def scenario(cluster):
        actor, _, _ = await actor_in_group(cluster, True)
        with pytest.raises(protocol.MethodError, match="bad constructor"):
            await cluster.call(actor, "node")

    check(scenario)


def test_a_broken_runtime_env_is_no_lost_actor(check):
    async def scenario(cluster):
        if isinstance(cluster, FakeCluster):
            cluster.fail_runtime_env("probe", "no such file")
        runtime_env = {"working_dir": "file:///no/such/file.zip"}
        actor, _, _ = await actor_in_group(cluster, runtime_env=runtime_env, label="probe/0")
        with pytest.raises(protocol.RuntimeEnvError):
            await cluster.call(actor, "node")

    check(scenario)


def test_our_own_expired_get_is_a_plain_timeout():
    from ray.exceptions import GetTimeoutError

    from shardgym.cluster.ray.errors import translate

    assert type(translate(GetTimeoutError("late"))) is TimeoutError


def test_notices_are_replaced_and_taken_down_by_prefix(check):
    async def scenario(cluster):
        for key, text in [("test/a/1", "old"), ("test/a/1", "né w"), ("test/a/2", ""), ("test/b/1", "b")]:
            await cluster.post(key, text)
        found = await cluster.notices("test/a/")
        assert {key: (each.text, each.writer_lives) for key, each in found.items()} == {
            "test/a/1": ("né w", True),
            "test/a/2": ("", True),
        }
        await cluster.take_down(["test/a/2", "test/b"])
        assert sorted(await cluster.notices("test/")) == ["test/a/1", "test/b/1"]
        await cluster.take_down(["test/a/"])
        assert list(await cluster.notices("test/")) == ["test/b/1"]
        await cluster.take_down(["test/"])
        assert await cluster.notices("test/") == {}

    check(scenario)
