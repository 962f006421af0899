"""Users keep the batch scripts that a release wrote."""

import sys

import pytest

from tests.released.test_stored_files import STORED


@pytest.mark.slurm
def test_a_batch_script_runs(slurm, project):
    script = (
        (STORED / "job.sh").read_text().replace("/WORKDIR", str(project)).replace("/PYTHON", sys.executable)
    )
    (project / "logs").mkdir()
    done = slurm.run("sbatch", "--wait", stdin=script, cwd=project)
    (log,) = project.glob("logs/*.log")
    assert done.returncode == 0 and "joined 3" in log.read_text(), log.read_text()
    assert "serving" in next(project.glob("logs/*/service-cache.log")).read_text()
