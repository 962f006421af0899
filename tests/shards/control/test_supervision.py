import asyncio
import logging
import pickle
import signal
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardgym as sg
from shardgym.testing import FakeCluster
from tests.envs import by_index, config, kinds, numbered, shard


def build(cluster, replicas=1, kind="AsyncEnv", options=None, **keys):
    return sg.build_sharded_gym_actors(
        config(shard(kind=kind, replicas=replicas, options=options), **keys), cluster=cluster
    )


def states(gym):
    return [(status.state, status.restarts) for status in gym.status()]


@pytest.mark.parametrize(
    ("fault", "named"),
    [("kill_actor", "actor"), ("kill_worker", "SIGKILL"), ("freeze_actor", "not answered")],
)
def test_a_dead_replicas_rows_crash_with_the_dead_part_named_and_it_returns(cluster, fault, named):
    with build(cluster, replicas=2) as gym:
        cluster.after(5, lambda: getattr(cluster, fault)("env", 0))
        outcomes = by_index(gym.run_rollouts(numbered(4, sleep=60)))
        assert kinds(outcomes) == ["crashed", "ok", "crashed", "ok"]
        assert named in outcomes[0].failure.message
        assert states(gym) == [("ready", 1), ("ready", 0)]


def test_a_lost_node_is_left_before_ray_declares_it_dead(cluster):
    with build(cluster, replicas=2) as gym:
        lost, kept = (status.node_id for status in gym.status())
        cluster.kill_node(lost)
        cluster.advance(5)
        assert lost in cluster.node_ids
        assert states(gym) == [("ready", 1), ("ready", 0)]
        assert gym.status()[0].node_id not in (lost, kept)


def test_a_strictly_packed_job_moves_together(cluster):
    with build(cluster, replicas=3, placement_strategy="STRICT_PACK") as gym:
        cluster.kill_node(gym.status()[0].node_id)
        cluster.advance(10)
        assert states(gym) == [("ready", 1)] * 3
        assert len({status.node_id for status in gym.status()}) == 1


def test_rows_wait_for_a_restart_and_that_wait_is_not_their_deadline(cluster):
    cluster.delay_start("env", 100)
    with build(cluster) as gym:
        cluster.kill_actor("env")
        cluster.advance(1)
        assert kinds(gym.run_rollouts(numbered(3, sleep=1), timeout=2)) == ["ok"] * 3


def test_with_no_node_to_return_to_the_wait_is_bounded_and_a_new_node_is_used():
    cluster = FakeCluster([{"CPU": 0}, {"CPU": 1}])
    with build(cluster) as gym:
        cluster.kill_node("node-1")
        cluster.advance(3)
        (outcome,) = gym.run_rollouts([{}], timeout=30)
        assert outcome.failure.kind == "crashed" and "came back" in outcome.failure.message
        assert cluster.now < 40
        cluster.after(200, lambda: cluster.add_node({"CPU": 1}))
        assert kinds(gym.run_rollouts([{}])) == ["ok"]
    assert cluster.is_empty()


def test_restarts_back_off_and_then_rows_fail_at_once(cluster, caplog):
    with build(cluster, max_restarts=4) as gym, caplog.at_level(logging.INFO, "shardgym"):
        cluster.fail_start("env", OSError("disk full"))
        cluster.kill_actor("env")
        cluster.advance(1)
        assert kinds(gym.run_rollouts(numbered(2))) == ["crashed"] * 2
        assert 1 + 2 + 4 < cluster.now < 15
        assert states(gym) == [("failed", 4)]
        before = cluster.now
        (outcome,) = gym.run_rollouts([{}], retries=5)
        assert cluster.now == before
        assert "max_restarts (4)" in outcome.failure.message and "disk full" in outcome.failure.message
        changes = [
            record.getMessage().split(": ")[1] for record in caplog.records if "->" in record.getMessage()
        ]
        assert changes == ["ready -> restarting", "restarting -> failed"]


def test_max_restarts_zero_means_none(cluster):
    with build(cluster, max_restarts=0) as gym:
        assert kinds(gym.run_rollouts([{"do": "crash"}], retries=2)) == ["crashed"]
        assert states(gym) == [("failed", 0)]


def test_a_failing_check_restarts_the_replica(cluster, tmp_path):
    with build(cluster, options={"folder": str(tmp_path)}) as gym:
        (tmp_path / "sick").touch()
        (outcome,) = gym.run_rollouts([{"sleep": 100}])
        assert "check() failed: OSError: the sandbox is gone" in outcome.failure.message
        cluster.advance(5)
        assert states(gym) == [("ready", 1)]


def test_a_group_is_retried_whole_and_reported_once(cluster):
    with build(cluster) as gym:
        cluster.after(5, lambda: cluster.kill_actor("env"))
        rows = [{"n": 0, "sleep": 1}, {"n": 1, "sleep": 10}, {"n": 2, "sleep": 1}, {"n": 3, "do": "raise"}]
        outcomes = by_index(gym.run_rollouts(rows, group_size=2, retries=1))
        assert kinds(outcomes) == ["ok", "ok", "ok", "error"]
        assert [out.attempts for out in outcomes] == [2, 2, 1, 1]


def test_rows_that_had_not_begun_go_elsewhere_without_a_retry(cluster):
    with build(cluster, kind="SyncEnv") as gym:
        rows = numbered(200)
        rows[150]["do"] = "crash"
        assert kinds(gym.run_rollouts(rows)) == ["ok"] * 150 + ["crashed"] + ["ok"] * 49


@pytest.mark.parametrize("kind", ["SyncEnv", "AsyncEnv"])
@pytest.mark.parametrize("code", [-signal.SIGSEGV, -signal.SIGKILL])
def test_rows_that_keep_killing_replicas_fail_without_using_up_the_restarts(cluster, kind, code):
    with build(cluster, kind=kind, max_restarts=1) as gym:
        for _ in range(3):
            rows = numbered(40, sleep=0 if kind == "SyncEnv" else 5)
            rows[20] = {"do": "crash", "code": code}
            outcomes = by_index(gym.run_rollouts(rows, retries=50))
            assert kinds(outcomes) == ["ok"] * 20 + ["crashed"] + ["ok"] * 19
            assert outcomes[20].attempts <= 3 and "is not retried" in outcomes[20].failure.message


def test_a_killer_among_many_is_found_even_if_the_replica_cannot_say_which(cluster):
    async def run(row):
        await asyncio.sleep(1 if row["n"] == 77 else 5)
        if row["n"] == 77:
            cluster.kill_actor("env")
        return row["n"]

    cluster.host("env", run=run)
    with build(cluster, max_restarts=1) as gym:
        assert kinds(gym.run_rollouts(numbered(200), retries=10)) == ["ok"] * 77 + ["crashed"] + ["ok"] * 122
        cluster.advance(5)
        assert gym.status()[0].state == "ready"


def test_a_fault_that_strikes_while_suspects_are_tried_alone_fails_none_of_them(cluster):
    with build(cluster, max_restarts=5) as gym:
        for seconds in (5, 25, 45):
            cluster.after(seconds, lambda: cluster.kill_actor("env"))
        outcomes = list(gym.run_rollouts(numbered(4, sleep=60), retries=8))
        assert kinds(outcomes) == ["ok"] * 4
        assert sorted(out.attempts for out in outcomes) == [3, 3, 3, 4]


@pytest.mark.parametrize(
    ("quiet_seconds", "kills", "kind", "attempts"),
    [(0, 4, "ok", 5), (0, 9, "crashed", 6), (4000, 4, "crashed", 3)],
)
def test_a_row_is_not_soon_called_a_killer_while_replicas_die_without_it(
    cluster, quiet_seconds, kills, kind, attempts
):
    with build(cluster, max_restarts=5) as gym:
        cluster.after(5, lambda: cluster.kill_actor("env"))
        assert kinds(gym.run_rollouts(numbered(4, sleep=10), group_size=2, retries=1)) == ["ok"] * 4
        cluster.advance(quiet_seconds)
        for number in range(kills):
            cluster.after(5 + 20 * number, lambda: cluster.kill_actor("env"))
        (out,) = gym.run_rollouts([{"sleep": 60}], retries=8)
        assert (kinds([out]), out.attempts) == ([kind], attempts)


def host_killers(cluster):
    async def run(row):
        await asyncio.sleep(row.get("sleep", 1))
        if row.get("kills"):
            cluster.kill_actor("env")

    cluster.host("env", run=run)


def test_many_killers_after_a_stray_death_do_not_end_the_shard(cluster):
    host_killers(cluster)
    with build(cluster) as gym:
        for _ in range(2):
            cluster.after(5, lambda: cluster.kill_actor("env"))
            assert kinds(gym.run_rollouts(numbered(4, sleep=10), retries=8)) == ["ok"] * 4
        (out,) = gym.run_rollouts([{"kills": True}], retries=2)
        assert "the only suspect in 3 deaths" in out.failure.message
        assert kinds(gym.run_rollouts([{"kills": True}] * 48, retries=8)) == ["crashed"] * 48
        assert kinds(gym.run_rollouts([{}])) == ["ok"]


def test_a_suspect_that_is_cut_short_shows_no_stray_death(cluster):
    host_killers(cluster)
    with build(cluster) as gym:
        cluster.after(5, lambda: cluster.kill_actor("env"))
        assert kinds(gym.run_rollouts([{"sleep": 100}], retries=8, timeout=50)) == ["timeout"]
        assert next(gym.run_rollouts([{"kills": True}], retries=8)).attempts == 3


def test_several_killers_do_not_excuse_each_other(cluster):
    host_killers(cluster)
    with build(cluster, max_restarts=1) as gym:
        outcomes = by_index(gym.run_rollouts([{"sleep": 5}, {"kills": True}] * 3, retries=10))
        assert [(out.ok, out.attempts) for out in outcomes] == [(True, 3), (False, 4)] * 3


def test_a_shard_that_every_row_kills_gives_up(cluster):
    with build(cluster, kind="SyncEnv") as gym:
        assert set(kinds(gym.run_rollouts(numbered(500, do="crash")))) == {"crashed"}
        assert states(gym) == [("failed", 130)]


def test_many_samples_of_one_deadly_prompt_do_not_end_the_shard(cluster):
    with build(cluster, kind="SyncEnv") as gym:
        outcomes = gym.run_rollouts([{"do": "crash"}] * 64 + [{}], retries=1)
        assert kinds(outcomes) == ["crashed"] * 64 + ["ok"]


@pytest.mark.parametrize("groups", [1, 8, 9])
def test_one_death_costs_a_step_no_more_than_the_work_that_was_lost(cluster, groups):
    with build(cluster) as gym:
        cluster.after(5, lambda: cluster.kill_actor("env"))
        outcomes = gym.run_rollouts(numbered(16 * groups, sleep=600), group_size=16, retries=1)
        assert set(kinds(outcomes)) == {"ok"} and cluster.now < 620


def test_one_shards_outage_does_not_hold_up_anothers_rows(cluster):
    with sg.build_sharded_gym_actors(config(shard("a"), shard("b"), max_in_flight=2), cluster=cluster) as gym:
        cluster.delay_start("a", 500)
        cluster.kill_actor("a")
        cluster.advance(1)
        outcomes = gym.run_rollouts([{"task_source": name, "sleep": 1} for name in "ab" * 50])
        assert [out.shard for out in outcomes] == ["b"] * 50 + ["a"] * 50


def test_slow_clean_up_after_a_cancel_does_not_cost_the_neighbours_their_rows(cluster):
    async def run(row):
        try:
            await asyncio.sleep(row["sleep"])
        finally:
            await asyncio.sleep(row.get("clean_up", 0))

    cluster.host("env", run=run)
    with build(cluster) as gym:
        for _ in gym.run_rollouts([{"sleep": 1}, {"sleep": 50, "clean_up": 100}], timeout=200):
            break
        assert kinds(gym.run_rollouts([{"sleep": 300}])) == ["ok"] and states(gym) == [("ready", 0)]


def test_the_rows_of_a_copy_that_has_died_give_up_their_slots(cluster):
    with build(cluster, max_in_flight=2) as gym:
        copy = pickle.loads(pickle.dumps(gym))
        theirs = copy.run_rollouts([{}] + [{"sleep": 3000}] * 2)
        next(theirs)
        cluster.advance(1)
        [connection] = copy._dispatcher._queues["env"]._connections
        gym._loop_thread.post(connection._collector.cancel)
        assert kinds(gym.run_rollouts([{}])) == ["ok"] and 30 < cluster.now < 40
        theirs.close()


def test_a_node_that_was_only_slow_is_used_again():
    cluster = FakeCluster([{"CPU": 0}, {"CPU": 2}, {"CPU": 2}])
    with build(cluster) as gym:
        first = gym.status()[0].node_id
        cluster.delay_runtime_env("env", 20)
        cluster.freeze_actor("env")
        cluster.after(11, lambda: cluster.delay_runtime_env("env", 0))
        cluster.advance(400)
        assert gym.status()[0].node_id != first
        cluster.kill_node(gym.status()[0].node_id)
        cluster.advance(30)
        assert (gym.status()[0].state, gym.status()[0].node_id) == ("ready", first)


@pytest.mark.parametrize("error", [TypeError, SystemExit])
def test_a_progress_callback_that_raises_harms_nothing(cluster, error):
    def on_progress(status):
        raise error

    with sg.build_sharded_gym_actors(config(), cluster=cluster, on_progress=on_progress) as gym:
        cluster.kill_actor("env")
        assert kinds(gym.run_rollouts([{}], retries=1)) == ["ok"]
        gym._loop_thread.post(sys.exit)


def test_a_copy_follows_restarts_and_only_the_owner_shuts_down(cluster):
    with build(cluster, max_restarts=2) as gym:
        frozen = pickle.dumps(gym)
        cluster.kill_actor("env")
        cluster.advance(5)
        with pickle.loads(frozen) as copy:
            assert kinds(copy.run_rollouts([{}])) == ["ok"]
            for _ in range(3):
                assert kinds(copy.run_rollouts([{"do": "crash", "code": -9}, {}], retries=9)) == [
                    "crashed",
                    "ok",
                ]
        assert kinds(gym.run_rollouts([{}])) == ["ok"]
        stream = pickle.loads(frozen).run_rollouts([{}, {"sleep": 1000}])
        next(stream)
    assert next(stream).failure.kind == "cancelled"


def test_the_limit_on_rows_in_flight_holds_across_copies(cluster):
    with build(cluster, max_in_flight=4) as gym:
        copy = pickle.loads(pickle.dumps(gym))
        theirs = copy.run_rollouts([{}] + [{"sleep": 20}] * 4)
        next(theirs)
        assert (
            max(out.value["crowd"] for out in gym.run_rollouts(numbered(8, do="crowd", sleep=1), timeout=2))
            <= 4
        )


FAULTS = st.tuples(
    st.floats(0, 60),
    st.sampled_from(["kill_actor", "kill_worker", "freeze_actor", "kill_node"]),
    st.integers(0, 2),
)


@settings(max_examples=30)
@given(
    st.lists(FAULTS, max_size=8),
    st.integers(1, 4),
    st.sampled_from([0, 1, 20]),
    st.sampled_from(["STRICT_SPREAD", "PACK"]),
)
def test_under_any_schedule_of_faults_each_row_has_one_true_outcome(faults, group_size, retries, strategy):
    cluster = FakeCluster([{"CPU": 4}] * 12)
    rows = [{"n": n, "sleep": 1 + n % 7} for n in range(150)]
    with build(cluster, replicas=3, max_restarts=20, max_in_flight=8, placement_strategy=strategy) as gym:
        # The loop's own thread may not call `status`, so the nodes are those at the start.
        nodes = [status.node_id for status in gym.status()]

        def strike(fault, replica):
            if fault != "kill_node":
                getattr(cluster, fault)("env", replica)
            elif nodes[replica] in cluster.node_ids:
                cluster.kill_node(nodes[replica])

        for seconds, fault, replica in faults:
            cluster.after(seconds, lambda fault=fault, replica=replica: strike(fault, replica))
        outcomes = by_index(gym.run_rollouts(rows, group_size=group_size, retries=retries))
        assert len(outcomes) == len(rows)
        for out in outcomes:
            assert out.attempts <= retries + 1
            if out.ok:
                assert out.value["reward"] == out.index
            else:
                assert out.failure.kind == "crashed"
                assert out.attempts == retries + 1 or (
                    out.attempts >= 3 and "is not retried" in out.failure.message
                )
        cluster.advance(200)
        assert [(status.state, status.in_flight) for status in gym.status()] == [("ready", 0)] * 3
    assert cluster.is_empty()


def test_on_progress_may_look_at_the_shards_and_is_told_what_it_may_not_do(cluster):
    seen, refusals, gyms = [], [], []

    def on_progress(status):
        for gym in gyms:
            seen.append((gym.status()[0].state, gym.metrics()["env/restarts"]))
            for wait in (gym.shutdown, lambda gym=gym: pickle.dumps(gym)):
                try:
                    wait()
                except sg.ShardGymError as error:
                    refusals.append(str(error))

    with sg.build_sharded_gym_actors(config(), cluster=cluster, on_progress=on_progress) as gym:
        gyms.append(gym)
        cluster.kill_actor("env")
        assert kinds(gym.run_rollouts([{}], retries=1)) == ["ok"]
    assert (seen[0], seen[-2], seen[-1]) == (("restarting", 0), ("ready", 1), ("stopped", 1))
    assert len(refusals) == 2 * len(seen) and "on_progress" in refusals[0]


def test_only_a_sigkill_gets_the_hint_about_memory(cluster):
    cluster.fail_start("env", OSError("the judge must not get SIGKILL"), times=1)
    with pytest.raises(sg.ShardSetupError) as raised:
        build(cluster)
    cluster.delay_start("env", 10)
    cluster.after(5, lambda: cluster.kill_worker("env"))
    with pytest.raises(sg.ShardSetupError) as killed:
        build(cluster)
    assert "out of memory" in str(killed.value) and "out of memory" not in str(raised.value)
