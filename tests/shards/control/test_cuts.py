"""Cut and slow links, lost hosts, and restarts as a rate, on the fake."""

import pickle

import pytest

import shardgym as sg
from shardgym.runtime import read_ahead
from shardgym.runtime.calls import MOST_BATCH_BYTES, MOST_TRANSFER_SECONDS
from shardgym.shards.actor.failure_streaks import fingerprints
from shardgym.shards.messages import Rows
from shardgym.shipping import dumps
from shardgym.testing import FakeCluster
from shardgym.testing.fake_actors import FakeActor
from tests.envs import by_index, config, kinds, numbered
from tests.shards.control.test_supervision import build, states

HOUR = 3600
TWO_PLACES = [{"CPU": 0}, {"CPU": 1}, {"CPU": 1}]


def free_cpus(cluster):
    return {node.id: node.free.cpus for node in cluster.loop_thread.run(cluster.nodes())}


def living(cluster):
    actors = cluster._world.actors.values()
    return [actor.node_id for actor in actors if actor.spec.label and actor.process.alive]


def test_one_death_a_day_never_ends_a_shard(cluster):
    with build(cluster, health_timeout=600) as gym:
        for _ in range(10):
            cluster.kill_worker("env")
            cluster.advance(24 * HOUR)
        assert states(gym) == [("ready", 10)] and kinds(gym.run_rollouts([{}])) == ["ok"]


@pytest.mark.parametrize(("window", "expected"), [(250, ("ready", 5)), (350, ("failed", 3))])
def test_only_restarts_within_the_window_count(cluster, window, expected):
    with build(cluster, restart_window=window) as gym:
        for _ in range(5):
            cluster.kill_worker("env")
            cluster.advance(100)
        assert states(gym) == [expected]


def test_starts_that_fail_in_a_row_count_however_slow_they_are(cluster):
    with build(cluster, restart_window=10) as gym:
        cluster.delay_start("env", 100)
        cluster.fail_start("env", OSError("no licence"))
        cluster.kill_worker("env")
        cluster.advance(1000)
        assert states(gym) == [("failed", 3)]


@pytest.mark.parametrize("value", [0, -1, "hourly", True])
def test_a_wrong_window_is_refused(cluster, value):
    with pytest.raises(sg.ShardConfigError, match="restart_window"):
        build(cluster, restart_window=value)


@pytest.mark.parametrize("by_a_copy", [False, True])
def test_short_cuts_cost_neither_a_restart_nor_a_row(cluster, by_a_copy):
    with build(cluster, max_restarts=0) as gym:
        node = gym.status()[0].node_id
        for number in range(4):
            cluster.after(5 + 31 * number, lambda: cluster.cut(node, 12))
        holder = pickle.loads(pickle.dumps(gym)) if by_a_copy else gym
        outcomes = by_index(holder.run_rollouts([{"n": n, "sleep": n} for n in range(130)]))
        assert [(out.ok, out.attempts) for out in outcomes] == [(True, 1)] * 130
        assert states(gym) == [("ready", 0)]


def test_a_replica_that_is_cut_off_says_so_and_gets_no_new_rows(cluster, caplog):
    with build(cluster, replicas=2) as gym:
        host = gym.status()[0].host
        cluster.cut(host, 15)
        cluster.advance(9)
        assert (gym.status()[0].phase, gym.status()[0].detail) == (
            "cut off",
            f"its host {host} does not answer",
        )
        began = cluster.now
        assert {out.replica for out in gym.run_rollouts(numbered(8))} == {1} and cluster.now < began + 1
        cluster.advance(10)
        assert {out.replica for out in gym.run_rollouts(numbered(8, sleep=1))} == {0, 1}
        assert caplog.text.count("does not answer") == 1


@pytest.mark.parametrize("fault", ["cut", "kill_node"])
def test_lost_hosts_are_charged_to_neither_the_replica_nor_its_row(fault):
    cluster = FakeCluster([{"CPU": 1}] * 8)
    nodes = []

    def strike(status):
        if status.state == "ready" and status.restarts == len(nodes) < 6:
            nodes.append(status.node_id)
            how = (lambda node: cluster.cut(node, 40)) if fault == "cut" else cluster.kill_node
            cluster.after(50, lambda: how(status.node_id))

    with sg.build_sharded_gym_actors(config(max_restarts=1), cluster=cluster, on_progress=strike) as gym:
        (outcome,) = gym.run_rollouts([{"sleep": 100}], retries=10)
        assert (outcome.ok, outcome.attempts, states(gym)) == (True, 7, [("ready", 6)])
    assert cluster.is_empty()


def test_a_long_cut_ends_its_rows_in_a_bounded_time_and_names_the_host(cluster):
    with build(cluster) as gym:
        host = gym.status()[0].host
        cluster.after(1, lambda: cluster.cut(host, 1000))
        (outcome,) = gym.run_rollouts([{"sleep": 5}])
        assert outcome.failure.kind == "crashed" and host in outcome.failure.message and cluster.now < 25
        assert kinds(gym.run_rollouts([{}])) == ["ok"]
        cluster.advance(100)


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_PACK", "STRICT_SPREAD"])
def test_a_replica_moves_back_to_a_node_that_has_healed(strategy):
    cluster = FakeCluster(TWO_PLACES)
    with build(cluster, placement_strategy=strategy) as gym:
        first = gym.status()[0].node_id
        cluster.cut(first, 30)
        cluster.advance(29)
        second = gym.status()[0].node_id
        assert sorted(living(cluster)) == ["node-1", "node-2"]
        cluster.advance(2)
        assert living(cluster) == [second] and free_cpus(cluster)[first] == 1
        cluster.kill_node(second)
        cluster.advance(10)
        assert (gym.status()[0].state, gym.status()[0].node_id) == ("ready", first)
    assert cluster.is_empty()


def test_with_nowhere_else_to_go_a_replica_returns_when_its_link_does():
    cluster = FakeCluster(TWO_PLACES[:2])
    with build(cluster, max_restarts=1) as gym:
        for _ in range(4):
            cluster.cut("node-1", 50)
            cluster.advance(60)
        assert states(gym) == [("ready", 4)] and living(cluster) == ["node-1"]
    assert cluster.is_empty()


def test_a_replica_that_is_given_up_frees_its_cpus_while_the_others_serve():
    cluster = FakeCluster([{"CPU": 3}])
    with build(cluster, replicas=3, max_restarts=0, placement_strategy="PACK") as gym:
        cluster.kill_worker("env", 1)
        cluster.advance(10)
        assert free_cpus(cluster) == {"node-0": 1} and kinds(gym.run_rollouts([{}])) == ["ok"]


def test_replicas_that_waited_for_room_together_can_still_be_freed_one_by_one():
    cluster = FakeCluster([{"CPU": 3}])
    cluster.occupy("node-0", cpus=1, seconds=20)
    with build(cluster, replicas=3, max_restarts=0, placement_strategy="PACK") as gym:
        cluster.kill_worker("env", 1)
        cluster.advance(10)
        assert free_cpus(cluster) == {"node-0": 1} and gym.status()[0].state == "ready"


@pytest.mark.parametrize("row", [{"do": "large", "n": 1}, {"blob": bytes(3_000_000)}], ids=["result", "row"])
def test_a_transfer_that_takes_longer_than_the_health_timeout_is_not_silence(cluster, row):
    with build(cluster, max_restarts=0) as gym:
        cluster.slow(gym.status()[0].node_id, 100_000)
        assert kinds(gym.run_rollouts([row] * 8)) == ["ok"] * 8 and cluster.now > 240
        assert states(gym) == [("ready", 0)]


def test_a_transfer_that_never_ends_does_not_hang(cluster):
    with build(cluster) as gym:
        cluster.slow(gym.status()[0].node_id, 2000)
        (outcome,) = gym.run_rollouts([{"do": "large", "n": 1}])
        assert "a transfer has not ended" in outcome.failure.message
        assert cluster.now < MOST_TRANSFER_SECONDS + 30


def test_no_call_carries_more_than_one_batch_of_bytes(cluster, monkeypatch):
    sizes, call = [], FakeActor.call

    async def weighed(self, method, args):
        answer = await call(self, method, args)
        sizes.extend([len(dumps(args)), len(dumps(answer))])
        return answer

    monkeypatch.setattr(FakeActor, "call", weighed)
    with build(cluster) as gym:
        cluster.slow(gym.status()[0].node_id, 10**7)
        rows = [{"do": "echo", "blob": bytes([n]) * 3_000_000, "sleep": 20 - n} for n in range(20)]
        assert [out.value for out in by_index(gym.run_rollouts(rows))] == rows
        futures = [gym.submit({"do": "large", "n": 1, "blob": bytes(3_000_000)}, repeats=12)]
        assert kinds(futures[0].result().outcomes) == ["ok"] * 12
    assert MOST_BATCH_BYTES / 2 < max(sizes) < MOST_BATCH_BYTES + 10_000


def test_results_that_wait_for_a_call_outlive_their_worker(cluster):
    with build(cluster) as gym:
        node = gym.status()[0].node_id
        cluster.after(0.5, lambda: cluster.cut(node, 2))
        cluster.after(1.5, lambda: cluster.kill_worker("env"))
        assert kinds(gym.run_rollouts(numbered(12, do="large", sleep=1))) == ["ok"] * 12


def test_results_for_a_reader_that_is_behind_stay_in_the_replica_and_hold_up_no_other(cluster, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_HELD_BYTES", 0)  # That leaves the 32 MiB for one replica.
    with build(cluster) as gym:
        stream = gym.run_rollouts([{"sleep": 1}, *numbered(60, do="large", sleep=2)])
        next(stream)
        cluster.advance(5)
        assert gym.status()[0].in_flight > 35
        assert kinds(gym.run_rollouts([{"do": "large", "n": 1}])) == ["ok"] and cluster.now < 8
        assert sorted(out.value["blob"][0] for out in stream) == list(range(60))


def test_results_that_stay_in_the_replica_keep_no_other_row_from_its_slot(cluster, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_HELD_BYTES", 0)
    with build(cluster, max_in_flight=20) as gym:
        stream = gym.run_rollouts([{"sleep": 1}, *numbered(60, do="large", sleep=2)])
        next(stream)
        cluster.advance(10)
        group = gym.submit({}, repeats=20, deadline=5).result()
        assert kinds(group.outcomes) == ["ok"] * 20 and len(list(stream)) == 60


def test_a_holder_that_is_receiving_is_not_taken_for_absent(cluster):
    with build(cluster, max_in_flight=4) as gym:
        cluster.slow(gym.status()[0].node_id, 50_000)
        theirs = pickle.loads(pickle.dumps(gym)).run_rollouts(
            [{}, {"do": "large", "n": 1, "sleep": 2}, *[{"sleep": 90}] * 2]
        )
        next(theirs)
        assert kinds(gym.run_rollouts(numbered(4, sleep=100))) == ["ok"] * 4
        assert [out.ok for out in theirs] == [True] * 3


def test_finished_results_cross_a_slow_link_after_their_worker_has_died(cluster):
    with build(cluster) as gym:
        cluster.slow(gym.status()[0].node_id, 2_000_000)
        cluster.after(5, lambda: cluster.kill_worker("env"))
        assert kinds(gym.run_rollouts(numbered(16, do="large", sleep=1))) == ["ok"] * 16


def test_a_host_that_is_lost_during_a_restart_is_not_charged_either():
    cluster = FakeCluster([{"CPU": 1}] * 6)
    with build(cluster, max_restarts=1) as gym:
        cluster.delay_start("env", 300)
        for _ in range(4):
            cluster.kill_node(gym.status()[0].node_id)
            cluster.advance(100)
        cluster.advance(300)
        assert states(gym) == [("ready", 4)]


@pytest.mark.parametrize("seconds", [20 + n / 2 for n in range(16)])
def test_strictly_packed_replicas_stay_together_whenever_a_cut_ends(seconds):
    cluster = FakeCluster([{"CPU": 3}] * 3)
    with build(cluster, replicas=3, placement_strategy="STRICT_PACK") as gym:
        cluster.cut(gym.status()[0].node_id, seconds)
        cluster.advance(100)
        assert len({(status.state, status.node_id) for status in gym.status()}) == 1
        assert gym.status()[0].state == "ready" and sum(free_cpus(cluster).values()) == 6


@pytest.mark.parametrize("after", [0, 0.6, 1.3, 2.4])
def test_a_cut_of_just_under_twice_the_health_timeout_is_ridden_out(cluster, after):
    with build(cluster, max_restarts=0) as gym:
        node = gym.status()[0].node_id
        cluster.after(after, lambda: cluster.cut(node, 19.9))
        assert kinds(gym.run_rollouts([{"sleep": 30}])) == ["ok"]


def test_large_rows_that_differ_anywhere_are_told_apart():
    one, other = (bytes(200_000) + middle + bytes(200_000) for middle in (b"a", b"b"))
    first, second, third = fingerprints(Rows(payloads=[one, other, memoryview(one)]))
    assert first == third != second
