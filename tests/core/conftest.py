import pytest

from shardgym.testing import FakeCluster


@pytest.fixture
def cluster():
    cluster = FakeCluster([{"CPU": 16}] * 5)
    yield cluster
    assert cluster.is_empty()
