"""What holds for a pool on Ray and a local one alike. Subclasses give `shared`: 2 workers, 1 s, 200 MiB."""

import asyncio
import operator
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardgym as sg
from tests.pools.items import Unloadable, kinds, lines
from tests.support import alive, eventually, family

HANG = ("hang",)


def settle(pool):
    eventually(lambda: all(worker.state == "idle" for worker in pool.status()))


def assert_both_workers_run(pool):
    """Each item waits for the other to begin."""
    settle(pool)
    with tempfile.TemporaryDirectory() as folder:
        futures = [pool.submit(("meet", folder, 2), timeout=30) for _ in range(2)]
        assert kinds(future.result() for future in futures) == [2, 2]


class PoolContract:
    @pytest.fixture
    def pool(self, shared):
        settle(shared)
        return shared

    def test_map_keeps_the_input_order(self, pool):
        outcomes = pool.map(iter(range(20_000)))
        assert [(outcome.index, outcome.value) for outcome in outcomes] == [(n, n) for n in range(20_000)]
        assert pool.map([]) == []

    def test_a_reward_that_is_no_number_is_masked_with_its_result(self, pool):
        bad = [{"reward": float("inf"), "n": 1}, {"reward": None}]
        outcomes = [*pool.map(bad), pool.submit(bad[0]).result()]
        with pool.lease() as worker:
            outcomes.append(worker.run(bad[1]))
        assert [(out.failure.kind, out.failure.result) for out in outcomes] == [
            ("masked", r) for r in bad * 2
        ]
        good = [{"reward": 0}, {"reward": [1.0, None]}, {"score": None}, None]
        assert [out.value for out in pool.map(good)] == good

    def test_queue_time_does_not_count(self, pool):
        outcomes = pool.map([("sleep", 0.2)] * 40)
        assert kinds(outcomes) == [0.2] * 40
        assert all(outcome.seconds >= 0.2 for outcome in outcomes)

    def test_more_hangs_than_workers_cost_no_capacity(self, pool):
        outcomes = pool.map([HANG] * 3 + list(range(10)))
        assert kinds(outcomes) == ["timeout"] * 3 + list(range(10))
        assert "limit of 1 s" in outcomes[0].failure.message
        assert all(outcome.seconds >= 1 for outcome in outcomes[:3])
        with pytest.raises(sg.OutcomeError):
            _ = outcomes[0].value
        assert_both_workers_run(pool)

    def test_a_hundred_timeouts_leave_no_zombie_and_no_descriptor(self, pool):
        def census():
            settle(pool)
            time.sleep(0.2)
            hosts = [psutil.Process(pid) for pid in {worker.host_pid for worker in pool.status()}]
            parents = {outcome.value for outcome in pool.map([("warm_parent",)] * 8)}
            pids = [pid for host in hosts for pid in family(host.pid)]
            assert all(alive(pid) for parent in parents for pid in family(parent))
            return (
                len(pids),
                sum(host.num_fds() for host in hosts),
                max(psutil.Process(pid).num_fds() for pid in parents),
            )

        before = census()
        assert kinds(pool.map([HANG] * 100, timeout=0.01)) == ["timeout"] * 100
        # Ray opens a few connections of its own at times of its own. A leak would be of a hundred.
        eventually(lambda: all(map(operator.le, census(), (before[0], before[1] + 10, before[2]))))

    @pytest.mark.parametrize(
        ("bad", "kind", "words"),
        [
            (HANG, "timeout", "limit of 1 s"),
            (("segfault",), "crashed", "SIGSEGV"),
            (("exit_with", 0), "crashed", "exited with code 0"),
            (("throw", SystemExit(3)), "error", "SystemExit: 3"),
            (("throw", MemoryError()), "memory", "MemoryError"),
            (("throw_a_lock",), "error", "LookupError"),
            (("lock",), "error", "The result cannot be pickled"),
            (("unloadable",), "error", "The result cannot be unpickled"),
            (threading.Lock(), "error", "The item cannot be pickled"),
            (Unloadable(), "error", "The item cannot be unpickled"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_bad_item_inside_a_batch_fails_alone_and_nothing_runs_twice(
        self, pool, tmp_path, bad, kind, words
    ):
        pool.map(range(2000))  # From here on the batches are large.
        items = [("note", tmp_path / "starts", n) for n in range(300)]
        outcomes = pool.map([*items[:150], bad, *items[150:]])
        assert kinds(outcomes) == [*range(150), kind, *range(150, 300)]
        assert words in str(outcomes[150].failure)
        assert len(lines(tmp_path / "starts")) == 300

    def test_a_failure_says_where_it_happened(self, pool):
        error, crash = pool.map([("throw", KeyError("answer")), ("segfault",)])
        assert error.failure.type_name == "KeyError" and "in throw" in error.failure.traceback
        assert "in segfault" in crash.failure.traceback

    @pytest.mark.parametrize("bad", [("hold", 300, 600), ("hold", 210), ("hold_in_children", 3, 80)], ids=str)
    def test_an_item_over_the_memory_cap_fails_alone(self, pool, bad):
        outcomes = pool.map([1, bad, ("hold", 50), 2], timeout=30)
        assert kinds(outcomes) == [1, "memory", 50 << 20, 2]
        assert "memory_per_worker (200 MiB)" in outcomes[1].failure.message

    def test_pages_that_forks_share_count_once(self, pool):
        assert pool.submit(("share_with_children", 3, 80), timeout=30).result().value == 80 << 20

    @pytest.mark.parametrize("end", [HANG, ("segfault",)], ids=str)
    def test_descendants_are_gone_by_the_time_of_the_outcome(self, pool, tmp_path, end):
        assert not pool.submit(("daemonize", tmp_path / "pid", end)).result().ok
        assert not alive(int((tmp_path / "pid").read_text()))

    def test_an_alarm_works_and_does_not_reach_the_next_item(self, pool):
        with pool.lease() as worker:
            assert worker.run(("ring_alarm",)).value == "rang"
            assert worker.run(("leave_alarm",)).ok and worker.run(("sleep", 0.3)).ok

    def test_an_item_that_forks_answers_once(self, pool):
        assert kinds(pool.map([("fork_and_return",), 1] * 10)) == ["parent", 1] * 10

    def test_workers_are_forks_of_a_process_with_one_thread_and_no_ray(self, pool):
        parent = psutil.Process(pool.submit(("warm_parent",)).result().value)
        assert parent.pid not in (os.getpid(), *(worker.host_pid for worker in pool.status()))
        assert parent.num_threads() == 1
        assert not any("_raylet" in mapping.path for mapping in parent.memory_maps())

    def test_a_slow_item_gives_up_the_rest_of_its_batch(self, pool, tmp_path):
        pool.map(range(2000))
        stream = pool.imap_unordered([("meet", tmp_path, 2), *range(500)], timeout=60)
        assert sorted(next(stream).index for _ in range(500)) == list(range(1, 501))
        (tmp_path / "go").touch()
        assert next(stream).value == 2

    def test_large_items_and_results_cross(self, pool):
        blobs = [bytes([n]) * 9_000_000 for n in range(4)]
        assert kinds(pool.map(blobs, timeout=30)) == blobs

    def test_each_call_keeps_its_own_limit(self, pool):
        futures = [
            pool.submit(item, timeout=limit) for item, limit in [(HANG, 0.05), (("sleep", 0.3), 30)] * 2
        ]
        assert kinds(future.result() for future in futures) == ["timeout", 0.3, "timeout", 0.3]
        assert "limit of 0.05 s" in futures[2].result().failure.message

    def test_threads_get_their_own_outcomes(self, pool):
        def use(base):
            numbers = list(range(base, base + 300))
            assert kinds(pool.map(numbers)) == numbers
            assert kinds(future.result() for future in list(map(pool.submit, numbers))) == numbers
            assert kinds(asyncio.run(pool.amap(numbers))) == numbers

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(use, range(0, 8000, 1000)))

    def test_awaiting_leaves_the_loop_free(self, pool, tmp_path):
        async def scenario():
            slow = asyncio.ensure_future(pool.asubmit(("meet", tmp_path, 2), timeout=60))
            streamed = [outcome.value async for outcome in pool.aimap_unordered(range(5))]
            assert sorted(streamed) == list(range(5)) and not slow.done()
            (tmp_path / "go").touch()
            return await slow

        assert asyncio.run(scenario()).value == 2

    def test_a_lease_is_one_worker_that_nobody_else_gets(self, pool):
        used = {outcome.value for outcome in pool.map([("pid",)] * 100)}
        with pool.lease() as worker:
            leased = worker.run(("pid",)).value
            assert leased not in used
            assert leased not in kinds(pool.map([("pid",)] * 100))
            assert worker.run(("pid",)).value == leased
        eventually(lambda: not alive(leased))
        assert_both_workers_run(pool)

    def test_a_lease_never_goes_on_in_a_new_worker(self, pool):
        with pool.lease() as worker:
            assert kinds([worker.run(("lock",)), worker.run(1)]) == ["error", 1]
            assert kinds([worker.run(HANG, timeout=0.05), worker.run(1)]) == ["timeout", "crashed"]
        assert_both_workers_run(pool)

    def test_a_worker_that_dies_while_idle_costs_no_item(self, pool):
        for worker in pool.status():
            psutil.Process(worker.pid).kill()
        assert kinds(pool.map(range(50))) == list(range(50))

    def test_a_dead_warm_parent_is_replaced(self, pool):
        parent = psutil.Process(pool.submit(("warm_parent",)).result().value)
        forks = family(parent.pid)
        parent.kill()
        eventually(lambda: not any(map(alive, forks)))
        assert kinds(pool.map(range(50))) == list(range(50))
        eventually(lambda: all(alive(worker.pid) for worker in pool.status()))
        assert_both_workers_run(pool)
