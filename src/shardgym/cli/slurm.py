"""`shardgym slurm`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shardgym.cli.app import BAD_USAGE, FAILED
from shardgym.cli.check import print_report, print_text
from shardgym.cli.preflight_gate import is_on
from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.slurm.job import Job


def slurm(
    job: Path,
    /,
    *command: str,
    submit: Annotated[bool, Parameter(negative=())] = False,
    wait: Annotated[bool, Parameter(negative=())] = False,
    skip: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
) -> int:
    """Print or submit a batch script that starts Ray on every node, and then a command.

    Parameters
    ----------
    job
        A YAML file with the job's name, time limit and groups of nodes.
    command
        What to run on the head once all nodes have joined. Put -- before it.
    submit
        Submit the script, and print the job's id.
    wait
        Submit the script, show the job's log, and exit with the command's exit code.
    skip
        Leave this check out. May be repeated.
    """
    from shardgym.slurm import submitting
    from shardgym.slurm.job_file import read_job
    from shardgym.slurm.preflight import check_launch
    from shardgym.slurm.script import render

    if not command or not command[0]:
        raise ShardConfigError(f"No command is given. Write: shardgym slurm {job} -- python train.py")
    dry_run = is_on("DRY_RUN")
    checks_only = is_on("PREFLIGHT_ONLY") or dry_run
    checked = check_launch(read_job(job), command, submitting=submit or wait, skip=skip)
    print_report(checked.report, sys.stdout if checks_only else sys.stderr)
    if not checked.report.ok:
        return BAD_USAGE if checked.config and not checked.config.readable else FAILED
    script = render(checked.job, command)
    if dry_run:
        from shardgym.cli.plan import describe_plan

        print_text("\nDRY_RUN: nothing is launched. This would be:\n")
        if checked.config and checked.config.plan:
            print_text(f"{describe_plan(checked.config.plan, checked.config.secrets)}\n")
        print_text(script)
    if checks_only:
        return 0
    if os.path.isdir(checked.job.workdir):
        submitting.make_log_dir(checked.job)
        _warn_if_full(checked.job)
    if not (submit or wait):
        sys.stdout.buffer.write(script.encode())
        return 0
    job_id = submitting.submit(checked.job, script)
    _say(f"Submitted job {job_id}. Its log: {checked.job.folder(job_id)}.log")
    if wait:
        return _wait(checked.job, job_id)
    print(job_id)
    return 0


def _wait(job: "Job", job_id: str) -> int:
    from shardgym.slurm.submitting import follow

    def show(output: bytes) -> None:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    try:
        ending = follow(job, job_id, show, lambda state: _say(f"Job {job_id} is {state}."))
    except (KeyboardInterrupt, BrokenPipeError):
        _say(f"Job {job_id} goes on. To end it: scancel {job_id}")
        raise
    _say(f"Job {job_id} ended as {ending.state}, with exit code {ending.code}.")
    if ending.state == "FAILED" and not os.path.exists(f"{job.folder(job_id)}.log"):
        _say(f"It wrote no log. Check that its nodes can write to {job.log_dir}, or set workdir or log_dir.")
    if ending.code:
        _warn_if_full(job)
    return ending.code


def _warn_if_full(job: "Job") -> None:
    from shardgym.disks import is_full

    if is_full(job.log_dir):
        _say(
            f"The disk of {job.log_dir} on {os.uname().nodename} is full. A job's nodes meet there, and it "
            "cannot log why they did not. Free space there, or set log_dir."
        )


def _say(text: str) -> None:
    print_text(text, sys.stderr)
