"""Users keep the batch scripts that a release wrote."""

import sys

import pytest

from tests.released.test_stored_files import STORED
from tests.support import eventually


@pytest.mark.slurm
def test_a_batch_script_runs(slurm, project):
    script = (
        (STORED / "job.sh").read_text().replace("/WORKDIR", str(project)).replace("/PYTHON", sys.executable)
    )
    (project / "logs").mkdir()
    # `sbatch --wait` would look only after 2, 10 and 42 s.
    job_id = slurm.run("sbatch", "--parsable", stdin=script, cwd=project).stdout.strip()
    eventually(lambda: job_id in slurm.job_ids("COMPLETED,FAILED"), 150)
    (log,) = project.glob("logs/*.log")
    assert job_id in slurm.job_ids("COMPLETED") and "joined 3" in log.read_text(), log.read_text()
    assert "serving" in next(project.glob("logs/*/service-cache.log")).read_text()
