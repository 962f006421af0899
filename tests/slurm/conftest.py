import shutil
import tempfile
from pathlib import Path

import pytest

from tests.slurm.private_slurm import PrivateSlurm, why_unavailable
from tests.support import eventually, need


@pytest.fixture(scope="package")
def private_slurm():
    reason = why_unavailable()
    need(reason is None, reason)
    with PrivateSlurm() as cluster:
        yield cluster.start()


@pytest.fixture
def slurm(private_slurm):
    """An idle Slurm. No process of a test's jobs may outlast them."""
    yield private_slurm
    private_slurm.clear()
    eventually(lambda: not private_slurm.job_processes(), 10)


@pytest.fixture
def project(slurm):
    """The logical path of an empty folder that the nodes share."""
    return Path(tempfile.mkdtemp(dir=slurm.shared))


@pytest.fixture
def shellcheck():
    need(shutil.which("shellcheck"), "shellcheck is not installed; run scripts/install-test-tools as root")
