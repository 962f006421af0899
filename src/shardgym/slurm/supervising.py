"""Running and stopping a user's command. A warden's 2 s of grace would be too few for a checkpoint."""

import logging
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from shardgym.process import marks, sentries, tree
from shardgym.process.warden import reap

logger = logging.getLogger(__name__)

# Less than the batch script waits, and than Slurm's default KillWait of 30 s.
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.1


class StopRequest:
    """Slurm asks a step to stop with SIGTERM. The batch script does by ending the step's input."""

    def __init__(self) -> None:
        self.signalled = False
        self._input_ended = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    @property
    def made(self) -> bool:
        self.sleep(0)
        return self.signalled or self._input_ended

    def sleep(self, seconds: float) -> None:
        if select.select([0], [], [], seconds)[0] and not os.read(0, 4096):
            self._input_ended = True


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    stop: StopRequest,
    check: Callable[[], None] = lambda: None,
    stdout: int | None = None,
    stderr: int | None = None,
) -> int:
    """The command's exit code, as a shell gives it. It is stopped on request, or when `check` raises.

    The caller has adopted orphans, and kills what is left.
    """
    bind = _binding()
    others = set(tree.children(os.getpid()))
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=bind,
        )
    except OSError as error:
        logger.error("Cannot run %s: %s.", command[0], error.strerror)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def family() -> list[int]:
        process.returncode = reap().get(process.pid, process.returncode)
        roots = set(tree.children(os.getpid())) - others
        return [pid for root in roots for pid in (root, *tree.descendants(root))]

    try:
        while not stop.made:
            if (code := reap().get(process.pid)) is not None:
                process.returncode = code
                break
            check()
            stop.sleep(_POLL_SECONDS)
    finally:
        if process.returncode is None or stop.made:
            _end(family, stop)
    code = -signal.SIGKILL if process.returncode is None else process.returncode
    return code if code >= 0 else 128 - code


def _binding() -> Callable[[], None]:
    """For a child to call, so that it and all it starts end if we are killed. Only cgroups let Slurm find orphans.

    We wear no mark ourselves, or the sentry would take Ray's warden before that had cleaned up.
    """
    try:
        mark = sentries.kill_marked_at_death()
    except OSError as error:
        logger.warning("If this step is killed, only Slurm can end the processes that it started: %s", error)
        return tree.die_with_parent

    def bind() -> None:
        tree.die_with_parent()
        marks.wear(mark)

    return bind


def _end(family: Callable[[], list[int]], stop: StopRequest) -> None:
    # Slurm signals every process of a step, and a second signal could cut a handler short.
    time.sleep(2 * _POLL_SECONDS)
    if not stop.signalled:
        for pid in family():
            tree.send_signal(pid, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while family() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    family()
