"""`priority`, `deadline`, `max_pending`, and the figures that show a wait."""

import asyncio
import contextlib
import itertools
import pickle

import pytest

import shardgym as sg
from tests.envs import by_index, config, kinds, numbered, shard


@pytest.fixture
def start(cluster, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(replicas=1, slots=4):
            cfg = config(shard(replicas=replicas, options={"folder": str(tmp_path)}), max_in_flight=slots)
            return stack.enter_context(sg.build_sharded_gym_actors(cfg, cluster=cluster))

        yield start


def copy_of(gym):
    copy = pickle.loads(pickle.dumps(gym))
    copy.status()
    return copy


def flood(gym, count, seconds=10, **options):
    return [gym.submit(row, **options) for row in numbered(count, sleep=seconds)]


def waits(outcomes):
    return [round(outcome.queued_seconds, 3) for outcome in by_index(outcomes)]


def outcomes_of(futures):
    return [future.result().outcomes[0] for future in futures]


@pytest.mark.parametrize("group_size", [1, 5])
def test_max_pending_bounds_what_is_read_from_a_generator_beside_a_larger_shard(cluster, group_size):
    shards = shard("small", overrides={"max_in_flight": 8}), shard("large", replicas=4)
    read, pending = [], []
    rows = (read.append(n) or {"task_source": "small", "sleep": 1 + n % 3} for n in range(100))
    with sg.build_sharded_gym_actors(config(*shards), cluster=cluster) as gym:
        for yielded, _ in enumerate(gym.run_rollouts(rows, max_pending=16, group_size=group_size)):
            pending.append(len(read) - yielded)
        with pytest.raises(sg.ShardConfigError, match="max_pending.*at least group_size"):
            gym.run_rollouts([], max_pending=4, group_size=5)
    assert (len(pending), pending[0]) == (100, 16 // group_size * group_size) and max(pending) <= 16


def test_validation_rows_take_the_next_free_slots_behind_a_long_queue(start, cluster):
    gym = start(replicas=2, slots=8)
    training = flood(gym, 336)
    cluster.advance(1)
    assert gym.metrics()["env/queue_depth"] == 320
    assert waits(gym.run_rollouts(numbered(4, sleep=1), priority=1)) == [9] * 4
    assert min(waits(gym.run_rollouts(numbered(4, sleep=1)))) > 180
    assert all(outcome.ok for outcome in outcomes_of(training))
    metrics = gym.metrics()
    assert metrics["env/queue_depth"] == 0 and 90 < metrics["env/queued_p50_seconds"] < 110


def test_an_urgent_row_goes_to_the_replica_that_comes_free_first(start, cluster):
    gym = start(replicas=3, slots=1)
    held = [gym.submit({"sleep": seconds}) for seconds in (100, 5, 100, 1, 1)]
    cluster.advance(1)
    assert waits(gym.run_rollouts([{}], priority=1)) == [4] and not held[3].done()


def test_lesser_rows_do_not_take_the_slots_that_an_urgent_group_gathers(start, cluster):
    gym = start()
    held = [gym.submit({"sleep": 1 + n % 4}) for n in range(40)]
    cluster.advance(0.5)
    assert waits(gym.submit({}, repeats=4, priority=1).result().outcomes) == [3.5] * 4
    assert not held[4].done()


def test_priorities_are_served_from_the_highest_and_each_in_order(start):
    gym, priorities = start(slots=1), [9, -1, 0, 2.5, 0, 2.5, -3]
    submitted = [gym.submit({"sleep": 1}, priority=priority) for priority in priorities]
    assert [round(out.queued_seconds) for out in outcomes_of(submitted)] == [0, 5, 3, 1, 4, 2, 6]


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 0)])
@pytest.mark.parametrize("own_too", [False, True])
def test_urgent_rows_overtake_what_any_holder_has_sent_ahead(start, cluster, low, high, own_too):
    gym = start()
    training = [each for holder in (copy_of(gym), copy_of(gym)) for each in flood(holder, 12, priority=low)]
    cluster.advance(0.5)
    training += flood(gym, 12 * own_too, priority=low)
    cluster.advance(0.5)
    urgent = flood(gym, 12, priority=high)
    assert [round(out.queued_seconds) for out in outcomes_of(urgent)] == [9] * 4 + [19] * 4 + [29] * 4
    assert all(out.ok and out.attempts == 1 for out in outcomes_of(training))


@pytest.fixture
def overtaken(start, cluster):
    """One slot. The holder's next row begins ahead of one that another holder has sent."""
    gym = start(slots=1)
    flood(copy_of(gym), 1, seconds=2)
    cluster.advance(0.5)
    (behind,) = flood(copy_of(gym), 1, seconds=2, timeout=3)
    cluster.advance(0.5)
    return gym, behind


def test_a_row_that_overtakes_has_its_timeout_and_starts_no_clock_of_those_behind(overtaken):
    gym, behind = overtaken
    (outcome,) = gym.run_rollouts([{"sleep": 1000}], timeout=20, priority=1)
    assert (outcome.failure.kind, outcome.queued_seconds) == ("timeout", pytest.approx(1))
    assert waits(behind.result().outcomes) == [21.5] and behind.result().rewards == [0]


def test_a_row_that_overtook_is_not_run_twice_after_a_death_and_the_one_behind_it_moves(overtaken, cluster):
    gym, behind = overtaken
    cluster.after(5, lambda: cluster.kill_worker("env"))
    assert kinds(gym.run_rollouts([{"sleep": 10}], priority=1)) == ["crashed"]
    assert [(out.ok, out.attempts) for out in behind.result().outcomes] == [(True, 1)]


def test_a_row_that_overtook_and_will_not_stop_is_ended_with_its_worker(overtaken):
    gym, behind = overtaken
    assert kinds(gym.run_rollouts([{"do": "ignore cancel"}], timeout=5, priority=1)) == ["timeout"]
    assert behind.result().rewards == [0]


def test_queue_time_counts_on_the_replica_too_and_from_the_call_for_a_list(start, cluster):
    gym = start(slots=1)
    assert waits(gym.run_rollouts(numbered(5, sleep=2))) == [0, 2, 4, 6, 8]
    assert waits(gym.run_rollouts(numbered(3, sleep=2), max_pending=1)) == [0, 0, 0]
    flood(copy_of(gym), 1, seconds=7)
    cluster.advance(1)
    (outcome,) = gym.run_rollouts([{"sleep": 100}], timeout=5)
    assert (outcome.queued_seconds, outcome.seconds) == (pytest.approx(6, abs=0.1), 5)


@pytest.mark.parametrize("max_pending", [None, 2])
def test_past_the_deadline_every_row_of_a_list_is_a_timeout(start, cluster, tmp_path, max_pending):
    gym = start(slots=2)
    began = cluster.now
    outcomes = by_index(gym.run_rollouts(numbered(500, sleep=4), deadline=10, max_pending=max_pending))
    assert kinds(outcomes) == ["ok"] * 4 + ["timeout"] * 496 and cluster.now == pytest.approx(began + 10)
    assert "deadline of 10 s" in outcomes[-1].failure.message
    assert [out.attempts for out in outcomes[3:7]] == [1, 1, 1, 0]
    cluster.advance(1)
    assert sorted(path.name for path in tmp_path.glob("cancelled-*")) == ["cancelled-4", "cancelled-5"]
    assert (gym.metrics()["env/rows"], gym.metrics()["env/failures/timeout"]) == (500, 496)


def test_past_the_deadline_a_generator_is_read_no_further(start):
    gym, read = start(), itertools.count()
    rows = ({"n": next(read), "sleep": 4} for _ in itertools.count())
    groups = list(gym.run_groups(rows, repeats=4, deadline=10, max_pending=3))
    assert len(groups) == next(read) == 5
    assert sorted(set(kinds(group.outcomes)).pop() for group in groups) == ["ok"] * 2 + ["timeout"] * 3


def test_the_deadline_ends_a_stream_whose_source_is_waiting_with_half_a_group(start):
    async def main():
        async def source():
            yield {}
            await asyncio.Event().wait()

        return [out async for out in gym.arun_rollouts(source(), group_size=2, deadline=10)]

    gym = start()
    assert kinds(asyncio.run(main())) == ["timeout"]


def test_the_deadline_counts_from_the_call_and_through_a_pause(start, cluster):
    gym = start()
    stream = gym.run_rollouts(numbered(2), deadline=5)
    cluster.advance(6)
    assert kinds(stream) == ["timeout"] * 2
    with gym.paused():
        group = gym.submit({}, repeats=2, deadline=5).result()
    assert kinds(group.outcomes) == ["timeout"] * 2 and waits(group.outcomes) == [5, 5]


def test_results_that_were_held_back_for_a_retry_outlast_the_deadline(start):
    outcomes = start().run_rollouts([{"sleep": 1}, {"sleep": 100}], group_size=2, retries=1, deadline=10)
    assert kinds(outcomes) == ["ok", "timeout"]
