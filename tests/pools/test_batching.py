from shardgym.pools.batching import Pace


def test_batches_follow_the_cost_of_an_item_and_shrink_with_the_queue():
    def after(item_seconds):
        pace = Pace(workers=2)
        pace.observe(10, 10 * item_seconds)
        return pace

    assert Pace(workers=2).batch_size(10**6) == after(1.0).batch_size(10**6) == 1
    assert 10 <= after(0.01).batch_size(10**6) <= 50 < 1000 < after(1e-5).batch_size(10**6)
    assert after(0.01).batch_size(8) == 2 and after(1e-5).batch_size(2) == 1


def test_a_stream_reads_less_far_ahead_when_results_are_large():
    def window(result_bytes):
        pace = Pace(workers=2)
        pace.observe(1, 1e-5, result_bytes)
        return pace.window()

    assert window(100) > 10_000 and window(2**20) == 256 and window(2**30) == 4
