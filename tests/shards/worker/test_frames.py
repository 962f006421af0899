from shardgym.outcome import Failure
from shardgym.shards.messages import Failed
from shardgym.shards.worker.frames import FrameReader, frame, frame_result


def test_the_error_of_a_dropped_row_does_not_overtake_the_news_of_the_death():
    death = Failed("crashed", "A server was killed.")
    data = frame_result(1, None, b"a", 0.1) + frame_result(2, None, b"b", 0.1) + frame(death)
    data += frame_result(3, Failure("error", "", "CancelledError"), None, 0.1)
    before, news, after = FrameReader().feed(data)
    assert (before.ids, news, after.ids) == ([1, 2], death, [3])
