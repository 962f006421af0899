"""The interpreter that each server runs in: one shared venv, or those that Gym builds."""

import asyncio
import fcntl
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardgym.backends.base import BackendContext, StartCrashError, StartError
from shardgym.backends.nemo_gym.inventory import Inventory, Server
from shardgym.config.plan import ShardSpec
from shardgym.process.child import spawn

PER_SERVER = "per_server"
_GYM_MARKER = ".nemo-gym-setup-complete"
_JOB_MARKER = ".shardgym-job"
_HAS_GYM = "import importlib.util, sys; sys.exit(importlib.util.find_spec('nemo_gym') is None)"


@dataclass(frozen=True)
class Interpreter:
    python: str

    @property
    def launcher(self) -> list[str]:
        """What goes before `python` on a command line to activate its venv, as Gym does."""
        activate = Path(self.python).with_name("activate")
        return (
            ["bash", "-c", 'source "$1" && shift && exec "$@"', "bash", str(activate)]
            if activate.is_file()
            else []
        )


def main_venv(shard: ShardSpec) -> str:
    """Where the config is resolved and the head server runs: a path, or `current`."""
    return str(shard.setting("gym_venv")) if shard.server_venv == PER_SERVER else shard.server_venv


def main_interpreter(shard: ShardSpec) -> Interpreter:
    """That of `main_venv`. Raises `StartError` for a bad path."""
    if (venv := main_venv(shard)) == "current":
        return Interpreter(sys.executable)
    python = Path(venv).expanduser().absolute() / "bin" / "python"
    if not python.exists():
        key, other = (
            ("gym_venv", "") if shard.server_venv == PER_SERVER else ("server_venv", ", or 'per_server'")
        )
        raise StartError(
            f"{key}: there is no {python} on this node. Give the folder of a venv that has NeMo Gym, "
            f"or 'current'{other}."
        )
    return Interpreter(str(python))


async def prepare_venv(
    server: Server, inventory: Inventory, context: BackendContext, env: Mapping[str, str]
) -> Interpreter:
    """Build the server's venv with Gym's own command, unless it is ready. Safe beside other replicas."""
    venv = Path(server.venv)
    interpreter = Interpreter(str(venv / "bin" / "python"))
    if await _is_ready(venv, inventory, context):
        return interpreter
    try:
        venv.parent.mkdir(parents=True, exist_ok=True)
        lock = venv.with_name(f"{venv.name}.shardgym.lock").open("a")
    except OSError as error:
        raise StartError(
            f"The venv {venv} is missing or half built, and cannot be written: {error}. "
            "Repair it, or set uv_venv_dir or server_venv."
        ) from None
    with lock:
        while not _try_lock(lock.fileno()):
            await asyncio.sleep(0.2)
        if not await _is_ready(venv, inventory, context):
            # Gym asks uv for this very Python version. uv looks on PATH, where it passes over venvs.
            python = Path(main_interpreter(context.shard).python)
            path = os.pathsep.join(
                [str(python.parent), str(python.resolve().parent), env.get("PATH", os.defpath)]
            )
            build_env = {"UV_PYTHON_DOWNLOADS": "never", **env, "PATH": path}
            log = context.log_dir / f"{server.name}.venv.log"
            build = spawn(["bash", "-c", server.venv_command], env=build_env, log=log)
            try:
                code = await build.exited()
            finally:
                build.stop()
            if code:
                raise StartCrashError(
                    f"{build.obituary(f'Building the venv {venv}')}\n"
                    "Fix that, or set server_venv to 'current' or to a ready venv."
                )
            (venv / _JOB_MARKER).write_text(context.job_id)
    return interpreter


def describe_built(shard: ShardSpec, inventory: Inventory) -> str:
    """What a dry run leaves behind."""
    if shard.server_venv != PER_SERVER:
        return f"no venv to build, as server_venv is {shard.server_venv!r} and not {PER_SERVER!r}"
    venvs = sorted({server.venv for server in inventory.launched.values()})
    return f"{len(venvs)} {'venvs are' if venvs[1:] else 'venv is'} built: {', '.join(venvs)}"


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _is_ready(venv: Path, inventory: Inventory, context: BackendContext) -> bool:
    if not (venv / "bin" / "python").exists():
        return False
    if (venv / _GYM_MARKER).exists():
        # Installing again, under the servers of this job's other replicas, would gain nothing.
        job = venv / _JOB_MARKER
        return inventory.reuse_venvs or (job.exists() and job.read_text() == context.job_id)
    # Gym's lock file without its marker is a build that has not finished. With neither, the user made the venv.
    if not inventory.reuse_venvs or venv.with_name(f"{venv.name}.setup.lock").exists():
        return False
    return await spawn([str(venv / "bin" / "python"), "-P", "-c", _HAS_GYM]).exited() == 0
