"""What holds for a stream of outcomes, from shards and from pools alike."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

import pytest

import shardgym as sg
from shardgym.cluster.loop_thread import LoopThread
from shardgym.testing import FakeCluster
from tests.envs import AsyncEnv, Raises, by_index, config, kinds, numbered, shard
from tests.support import eventually


@dataclass
class Engine:
    name: str
    owner: object
    stream: Callable
    astream: Callable
    loop_thread: LoopThread


@contextlib.contextmanager
def start(name):
    what, _, where = name.partition(" ")
    cluster = FakeCluster() if where == "on the fake" else None
    loop_thread = cluster.loop_thread if cluster else LoopThread.shared()
    if what == "shards":
        owner = sg.build_sharded_gym_actors(config(shard(), max_in_flight=4), cluster=cluster)
        engine = Engine(name, owner, owner.run_rollouts, owner.arun_rollouts, loop_thread)
    else:
        local = where == "on this machine"
        owner = sg.WorkerPool.local(AsyncEnv, 2) if local else sg.WorkerPool(AsyncEnv, 2, cluster=cluster)
        engine = Engine(name, owner, owner.imap_unordered, owner.aimap_unordered, loop_thread)
    try:
        yield engine
    finally:
        owner.shutdown()
    assert cluster is None or cluster.is_empty()


class Preempted(RuntimeError):
    """What a trainer's own signal handler raises."""


class Signals:
    """A signal comes while this is pickled, or loaded in the test's process."""

    def __init__(self, as_it, pid):
        self.as_it, self.pid = as_it, pid

    def __reduce__(self):
        self.strike("is pickled")
        return Signals.load, (self.as_it, self.pid)

    def strike(self, moment):
        if (moment, os.getpid()) == (
            self.as_it,
            self.pid,
        ) and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)

    @staticmethod
    def load(as_it, pid):
        (loaded := Signals(as_it, pid)).strike("is loaded")
        return loaded


async def collect(stream):
    return [outcome async for outcome in stream]


def rewards(outcomes):
    return [outcome.value["reward"] for outcome in by_index(outcomes)]


class Contract:
    """Subclasses give `NAME`. The tests share one engine, which has to serve after each."""

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, request):
        if "Ray" in cls.NAME:
            request.getfixturevalue("shared_cluster")
        with start(cls.NAME) as engine:
            yield engine

    @pytest.fixture
    def engine(self, shared):
        yield shared
        assert rewards(shared.stream(numbered(3))) == [0, 1, 2]

    def test_each_row_has_one_outcome(self, engine):
        assert rewards(engine.stream(iter(numbered(500)))) == list(range(500))
        assert rewards(asyncio.run(collect(engine.astream(numbered(500))))) == list(range(500))
        assert list(engine.stream([])) == asyncio.run(collect(engine.astream([]))) == []

    @pytest.mark.parametrize("reader", ["sync", "async", "async, of an async source"])
    def test_an_error_of_the_source_comes_after_the_outcomes_of_its_rows(self, engine, reader):
        def source():
            yield from numbered(3, sleep=0.05)
            raise KeyError("torn")

        async def async_source():
            for row in source():
                yield row

        async def read():
            async for outcome in engine.astream(source() if reader == "async" else async_source()):
                seen.append(outcome)

        seen = []
        with pytest.raises(KeyError, match="torn"):
            seen.extend(engine.stream(source())) if reader == "sync" else asyncio.run(read())
        assert rewards(seen) == [0, 1, 2]

    def test_a_source_may_wait_for_its_own_outcomes(self, engine):
        async def main():
            answered = asyncio.Queue()

            async def source():
                for row in numbered(3):
                    yield row
                    await answered.get()

            return [answered.put_nowait(None) or outcome async for outcome in engine.astream(source())]

        assert rewards(asyncio.run(main())) == [0, 1, 2]

    @pytest.mark.parametrize(
        "error",
        [ValueError(), SystemExit(3), KeyboardInterrupt(), GeneratorExit(), asyncio.CancelledError()],
        ids=repr,
    )
    def test_a_row_or_result_that_raises_as_it_crosses_fails_alone(self, engine, error):
        rows = [{"do": "exits as it loads", "error": error}, {"x": Raises(error, as_it="is pickled")}, {}]
        for outcomes in (engine.stream(rows), asyncio.run(collect(engine.astream(rows)))):
            outcomes = by_index(outcomes)
            assert kinds(outcomes) == ["error", "error", "ok"]
            assert {outcome.failure.type_name for outcome in outcomes[:2]} == {type(error).__name__}

    @pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, Preempted])
    @pytest.mark.parametrize("as_it", ["is read", "is pickled", "is loaded"])
    def test_what_a_signal_handler_raises_reaches_the_trainer_at_once(self, engine, error, as_it):
        def handle(*_):
            raise error

        def source():
            yield {"sleep": 0.5}
            (value := Signals(as_it, os.getpid())).strike("is read")
            yield {"do": "echo", "value": value}

        handler = signal.signal(
            signal.SIGUSR1, signal.default_int_handler if error is KeyboardInterrupt else handle
        )
        seen = []
        try:
            with pytest.raises(error):
                seen.extend(engine.stream(source()))
        finally:
            signal.signal(signal.SIGUSR1, handler)
        assert not seen or (as_it == "is loaded" and kinds(seen) == ["ok"])

    def test_a_stream_that_is_dropped_in_a_cycle_is_freed(self, engine):
        class Loader:
            def __iter__(self):
                return iter(numbered(2))

        loader = Loader()
        loader.stream = engine.stream(loader)
        next(loader.stream)
        loader = weakref.ref(loader)
        list(engine.stream(numbered(2)))
        eventually(lambda: gc.collect() >= 0 and loader() is None)

    def test_an_endless_source_is_read_lazily_and_left_alone_afterwards(self, engine):
        read = itertools.count()
        stream = engine.stream({"sleep": 0.02, "n": next(read)} for _ in itertools.count())
        assert len(list(itertools.islice(stream, 20))) == 20
        stream.close()
        assert next(read) < 100_000

    @pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
    @pytest.mark.parametrize("begun", [False, True])
    def test_a_stream_that_is_read_in_a_fork_is_refused(self, engine, begun):
        stream, async_stream = engine.stream(numbered(3)), engine.astream(numbered(3))
        outcomes = [next(stream)] if begun else []
        if (child := os.fork()) == 0:
            refusals = 0
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                for read in (lambda: next(stream), lambda: asyncio.run(collect(async_stream))):
                    try:
                        read()
                    except sg.ClosedError:
                        refusals += 1
            finally:
                os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert rewards([*outcomes, *stream]) == [0, 1, 2]

    def test_a_wait_on_our_own_thread_is_refused(self, engine):
        for wait in (lambda: next(engine.stream([{}])), engine.owner.shutdown):
            with pytest.raises(sg.ShardGymError, match="shardgym's own thread"):
                engine.loop_thread.call(wait)

    @pytest.mark.timeout(method="thread")
    @pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine")
    def test_ctrl_c_at_any_moment_leaves_it_serving(self, engine):
        def interrupt(number, frame):
            if armed:
                armed.clear()
                raise Preempted if struck % 3 == 0 else KeyboardInterrupt

        def use_until_struck(how):
            is_pool = engine.name.startswith("pool")
            while armed:
                if how == 0 and is_pool:
                    engine.owner.submit({}).result()
                elif how == 1 and is_pool:
                    futures.wait([engine.owner.submit({}) for _ in range(3)])
                    list(futures.as_completed([engine.owner.submit({}) for _ in range(3)]))
                elif how == 0:
                    engine.owner.metrics()
                    engine.owner.submit({}).cancel()
                    futures.wait([engine.owner.submit({}, repeats=2, deadline=60) for _ in range(2)])
                elif how == 1:
                    list(engine.stream(numbered(8), group_size=4))
                    list(engine.owner.run_groups(numbered(4), repeats=2, priority=1))
                else:
                    list(engine.stream(numbered(8)))

        armed, moments, struck = [], random.Random(0), 0
        handler = signal.signal(signal.SIGALRM, interrupt)
        try:
            while struck < 10_000:
                try:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, moments.choice([1e-4, 2e-3])))
                    use_until_struck(struck % 4)
                except (KeyboardInterrupt, Preempted):
                    struck += 1
                if struck % 10 == 0:  # A lost wake-up or a stuck lock would stay so.
                    assert rewards(engine.stream(numbered(2))) == [0, 1]
                    assert engine.owner.submit({}).result()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)

    def test_the_cost_of_callers_that_cancel_is_linear(self, engine):
        def lines_run_for(callers):
            def trace(frame, event, _):
                if "/shardgym/" not in frame.f_code.co_filename or "/testing/" in frame.f_code.co_filename:
                    return None
                next(lines)
                return trace

            async def main():
                tasks = [
                    asyncio.create_task(collect(engine.astream([{"sleep": 0.3}]))) for _ in range(callers)
                ]
                await asyncio.sleep(0)
                engine.loop_thread.call(lambda: sys.settrace(trace))
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

            lines = itertools.count()
            # On the fake, time would run on and finish the rows.
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(engine.loop_thread, "demand_time", lambda until: None)
                asyncio.run(main())
                engine.loop_thread.call(lambda: sys.settrace(None))
            list(engine.stream([{}]))
            return next(lines)

        # A look through the queue for each of them would take thousands of lines.
        assert lines_run_for(4000) / 4000 < 500

    def test_threads_get_their_own_outcomes(self, engine):
        def use(base):
            seen[base] = rewards(engine.stream({"n": base + n} for n in range(50)))

        seen = {}
        threads = [threading.Thread(target=use, args=[base]) for base in range(0, 400, 100)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert seen == {base: list(range(base, base + 50)) for base in range(0, 400, 100)}

    def test_shutdown_cancels_each_row_of_a_list_and_ends_an_endless_source_loudly(self, shared):
        with start(self.NAME) as engine:
            endless = engine.stream(itertools.repeat({}))
            next(endless)
            listed = engine.stream([{}] + [{"sleep": 50}] * 99)
            outcomes = [next(listed)]
            engine.owner.shutdown()
        assert kinds([*outcomes, *listed]) == ["ok"] + ["cancelled"] * 99
        with pytest.raises(sg.ClosedError, match="more still to come"):
            list(endless)
        with pytest.raises(sg.ClosedError):
            engine.stream([{}])


class OnRay(Contract):
    @pytest.fixture
    def ray_cluster(self, shared_cluster):
        """These tests share an engine, whose group outlasts each of them."""

    @pytest.fixture(autouse=True)
    def run_with_the_other_tests_of_the_cluster(self, ray_cluster):
        pass


class TestShardsOnTheFake(Contract):
    NAME = "shards on the fake"


class TestPoolOnTheFake(Contract):
    NAME = "pool on the fake"


class TestLocalPool(Contract):
    NAME = "pool on this machine"


class TestShardsOnRay(OnRay):
    NAME = "shards on Ray"


class TestPoolOnRay(OnRay):
    NAME = "pool on Ray"
