"""The bytes that a stream holds, from shards and pools alike. The bounds are scaled down to megabytes."""

import asyncio
import contextlib
import itertools

import pytest

import shardgym as sg
from tests.envs import config, kinds, shard
from tests.pools.on_the_fake import copy_of
from tests.sized_envs import Sized, SyncSized, build

BOUND = 4_000_000
LARGE = 100_000
FITS = BOUND // LARGE
ENGINES = pytest.mark.parametrize("engine", ["rows", "groups", "pool", "copy"])


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    for module in ("runtime.read_ahead", "pools.results", "pools.batching"):
        monkeypatch.setattr(f"shardgym.{module}.MOST_HELD_BYTES", BOUND)
    monkeypatch.setattr("shardgym.runtime.read_ahead._BYTES_PER_RUNNER", BOUND // 8)
    for module in ("lender", "letters", "copy_queue"):
        monkeypatch.setattr(f"shardgym.pools.sharing.{module}.MOST_BATCH_BYTES", BOUND // 16)
    monkeypatch.setattr("shardgym.pools.journal.MOST_RESULT_BYTES", BOUND // 16)
    monkeypatch.setattr(Sized, "made", 0)


def two_shards(cluster, kind="SyncSized", max_in_flight=16):
    """With more than one shard, a list is read to its end before any result is seen."""
    shards = [shard(name, entrypoint=f"tests.sized_envs:{kind}") for name in ("env", "idle")]
    return sg.build_sharded_gym_actors(config(*shards, max_in_flight=max_in_flight), cluster=cluster)


@contextlib.contextmanager
def start(engine, cluster, target=Sized, max_in_flight=16):
    """A function from rows to a stream of outcomes."""
    if engine == "rows":
        with two_shards(cluster, target.__name__, max_in_flight) as gym:
            yield lambda rows: gym.run_rollouts(rows, route="env")
    elif engine == "groups":
        with two_shards(cluster, target.__name__, max_in_flight) as gym:
            yield lambda rows: (group.outcomes[0] for group in gym.run_groups(rows, route="env"))
    else:
        with sg.WorkerPool(target, 2, cluster=cluster) as pool, copy_of(pool) as copy:
            yield (pool if engine == "pool" else copy).imap_unordered


class Source:
    def __init__(self, count, **row):
        self.rows, self.read = itertools.repeat(row, count), 0

    def __iter__(self):
        for row in self.rows:
            self.read += 1
            yield row


def most_pending(source, stream):
    pending = [source.read - done for done, _ in enumerate(stream)]
    assert len(pending) == source.read
    return max(pending)


@ENGINES
def test_large_rows_are_read_only_as_far_as_the_bound(cluster, engine):
    source = Source(600, blob=bytes(LARGE), sleep=0.001)
    with start(engine, cluster, max_in_flight=256) as stream:
        assert FITS // 3 < most_pending(source, stream(source)) <= FITS + 1


def test_an_async_source_and_a_list_are_bounded_too(cluster):
    async def main():
        async def rows():
            for row in source:
                yield row

        return [outcome async for outcome in gym.arun_rollouts(rows())]

    source = Source(4 * FITS, blob=bytes(LARGE), sleep=10)
    with build(cluster) as gym:
        began = cluster.now
        assert len(asyncio.run(main())) == 4 * FITS and cluster.now - began >= 40
        began, rows = cluster.now, [{"blob": bytes(LARGE), "sleep": 10}] * 4 * FITS
        assert kinds(gym.verify(rows, [""] * len(rows))) == ["ok"] * len(rows) and cluster.now - began >= 40


def test_max_pending_lifts_the_bound_and_whole_groups_are_read(cluster):
    with build(cluster) as gym:
        source = Source(200, blob=bytes(LARGE), sleep=10)
        assert most_pending(source, gym.run_rollouts(source, max_pending=150)) == 150
        source = Source(6 * 64, blob=bytes(LARGE), sleep=10)
        assert most_pending(source, gym.run_rollouts(source, group_size=64)) in (2 * 64, 3 * 64 - 1)
        source = Source(200, blob=bytes(LARGE), sleep=10)
        assert most_pending(source, gym.run_groups(source, repeats=4)) == FITS // 2


def test_each_replica_gets_a_row_however_large(cluster):
    with build(cluster, replicas=4) as gym:
        outcomes = list(gym.run_rollouts([{"blob": bytes(2 * BOUND), "sleep": 100}] * 4))
    assert {outcome.replica for outcome in outcomes} == {0, 1, 2, 3}
    assert max(outcome.queued_seconds for outcome in outcomes) < 100


def test_large_results_cost_no_concurrency_while_the_reader_keeps_up(cluster):
    rows = ({"result": LARGE, "sleep": 100 + n % 200 / 10} for n in range(600))
    with build(cluster, max_in_flight=200) as gym:
        began = cluster.now
        for outcome in gym.run_rollouts(rows):
            assert outcome.ok
        assert cluster.now - began < 1000  # Held to the bound, they would take 15 turns.


@ENGINES
def test_results_that_turn_large_wait_for_a_slow_reader(cluster, engine):
    rows = [{}] * 300 + [{"result": LARGE}] * 600
    taken = unread = count = 0
    with start(engine, cluster, SyncSized) as stream:
        for count, outcome in enumerate(stream(rows), 1):  # noqa: B007
            taken += len(outcome.value["blob"])
            if taken in (LARGE, 200 * LARGE):
                cluster.advance(5)
            unread = max(unread, Sized.made - taken)
    assert count == 900 and Sized.made == 600 * LARGE and unread < 2 * BOUND


@pytest.fixture
def behind(cluster):
    """Makes a stream whose reader has stopped, with most of its rows set aside."""

    def behind(stream):
        outcomes = [next(stream)]
        while not outcomes[-1].value["blob"]:
            outcomes.append(next(stream))
        cluster.advance(5)
        assert BOUND < Sized.made < 3 * BOUND
        return outcomes

    return behind


TURNS_LARGE = [{}] * 100 + [{"result": LARGE}] * 300


def test_a_reader_that_is_behind_holds_up_nobody_else_and_keeps_its_deadline(cluster, behind):
    with two_shards(cluster) as gym:
        outcomes = behind(stream := gym.run_rollouts(TURNS_LARGE, route="env", deadline=50))
        assert gym.submit({}, route="env").result().outcomes[0].ok
        cluster.advance(50)
        assert set(kinds([*outcomes, *stream])) == {"ok", "timeout"}


def test_rows_that_were_set_aside_are_cancelled_by_a_shutdown(cluster, behind):
    with two_shards(cluster) as gym:
        outcomes = behind(stream := gym.run_rollouts(TURNS_LARGE, route="env"))
    assert set(kinds([*outcomes, *stream])) == {"ok", "cancelled"}


@pytest.mark.parametrize("holder", ["owner", "copy"])
def test_a_pool_serves_others_meanwhile_and_drains_what_was_set_aside(cluster, behind, holder):
    with sg.WorkerPool(SyncSized, 2, cluster=cluster) as owner:
        with owner if holder == "owner" else copy_of(owner) as pool:
            outcomes = behind(stream := pool.imap_unordered(TURNS_LARGE))
            assert pool.submit({}).result().ok
        assert kinds([*outcomes, *stream]) == ["ok"] * len(TURNS_LARGE)
