"""A warm parent: one process that pays for the imports, and forks children that start at once."""

import pickle
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shardgym.process.child import Child, module_command, spawn
from shardgym.process.memory_files import memory_file

_SEND_TIMEOUT_SECONDS = 30


class ForkServer:
    """Starts the warm parent, which first calls `preload(*args)`. Functions are named as `module:function`.

    `launcher` goes before the interpreter on the command line. Stopping `process` ends every fork too.
    """

    def __init__(
        self,
        preload: str,
        args: Sequence[object] = (),
        *,
        python: str = sys.executable,
        launcher: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        log: Path | None = None,
        echo: bool = False,
    ) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(_SEND_TIMEOUT_SECONDS)
        with theirs:
            command = [*launcher, *module_command(python, "shardgym.process.warm_parent", theirs.fileno())]
            self.process = spawn(command, env=env, cwd=cwd, log=log, echo=echo, pass_fds=[theirs.fileno()])
        self._send((preload, tuple(args)), [])

    def fork(
        self,
        target: str,
        args: Sequence[object] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """Run `target(*fds, *args)` in a fork, with `env` added to its environment.

        Does not wait for the preload. If the warm parent is dead, the child reads as killed.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            child = Child(ours, log)
            request = (target, tuple(args), dict(env or {}), cwd and str(cwd), str(child.log or ""))
            self._send(request, [theirs.fileno(), *pass_fds, *child.log_fds])
        return child

    def _send(self, request: object, fds: list[int]) -> None:
        # The request travels as a file, so that one of any size is sent without waiting for the reader.
        with memory_file() as file:
            pickle.dump(request, file, 5)
            file.seek(0)
            with suppress(ConnectionError):
                socket.send_fds(self._requests, [b"."], [file.fileno(), *fds])

    def close(self) -> None:
        """Kill the warm parent and all its forks. `process.wait` tells when they are gone."""
        self.process.stop()
        self._requests.close()
