import asyncio
import functools
import gc
import importlib.util
import itertools
import queue
import signal
import subprocess
import sys
import threading
import time

import pytest

import shardgym as sg
from shardgym.errors import ClosedError, WorkerStartError
from tests.envs import SyncEnv
from tests.pools import items
from tests.pools.contract import HANG, PoolContract, settle
from tests.pools.items import Sandbox, act, kinds, lines
from tests.support import alive, all_gone, eventually, family, python


class TestLocalPool(PoolContract):
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls):
        with sg.WorkerPool.local(act, workers=2, timeout=1, memory_per_worker="200MiB") as pool:
            yield pool


def test_a_script_can_use_its_own_functions_and_classes_and_never_imports_ray(tmp_path):
    (tmp_path / "neighbour.py").write_text("OFFSET = 100\n")
    (tmp_path / "script.py").write_text(
        "import dataclasses, sys, neighbour, shardgym as sg\n"
        "@dataclasses.dataclass\n"
        "class Point:\n"
        "    x: int\n"
        "def scorer(factor):\n"
        "    return lambda point: Point(point.x * factor + neighbour.OFFSET)\n"
        "pool = sg.WorkerPool.local(scorer(2), workers=2)\n"
        "print([o.value for o in pool.map([Point(1), Point(2)])] == [Point(102), Point(104)])\n"
        "print('ray' in sys.modules, *(worker.pid for worker in pool.status()))\n"
    )
    done = python(tmp_path / "script.py")
    same, has_ray, *pids = done.stdout.split()
    assert (same, has_ray, done.stderr) == ("True", "False", "")
    assert len(pids) == 2 and not any(alive(int(pid)) for pid in pids)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_an_owner_that_is_stopped_mid_item(tmp_path, number):
    code = (
        "import signal, sys, shardgym as sg; from tests.pools.items import act\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with sg.WorkerPool.local(act, 1, 600) as pool:\n"
        "    pool.map([('daemonize', sys.argv[1], ('hang',))])"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "pid"], stderr=subprocess.DEVNULL) as owner:
        try:
            daemon = int(eventually(lambda: lines(tmp_path / "pid"))[0])
            pids = family(owner.pid)
            assert daemon in pids
            owner.send_signal(number)
            all_gone(pids)
        finally:
            owner.kill()


def test_a_class_is_built_once_for_each_worker_and_closed(tmp_path, no_leak):
    with sg.WorkerPool.local(Sandbox, 2, init_args=[tmp_path]) as pool:
        assert len(lines(tmp_path / "built")) == 2
        assert max(len(outcome.value) for outcome in pool.map(range(50))) >= 25
    assert sorted(lines(tmp_path / "closed")) == sorted(lines(tmp_path / "built"))


def test_warmup_runs_once_however_many_workers_are_killed(tmp_path):
    with sg.WorkerPool.local(act, 2, 0.02, warmup=functools.partial(items.note, tmp_path / "warmed")) as pool:
        assert kinds(pool.map([HANG] * 4)) == ["timeout"] * 4
        settle(pool)
        assert sum(worker.restarts for worker in pool.status()) == 4
    assert len(lines(tmp_path / "warmed")) == 1


def test_the_owners_own_memory_does_not_count_against_a_worker():
    ballast = b"x" * (120 << 20)
    with sg.WorkerPool.local(act, 1, memory_per_worker=len(ballast) - (20 << 20)) as pool:
        assert kinds(pool.map([("sleep", 0.1)])) == [0.1]


@pytest.mark.parametrize("mebibytes", [45, 200])
def test_a_large_item_or_result_does_not_count_against_its_neighbours(mebibytes):
    def work(item):
        time.sleep(0.002)
        return bytes(40 << 20) if item == "large result" else 1

    with sg.WorkerPool.local(work, 1, memory_per_worker="90MiB") as pool:
        pool.map(range(20))
        with pool.lease():
            futures = list(map(pool.submit, [0] * 5 + [bytes(mebibytes << 20), "large result", 0]))
        *before, large, result, after = kinds(future.result() for future in futures)
    assert (before, large, len(result), after) == ([1] * 5, "memory", 40 << 20, 1)


def test_a_reward_file_that_was_loaded_by_path_works(tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef score(x): return x + 1"
    )
    spec = importlib.util.spec_from_file_location("custom_module", tmp_path / "reward.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    with sg.WorkerPool.local(module.score, 1) as pool:
        assert kinds(pool.map([1])) == [2]


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_a_result_that_exits_as_it_loads_still_resolves_its_future_and_its_lease(error):
    row = {"do": "exits as it loads", "error": error}
    with sg.WorkerPool.local(SyncEnv, 1) as pool:
        assert pool.submit(row).result(30).failure.type_name == type(error).__name__
        with pool.lease() as worker:
            assert worker.run(row).failure.type_name == type(error).__name__


def test_a_callback_that_waits_for_another_future_is_refused():
    errors = queue.SimpleQueue()

    def wait_for_another(_):
        try:
            pool.submit(2).result()
        except sg.ShardGymError as error:
            errors.put(error)

    with sg.WorkerPool.local(act, 1) as pool:
        with pool.lease():
            pool.submit(1).add_done_callback(wait_for_another)
        assert "add_done_callback" in str(errors.get(timeout=30))


def test_a_thread_that_outlives_the_main_one_can_make_a_pool():
    code = (
        "import threading, shardgym as sg\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    with sg.WorkerPool.local(abs, 1) as pool: print(pool.submit(-1).result().value)\n"
        "threading.Thread(target=work).start()"
    )
    done = python("-c", code)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_an_async_function_keeps_one_loop():
    async def loop_id(_):
        await asyncio.sleep(0)
        return id(asyncio.get_running_loop())

    with sg.WorkerPool.local(loop_id, 1) as pool:
        assert len({outcome.value for outcome in pool.map(range(5))}) == 1


def test_a_stream_reads_a_bounded_window_and_stops_when_left(tmp_path):
    read = itertools.count()
    endless = (("note", tmp_path / "starts", ("sleep", 0.05)) for _ in read)
    with sg.WorkerPool.local(act, 2) as pool:
        for outcome in pool.imap_unordered(endless):
            if outcome.index >= 10:
                break
    assert len(lines(tmp_path / "starts")) < next(read) < 100


def test_a_slow_source_does_not_hold_back_outcomes():
    read = []

    def trickle():
        for number in range(1000):
            read.append(time.sleep(0.02))
            yield number

    with sg.WorkerPool.local(act, 2) as pool:
        pool.map(range(20_000))
        next(pool.imap_unordered(trickle()))
        assert len(read) < 200


def test_leaving_the_block_finishes_what_was_submitted(no_leak):
    with sg.WorkerPool.local(act, 1) as pool:
        futures = [pool.submit(("sleep", 0.1)) for _ in range(3)]
    assert [(future.result(0).index, future.result(0).value) for future in futures] == [
        (n, 0.1) for n in range(3)
    ]


def test_shutdown_cancels_all_that_is_unfinished(no_leak):
    pool = sg.WorkerPool.local(act, 1, 600)
    futures = [pool.submit(HANG), pool.submit(1)]
    stream, mapped = pool.imap_unordered(range(100)), []
    mapper = threading.Thread(target=lambda: mapped.extend(stream))
    mapper.start()
    pool.shutdown()
    mapper.join()
    assert kinds([future.result(0) for future in futures] + mapped) == ["cancelled"] * 102
    pool.shutdown()
    for use in (lambda: pool.submit(1), lambda: pool.map([1]), pool.lease):
        with pytest.raises(ClosedError):
            use()


def test_an_endless_stream_ends_with_its_pool():
    pool = sg.WorkerPool.local(act, 1)
    stream = pool.imap_unordered(itertools.count())
    next(stream)
    pool.shutdown()
    with pytest.raises(ClosedError):
        list(stream)


def test_a_cancelled_future_never_runs(tmp_path):
    with sg.WorkerPool.local(act, 1) as pool:
        with pool.lease():
            assert pool.submit(("note", tmp_path / "starts")).cancel()
        assert kinds(pool.map([1])) == [1]
    assert not lines(tmp_path / "starts")


def test_a_slow_callback_does_not_delay_a_time_limit():
    entered, release = threading.Event(), threading.Event()
    with sg.WorkerPool.local(act, 1, 0.2) as pool:
        with pool.lease():  # So that the callback is added in time to run on the pool's thread.
            pool.submit(0).add_done_callback(lambda _: (entered.set(), release.wait(600)))
        try:
            assert entered.wait(30) and kinds(pool.map([HANG])) == ["timeout"]
        finally:
            release.set()


def test_a_forgotten_pool_finishes_its_items_and_ends(no_leak):
    assert sg.WorkerPool.local(act, 1).submit(("sleep", 0.2)).result().value == 0.2
    gc.collect()


def test_a_fork_cannot_use_or_end_its_parents_pool():
    code = (
        "import os, sys, shardgym as sg\n"
        "pool = sg.WorkerPool.local(abs, 1)\n"
        "if os.fork() == 0: sys.exit(pool.map([1]))\n"
        "os.wait(); print(pool.map([-2])[0].value, pool.status()[0].restarts)"
    )
    done = python("-c", code)
    assert done.stdout.split() == ["2", "0"] and "belongs to the process that made it" in done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"init_args": [("throw", KeyError("tokenizer"))]}, "(?s)KeyError: 'tokenizer'.*in __init__"),
        ({"init_args": [("segfault",)]}, "SIGSEGV.* while running the constructor"),
        ({"init_args": [("hold", 300, 600)], "memory_per_worker": "200MiB"}, "more than memory_per_worker"),
        ({"init_args": [HANG], "start_timeout": 2}, r"running the constructor after start_timeout \(2 s\)"),
        ({"warmup": items.hang, "start_timeout": 0.5}, "importing the pool's code after start_timeout"),
        ({"warmup": items.segfault}, "SIGSEGV.* while importing the pool's code"),
        ({"init_args": [items.Unloadable()]}, "ValueError.*not a number"),
    ],
    ids=["raises", "crashes", "too large", "hangs", "warmup hangs", "warmup crashes", "does not load"],
)
def test_a_worker_that_cannot_start_says_why_and_leaves_nothing(options, words, no_leak):
    with pytest.raises(WorkerStartError, match=words):
        sg.WorkerPool.local(items.Unbuildable, 2, **options)


def test_code_that_connects_to_ray_as_it_loads_is_not_forked():
    def connect():
        import types

        sys.modules["ray"] = types.SimpleNamespace(is_initialized=lambda: True)

    with pytest.raises(WorkerStartError, match="Ray's threads cannot be forked"):
        sg.WorkerPool.local(abs, 1, warmup=connect)


def test_items_fail_while_no_worker_can_be_rebuilt_and_run_once_one_can(tmp_path):
    with sg.WorkerPool.local(Sandbox, 1, init_args=[tmp_path]) as pool:
        (tmp_path / "broken").touch()
        crash, stranded = pool.map([("segfault",), 1])
        assert kinds([crash, stranded]) == ["crashed", "crashed"]
        assert "the licence server is away" in stranded.failure.message
        assert pool.status()[0].state == "down"
        with pytest.raises(WorkerStartError, match="licence server"), pool.lease():
            pass
        (tmp_path / "broken").unlink()
        settle(pool)
        assert pool.map([1])[0].value == [1]


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        (act, {"workers": 0}, "workers must be"),
        (act, {"workers": True}, "workers must be"),
        (act, {"timeout": None}, "timeout must be a positive number"),
        (act, {"timeout": float("inf")}, "timeout must be a positive number"),
        (act, {"memory_per_worker": "much"}, "memory_per_worker: 'much' is not a size"),
        (act, {"memory_per_worker": 4}, "memory_per_worker is in bytes"),
        (act, {"init_args": [1]}, "functools.partial"),
        (Sandbox, {"init_args": "folder"}, "init_args must be a list"),
        ("tests.pools.items:act", {}, "a function or a class"),
        (functools.partial(act, threading.Lock()), {}, "cannot be pickled.*constructor"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(target, options, words, no_leak):
    for make in (sg.WorkerPool, sg.WorkerPool.local):
        with pytest.raises(sg.ShardConfigError, match=words):
            make(target, **options)


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(TypeError, match="'num_workers'. Did you mean 'workers'"):
        sg.WorkerPool.local(act, num_workers=2)
