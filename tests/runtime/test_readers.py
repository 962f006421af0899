"""A stream that is left, closed or waited for in vain. Time stands still on the fake until a test lets it run."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.envs import kinds, numbered
from tests.runtime.test_stream_contract import collect, rewards, start
from tests.support import eventually


@pytest.fixture(params=["shards", "pool"])
def engine(request):
    with start(f"{request.param} on the fake") as engine:
        yield engine


@contextlib.contextmanager
def time_stands_still(engine):
    """The event is set once a caller waits."""
    waits = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.loop_thread, "demand_time", lambda until: waits.set())
        yield waits


def open_rows(engine):
    ledger = (getattr(engine.owner, "_dispatcher", None) or engine.owner._engine).ledger
    return engine.loop_thread.call(lambda: len(ledger.open_rows()))


def assert_counted(engine, cancelled):
    if engine.name.startswith("shards"):
        metrics = engine.owner.metrics()
        assert (metrics["env/failures/cancelled"], metrics["env/in_flight"]) == (cancelled, 0)


async def by_wait_for(stream):
    await asyncio.wait_for(anext(stream), 0.01)


async def in_a_task_of_its_own(stream):
    await asyncio.wait_for(asyncio.ensure_future(anext(aiter(stream))), 0.01)


async def in_a_loop(stream):
    async with asyncio.timeout(0.01):
        async for _ in stream:
            pass


@pytest.mark.parametrize("wait", [by_wait_for, in_a_task_of_its_own, in_a_loop])
@pytest.mark.parametrize("source", ["a list", "async"])
def test_a_stream_goes_on_after_a_wait_has_timed_out(engine, wait, source):
    async def rows():
        for row in numbered(4, sleep=2):
            yield row

    async def main():
        stream = engine.astream(numbered(4, sleep=2) if source == "a list" else rows())
        with time_stands_still(engine):
            for _ in range(2):
                with pytest.raises(TimeoutError):
                    await wait(stream)
        return await collect(stream)

    assert rewards(asyncio.run(main())) == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [3, 3000])
def test_another_thread_closes_a_stream_that_is_being_read(engine, count):
    stream = engine.stream(numbered(count, sleep=5))
    with time_stands_still(engine) as waits, ThreadPoolExecutor() as threads:
        reader = threads.submit(list, stream)
        waits.wait()
        stream.close()
        assert kinds(reader.result()) == ["cancelled"] * count
    assert_counted(engine, count)


def test_an_endless_source_is_left_alone_once_another_thread_has_closed_its_stream(engine):
    read = itertools.count()
    stream = engine.stream({"sleep": 5, "n": next(read)} for _ in itertools.count())
    with time_stands_still(engine) as waits, ThreadPoolExecutor() as threads:
        reader = threads.submit(list, stream)
        waits.wait()
        stream.close()
        assert kinds(reader.result()) == ["cancelled"] * next(read)


def test_a_close_between_two_reads_of_another_thread_does_not_look_like_the_end(engine):
    stream = engine.stream([{}, {"sleep": 5}, {"sleep": 5}])
    with ThreadPoolExecutor(1) as reader:
        first = reader.submit(next, stream).result()
        stream.close()
        assert_counted(engine, 2)
        assert kinds([first, *reader.submit(list, stream).result()]) == ["ok", "cancelled", "cancelled"]
    assert_counted(engine, 2)


@pytest.mark.parametrize("closer", ["task", "thread"])
def test_an_async_stream_is_closed_while_it_waits_for_its_rows_and_its_source(engine, closer):
    async def main():
        async def source():
            for row in numbered(3, sleep=5):
                yield row
            dry.set()
            await asyncio.Event().wait()

        dry, stream = asyncio.Event(), engine.astream(source())
        reader = asyncio.create_task(collect(stream))
        await dry.wait()
        await (stream.aclose() if closer == "task" else asyncio.to_thread(stream.close))
        return await reader

    with time_stands_still(engine):
        assert kinds(asyncio.run(main())) == ["cancelled"] * 3
    assert_counted(engine, 3)


def test_cancelling_the_task_that_loops_over_a_stream_ends_its_rows(engine):
    async def main():
        stream = engine.astream(numbered(3, sleep=5))
        reader = asyncio.create_task(collect(stream))
        await asyncio.sleep(0)
        assert open_rows(engine) == 3
        reader.cancel()
        await asyncio.wait([reader])
        assert open_rows(engine) == 0

    with time_stands_still(engine):
        asyncio.run(main())


def test_the_ways_to_leave_a_generator_all_cancel_the_tail(engine):
    rows = [{}, {"sleep": 5}]

    async def main():
        async with contextlib.aclosing(engine.astream(rows)) as stream:
            assert isinstance(stream, AsyncGenerator) and (await stream.asend(None)).ok
        assert open_rows(engine) == 0 and await anext(stream, None) is None
        await anext(left_open)

    with contextlib.closing(engine.stream(rows)) as stream:
        assert isinstance(stream, Generator) and iter(stream) is stream and stream.send(None).ok
    assert open_rows(engine) == 0 and next(stream, None) is None
    next(stream := engine.stream(rows))
    with pytest.raises(KeyError):
        stream.throw(KeyError())
    assert open_rows(engine) == 0
    for _ in engine.stream(rows):
        break
    assert open_rows(engine) == 0
    left_open = engine.astream(rows)
    asyncio.run(main())
    eventually(lambda: open_rows(engine) == 0)


async def from_queue(waiting):
    while (row := await waiting.get()) is not None:
        yield row


async def leave_while_it_reads(stream, waiting, how):
    waiting.put_nowait({"n": 0})
    assert (await anext(stream)).ok
    await asyncio.sleep(0)
    if how == "aclose":
        await stream.aclose()
    else:
        stream.close()
        assert await collect(stream) == []
    await asyncio.sleep(0.01)


@pytest.mark.parametrize("how", ["aclose", "close"])
@pytest.mark.parametrize("pause", [0, 0.01])
def test_an_async_generator_goes_on_in_its_next_stream_with_no_row_lost(engine, how, pause):
    async def main():
        rows = from_queue(waiting := asyncio.Queue())
        await leave_while_it_reads(engine.astream(rows), waiting, how)
        for row in ({"n": 1}, {"n": 2}, None):
            waiting.put_nowait(row)
        if pause:
            await asyncio.sleep(pause)
        return await collect(engine.astream(rows))

    assert rewards(asyncio.run(main())) == [1, 2]


@pytest.mark.parametrize("how", ["aclose", "close"])
def test_a_generator_that_only_its_stream_held_takes_no_more_from_a_queue(engine, how):
    async def main():
        stream = engine.astream(from_queue(waiting := asyncio.Queue()))
        await leave_while_it_reads(stream, waiting, how)
        waiting.put_nowait({"n": 1})
        await asyncio.sleep(0.01)
        return waiting.qsize()

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("engine", ["shards"], indirect=True)
def test_a_deadline_does_not_end_an_async_generator(engine):
    async def main():
        rows, seen = from_queue(waiting := asyncio.Queue()), []
        for n in range(3):
            waiting.put_nowait({"n": n, "sleep": 5})
            seen += [group.row["n"] async for group in engine.owner.arun_groups(rows, deadline=1)]
        return seen

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_row_that_an_async_iterator_has_given_gets_its_outcome_at_a_close(engine):
    class Rows:
        def __aiter__(self):
            return self

        def __anext__(self):
            return waiting.get()

    async def main():
        waiting.put_nowait({})
        await anext(stream := engine.astream(Rows()))
        waiting.put_nowait({})
        await asyncio.sleep(0.01)
        stream.close()
        return await collect(stream)

    waiting = asyncio.Queue()
    assert [(out.index, out.failure.kind) for out in asyncio.run(main())] == [(1, "cancelled")]


@pytest.mark.parametrize("how", ["cancel", "aclose"])
def test_a_stream_is_ended_while_its_reader_is_in_the_loops_body(engine, how):
    async def main():
        async def read():
            async for outcome in stream:
                seen.append(outcome)
                inside.set()
                await go_on.wait()

        stream, seen = engine.astream([{}, {"sleep": 5}, {"sleep": 5}]), []
        inside, go_on = asyncio.Event(), asyncio.Event()
        reader = asyncio.create_task(read())
        await inside.wait()
        if how == "cancel":
            reader.cancel()
            await asyncio.wait([reader])
            assert open_rows(engine) == 0
            return seen + await collect(stream)
        await stream.aclose()
        go_on.set()
        await reader
        return seen

    assert kinds(asyncio.run(main())) == ["ok", "cancelled", "cancelled"]
    assert_counted(engine, 2)


def test_a_task_that_has_handed_its_stream_on_may_be_cancelled(engine):
    async def main():
        async def read_one():
            async for _ in stream:
                break
            left.set()
            await asyncio.Event().wait()

        stream, left = engine.astream([{}, {"sleep": 5}, {"sleep": 9}]), asyncio.Event()
        first = asyncio.create_task(read_one())
        await left.wait()
        second = await anext(stream)
        first.cancel()
        await asyncio.wait([first])
        return [second, await anext(stream)]

    assert [(out.index, out.ok) for out in asyncio.run(main())] == [(1, True), (2, True)]


def test_streams_leave_nothing_on_a_task_that_outlives_them(engine):
    async def main():
        before = len(asyncio.current_task()._callbacks)
        for _ in range(5):
            await collect(engine.astream([{}]))
        await asyncio.sleep(0)
        return len(asyncio.current_task()._callbacks) - before

    assert asyncio.run(main()) == 0
