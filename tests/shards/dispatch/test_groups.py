"""`run_groups`, `submit` and `verify`, from the owner and from a copy."""

import asyncio
import gc
import itertools
import pickle
import queue
import weakref
from concurrent import futures

import numpy as np
import pytest

import shardgym as sg
from shardgym.backends.base import Backend, unsupported
from tests.envs import config, kinds, numbered, shard
from tests.support import eventually


@pytest.fixture(params=["owner", "copy"])
def gym(request, cluster, tmp_path):
    cfg = config(shard(replicas=2, options={"folder": str(tmp_path)}), max_in_flight=8)
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        if request.param == "owner":
            yield gym
        else:
            with pickle.loads(pickle.dumps(gym)) as copy:
                copy.status()
                yield copy


def test_whole_groups_come_in_completion_order_with_the_callers_own_rows(gym):
    rows = [{"n": n, "sleep": 30 - 10 * n, "prompt": n, "peers": 4} for n in range(3)]
    groups = list(gym.run_groups(rows, repeats=4))
    assert [(group.index, group.rewards) for group in groups] == [(n, [float(n)] * 4) for n in (2, 1, 0)]
    for group in groups:
        assert group.row is rows[group.index]
        assert [outcome.index for outcome in group.outcomes] == [0, 1, 2, 3]
        assert len({outcome.replica for outcome in group.outcomes}) == 1
    assert (
        gym.metrics()["env/rows"] == 12 and repr(groups[0]) == "Group(index=2, rewards=[2.0, 2.0, 2.0, 2.0])"
    )


def test_a_failed_repeat_has_no_reward(gym):
    rows = [{"do": "raise"}, {"do": "mask"}, {"task_source": "chess"}, {"sleep": 9}]
    groups = sorted(gym.run_groups(rows, repeats=2, timeout=5), key=lambda group: group.index)
    assert [group.rewards for group in groups] == [[None, None]] * 4
    assert [kinds(group.outcomes)[1] for group in groups] == ["error", "masked", "unroutable", "timeout"]


@pytest.mark.parametrize(
    ("result", "reward"),
    [
        ({"reward": 1}, 1.0),
        ({"reward": np.float32(0.5)}, 0.5),
        (0, 0.0),
        (True, 1.0),
        ({"score": 1.0}, None),
        ({"reward": [1.0]}, None),
        ({"reward": np.ones(1)}, None),
        ({"reward": "1"}, None),
        (float("nan"), None),
        (None, None),
    ],
)
def test_a_reward_is_a_finite_number_or_none(result, reward):
    (found,) = sg.Group(0, {}, [sg.Outcome(0, result)]).rewards
    assert found == reward and type(found) is type(reward)


def test_a_group_that_crashed_is_run_again_whole(gym, cluster):
    cluster.after(1, lambda: cluster.kill_worker("env"))
    (group,) = gym.run_groups([{"n": 1, "sleep": 5}], repeats=3, retries=1)
    assert group.rewards == [1.0] * 3 and {outcome.attempts for outcome in group.outcomes} == {2}


def test_groups_that_wait_for_one_slow_repeat_leave_no_slot_idle(cluster):
    started = itertools.count()
    cluster.host("env", run=lambda row: asyncio.sleep(1 if next(started) % 4 else 1000, {"reward": 1}))
    with sg.build_sharded_gym_actors(config(max_in_flight=16), cluster=cluster) as gym:
        began = cluster.now
        assert len(list(gym.run_groups(numbered(13), repeats=4))) == 13
        assert cluster.now - began < 1100


@pytest.mark.parametrize("wanted", [lambda group: True, lambda group: group.index % 3 == 0])
def test_sampling_until_there_are_enough_wastes_no_more_than_max_pending(gym, cluster, tmp_path, wanted):
    read, seen, batch = itertools.count(), 0, []
    prompts = ({"n": (n := next(read)), "sleep": 1000 if n % 10 == 1 else 1} for _ in itertools.count())
    for group in gym.run_groups(prompts, repeats=2, max_pending=6):
        seen += 1
        batch += [group] * wanted(group)
        if len(batch) == 8:
            break
    cluster.advance(1)
    assert 0 < next(read) - seen < 6 and cluster.now < 100
    assert (tmp_path / "cancelled-1").exists() and gym.metrics()["env/failures/cancelled"] >= 2


def test_the_awaitable_forms(gym, cluster, tmp_path):
    async def rows():
        for row in numbered(20, sleep=1):
            yield row

    async def main():
        groups = [group async for group in gym.arun_groups(rows(), repeats=3, max_pending=2)]
        assert sorted(group.rewards for group in groups) == [[n] * 3 for n in range(20)]
        both = await asyncio.gather(gym.asubmit({"n": 4}, repeats=2), gym.asubmit({"n": 5}))
        assert [(group.index, group.rewards) for group in both] == [(0, [4, 4]), (1, [5])]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster.loop_thread, "demand_time", lambda until: None)
            task = asyncio.create_task(gym.asubmit({"n": 99, "sleep": 1000}))
            await asyncio.to_thread(eventually, (tmp_path / "began-99").exists)
            task.cancel()
            await asyncio.wait([task])
            eventually((tmp_path / "cancelled-99").exists)

    asyncio.run(main())


def test_submitted_groups_are_standard_futures(gym):
    rows = [{"n": n, "sleep": 3 - n} for n in range(3)]
    submitted = [gym.submit(row, repeats=2) for row in rows]
    assert all(isinstance(future, futures.Future) for future in submitted)
    assert not futures.wait(submitted).not_done
    assert [(f.result().index, f.result().rewards) for f in submitted] == [(n, [n, n]) for n in range(3)]
    assert submitted[1].result().row is rows[1] and not submitted[1].cancel()
    assert len(list(futures.as_completed([gym.submit(row) for row in rows]))) == 3
    assert kinds(gym.submit({"task_source": "chess"}, repeats=2).result().outcomes) == ["unroutable"] * 2

    async def wrapped():
        return await asyncio.wrap_future(gym.submit(rows[1]))

    assert asyncio.run(wrapped()).rewards == [1]


def test_cancel_reaches_running_and_queued_groups_from_any_thread(gym, cluster, tmp_path):
    submitted = [gym.submit(row, repeats=8) for row in numbered(3, sleep=1000)]
    cluster.advance(1)
    with futures.ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda future: future.cancel(), [submitted[2], submitted[0]]))
    assert futures.wait(submitted, timeout=0).done == {submitted[0], submitted[2]}
    with pytest.raises(futures.CancelledError):
        submitted[0].result()
    assert submitted[1].result().rewards == [1] * 8
    assert [path.name for path in tmp_path.glob("cancelled-*")] == ["cancelled-0"]
    assert gym.metrics()["env/failures/cancelled"] == 16


def test_shutdown_resolves_each_future(gym):
    submitted = [gym.submit(row, repeats=8) for row in numbered(3, sleep=1000)]
    gym.shutdown()
    assert [kinds(future.result().outcomes) for future in submitted] == [["cancelled"] * 8] * 3
    eventually(lambda: not gym._resolver._thread._thread.is_alive())
    with pytest.raises(sg.ClosedError):
        gym.submit({})


def test_a_callback_may_submit_and_stream_but_not_wait_for_a_future(gym):
    def callback(future):
        told.put(kinds(gym.run_rollouts([{}])))
        try:
            gym.submit({}).result()
        except sg.ShardGymError as error:
            told.put(str(error))

    told = queue.SimpleQueue()
    gym.submit({"sleep": 1}).add_done_callback(callback)
    assert told.get() == ["ok"] and "add_done_callback" in told.get()


def test_a_future_keeps_a_copy_alive_only_until_it_is_done(gym):
    copy = pickle.loads(pickle.dumps(gym))
    future, copy = copy.submit({"n": 1, "sleep": 1}, deadline=1000), weakref.ref(copy)
    gc.collect()
    assert future.result().rewards == [1]
    eventually(lambda: gc.collect() >= 0 and copy() is None)


class Judge(Backend):
    async def run(self, row, route):
        return {"reward": 0.0}

    async def verify(self, row, completion, route):
        if completion is None:
            raise unsupported("Use gym.episode(row).")
        await asyncio.sleep(row.get("sleep", 0))
        return {"reward": float(completion == row["answer"]), "group": self.context.ticket().size}


@pytest.fixture
def judges(cluster):
    shards = [{"name": name, "backend": f"{__name__}:Judge", "replicas": 2} for name in ("math", "code")]
    with sg.build_sharded_gym_actors(config(*shards), cluster=cluster) as gym:
        yield gym


def test_verify_scores_each_completion_in_input_order_on_its_rows_shard(judges):
    rows = [{"task_source": ("math", "code")[n % 2], "answer": "a", "sleep": 9 - n} for n in range(4)]
    copy = pickle.loads(pickle.dumps(judges))
    for outcomes in (judges.verify(iter(rows), iter("abba")), asyncio.run(copy.averify(rows, list("abba")))):
        assert [(out.index, out.shard, out.value["reward"]) for out in outcomes] == [
            (0, "math", 1),
            (1, "code", 0),
            (2, "math", 0),
            (3, "code", 1),
        ]
        assert all(out.row is row for out, row in zip(outcomes, rows, strict=True))
    assert judges.verify([], []) == []


def test_verify_takes_a_route_a_timeout_and_a_group_size(judges):
    rows = [{"answer": "a"}, {"answer": "a", "sleep": 9}]
    assert kinds(judges.verify(rows, ["a", "a"])) == ["unroutable"] * 2
    outcomes = judges.verify(rows, ["a", "a"], route="code", timeout=5, group_size=2)
    assert kinds(outcomes) == ["ok", "timeout"] and outcomes[0].value["group"] == 2


@pytest.mark.parametrize(
    ("rows", "completions", "words"),
    [
        ([{}, {}], ["a"], "rows has 2 entries and completions has 1"),
        ([{}], "a", "not be one str. Put a completion in a list"),
        ([{}], {"output": []}, "not be one dict"),
        ([{}], None, "not be one NoneType"),
        ([{}, {}], {"a", "b"}, "completions is a set"),
        (frozenset("ab"), ["a", "b"], "rows is a set"),
        ({"n": 1}, ["a"], "Put a row in a list"),
    ],
)
def test_verify_refuses_what_does_not_pair_up(judges, rows, completions, words):
    with pytest.raises(sg.ShardConfigError, match=words):
        judges.verify(rows, completions)


def test_what_an_environment_does_not_offer_costs_no_restart_and_no_retry(judges, cluster):
    assert kinds(judges.run_rollouts([{}] * 8, route="math")) == ["ok"] * 8
    for _ in range(20):
        outcomes = judges.verify([{}] * 64, [None] * 64, route="math", retries=3)
        assert {(out.failure.type_name, out.attempts) for out in outcomes} == {("NotSupported", 1)}
        cluster.advance(60)
    assert [(status.state, status.restarts) for status in judges.status()] == [("ready", 0)] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"repeats": 0},
        {"repeats": True},
        {"priority": "high"},
        {"priority": float("nan")},
        {"priority": False},
        {"deadline": float("nan")},
        {"max_pending": 0},
        {"max_pending": 1.5},
    ],
)
def test_a_bad_argument_is_refused_at_the_call(judges, options):
    with pytest.raises(sg.ShardConfigError, match=next(iter(options))):
        judges.run_groups([], **options)


def test_an_async_iterable_and_an_endless_deadline_are_told_their_remedies(judges):
    async def values():
        yield {}

    with pytest.raises(sg.ShardConfigError, match="only arun_rollouts and arun_groups"):
        judges.run_groups(values())
    for given in ((values(), ["a"]), ([{}], values())):
        with pytest.raises(sg.ShardConfigError, match="Collect it first"):
            asyncio.run(judges.averify(*given))
    with pytest.raises(sg.ShardConfigError, match="Use None for no deadline"):
        judges.submit({}, deadline=float("inf"))


@pytest.mark.parametrize("deadline", [0, -0.5])
def test_a_deadline_that_is_used_up_has_passed(gym, deadline):
    assert kinds(gym.run_rollouts([{}] * 2, deadline=deadline)) == ["timeout"] * 2
    assert kinds(gym.submit({"sleep": 1}, repeats=2, deadline=deadline).result().outcomes) == ["timeout"] * 2
    rows = iter(numbered(2))
    assert list(gym.run_groups(rows, deadline=deadline)) == [] and len(list(rows)) == 2
