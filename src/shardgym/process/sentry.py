"""The process that cleans up after one that cannot have a warden, because someone else started it.

It outlives its charge by a moment: it hangs up sockets that a fork would keep open, or kills what carries the
charge's mark.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time

from shardgym.process import marks, tree

_POLL_SECONDS = 0.2


def main() -> None:
    """Run `sockets PID FD...` as a child of that process, or `marked PID LIMIT MARK`."""
    duty, pid, numbers = sys.argv[1], int(sys.argv[2]), list(map(int, sys.argv[3:]))
    # Whatever ends the charge may be aimed at all its children.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if duty == "sockets":
        _hang_up_after(pid, numbers)
    else:
        _kill_marked_after(pid, marks.Mark(*numbers))


def _hang_up_after(parent: int, fds: list[int]) -> None:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLHUP)
    while os.getppid() == parent:
        if len(poller.poll(0)) == len(fds):  # The other side has hung up.
            return
        time.sleep(_POLL_SECONDS)
    for fd in fds:
        # Unlike `close`, this ends the connection for all who hold it.
        with contextlib.suppress(OSError), socket.socket(fileno=fd) as connection:
            connection.shutdown(socket.SHUT_RDWR)


def _kill_marked_after(pid: int, mark: marks.Mark) -> None:
    born = tree.birth(pid)
    if os.fork():  # Ray kills a dying actor's direct children.
        return
    while born is not None and tree.birth(pid) == born:
        time.sleep(_POLL_SECONDS)
    marks.kill_marked(mark)
