"""Waiting for Ray's head, which may vanish without a word. Ray's own calls then block for minutes."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from shardgym.cluster.protocol import DisconnectedError
from shardgym.cluster.reply import Reply
from shardgym.cluster.silence import BEATS

T = TypeVar("T")

# A head is called silent no sooner than this, however short a deadline is. Clean-up waits no longer.
LEAST_SILENCE_SECONDS = 3.0
# For a call with no deadline of its own, or a long one. TCP may need 25 s to get over a cut of 12 s.
SILENCE_SECONDS = 30.0
_BRIEF_SECONDS = 0.25
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


class SilentHeadError(DisconnectedError):
    """Ray's head does not answer. It may come back."""

    @classmethod
    def after(cls, seconds: float) -> "SilentHeadError":
        return cls(
            f"Ray's head has not answered for {seconds:.0f} s. Check that its GCS runs, and that this host "
            "reaches it."
        )


def patience(deadline_seconds: float) -> float:
    """The silence that a caller with this deadline bears. 0 is no deadline."""
    return min(max(deadline_seconds or SILENCE_SECONDS, LEAST_SILENCE_SECONDS), SILENCE_SECONDS)


def ask(function: Callable[[], T], deadline_seconds: float = 0) -> T:
    """Block for the result of a call that needs the head. Raises `SilentHeadError`, and the call then goes on."""
    reply, seconds = _begin(function), patience(deadline_seconds)
    for _ in range(BEATS):
        reply.wait(seconds / BEATS)
    if not reply.done():
        raise SilentHeadError.after(seconds)
    return reply.result()


class _Silence:
    """Until when clean-up is not waited for, as one step of it has just met silence. Any thread may set it."""

    until = 0.0


def tell(function: Callable[[], object]) -> None:
    """Make a call that cleans up. Under a silent head it is left to finish by itself."""
    reply = _begin(function)
    reply.wait(_BRIEF_SECONDS if time.monotonic() < _Silence.until else LEAST_SILENCE_SECONDS)
    _Silence.until = 0.0 if reply.done() else time.monotonic() + SILENCE_SECONDS
    if reply.done():
        reply.result()


def _begin(function: Callable[[], T]) -> Reply[T]:
    reply: Reply[T] = Reply(lambda: None)

    def run() -> None:
        try:
            reply.set_result(function())
        except BaseException as error:
            reply.set_exception(error)

    try:
        # Not on the control thread: pickling a user's arguments may need that one.
        threading.Thread(target=run, name="shardgym-head", daemon=True).start()
    except RuntimeError:  # Early releases of Python 3.12 start no thread at exit.
        run()
    return reply


def knock(address: str, seconds: float) -> None:
    """Raises `OSError` or `ValueError` unless a server answers. The kernel accepts for a stopped one, too."""
    parts = urlsplit(f"//{address}")
    if parts.port is None:
        raise ValueError("an address has the form HOST:PORT")
    with (
        socket.create_connection((parts.hostname, parts.port), seconds) as connection,
        contextlib.suppress(ConnectionError),  # Under TLS, the answer is to hang up.
    ):
        connection.sendall(_HTTP2_GREETING)
        connection.recv(1)
