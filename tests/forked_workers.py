"""Ray's workers as forks of a process that has imported Ray, for the clusters that tests share.

That import is most of an actor's start, and the tests start hundreds. The raylet runs this file in place of Ray's
`default_worker.py`. It hands its arguments, environment and output to the warm parent, whose fork runs Ray's own file.

Nothing of ours is imported beforehand, and no warden stands over a single fork: what an actor leaves running stays,
for a test to find. A worker with a runtime env starts as usual, as do all on a cluster that a test makes itself.
On Ray 2.56, actors hang in these forks once the cluster has had a second job. Plain workers do not.
"""

import contextlib
import importlib.util
import marshal
import os
import signal
import socket
import sys

_MOST_BYTES = 2**20
_INHERITED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


@contextlib.contextmanager
def local_cluster(nodes):
    """`shardgym.local_cluster`, with forked workers."""
    import tempfile
    from unittest import mock

    from shardgym.cluster.embedded import local
    from shardgym.process.child import spawn

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warm", dir="/tmp"))
        os.symlink(__file__, stand_in := f"{folder}/default_worker.py")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            fd = listener.fileno()
            parent = spawn([sys.executable, "-P", __file__, "--serve", str(fd)], pass_fds=[fd])
        stack.callback(parent.wait, 10)
        stack.callback(parent.stop)
        options = [{**each, "worker_path": stand_in} for each in local.node_options(nodes)]
        with mock.patch.object(local, "node_options", return_value=options):
            cluster = stack.enter_context(local.local_cluster(nodes))
        yield cluster


def _rays_own():
    return os.path.join(
        os.path.dirname(importlib.util.find_spec("ray").origin), "_private/workers/default_worker.py"
    )


def _stand_in():
    """What the raylet started. It lasts as long as the worker."""
    argv = [_rays_own(), *sys.argv[1:]]
    if "--runtime-env-hash=0" not in argv:
        os.execv(sys.executable, [sys.executable, *argv])
    request = {
        "argv": argv,
        "environ": dict(os.environ),
        "path": [os.path.dirname(argv[0]), *sys.path[1:]],
        "cwd": os.getcwd(),
        "leads": os.getpgrp() == os.getpid(),
        "ignored": [int(number) for number in _INHERITED if signal.getsignal(number) == signal.SIG_IGN],
        "blocked": list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ()))),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as parent:
        parent.connect(os.path.join(os.path.dirname(sys.argv[0]), "socket"))
        socket.send_fds(parent, [marshal.dumps(request)], [0, 1, 2])
        parent.recv(1)


def _serve(listener):
    """Returns in each fork only, with its request. Ray reads variables at import, so that waits for the first."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    set_by_ray = {}
    while True:
        connection, _ = listener.accept()
        message, output, _, _ = socket.recv_fds(connection, _MOST_BYTES, 3)
        if message:
            request = marshal.loads(message)
            os.environ.clear()
            os.environ.update(request["environ"] | set_by_ray)
            os.chdir(request["cwd"])
            if "ray" not in sys.modules:
                sys.path[:] = request["path"]
                _import_ray()
                set_by_ray = dict(os.environ.items() - request["environ"].items())
            if not os.fork():
                listener.close()
                _take_over(request, connection, output)
                return request
        connection.close()
        for fd in output:
            os.close(fd)


def _import_ray():
    import gc
    import runpy

    runpy.run_path(_rays_own())
    gc.freeze()


def _take_over(request, connection, output):
    os.register_at_fork(after_in_child=connection.close)  # This also keeps it open while the worker lives.
    for number, fd in enumerate(output):
        os.dup2(fd, number)
        os.close(fd)
    if request["leads"]:
        os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        import runpy

        sys.argv = _serve(socket.socket(fileno=int(sys.argv[2])))["argv"]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        _stand_in()
