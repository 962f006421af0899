"""Tests on three hosts. Pytest itself runs on the head of one rig, which they share:

    make test-hosts ARGS=tests/hosts/test_rig.py
    .venv-test/bin/python -m tests.hosts.rig python -m pytest tests/hosts/test_rig.py

A test that would ruin the rig, as by ending the head, passes a function to `rig.call`, which makes a new one.
"""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.hosts.controls import Hosts, inside_rig
from tests.support import eventually, live_groups


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.hosts)


@pytest.fixture(scope="session")
def shared_hosts():
    if not inside_rig():
        pytest.fail(f"These tests run inside the rig.\n\n{__doc__}", pytrace=False)
    import ray

    hosts = Hosts()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", hosts.ray_address)
        hosts.connect()
        yield hosts
        ray.shutdown()


@pytest.fixture
def hosts(shared_hosts):
    """Three idle hosts, with this process as a driver on the head. A test leaves no process and no bundle."""
    import ray
    from ray.util.placement_group import PlacementGroup

    hosts = shared_hosts
    eventually(lambda: ray.available_resources().get("CPU") == sum(hosts.cpus.values()))
    yield hosts
    hosts.heal()
    for name in hosts.names:
        hosts.thaw(name)
    for name in ("node1", "node2"):
        hosts.revive(name)
    with contextlib.suppress(AssertionError):
        eventually(lambda: not hosts.left() and not live_groups(), 20)

    # What one test leaves must not fail the next.
    processes, groups = hosts.left(), live_groups()
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for group in groups:
        group_id = ray.PlacementGroupID.from_hex(group["placement_group_id"])
        ray.util.remove_placement_group(PlacementGroup(group_id))
    assert not processes, f"processes were left: {processes}"
    assert not groups, f"placement groups were left: {groups}"
