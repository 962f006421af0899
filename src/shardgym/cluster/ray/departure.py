"""Seeing to it that Ray learns of this process's death, and so ends what the process owns.

A node learns of it when a socket closes, and a fork, such as a DataLoader's worker, holds that socket open.
"""

import functools
import logging
import os
import subprocess
import threading

from shardgym.cluster.ray import private
from shardgym.process import sentries

logger = logging.getLogger(__name__)


class _Watch:
    """The sentry of this process, which lasts as long as the process owns something on the cluster."""

    lock = threading.Lock()
    connection: object = None
    needless_for: object = None
    reasons: set[object] = set()  # noqa: RUF012
    sentry: subprocess.Popen[bytes] | None = None


def watch(reason: object) -> None:
    """This process owns something on the connected cluster, until `unwatch(reason)` or `ray.shutdown`."""
    with _Watch.lock:
        if (connection := private.connection()) != _Watch.connection:
            _dismiss()
            _Watch.connection = connection
        if connection in (None, _Watch.needless_for):
            return
        _Watch.reasons.add(reason)
        if _Watch.sentry is None or _Watch.sentry.poll() is not None:
            private.after_shutdown(functools.partial(_leave, os.getpid()))
            try:
                _Watch.sentry = sentries.hang_up_at_death(private.node_sockets())
            except OSError as error:
                logger.warning(
                    "If this process is killed, its actors will last as long as its forks: %s", error
                )


def unwatch(reason: object) -> None:
    with _Watch.lock:
        _Watch.reasons.discard(reason)
        if not _Watch.reasons:
            _dismiss()


def note_own_cluster() -> None:
    """The connected cluster ends with this process anyway."""
    with _Watch.lock:
        _Watch.needless_for = private.connection()


def _leave(pid: int) -> None:
    if os.getpid() == pid:  # A fork runs `ray.shutdown` too as it exits.
        with _Watch.lock:
            _dismiss()


def _dismiss() -> None:
    _Watch.reasons.clear()
    if _Watch.sentry is not None:
        _Watch.sentry.kill()
        _Watch.sentry.wait()
        _Watch.sentry = None
