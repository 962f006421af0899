from benchmarks.ideal_pool import ideal_pool


def test_the_pool_with_no_overhead_runs_each_item_and_pays_the_limit_for_each_hang():
    with ideal_pool(abs, 2, hang=-9, limit_seconds=0.05) as measure:
        assert measure([-1, -2, -3])[1] == [1, 2, 3]
        seconds, values = measure([-9, -4, -9, -9, -5])
    assert values == [None, 4, None, None, 5] and seconds >= 2 * 0.05
