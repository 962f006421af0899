from shardgym.outcome import Failure
from shardgym.shards.messages import Rows
from shardgym.shards.worker.frames import FrameReader, frame, frame_parts, frame_result
from shardgym.shards.worker_messages import Failed
from shardgym.shipping import out_of_band


def test_the_error_of_a_dropped_row_does_not_overtake_the_news_of_the_death():
    death = Failed("crashed", "A server was killed.")
    data = frame_result(1, None, b"a", 0.1) + frame_result(2, None, b"b", 0.1) + frame(death)
    data += frame_result(3, Failure("error", "", "CancelledError"), None, 0.1)
    before, news, after = FrameReader().feed(data)
    assert (before.ids, news, after.ids) == ([1, 2], death, [3])


def test_large_rows_are_framed_without_a_copy_and_arrive_whole():
    payloads = [b"a" * 10**6, b"small", b"b" * 10**6]
    parts = frame_parts(Rows(payloads=out_of_band(payloads)))
    large = [view.obj for view in map(memoryview, parts) if len(view) > 1000]
    assert list(map(id, large)) == [id(payloads[0]), id(payloads[2])]
    reader = FrameReader()
    assert [message for part in parts for message in reader.feed(part)] == [Rows(payloads=payloads)]
