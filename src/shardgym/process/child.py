"""The owner's handle on a child process."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shardgym.disks import full_disk_hint
from shardgym.process.memory_files import memory_file
from shardgym.process.scribe import TAIL_BYTES

logger = logging.getLogger(__name__)

# Loads this very copy of shardgym, so it works in an interpreter that has none installed.
_BOOT = (
    "import importlib.util as u,sys;"
    "s=u.spec_from_file_location('shardgym',sys.argv.pop(1));"
    "m=sys.modules['shardgym']=u.module_from_spec(s);s.loader.exec_module(m);"
    "__import__(sys.argv.pop(1),fromlist=['main']).main()"
)
_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")


def module_command(python: str, module: str, *args: object, flags: Sequence[str] = ()) -> list[str]:
    """The command that calls `main()` of one of our modules in the given interpreter."""
    return [python, "-P", *flags, "-c", _BOOT, _PACKAGE, module, *map(str, args)]


class Child:
    """A process under a warden. When it ends, or its owner does, so does all that it started.

    `on_trouble` is told, from `poll`, when output is missing from the log.
    """

    def __init__(self, control: socket.socket, log: Path | None) -> None:
        control.setblocking(False)
        self.log = log and log.absolute()
        self.on_trouble: Callable[[str], None] = logger.warning
        self.returncode: int | None = None
        self._control = control
        self._keeper: subprocess.Popen[bytes] | None = None
        self._received = b""
        self._pid: int | None = None
        self._exit: asyncio.Future[int] | None = None
        self._trouble = ""
        self._tail = b""
        self._tail_file = memory_file() if log else None

    @property
    def log_fds(self) -> list[int]:
        """For the warden, if there is a log: the file in memory where it keeps the end of the output."""
        return [self._tail_file.fileno()] if self._tail_file else []

    @property
    def pid(self) -> int | None:
        """None until the process exists."""
        if self._pid is None:
            self.poll()
        return self._pid

    def fileno(self) -> int:
        """Readable when `poll` has news. Closed once `poll` has returned a code."""
        return self._control.fileno()

    def poll(self) -> int | None:
        """The exit code, negative for a signal, once the process and all its descendants are gone."""
        while self.returncode is None:
            try:
                data = self._control.recv(4096)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            *lines, self._received = (self._received + data).split(b"\n")
            for line in lines:
                if line.startswith(b"trouble "):
                    self._trouble = line.removeprefix(b"trouble ").decode(errors="replace")
                    self.on_trouble(self._trouble)
            news = dict(line.split(maxsplit=1) for line in lines)
            self._pid = int(news[b"pid"]) if b"pid" in news else self._pid
            if b"exit" in news or not data:
                self._finish(int(news.get(b"exit", -signal.SIGKILL)))
        return self.returncode

    def _finish(self, code: int) -> None:
        self.returncode = code
        if self._exit is not None:
            self._exit.get_loop().remove_reader(self._control)
            self._exit.set_result(code)
        self._control.close()
        if self._tail_file is not None:
            self._tail = self._read_tail()
            self._tail_file.close()
            self._tail_file = None
        if self._keeper is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(1)

    def wait(self, timeout: float) -> int | None:
        """Block for up to `timeout` seconds; then as `poll`."""
        deadline = time.monotonic() + timeout
        while self.poll() is None and (left := deadline - time.monotonic()) > 0:
            poller = select.poll()
            poller.register(self._control, select.POLLIN)
            poller.poll(left * 1000)
        return self.returncode

    async def exited(self) -> int:
        """Wait for the exit code. From here on, use this child from the loop's thread only."""
        if (code := self.poll()) is not None:
            return code
        if self._exit is None:
            loop = asyncio.get_running_loop()
            self._exit = loop.create_future()
            loop.add_reader(self._control, self.poll)
        return await asyncio.shield(self._exit)

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Ask for SIGTERM now and SIGKILL after the grace; with no grace, SIGKILL now. Does not wait."""
        with contextlib.suppress(OSError):
            self._control.send(f"stop {grace_seconds}\n".encode(), socket.MSG_NOSIGNAL)

    async def stopped(self, grace_seconds: float = 0.0) -> None:
        """Stop the process, and wait a bounded time for it to be gone."""
        self.stop(grace_seconds)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.exited(), grace_seconds + 3)

    def _read_tail(self) -> bytes:
        return os.pread(self._tail_file.fileno(), TAIL_BYTES, 0) if self._tail_file else self._tail

    def log_tail(self, lines: int = 20) -> str:
        """The end of this process's output, whether or not the disk took it."""
        return "\n".join(self._read_tail().decode(errors="replace").rstrip().splitlines()[-lines:])

    def obituary(self, name: str) -> str:
        """How the process ended, any disk that is to blame, and the end of its log."""
        text, tail = how_it_ended(name, self.returncode), self.log_tail()
        text += full_disk_hint(tail) + f" {self._trouble}" * bool(self._trouble)
        if tail:
            text += f" The end of {self.log} on {socket.gethostname()}:\n"
            text += "\n".join(f"    {line}" for line in tail.splitlines())
        return text


def how_it_ended(name: str, code: int | None) -> str:
    hint = " SIGKILL often means that the node ran out of memory." if code == -signal.SIGKILL else ""
    return f"{name} {describe_exit(code)}.{hint}"


def describe_exit(code: int | None) -> str:
    if code is None:
        return "has not ended"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name} (exit code {code})"


def spawn(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    log: Path | None = None,
    echo: bool = False,
    pass_fds: Sequence[int] = (),
) -> Child:
    """Start a command under a warden. Raises `OSError`, but never for the log.

    Output goes to `log`, or else where ours goes. With `echo`, the start of the log goes there too.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        child = Child(ours, log)
        fds = [*pass_fds, *child.log_fds]
        arguments = (os.getpid(), theirs.fileno(), ",".join(map(str, fds)), child.log or "", int(echo))
        child._keeper = subprocess.Popen(
            module_command(
                sys.executable, "shardgym.process.warden", *arguments, *command, flags=("-I", "-S")
            ),
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if log and not echo else None,
            stderr=child._tail_file,  # If the warden itself cannot start, this tells why.
            pass_fds=(theirs.fileno(), *fds),
            start_new_session=True,
        )
    return child
