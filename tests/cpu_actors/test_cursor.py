import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardgym.cpu_actors.cursor import BundleCursor, BundleError


def test_bundles_go_out_lowest_first_around_explicit_ranges():
    cursor = BundleCursor(8)
    assert cursor.claim(2, start=2) == [2, 3]
    assert cursor.claim(3) == [0, 1, 4]
    cursor.release([1])
    assert cursor.claim(-1, start=6) == [6, 7]
    assert cursor.claim(-1) == [1, 5]
    with pytest.raises(BundleError, match="0 of the group's 8 are free"):
        cursor.claim(-1)


@pytest.mark.parametrize("count", [0, -1, -2])
def test_any_count_below_one_takes_all_that_remain(count):
    cursor = BundleCursor(4)
    assert (cursor.claim(count, start=2), cursor.claim(count)) == ([2, 3], [0, 1])


@pytest.mark.parametrize(
    ("count", "start", "words"),
    [
        (3, 0, "Bundles 0-2 overlap 1-2.*Free bundles: 0, 3"),
        (-1, 2, "overlap 2,"),
        (2, 3, "need 5 bundles, and the group has 4"),
        (3, None, "2 of the group's 4 are free"),
        (1, -1, "no bundle -1"),
        (1, 4, "no bundle 4"),
        (1.5, None, "num_workers must be"),
        (True, None, "num_workers must be"),
    ],
)
def test_a_refused_claim_takes_nothing(count, start, words):
    cursor = BundleCursor(4)
    cursor.claim(2, start=1)
    with pytest.raises(BundleError, match=words):
        cursor.claim(count, start)
    assert cursor.claim(-1) == [0, 3]


def test_threads_never_get_the_same_bundle():
    cursor, interval = BundleCursor(1200), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            claims = list(threads.map(cursor.claim, [3] * 400))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(bundle for claim in claims for bundle in claim) == list(range(1200))
