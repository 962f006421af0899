"""Where episodes are opened, and how they end, on the fake."""

import asyncio
import dataclasses
import gc
import pickle
import socket
from collections import Counter

import pytest

from shardgym.shards.actor.actor import ReplicaActor
from tests.shards.episodes.envs import build, kind_of
from tests.support import eventually


def opened(gym, count, **options):
    episodes = [gym.episode({"n": n}, **options) for n in range(count)]
    assert all(episode.reset().ok for episode in episodes)
    return episodes


def test_an_episode_goes_to_the_replica_with_the_fewest_of_any_holder(cluster):
    with build(cluster=cluster, replicas=3) as gym:
        episodes = opened(gym, 9)
        assert Counter(episode.replica for episode in episodes) == {0: 3, 1: 3, 2: 3}
        for episode in episodes:
            if episode.replica == 1:
                episode.close()
        with pickle.loads(pickle.dumps(gym)) as copy:
            assert [episode.replica for episode in opened(copy, 3)] == [1] * 3


def test_a_burst_is_spread_evenly(cluster):
    async def main(gym):
        episodes = [gym.episode({}) for _ in range(90)]
        return Counter(outcome.replica for outcome in await asyncio.gather(*(e.areset() for e in episodes)))

    with build(cluster=cluster, replicas=3) as gym:
        assert asyncio.run(main(gym)) == {0: 30, 1: 30, 2: 30}


def test_episodes_beyond_the_most_wait_their_turn(cluster):
    now_open, most = set(), []

    async def play(gym, n):
        async with gym.episode({"n": n}) as episode:
            now_open.add(n)
            most.append(len(now_open))
            await episode.areset()
            outcome = await episode.astep({"sleep": 1})
            now_open.remove(n)
        return outcome.value[0]

    async def main(*holders):
        return await asyncio.gather(*(play(holders[n % 2], n) for n in range(40)))

    with (
        build("AsyncCounter", cluster, 2, {"max_episodes": 3}) as gym,
        pickle.loads(pickle.dumps(gym)) as copy,
    ):
        assert asyncio.run(main(gym, copy)) == list(range(40))
    assert max(most) == 6


def test_the_wait_for_room_has_a_deadline(cluster):
    with build(cluster=cluster, keys={"max_episodes": 2}) as gym:
        episodes = opened(gym, 2)
        began = cluster.now
        with gym.episode({}, timeout=30) as late:
            assert cluster.now - began == pytest.approx(30, abs=1)
            failure = late.reset().failure
            assert failure.kind == "timeout" and "max_episodes" in failure.message
            assert kind_of(late.step(1)) == "crashed"
        episodes.pop().close()
        assert opened(gym, 1)


@pytest.mark.parametrize("action", [{"sleep": 1000}, "ignore cancel"])
def test_a_timeout_ends_its_own_episode_alone(cluster, action, tmp_path):
    with build("AsyncCounter", cluster, keys={"max_episodes": 2}, folder=tmp_path) as gym:
        hung, other = opened(gym, 2, timeout=5)
        outcome = hung.step(action)
        assert (kind_of(outcome), outcome.seconds) == ("timeout", pytest.approx(5, abs=0.2))
        assert [kind_of(hung.step(1)), kind_of(hung.reset())] == ["crashed"] * 2
        cluster.advance(2)
        assert (tmp_path / "closed-0").exists()
        assert other.step(1).value[0] == 2 and opened(gym, 1) and gym.status()[0].restarts == 0


@pytest.mark.parametrize("kind", ["Counter", "AsyncCounter"])
@pytest.mark.parametrize("fault", ["crash", "kill_worker", "kill_actor", "kill_node"])
def test_a_death_ends_that_replicas_episodes_and_no_others(cluster, kind, fault, tmp_path):
    with build(kind, cluster, 2, {"placement_strategy": "STRICT_SPREAD"}, folder=tmp_path) as gym:
        episodes = opened(gym, 4)
        lost = [episode for episode in episodes if episode.replica == 0]
        if fault == "crash":
            assert "SIGSEGV" in lost[0].step("crash").failure.message
        elif fault == "kill_node":
            cluster.kill_node(gym.status()[0].node_id)
        else:
            getattr(cluster, fault)("env", 0)
        for _ in range(2):  # Also once it has been restarted.
            assert [kind_of(e.step(1)) for e in episodes] == [
                "crashed" if e in lost else "ok" for e in episodes
            ]
            cluster.advance(120)
        assert not list(tmp_path.iterdir())
        assert [episode.replica for episode in opened(gym, 2)] == [0, 0]


def test_deaths_in_calls_cost_no_restart(cluster):
    with build(cluster=cluster, keys={"max_restarts": 1}) as gym:
        for _ in range(4):
            (episode,) = opened(gym, 1, timeout=1)
            assert kind_of(episode.step("crash")) == "crashed"


def test_a_shard_that_was_given_up_fails_episodes_at_once(cluster):
    with build(cluster=cluster, keys={"max_restarts": 0}) as gym:
        cluster.kill_worker("env")
        cluster.advance(5)
        outcome = gym.episode({}).reset()
        assert "Given up" in outcome.failure.message and outcome.queued_seconds < 1


@pytest.mark.parametrize("fault", ["refused", "wrong proof"])
def test_a_replica_out_of_reach_is_named(cluster, monkeypatch, fault):
    real = ReplicaActor.episode_endpoint

    async def elsewhere(actor):
        change = {"port": deaf.getsockname()[1]} if fault == "refused" else {"proof": bytes(32)}
        return dataclasses.replace(await real(actor), **change)

    monkeypatch.setattr(ReplicaActor, "episode_endpoint", elsewhere)
    with build(cluster=cluster, keys={"health_timeout": 1}) as gym, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = gym.episode({}).reset()
        assert ("port range" if fault == "refused" else "stranger") in outcome.failure.message
        assert kind_of(outcome) == "crashed" and outcome.queued_seconds < 60


def test_an_idle_episode_is_ended_but_not_a_busy_one(cluster, tmp_path):
    with build("AsyncCounter", cluster, keys={"episode_idle_timeout": 60}, folder=tmp_path) as gym:
        idle, busy = opened(gym, 2)
        assert busy.step({"sleep": 100}).ok and busy.step(1).ok
        assert (tmp_path / "closed-0").exists()
        failure = idle.step(1).failure
        assert failure.kind == "crashed" and "episode_idle_timeout" in failure.message


def test_a_cancelled_wait_ends_the_episode(cluster, tmp_path):
    async def main(episode):
        step = asyncio.ensure_future(episode.astep({"sleep": 10**6}))
        while not (tmp_path / "began-0").exists():
            await asyncio.sleep(0.001)
        step.cancel()
        await asyncio.wait([step])
        return await episode.astep(1)

    with build("AsyncCounter", cluster, folder=tmp_path) as gym:
        assert kind_of(asyncio.run(main(*opened(gym, 1, timeout=10**7)))) == "crashed"
        eventually((tmp_path / "closed-0").exists)


def test_closing_cancels_the_calls_under_way(cluster):
    async def main(episode):
        calls = [episode.astep({"sleep": 10**6}), episode.astep(1), episode.aclose()]
        return (await asyncio.gather(*calls))[:2]

    with build("AsyncCounter", cluster) as gym:
        assert list(map(kind_of, asyncio.run(main(*opened(gym, 1))))) == ["cancelled"] * 2


def test_an_episode_ends_with_its_object_its_holder_or_the_shards(cluster, tmp_path):
    with build(cluster=cluster, folder=tmp_path) as gym:
        copy = pickle.loads(pickle.dumps(gym))
        episodes = [holder.episode({"n": n}) for n, holder in enumerate([gym, copy, gym])]
        assert all(episodes[n].reset().ok for n in range(3))
        del episodes[2]
        gc.collect()
        eventually((tmp_path / "closed-2").exists)
        copy.shutdown()
        eventually((tmp_path / "closed-1").exists)
        assert [kind_of(episode.step(1)) for episode in episodes] == ["ok", "cancelled"]
    assert (tmp_path / "closed-0").exists() and kind_of(episodes[0].step(1)) == "cancelled"


def test_no_call_passes_that_overlaps_a_services_outage(cluster):
    down = []
    cluster.serve("http://sandbox/health", lambda now: (503 if down and down[0] < now < down[1] else 200, {}))
    services = {"services": [{"name": "sandbox", "url": "http://sandbox/health"}], "poll_interval_seconds": 1}
    with build("AsyncCounter", cluster, keys={"external_service_readiness": services}) as gym:
        struck, patient = opened(gym, 2)
        down += cluster.now + 5, cluster.now + 50
        failure = struck.step({"sleep": 10}).failure
        assert (failure.kind, failure.type_name, failure.result[1]) == ("crashed", "ServiceDown", 1.0)
        assert patient.step(1).ok and cluster.now > down[1]
