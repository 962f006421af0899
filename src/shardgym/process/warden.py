"""The process that stands between an owner and its child, and leaves no descendant behind.

The owner holds the other end of `control`. The warden writes `pid N`, and `exit CODE` once the child and
all that it started are gone. The owner writes `stop SECONDS`; its death reads as a stop too.
The warden also keeps the child's log, and writes `trouble TEXT` if output is lost.
"""

import contextlib
import os
import select
import signal
import sys
import time

from shardgym.process import tree
from shardgym.process.scribe import Scribe
from shardgym.process.spool import open_output

ORPHAN_GRACE_SECONDS = 2.0
_PARENT_POLL_SECONDS = 0.5
_LOG_FOLDER_SECONDS = 1.0
_WATCHED = {signal.SIGCHLD, signal.SIGTERM}


def fork_ward(control: int, passed_fds: list[int], log: str = "", echo: bool = False) -> None:
    """Fork, and return in the child only. The parent watches it until it ends, and then exits.

    With a `log`, the file for its tail is taken from the end of `passed_fds`.
    """
    parent = os.getppid()
    tree.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_SETMASK, _WATCHED)
    if log:
        tail, output, opened = passed_fds.pop(), open_output(), os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(control)
        os.setpgid(0, 0)
        tree.die_with_parent()
        # Ray's threads block SIGINT, and a shell's background jobs ignore it. Both are inherited.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in _WATCHED:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if log:
            os.close(tail)
            _enter_log(output, opened)
        return
    try:
        for fd in passed_fds:
            os.close(fd)
        _tell(control, f"pid {pid}")
        if log:
            os.close(output[1])
            os.close(opened[0])
            scribe = Scribe(
                output[0],
                log,
                lambda text: _tell(control, f"trouble {text}"),
                tail=tail,
                opened=opened[1],
                echo=echo,
            )
        code = _watch(pid, control, parent)
        tree.kill_children()
        if log:
            scribe.close()
        _tell(control, f"exit {code}")
    finally:
        os._exit(0)


def _enter_log(output: tuple[int, int], opened: tuple[int, int]) -> None:
    """The child may write files of its own beside the log, so it waits a moment for the folder."""
    os.dup2(output[1], 1)
    os.dup2(output[1], 2)
    for fd in (*output, opened[1]):
        os.close(fd)
    poller = select.poll()
    poller.register(opened[0], select.POLLIN)
    poller.poll(_LOG_FOLDER_SECONDS * 1000)
    os.close(opened[0])


def _tell(control: int, line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(control, os.fsencode(line).replace(b"\n", b" ") + b"\n")


def wake_on_signals() -> tuple[int, int]:
    """A pipe that gets the number of each SIGCHLD and SIGTERM."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in _WATCHED:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader, writer


def reap() -> dict[int, int]:
    """The exit code of each child that has ended."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _watch(pid: int, control: int, parent: int) -> int:
    signals, _ = wake_on_signals()
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(signals, select.POLLIN)
    kill_at = float("inf")
    while pid not in (codes := reap()):
        wait_seconds = min(kill_at - time.monotonic(), _PARENT_POLL_SECONDS)
        if wait_seconds <= 0:
            tree.send_signal(pid, signal.SIGKILL)
            tree.send_signal(-pid, signal.SIGKILL)
            wait_seconds = _PARENT_POLL_SECONDS
        ready = dict(poller.poll(wait_seconds * 1000))
        grace = None
        if (signals in ready and signal.SIGTERM in os.read(signals, 4096)) or os.getppid() != parent:
            grace = ORPHAN_GRACE_SECONDS
        if control in ready:
            words = []
            with contextlib.suppress(OSError):
                words = os.read(control, 4096).split()
            grace = min(map(float, words[1::2]), default=ORPHAN_GRACE_SECONDS)
            if not words:
                poller.unregister(control)
        if grace is not None:
            if grace and kill_at == float("inf"):
                tree.send_signal(pid, signal.SIGTERM)
            kill_at = min(kill_at, time.monotonic() + grace)
    return codes[pid]


def main() -> None:
    """Run `OWNER_PID CONTROL_FD PASSED_FDS LOG ECHO COMMAND...` under two watchers.

    Ray kills a dying actor's direct children, which would take a single watcher before it could clean up.
    Here either one finishes the job if the other is killed.
    """
    owner, control = int(sys.argv[1]), int(sys.argv[2])
    passed_fds = [int(fd) for fd in sys.argv[3].split(",") if fd]
    log, echo, command = sys.argv[4], sys.argv[5] == "1", sys.argv[6:]
    tree.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _WATCHED)
    warden = os.fork()
    if warden == 0:
        os.setsid()
        fork_ward(control, passed_fds, log, echo)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            os.write(2, f"Cannot run {command[0]}: {error}\n".encode())
            os._exit(127)
    for fd in passed_fds:
        os.close(fd)
    while warden not in reap():
        caught = signal.sigtimedwait(_WATCHED, _PARENT_POLL_SECONDS)
        # A fork of the owner may hold `control` open, so its end of file alone is not enough.
        if os.getppid() != owner or (caught and caught.si_signo == signal.SIGTERM):
            tree.send_signal(warden, signal.SIGTERM)
    tree.kill_children()
    os._exit(0)
