"""A fake cluster with virtual time and faults, for unit tests of code that uses shardgym."""

from shardgym.testing.fake_cluster import FakeCluster
from shardgym.testing.fake_worker import crash

__all__ = ["FakeCluster", "crash"]
