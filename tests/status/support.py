"""Reading a fake cluster as `shardgym status` reads Ray."""

import pytest

from shardgym.status.overview import overview
from shardgym.status.posting import TICK_SECONDS
from shardgym.testing.fake_world import FakeSession


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    monkeypatch.setattr(FakeSession, "is_watched", True)


def posted(cluster):
    return cluster.loop_thread.run(cluster.notices(""))


def jobs_of(cluster):
    """Once every holder has reported."""
    cluster.advance(TICK_SECONDS + 0.6)
    return overview(posted(cluster), "fake", cluster.now)


def parts_of(cluster):
    (job,) = jobs_of(cluster)
    return {part.name: part for part in job.parts}
