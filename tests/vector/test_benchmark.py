import pytest

from benchmarks.harness import Comparison
from benchmarks.vector import SWEEP, break_even_ms, sweep_points


def test_break_even_is_where_the_sweep_last_rises_through_one():
    def point(theirs, ours):
        return Comparison(SWEEP, "", "ms", [ours], [theirs], inverse=True)

    other = Comparison("Another", "", "ms", [1], [1])
    points = sweep_points([point(4, 2), other, point(1, 2), point(0.5, 0.4)])
    assert points == [(0.5, 1.25), (1, 0.5), (4, 2)]
    assert break_even_ms(points) == pytest.approx(2)
    assert break_even_ms(points[:2]) is None and break_even_ms(points[2:]) is None
