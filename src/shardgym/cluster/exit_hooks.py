"""What must be shut down before this process leaves Ray: shard sets and pools that are still open."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

_lock = threading.Lock()
_exit_hooks: dict[Callable[[], object], int] = {}


def ray_is_connected() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def add(shutdown: Callable[[], object]) -> None:
    """Have `shutdown` called at exit, or when a local cluster ends."""
    with _lock:
        _exit_hooks[shutdown] = os.getpid()
        # Exit handlers run last first, and this one has to run before Ray's.
        atexit.unregister(run_all)
        atexit.register(run_all)


def remove(shutdown: Callable[[], object]) -> None:
    with _lock:
        _exit_hooks.pop(shutdown, None)


def run_all() -> None:
    with _lock:
        ours = [shutdown for shutdown, pid in _exit_hooks.items() if pid == os.getpid()]
        _exit_hooks.clear()
    for shutdown in reversed(ours):
        try:
            shutdown()
        except Exception:
            logger.exception("A shutdown at exit failed")
