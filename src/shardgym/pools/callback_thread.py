"""Resolves futures off the loop, where a slow callback would hold up every time limit."""

import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5.0


class CallbackThread:
    """A thread that runs callbacks in order. Unlike an executor, it can start after the main thread ends."""

    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="shardgym-pool", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while (callback := self._callbacks.get()) is not None:
            try:
                callback()
            except BaseException:
                logger.exception("A callback of a pool's future failed")
            del callback  # It holds its pool.

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def hand_over(self, callback: Callable[[], None]) -> None:
        """Once closed, this runs the callback itself."""
        with self._lock:
            if not self._closed:
                self._callbacks.put(callback)
                return
        callback()

    def close(self) -> None:
        """Give the callbacks that wait a bounded time to run."""
        with self._lock:
            self._closed = True
            self._callbacks.put(None)
        if not self.is_current():
            self._thread.join(_CLOSE_SECONDS)
