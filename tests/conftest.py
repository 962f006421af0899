import gc
import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from shardgym.cli.app import main
from shardgym.testing import FakeCluster
from tests import forked_workers
from tests.envs import by_index
from tests.support import HAS_GYM, ROOT, SHARED_NODES, eventually, family, live_groups, need

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)
# Actors and workers import test modules by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and pass that on. Tests of Ctrl-C need it, here and in children.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Under PYTHONDONTWRITEBYTECODE, each run would rewrite the assertions of every test file again.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    # What is imported here lives to the end, and each full garbage collection would go through all of it.
    gc.disable()
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = before
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
    # A process has one Ray at a time, so the tests that share a cluster run together, and last.
    items.sort(key=lambda item: "ray_cluster" in item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("nemo"):
        need(HAS_GYM, "NeMo Gym is not installed; it needs Python 3.13.14 or newer")


@pytest.fixture(scope="session")
def shared_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_enable_open_telemetry", "1")  # As on a real cluster, for the test of metrics.
        with forked_workers.local_cluster(SHARED_NODES) as cluster:
            yield cluster


@pytest.fixture
def ray_cluster(shared_cluster):
    """Real Ray with `SHARED_NODES`. A test leaves it as it was, and kills none of its nodes."""
    import ray

    eventually(lambda: ray.available_resources().get("CPU") == 12)
    yield shared_cluster
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def begin(gym):
    """Run rows in a thread. The future has their outcomes, in order."""
    with ThreadPoolExecutor() as threads:
        yield lambda rows, **options: threads.submit(lambda: by_index(gym.run_rollouts(rows, **options)))


@pytest.fixture
def cluster():
    cluster = FakeCluster([{"CPU": 16}] * 5)
    yield cluster
    assert cluster.is_empty()


@pytest.fixture
def no_leak():
    before = set(family(os.getpid()))
    yield
    eventually(lambda: set(family(os.getpid())) <= before, 10)


@pytest.fixture
def write(tmp_path):
    """Write a file under `tmp_path`, from indented text or from bytes, and return its path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(*arguments):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
