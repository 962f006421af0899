"""The three faults are real on this scheduler: undo one defence in the script, and the job fails.

test_allocation.py shows the script as it is, under the same conditions.
"""

import pytest

from tests.support import eventually

pytestmark = pytest.mark.slurm

JOB = {"job_name": "fault", "time": "5", "groups": [{"name": "train", "nodes": 1, "gpus_per_node": 2}]}


def script_of(slurm, project, job, *changes):
    script = slurm.launch(job, "--", "touch", "ran", cwd=project).stdout
    for old, new in changes:
        assert old in script
        script = script.replace(old, new)
    return script


def log_of(slurm, project, script):
    job_id = slurm.run("sbatch", "--parsable", stdin=script, cwd=project).stdout.strip()
    eventually(lambda: job_id in slurm.job_ids("failed"))
    assert not (project / "ran").exists()
    return (project / f"logs/fault-{job_id}.log").read_text()


def test_without_chdir_slurm_starts_a_job_in_a_physical_folder_that_the_nodes_lack(slurm, project):
    script = script_of(slurm, project, JOB, (f"#SBATCH --chdir={project}\n", ""))
    script = script[: script.index("set -euo")] + "exit 1\n"
    assert f"couldn't chdir to `{project.resolve()}'" in log_of(slurm, project, script)


def test_an_unpinned_service_keeps_a_head_that_does_not_overlap_waiting(slurm, project):
    job = {**JOB, "services": [{"name": "lb", "command": "touch up; sleep 999"}]}
    script = script_of(
        slurm,
        project,
        job,
        (" --gres=none --mem=16G", ""),
        (" --overlap --", " --"),
        ("\nstep head", "\nuntil [[ -e up ]]; do sleep 0.1; done\nstep head"),
        ("--immediate=600", "--immediate=2"),
    )
    assert "Requested nodes are busy" in log_of(slurm, project, script)


def test_a_step_sized_from_cputot_is_refused(slurm, project):
    total = r"""cpus0=$(scontrol show node "${nodes0[0]}" | sed -n 's/.*CPUTot=\([0-9]*\).*/\1/p')"""
    script = script_of(slurm, project, JOB, ('cpus0=$(fewest "$SLURM_JOB_CPUS_PER_NODE")', total))
    assert "More processors requested than permitted" in log_of(slurm, project, script)
