"""Ending what a thread does for a call that nobody waits for. No signal reaches such a thread's Python code."""

import ctypes
import threading
import time

from shardgym.process.tree import kill_started_by

# Blocking code that is no longer wanted gets this long to end by itself.
GRACE_SECONDS = 0.25


class CallInterrupted(BaseException):
    """Raised inside a call's blocking code when the call has timed out or its episode was closed."""


_raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
_INTERRUPTED = ctypes.py_object(CallInterrupted)


class ThreadWork:
    """The thread sets `began` for as long as it may be struck, and clears it before it calls anything else."""

    __slots__ = ("_clock_id", "_ident", "_native_id", "_struck_at_cpu", "began", "ident")

    def __init__(self, thread: threading.Thread) -> None:
        self.began: float | None = None
        self.ident = thread.ident or 0
        self._ident = ctypes.c_ulong(self.ident)
        self._native_id = thread.native_id or 0
        self._clock_id = time.pthread_getcpuclockid(thread.ident or 0)
        self._struck_at_cpu = -1.0

    def cpu_seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock_id)
        except OSError:  # It has ended.
            return 0.0

    def strike(self) -> None:
        """Raise in the thread, and kill the processes that the call has started, for which it may be waiting.

        If it has run since the last time, it caught that.
        """
        cpu = self.cpu_seconds()
        # Python lets no other thread run between this test and the raise, as nothing is called there.
        if cpu != self._struck_at_cpu and (began := self.began) is not None:
            _raise_in(self._ident, _INTERRUPTED)
            self._struck_at_cpu = cpu
            kill_started_by(self._native_id, time.monotonic() - began)
