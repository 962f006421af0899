"""A fault in our own code, planted in each part that carries rows, fails those rows and never loses them."""

import asyncio
import pickle
import pkgutil

import pytest

import shardgym as sg
from tests.envs import AsyncEnv, by_index, config, kinds, numbered


@pytest.fixture
def plant(monkeypatch):
    """Has a method raise, every time, until the function that is returned is called."""

    def plant(name, error=None):
        def broken(*args, **kwargs):
            raise error or ZeroDivisionError("planted")

        holder, _, method = name.rpartition(".")
        monkeypatch.setattr(pkgutil.resolve_name(f"shardgym.{holder}"), method, broken)
        return monkeypatch.undo

    return plant


def assert_failed_for_the_fault(outcomes, count):
    outcomes = by_index(outcomes)
    assert len(outcomes) == count and not any(outcome.ok for outcome in outcomes)
    assert any("planted" in outcome.failure.message for outcome in outcomes)


@pytest.mark.parametrize(
    "method",
    [
        "dispatch.dispatcher.Dispatcher._plan_report",
        "dispatch.shard_queue.ShardQueue.enqueue",
        "dispatch.shard_queue.ShardQueue._send",
        "dispatch.shard_queue.ShardQueue._finish",
        "dispatch.connection.Connection._take_unsent",
        "dispatch.connection.Connection._adapt",
        "actor.actor.ReplicaActor.submit",
        "actor.row_deadlines.RowDeadlines.finish",
        "actor.row_deadlines.RowDeadlines._tick",
        "actor.mailboxes.Mailbox.await_news",
        "worker.running_rows.RunningRows._take_turn",
        "worker.running_rows.RunningRows._begin_task",
        "worker.running_rows.RunningRows._settle",
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine")
def test_shards(cluster, plant, method):
    with sg.build_sharded_gym_actors(config(max_restarts=1000, max_in_flight=8), cluster=cluster) as gym:
        mend = plant(f"shards.{method}")
        assert_failed_for_the_fault(gym.run_rollouts(numbered(6, sleep=1), timeout=5, group_size=2), 6)
        mend()
        cluster.advance(100)
        assert kinds(gym.run_rollouts(numbered(3), retries=1)) == ["ok"] * 3


@pytest.mark.parametrize("method", ["shard_queue.judge", "shard_queue.ShardQueue._disconnect"])
def test_shards_as_a_replica_dies(cluster, plant, method):
    with sg.build_sharded_gym_actors(config(), cluster=cluster) as gym:
        mend = plant(f"shards.dispatch.{method}")
        cluster.after(1, lambda: cluster.kill_actor("env"))
        assert_failed_for_the_fault(gym.run_rollouts(numbered(6, sleep=9), retries=1), 6)
        mend()
        cluster.advance(100)
        assert kinds(gym.run_rollouts(numbered(3))) == ["ok"] * 3


def test_shards_whose_call_is_cancelled_under_them(cluster, plant):
    with sg.build_sharded_gym_actors(config(), cluster=cluster) as gym:
        plant("shards.dispatch.connection.ask", asyncio.CancelledError("planted"))
        assert_failed_for_the_fault(gym.run_rollouts(numbered(3, sleep=1)), 3)


def test_a_copy_that_cannot_follow_its_owner(cluster, plant):
    with sg.build_sharded_gym_actors(config(), cluster=cluster) as gym:
        pickled = pickle.dumps(gym)
        plant("shards.control.borrower.ask")
        assert "planted" in pickle.loads(pickled).status()[0].detail


@pytest.mark.parametrize(
    "method",
    [
        "queue.PoolQueue.stir",
        "queue.PoolQueue.take",
        "batching.Pace.budget_seconds",
        "slot.finish",
        "host.Host.run",
        "host.Host._see_through",
    ],
)
def test_pools(cluster, plant, method):
    with sg.WorkerPool(AsyncEnv, 2, cluster=cluster) as pool:
        mend = plant(f"pools.{method}")
        assert_failed_for_the_fault(pool.map(numbered(6, sleep=1)), 6)
        assert "planted" in pool.submit({}).result().failure.message
        mend()
        cluster.advance(100)
        assert kinds(pool.map(numbered(3))) == ["ok"] * 3
