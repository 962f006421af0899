"""`scale`, `restart` and `max_replicas`, on the fake."""

import asyncio
import pickle
from collections import Counter
from itertools import pairwise

import pytest

import shardgym as sg
from shardgym.placement.replicas import added_layout, lay_out
from shardgym.shards.control.borrower import Borrower
from shardgym.shards.control.orders import Scale
from shardgym.testing import FakeCluster
from tests.envs import config, kinds, numbered, shard
from tests.shards.control.scaling import build, counts, free_cpus, outcomes_of, states, submit
from tests.shards.episodes.envs import build as build_episodes


def test_any_holder_scales_and_every_holder_follows(cluster, hold):
    cluster.delay_start("env", 200)
    with build(cluster) as gym:
        holder, early, free = hold(gym), pickle.dumps(gym), free_cpus(cluster)
        holder.scale("env", 4)
        assert states(holder) == [(n, "ready", 0) for n in range(4)]
        assert free_cpus(cluster) == free - 3
        late = pickle.dumps(gym)
        for each in (gym, holder, pickle.loads(early)):
            assert {out.replica for out in each.run_rollouts(numbered(8, sleep=1))} == {0, 1, 2, 3}
        holder.scale("env", 1)
        assert states(holder) == [(0, "ready", 0)] and free_cpus(cluster) == free
        for each in (gym, holder, pickle.loads(late)):
            assert {out.replica for out in each.run_rollouts(numbered(8, sleep=1))} == {0}
            assert len(each.status()) == 1
        holder.scale("env", 2)
        assert {out.replica for out in holder.run_rollouts(numbered(8, sleep=1))} == {0, 1}


@pytest.mark.parametrize("change", [lambda gym: gym.scale("env", 1), lambda gym: gym.restart("env")])
def test_no_holders_row_is_lost_or_run_twice(cluster, hold, change):
    began = Counter()

    async def run(row):
        began[row["who"], row["n"]] += 1
        await asyncio.sleep(7 + row["n"] % 5)
        return 1.0

    cluster.host("env", run=run)
    with build(cluster, 3, max_restarts=0) as gym, pickle.loads(pickle.dumps(gym)) as copy:
        futures = submit(gym, 40, who="owner") + submit(copy, 40, who="copy")
        cluster.advance(3)
        change(hold(gym))
        assert not all(future.done() for future in futures)
        assert {(out.ok, out.attempts) for out in outcomes_of(futures)} == {(True, 1)}
        assert list(began.values()) == [1] * 80


def test_rows_that_a_late_holder_sends_to_a_drained_replica_go_elsewhere(cluster, monkeypatch):
    with build(cluster, 2) as gym, pickle.loads(pickle.dumps(gym)) as copy:
        copy.status()

        def late(self, version, records):
            self._seen = version
            cluster.after(10, lambda: [self._table.update(record) for record in records])

        monkeypatch.setattr(Borrower, "_take", late)
        gym.scale("env", 1)
        assert kinds(copy.run_rollouts(numbered(8, sleep=1))) == ["ok"] * 8


def test_a_reader_that_is_behind_can_shrink_from_inside_its_loop(cluster):
    with build(cluster, 2, max_in_flight=64) as gym:
        outcomes = []
        for outcome in gym.run_rollouts(numbered(120, do="large", sleep=1)):
            if not outcomes:
                cluster.advance(5)
                gym.scale("env", 1, timeout=60)
            outcomes.append(outcome.ok)
        assert outcomes == [True] * 120


def test_restart_takes_one_at_a_time_and_is_not_charged(cluster):
    cluster.delay_start("env", 30)
    down = []
    with build(cluster, 3, max_restarts=0) as gym:
        gym._dispatcher.table.listeners.append(
            lambda _: down.append(sum(s.state != "ready" or s.is_draining for s in gym.status()))
        )
        gym.restart("env")
        gym.restart("env", replica=1)
        assert states(gym) == [(0, "ready", 1), (1, "ready", 2), (2, "ready", 1)] and max(down) == 1


def test_rows_outwait_the_restart_of_the_only_replica(cluster):
    with build(cluster, max_in_flight=1) as gym:
        slow, quick = gym.submit({"sleep": 500}), gym.submit({}, timeout=1)
        cluster.advance(1)
        gym.restart("env")
        assert all(out.ok for out in outcomes_of([slow, quick]))


@pytest.mark.parametrize("revive", [lambda gym: gym.restart("env"), lambda gym: gym.scale("env", 1)])
def test_a_replica_that_was_given_up_is_revived(cluster, hold, revive):
    with build(cluster, max_restarts=0) as gym:
        holder = hold(gym)
        cluster.kill_actor("env")
        cluster.advance(30)
        assert kinds(holder.run_rollouts([{}])) == ["crashed"]
        revive(holder)
        assert states(holder) == [(0, "ready", 1)] and kinds(holder.run_rollouts([{}])) == ["ok"]


def test_shrinking_drops_those_that_are_down_first(cluster):
    with build(cluster, 3, max_restarts=1) as gym:
        free = free_cpus(cluster)
        cluster.delay_start("env", 1000)
        cluster.kill_actor("env", 0)
        cluster.advance(10)
        gym.scale("env", 2)
        assert states(gym) == [(1, "ready", 0), (2, "ready", 0)] and free_cpus(cluster) == free + 1
        assert cluster.now < 100


def test_a_restart_that_fails_stops_there(cluster, hold):
    with build(cluster, 3) as gym:
        cluster.fail_start("env", ImportError("sympy"))
        with pytest.raises(sg.ShardSetupError, match=r"(?s)env/0 was not restarted.*sympy"):
            hold(gym).restart("env")
        assert states(gym)[1:] == [(1, "ready", 0), (2, "ready", 0)]
        assert kinds(gym.run_rollouts(numbered(4))) == ["ok"] * 4


def test_a_new_replica_that_fails_leaves_nothing_and_the_others_stay(cluster):
    with build(cluster) as gym:
        free = free_cpus(cluster)
        cluster.fail_start("env", ImportError("sympy"), times=1)
        with pytest.raises(sg.ShardSetupError, match=r"(?s)goes on with 2 replicas, not 3.*sympy"):
            gym.scale("env", 3)
        assert counts(gym) == {"env": 2} == Counter(s.shard for s in gym.status())
        assert free_cpus(cluster) == free - 1
        gym.scale("env", 3)
        assert states(gym) == [(n, "ready", 0) for n in range(3)]


@pytest.mark.parametrize(("strategy", "count"), [("PACK", 81), ("STRICT_SPREAD", 6), ("STRICT_PACK", 17)])
def test_what_can_never_fit_is_refused_at_once_and_one_fewer_fits(cluster, strategy, count):
    with build(cluster, placement_strategy=strategy) as gym:
        with pytest.raises(sg.ShardSetupError, match=f"cannot have {count} replicas, and goes on serving"):
            gym.scale("env", count)
        assert cluster.now < 10 and counts(gym) == {"env": 1}
        gym.scale("env", count - 1)
        assert len({each.node_id for each in gym.status()}) == (1 if strategy == "STRICT_PACK" else 5)


def test_on_a_busy_cluster_it_takes_what_there_is_and_goes_on_serving():
    cluster = FakeCluster([{"CPU": 8}])
    cluster.occupy("node-0", cpus=5)
    with build(cluster, placement_timeout=60) as gym:
        futures = submit(gym, 10, sleep=5)
        with pytest.raises(sg.ShardSetupError, match=r"(?s)3 replicas, not 6.*placement_timeout"):
            gym.scale("env", 6)
        assert 60 <= cluster.now < 75 and all(future.done() for future in futures)
        assert len(gym.status()) == len(cluster._world.scheduler.groups) == 3
    assert cluster.is_empty()


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_SPREAD"])
def test_an_autoscaler_sees_every_missing_bundle(strategy):
    cluster, seen = FakeCluster([{"CPU": 1}], autoscaling=True), []

    def add_nodes():
        seen.append(len(cluster._world.scheduler.groups))
        for _ in range(3):
            cluster.add_node({"CPU": 2})

    with build(cluster, placement_strategy=strategy) as gym:
        cluster.after(100, add_nodes)
        gym.scale("env", 4)
        assert seen == [4] and counts(gym) == {"env": 4}
        assert strategy == "PACK" or len({each.node_id for each in gym.status()}) == 4
    assert cluster.is_empty()


def test_a_wait_for_more_nodes_says_why_those_there_are_will_not_do():
    cluster = FakeCluster([{"CPU": 8}], autoscaling=True)
    with (
        build(cluster, placement_strategy="STRICT_SPREAD") as gym,
        pytest.raises(sg.ShardSetupError, match="For env/1, placement_strategy.* rules out 1 of 1 nodes"),
    ):
        gym.scale("env", 2)


def test_growing_leaves_a_cpu_to_servers_that_submit_ray_tasks():
    cluster = FakeCluster([{"CPU": 4}])
    with build(cluster, placement_timeout=20) as gym:
        gym._supervisor._bundles.room.leaves_a_cpu = True
        with pytest.raises(sg.ShardSetupError, match=r"(?s)3 replicas, not 4.*last free CPU"):
            gym.scale("env", 4)


def test_a_drain_that_takes_too_long_is_called_off(cluster):
    with build(cluster, 2) as gym:
        futures = submit(gym, 4, sleep=100)
        cluster.advance(1)
        with pytest.raises(
            sg.ShardSetupError, match=r"env/1.*After 10 s it still has rows, so it serves again"
        ):
            gym.scale("env", 1, timeout=10)
        assert all(out.ok for out in outcomes_of(futures))
        assert {out.replica for out in gym.run_rollouts(numbered(4, sleep=1))} == {0, 1}


def test_a_crash_in_the_midst_of_a_drain_is_no_success(cluster):
    with build(cluster, 2) as gym:
        futures = submit(gym, 4, sleep=100)
        cluster.after(5, lambda: cluster.kill_actor("env", 1))
        gym.scale("env", 1)
        assert sorted(out.ok for out in outcomes_of(futures)) == [False, False, True, True]


def test_a_holder_that_has_died_does_not_hold_up_a_drain(cluster):
    with build(cluster, 2) as gym, pickle.loads(pickle.dumps(gym)) as copy:
        submit(copy, 4, sleep=5)
        cluster.advance(1)
        for connection in copy._dispatcher._queues["env"]._connections:
            cluster.loop_thread.call(connection._tasks.cancel)
        gym.scale("env", 1)
        assert cluster.now < 60


def test_shutdown_ends_the_wait_of_a_scale(cluster, hold):
    with build(cluster) as gym:
        holder = hold(gym)
        cluster.delay_start("env", 1000)
        cluster.after(50, lambda: asyncio.create_task(gym._stop()))
        with pytest.raises(sg.ClosedError):
            holder.scale("env", 3)


def test_a_new_replica_follows_a_pause(cluster):
    with build(cluster) as gym, gym.paused():
        gym.scale("env", 2)
        futures = submit(gym, 4)
        cluster.advance(20)
        assert not any(future.done() for future in futures)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda gym: gym.scale("evn", 2), "no shard 'evn'.*'env'"),
        (lambda gym: gym.scale(["env"], 2), "no shard"),
        (lambda gym: gym.scale("env", 0), "1 or more"),
        (lambda gym: gym.scale("env", 2.5), "whole number"),
        (lambda gym: gym.scale("env", True), "whole number"),
        (lambda gym: gym.scale("env", 10**9), "at most"),
        (lambda gym: gym.scale("env", 2, timeout=-1), "timeout must be"),
        (lambda gym: gym.restart("env", 3), "no replica 3. It has 0"),
        (lambda gym: gym.restart("env", "0"), "replica's number"),
    ],
)
def test_bad_arguments(cluster, hold, call, words):
    with build(cluster) as gym, pytest.raises(sg.ShardConfigError, match=words):
        call(hold(gym))


def test_max_replicas_below_replicas_is_refused():
    with pytest.raises(sg.ShardConfigError, match=r"max_replicas: 2 is below replicas \(3\)"):
        sg.parse_shard_plan(config(shard(replicas=3, max_replicas=2)))


def test_an_open_episode_holds_the_drain_and_new_ones_go_elsewhere(cluster):
    with build_episodes("AsyncCounter", cluster, 2) as gym:
        episodes = [gym.episode({"n": 5}) for _ in range(2)]
        assert [episode.reset().replica for episode in episodes] == [0, 1]
        order = gym._order(Scale("env", 1, None))
        shrinking = asyncio.run_coroutine_threadsafe(order, cluster.loop_thread.loop)
        cluster.advance(20)
        assert (gym.status()[1].phase, gym.status()[1].detail) == ("draining", "it still has episodes")
        with gym.episode({}) as one, gym.episode({}) as other:
            assert one.reset().replica == other.reset().replica == 0
        assert episodes[1].step(2).value[0] == 7
        episodes[1].close()
        cluster.advance(5)
        assert shrinking.done() and episodes[0].step(1).value[0] == 6 and len(gym.status()) == 1


def test_a_leaver_stays_if_the_one_to_be_kept_is_given_up(cluster):
    with build(cluster, 2, max_restarts=0) as gym:
        submit(gym, 4, sleep=100)
        cluster.after(5, lambda: cluster.kill_actor("env", 0))
        cluster.advance(1)
        gym.scale("env", 1)
        assert states(gym) == [(0, "failed", 0), (1, "ready", 0)] and kinds(gym.run_rollouts([{}])) == ["ok"]


def test_growing_is_no_success_if_an_old_replica_is_given_up_meanwhile(cluster):
    with build(cluster, max_restarts=0) as gym:
        cluster.delay_start("env", 30)
        cluster.after(5, lambda: cluster.kill_actor("env", 0))
        with pytest.raises(sg.ShardSetupError, match=r"(?s)1 replicas, not 2.*env/0"):
            gym.scale("env", 2)


def test_shrinking_spares_the_healthy_one_and_not_the_one_that_is_cut_off(cluster):
    with build(cluster, 2, placement_strategy="STRICT_SPREAD") as gym:
        cluster.cut(gym.status()[0].node_id, 55)
        while gym.status()[0].phase == "serving":
            cluster.advance(1)
        gym.scale("env", 1)
        assert states(gym) == [(1, "ready", 0)]
        cluster.advance(60)


def test_a_drain_outwaits_the_rows_of_many_holders_that_take_turns(cluster):
    with build(cluster, max_in_flight=1, rollout_timeout=60) as gym:
        copies = [pickle.loads(pickle.dumps(gym)) for _ in range(8)]
        futures = [copy.submit({"sleep": 50}) for copy in copies]
        cluster.advance(1)
        gym.restart("env")
        assert all(out.ok for out in outcomes_of(futures))


def test_each_added_python_replica_counts_its_ports_from_a_place_of_its_own():
    first = lay_out(sg.parse_shard_plan(config(shard(replicas=2))))
    slices = [each.ports for each in (*first, *(added_layout(first, n) for n in range(2, 16)))]
    lows = sorted(each.start for each in slices)
    assert min(high - low for low, high in pairwise(lows)) == 62 and max(each.stop for each in slices) == 6000


def test_shrinking_spares_the_replica_whose_episode_has_only_just_opened(cluster):
    with build_episodes("AsyncCounter", cluster, 2) as gym, gym.episode({}) as one, gym.episode({}) as other:
        assert [one.reset().replica, other.reset().replica] == [0, 1]
        one.close()
        gym.scale("env", 1, timeout=5)
        assert states(gym) == [(1, "ready", 0)] and other.step(1).ok
