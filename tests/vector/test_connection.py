"""The waits on a socket whose other end says nothing, as on a node that has died."""

import itertools
import os
import signal
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgym.backends.wire import Endpoint, Inbox, packet
from shardgym.vector.connection import Connection, exchange


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = Connection(0, range(1))
        connection.dial(Endpoint(*listener.getsockname(), b"", b""), 0)
        yield connection
        connection.drop()


@pytest.mark.parametrize("size", [10, 50_000_000])
def test_both_sending_and_receiving_end_at_the_deadline(silent, size):
    (failure,) = exchange({silent: packet(bytes(size))}, 0.1, lambda _: True).values()
    assert failure.kind == "timeout" and not silent.settled


def test_a_wait_ends_once_the_owner_has_given_the_replica_up(silent):
    answers = itertools.chain([True, True], itertools.repeat(False))
    (failure,) = exchange({silent: packet(b"step")}, 1e9, lambda _: next(answers)).values()
    assert failure.kind == "crashed"


def test_a_fork_does_not_keep_the_envs_of_a_dead_holder_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = Connection(0, range(1))
        connection.dial(Endpoint(*listener.getsockname(), b"", b""), 0)
        if not (loader := os.fork()):
            time.sleep(60)
            os._exit(0)
        try:
            connection._sockets.pop().close()  # As the holder's death does.
            with listener.accept()[0] as workers_end:
                workers_end.settimeout(10)
                assert workers_end.recv(1) == b""
        finally:
            os.kill(loader, signal.SIGKILL)
            os.waitpid(loader, 0)


@given(st.lists(st.integers(0, 20_000), max_size=4), st.integers(1, 9000))
def test_messages_arrive_whole_however_they_are_cut(sizes, most_bytes):
    inbox = Inbox()
    inbox.trusted = True
    for size in sizes:
        body = (bytes(range(251)) * 80)[:size]
        rest = memoryview(packet(body, 1.5))
        while rest:
            count = min(most_bytes, len(rest), len(inbox.space()))
            inbox.space()[:count], rest = rest[:count], rest[count:]
            assert inbox.advance(count) == (None if rest else (body, 1.5))


def test_an_inbox_keeps_a_large_buffer_only_while_messages_need_it():
    inbox = Inbox(trusted=True)

    def room_after(size):
        rest, message = memoryview(packet(bytes(size))), None
        while rest:
            count = min(len(space := inbox.space()), len(rest))
            space[:count], rest = rest[:count], rest[count:]
            message = inbox.advance(count)
        assert len(message[0]) == size
        return len(inbox.space())

    assert room_after(2**26) > 2**26
    assert room_after(10) == room_after(10) == 4096
