"""Publishing measurements through `ray.util.metrics`."""

import functools
from collections.abc import Sequence
from typing import Any

from ray.util import metrics

from shardgym.cluster.protocol import Measurement
from shardgym.cluster.ray import private

_BOUNDARIES_SECONDS = [0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600]


@functools.cache
def _instrument(connection: object, name: str, kind: str, tag_keys: tuple[str, ...]) -> Any:
    """The function that takes a value. An instrument is good for one connection only."""
    description = name.replace("_", " ")
    if kind == "counter":
        return metrics.Counter(name, description, tag_keys).inc
    if kind == "gauge":
        return metrics.Gauge(name, description, tag_keys).set
    return metrics.Histogram(name, description, _BOUNDARIES_SECONDS, tag_keys).observe


def record(measurements: Sequence[Measurement]) -> None:
    connection = private.connection()
    for measurement in measurements:
        take = _instrument(connection, measurement.name, measurement.kind, tuple(measurement.tags))
        for value in measurement.values:
            take(value, dict(measurement.tags))
