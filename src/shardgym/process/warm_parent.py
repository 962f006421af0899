"""The process behind `ForkServer`."""

import atexit
import gc
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
import traceback
from typing import Any

from shardgym.process import tree
from shardgym.process.warden import fork_ward, reap, wake_on_signals

_MOST_FDS = 32


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    requests.set_inheritable(False)
    received = _receive(requests)
    if received is None:
        return
    preload, args = received[0]
    # Imports make objects that live on. Collecting them wastes time here, and copies their pages in a fork.
    gc.disable()
    pkgutil.resolve_name(preload)(*args)
    gc.freeze()
    gc.enable()

    tree.adopt_orphans()
    known = set(tree.children(os.getpid()))
    signals = wake_on_signals()
    poller = select.poll()
    poller.register(requests, select.POLLIN)
    poller.register(signals[0], select.POLLIN)
    while True:
        ready = dict(poller.poll())
        if signals[0] in ready:
            if signal.SIGTERM in os.read(signals[0], 4096):
                os._exit(0)
            codes = reap()
            known -= codes.keys()
            if any(codes.values()):  # A warden was killed, and left its descendants to us.
                tree.kill_children(spare=known)
        if requests.fileno() in ready:
            received = _receive(requests)
            if received is None:
                os._exit(0)
            sys.stdout.flush()
            sys.stderr.flush()
            pid = os.fork()
            if pid == 0:
                signal.set_wakeup_fd(-1)
                requests.close()
                for fd in signals:
                    os.close(fd)
                _run_fork(*received)
            known.add(pid)
            for fd in received[1]:
                os.close(fd)


def _receive(requests: socket.socket) -> tuple[Any, list[int]] | None:
    _, fds, _, _ = socket.recv_fds(requests, 1, _MOST_FDS)
    if not fds:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    with open(fds[0], "rb") as file:
        return pickle.load(file), fds[1:]


def _run_fork(request: Any, fds: list[int]) -> None:
    code = 1
    try:
        target, args, env, cwd, log = request
        control, *passed = fds
        fork_ward(control, passed, log)
        os.environ.update(env)
        if cwd:
            os.chdir(cwd)
        # The standard library reseeds itself in a fork. NumPy does not, and all forks would draw alike.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        pkgutil.resolve_name(target)(*passed, *args)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            sys.stderr.write(f"{stop.code}\n")
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)
