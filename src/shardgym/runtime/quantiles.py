"""The figures that `metrics()` gives for a sample of times."""

from collections.abc import Iterable

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def spread(name: str, seconds: Iterable[float]) -> dict[str, float]:
    """`<name>_mean_seconds` and the quantiles; nothing for an empty sample."""
    if not (ordered := sorted(seconds)):
        return {}
    figures = {figure: ordered[round(share * (len(ordered) - 1))] for figure, share in _QUANTILES.items()}
    figures = {"mean": sum(ordered) / len(ordered), **figures}
    return {f"{name}_{figure}_seconds": value for figure, value in figures.items()}
