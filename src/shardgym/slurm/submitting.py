"""Handing a script to Slurm, and following the job to its end."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgym.errors import ShardGymError
from shardgym.process.log_folders import make_private
from shardgym.slurm.job import Job
from shardgym.slurm.script import component_options

logger = logging.getLogger(__name__)

_CALL_TIMEOUT_SECONDS = 120.0
_OUTAGE_SECONDS = 900.0
_SLOWEST_POLL_SECONDS = 15.0
_LOG_POLL_SECONDS = 0.2
_FORGOTTEN = "FORGOTTEN"
_ENDED_BY_SCRIPT = ("COMPLETED", "FAILED", _FORGOTTEN)
_ENDED_BY_SLURM = ("CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE")
# These beat an `#SBATCH` line, and many people set them in their shell's profile.
_OVERRIDING = {
    "--job-name": "SBATCH_JOB_NAME",
    "--time": "SBATCH_TIMELIMIT",
    "--account": "SBATCH_ACCOUNT",
    "--partition": "SBATCH_PARTITION",
    "--qos": "SBATCH_QOS",
    "--constraint": "SBATCH_CONSTRAINT",
    "--reservation": "SBATCH_RESERVATION",
}
_NEVER_INHERITED = re.compile(r"SBATCH_(OUTPUT|ERROR|EXPORT|WAIT|ARRAY_INX|GRES|GPUS.*|MEM_PER_.*)")
_KEPT_IN_A_JOB = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_WORKDIR")


class SlurmError(ShardGymError, RuntimeError):
    """Slurm refused a job, or cannot be reached."""


@dataclass(frozen=True)
class Ending:
    """Slurm's last state of a job, and the exit code to pass on."""

    state: str
    code: int


def make_log_dir(job: Job) -> None:
    """Slurm fails a job without a word if its log's folder is missing. Raises `SlurmError`."""
    try:
        make_private(job.log_dir)
    except OSError as error:
        raise SlurmError(f"Cannot create log_dir {job.log_dir}: {error.strerror}. Choose another.") from None


def submit(job: Job, script: str) -> str:
    """The id of the queued job. Raises `SlurmError`."""
    done = _call(["sbatch", "--parsable"], script=script, cwd=job.workdir, env=_submit_env(job))
    # A site's wrapper may print more than the id.
    ids = re.findall(r"^(\d+)(?:;\S+)?$", done.stdout, re.MULTILINE)
    if done.returncode or not ids:
        raise SlurmError(
            f"sbatch refused the job:\n{done.stderr.strip() or done.stdout.strip()}\n"
            "Compare the job file's groups, partition and account with what `sinfo` shows."
        )
    if notice := done.stderr.strip():
        logger.warning("%s", notice)
    return str(ids[-1])


def _submit_env(job: Job) -> dict[str, str]:
    ours = {
        option.partition("=")[0] for groups in job.components for option in component_options(job, groups)
    }
    dropped = {name for option, name in _OVERRIDING.items() if option in ours}
    dropped.update(filter(_NEVER_INHERITED.fullmatch, os.environ))
    if "SLURM_JOB_ID" in os.environ:  # Our steps would take the sizes of the job that we run in.
        dropped.update(
            name for name in os.environ if name.startswith("SLURM_") and name not in _KEPT_IN_A_JOB
        )
    return {name: value for name, value in os.environ.items() if name not in dropped} | {"PWD": job.workdir}


def _call(
    command: Sequence[str], script: str = "", cwd: str | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=script,
            cwd=cwd,
            env=env,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_CALL_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise SlurmError(
            f"Cannot run {command[0]}: {error.strerror}. Submit from a login node of the cluster."
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(
            f"{command[0]} gave no answer in {_CALL_TIMEOUT_SECONDS:g} s. See `squeue --me` before a retry."
        ) from None


def follow(
    job: Job, job_id: str, on_output: Callable[[bytes], None], on_state: Callable[[str], None]
) -> Ending:
    """Pass on the job's log until the job has ended. Raises `SlurmError` if Slurm stays out of reach."""
    log = _Tail(Path(f"{job.folder(job_id)}.log"), on_output)
    exit_file = Path(job.folder(job_id), "exit_code")
    started = answered = time.monotonic()
    asked, shown = -_SLOWEST_POLL_SECONDS, ""
    while True:
        now = time.monotonic()
        # The controller serves everyone: ask it often only at the start and at the end.
        ending = exit_file.exists() and not shown.startswith("PENDING")
        if now - asked >= (0.5 if ending else min(0.5 + (now - started) / 10, _SLOWEST_POLL_SECONDS)):
            asked = now
            try:
                state, reason = _state(job, job_id)
            except SlurmError as error:
                if now - answered > _OUTAGE_SECONDS:
                    raise SlurmError(f"Lost sight of job {job_id}, which may still run. {error}") from None
                continue
            answered = now
            if state in _ENDED_BY_SCRIPT + _ENDED_BY_SLURM:
                log.drain()
                return Ending(state, exit_code(state, _recorded(exit_file)))
            if (news := f"{state} ({reason})" if state == "PENDING" and reason != "None" else state) != shown:
                on_state(shown := news)
        log.drain()
        time.sleep(_LOG_POLL_SECONDS)


def exit_code(state: str, recorded: int | None) -> int:
    """The command's own code if it ran to its end. A job that Slurm ended is never a success."""
    if state == "COMPLETED":
        return 0
    if state == _FORGOTTEN and recorded is not None:
        return recorded
    return recorded or 1


def _recorded(exit_file: Path) -> int | None:
    try:
        os.listdir(exit_file.parent)  # Makes NFS forget that the file was absent.
        return int(exit_file.read_text())
    except (OSError, ValueError):
        return None


def _state(job: Job, job_id: str) -> tuple[str, str]:
    """The state and the reason of the job's first component, which runs the script."""
    # A filter from the shell's profile, such as SQUEUE_PARTITION, would make a running job look gone.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    where = [option for option in job.groups[0].shape.sbatch_options if option.startswith("--clusters=")]
    done = _call(
        ["squeue", f"--jobs={job_id}", *where, "--states=all", "--noheader", "--format=%A|%T|%r"], env=env
    )
    if done.returncode and "Invalid job id" not in done.stderr:
        raise SlurmError(f"squeue failed: {done.stderr.strip()}")
    for line in done.stdout.splitlines():
        if line.startswith(f"{job_id}|"):
            _, state, reason = line.split("|", 2)
            return state, reason
    return _FORGOTTEN, ""


class _Tail:
    def __init__(self, path: Path, on_output: Callable[[bytes], None]) -> None:
        self._path = path
        self._on_output = on_output
        self._offset = 0

    def drain(self) -> None:
        # Opened anew each time: that is when NFS looks for what other hosts have written.
        try:
            file = self._path.open("rb")
        except OSError:
            return
        with file:
            file.seek(self._offset)
            while data := file.read(2**20):
                self._offset += len(data)
                self._on_output(data)
