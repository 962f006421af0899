"""The worker process of a replica."""

import asyncio
import atexit
import faulthandler
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from types import FrameType

from shardgym.backends.registry import create_backend
from shardgym.process import child, stacks
from shardgym.process.line_tags import tag_output, tag_records
from shardgym.process.ports import allow_many_sockets
from shardgym.shards.worker.frames import FrameReader, frame
from shardgym.shards.worker.row_loop import RowLoop
from shardgym.shards.worker.runner import Runner
from shardgym.shards.worker.shared_state import INTERRUPT_SIGNAL, open_shared_state
from shardgym.shards.worker_messages import Failed, Note, Start


def main() -> None:
    """Serve `CHANNEL_FD SHARED_STATE_FD DUMP_FD FAILURE_LOG_FD IMPORT_PATH...` until the channel closes or SIGTERM."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    shared = open_shared_state(int(sys.argv[2]))
    os.close(int(sys.argv[2]))
    dumps, failure_log = map(int, sys.argv[3:5])
    for fd in (dumps, failure_log):
        os.set_inheritable(fd, False)
    sys.path[:] = dict.fromkeys([*sys.argv[5:], *sys.path])
    del sys.argv[1:]
    faulthandler.enable()
    stacks.allow_dumps(dumps)
    # Each row in flight may hold a socket.
    allow_many_sockets()
    loop = RowLoop(shared)
    # Sync environments may run the thread's loop themselves, so that is another.
    asyncio.set_event_loop(asyncio.new_event_loop())
    code = 1
    try:
        loop.run_until_complete(_serve(channel, shared, failure_log))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # A normal exit would wait for the threads that users' code has left running.
        atexit._run_exitfuncs()
        os._exit(code)


class _ToDriver(logging.Handler):
    def __init__(self, send: Callable[[bytes], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(frame(Note(record.getMessage())))


async def _serve(channel: socket.socket, shared: memoryview, failure_log: int) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    reader = FrameReader()
    pid = os.getpid()

    def on_sigterm(*_: object) -> None:
        # There is nothing to close before start-up ends, or in a fork that users' code has made.
        if not runner.ready or os.getpid() != pid:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        loop.call_soon_threadsafe(stopping.set)

    def on_interrupt(_: int, frame: FrameType | None) -> None:
        runner.locator.on_signal(frame)
        runner.rows.interrupt()

    def write(data: bytes) -> None:
        # At once and whole: a finished row must not be lost with a later row's crash.
        try:
            channel.sendall(data)
        except OSError:
            stopping.set()

    def receive() -> None:
        try:
            data = channel.recv(2**18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            loop.remove_reader(channel)
            stopping.set()
        for message in reader.feed(data):
            if isinstance(message, Start):
                message.assignment.imports.install(first=sys.path)
            runner.receive(message)

    # Trouble with the log of a backend's server cannot be told in a log.
    child.logger.setLevel(logging.WARNING)
    child.logger.addHandler(_ToDriver(lambda data: loop.call_soon_threadsafe(write, data)))
    runner = Runner(write, shared, create_backend, failure_log=failure_log)
    tag_output(runner.locator.current_id)
    tag_records(runner.locator.current_id)
    signal.signal(INTERRUPT_SIGNAL, on_interrupt)
    signal.signal(signal.SIGTERM, on_sigterm)
    channel.setblocking(True)
    loop.add_reader(channel, runner.chores.guarded(receive))
    await stopping.wait()
    # If the actor sent the signal, it ignores this.
    write(frame(Failed("crashed", "The worker process got SIGTERM from outside.")))
    await runner.close()
