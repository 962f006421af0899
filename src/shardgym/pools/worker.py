"""What runs in a pool's warm parent, and in each worker that is forked from it."""

import asyncio
import contextlib
import faulthandler
import gc
import io
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from types import CoroutineType, FrameType
from typing import Any

from shardgym.outcome import Failure, id_of
from shardgym.pools import journal, memory
from shardgym.pools.reseeding import Step, plan_reseeding, reseed
from shardgym.pools.seed_origins import SeedOrigins
from shardgym.pools.target import UNLOADABLE_ITEM, UNPICKLABLE_RESULT, Target, pickled_failure
from shardgym.process import stacks
from shardgym.process.line_tags import tag_output, tag_records
from shardgym.shipping import Imports, dumps

# An item that is quicker than this has touched a few megabytes at most.
_PEAK_CHECK_SECONDS = 0.001


class _Preloaded:
    """Set once in the warm parent, which has one thread."""

    target: Any = None
    init_args: tuple[Any, ...] = ()
    init_kwargs: Any = None
    reseeding: Sequence[Step] = ()
    failure: Failure | None = None


class _Running:
    """Set in a worker."""

    key = 0  # Of the item that runs.
    has_log = False  # If not, the output is its owner's own.


def _current_id() -> str:
    return id_of(key) if (key := _Running.key) else ""


class _LenientFile(io.FileIO):
    """A local pool prints to its owner's output, whose full disk or closed pipe must not fail an item."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            if (count := super().write(data)) is not None:
                return count
        return memoryview(data).nbytes


def _lenient(stream: Any) -> io.TextIOWrapper:
    file: Any = _LenientFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        file if stream.write_through else io.BufferedWriter(file),
        stream.encoding,
        stream.errors,
        line_buffering=True,  # A kill would lose what is still in a buffer.
        write_through=stream.write_through,
    )


def preload(first: list[str], imports: Imports, code: bytes) -> None:
    """Load the pool's function or class, and with it the modules that it needs."""
    imports.install(first)
    sys.stdout, sys.stderr = _lenient(sys.stdout), _lenient(sys.stderr)
    # Before any of the user's code, which may log with the field, or wrap the streams.
    tag_records(_current_id)
    tag_output(lambda: _current_id() if _Running.has_log else "")
    try:
        origins = SeedOrigins(code)
        with origins.watching():
            _Preloaded.target, _Preloaded.init_args, _Preloaded.init_kwargs, warmup = pickle.loads(code)
            if warmup is not None:
                warmup()
                gc.collect()
        _Preloaded.reseeding = plan_reseeding(origins)
        if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
            raise RuntimeError(
                "Loading the pool's code connected to Ray, and a process with Ray's threads cannot be "
                "forked. Move ray.init() under `if __name__ == '__main__'`, or into the class's constructor."
            )
    except BaseException as error:
        _Preloaded.failure = Failure.from_exception(error)


def serve(file: int, bell: int, crash_log: int, memory_cap: int | None, has_log: bool) -> None:
    """Build the worker, and run batches on this, the main thread, until told to close."""
    faulthandler.enable(crash_log)
    _Running.has_log = has_log
    journal.record(file, time.monotonic(), True, b"")
    reseed(_Preloaded.reseeding)
    failure = _Preloaded.failure
    try:
        worker = None if failure else _Worker(file, memory_cap)
    except BaseException as error:
        worker, failure = None, Failure.from_exception(error)
    if worker is not None:
        worker.answer_for_items(crash_log)
    journal.record(file, time.monotonic(), worker is not None, dumps(failure or os.getpid()))
    over = memory_cap is not None and memory.has_peaked_over(memory_cap)
    os.write(bell, journal.OVER_MEMORY if over else journal.DONE)
    while (order := os.read(bell, 1)) == journal.RUN and worker is not None:
        os.write(bell, worker.run(*journal.read_request(file)))
    if order == journal.CLOSE and worker is not None:
        worker.close()


class _Worker:
    def __init__(self, file: int, memory_cap: int | None) -> None:
        self._file = file
        self._memory_cap = memory_cap
        self._pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._coroutine: Any = None
        self._target = Target(_Preloaded.target, _Preloaded.init_args, _Preloaded.init_kwargs)

    def answer_for_items(self, crash_log: int) -> None:
        """Tell where an item is when its time is up."""

        def stand_still(_: int, frame: FrameType | None) -> None:
            # The signal may have cut short a call in C, so what the item would go on to return is no result.
            try:
                stack = stacks.of_frame(frame) or stacks.of_awaitable(self._coroutine)
                os.write(crash_log, stacks.as_dump(stack))
            finally:
                os._exit(1)

        signal.signal(stacks.DUMP_ALL_SIGNAL, stand_still)
        stacks.allow_dumps(crash_log)

    def run(
        self, payloads: list[bytes], limit: float, budget: float, keys: Sequence[int], method: str | None
    ) -> bytes:
        """Run as much of a `journal.Request` as its budget allows, and return what to ring."""
        function = self._target.function(method)
        started = journal.record(self._file, time.monotonic(), True, b"")
        stop_at = started + budget
        room = journal.MOST_RESULT_BYTES
        for _Running.key, payload in zip(keys, payloads, strict=True):
            ok, data = self._run_one(function, payload)
            signal.alarm(0)  # One that the item left set would ring in the next.
            if os.getpid() != self._pid:  # The item forked, and its child has returned as well.
                os._exit(0)
            cap = self._memory_cap
            if cap and time.monotonic() - started > _PEAK_CHECK_SECONDS and memory.has_peaked_over(cap):
                return journal.OVER_MEMORY
            ended = journal.record(self._file, time.monotonic(), ok, data)
            # The clock is read after the write. A host that has seen no record by one of these times
            # thus knows that the next item will not start.
            room -= len(data)
            if time.monotonic() >= min(stop_at, started + limit) or room < 0:
                break
            started = ended
        _Running.key = 0
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        return journal.DONE

    def _run_one(self, function: Callable[[Any], Any], payload: bytes) -> tuple[bool, bytes]:
        blame = UNLOADABLE_ITEM
        try:
            item = pickle.loads(payload)
            blame = ""
            value = function(item)
            if type(value) is CoroutineType:
                value = self._finish(value)
            blame = UNPICKLABLE_RESULT
            return True, dumps(value, "result")
        except BaseException as error:
            return False, pickled_failure(error, blame)

    def _finish(self, coroutine: Any) -> Any:
        # One loop for the worker's life, as a client session is tied to the loop that first used it.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
        self._coroutine = coroutine
        return self._loop.run_until_complete(coroutine)

    def close(self) -> None:
        if type(closing := self._target.close()) is CoroutineType:
            self._finish(closing)
