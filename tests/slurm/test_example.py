import re
import shutil
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slurm


def test_smoke_runs_on_three_slurm_nodes_with_its_shard_on_the_gym_group(slurm, project):
    shutil.copytree(ROOT / "examples/slurm", project, dirs_exist_ok=True)
    list_nodes = (
        "import ray; ray.init(); [print(n['Labels']['shardgym/group'], n['NodeID']) for n in ray.nodes()]"
    )
    both = ["sh", "-c", 'python -m shardgym.smoke shards.yaml && python -c "$0"', list_nodes]
    done = slurm.run(
        sys.executable, "-m", "shardgym", "slurm", "job.yaml", "--wait", "--", *both, cwd=project
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 3 of 3 nodes" in done.stdout
    [gym_node] = re.findall(r"^gym (\w{8})", done.stdout, re.MULTILINE)
    assert re.search(rf"guess/0\W+{gym_node}\W+[\d.]+ s\W+5\W", done.stdout), done.stdout
    [service_log] = project.glob("logs/demo-*/service-balancer.log")
    assert '"GET /health HTTP/1.1" 200' in service_log.read_text()
    assert "error" not in done.stdout.lower()
    assert slurm.outside_attempts() == 0
