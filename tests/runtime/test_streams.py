import pickle
from types import SimpleNamespace

from shardgym.cluster.loop_thread import LoopThread
from shardgym.runtime.ledger import Ledger, Row, settle
from shardgym.runtime.read_ahead import ReadAhead
from shardgym.runtime.streams import Stream


class InTens(Stream):
    """Settles its rows as soon as it has ten."""

    CLOSED = UNLOADABLE = ""

    def window(self):
        return 30

    def send(self, index, value):
        Row(self, index, b"").result = pickle.dumps(value)
        if len(self.open_rows) == 10:
            settle(list(self.open_rows.values()))
        return 0

    def queue_again(self, rows):
        pass

    def count(self, rows, outcomes):
        pass


def test_a_source_that_turns_slow_does_not_hold_back_outcomes_that_are_there(monkeypatch):
    def source():
        nonlocal now
        yield from range(30)
        while True:
            now += 1
            yield now

    now = 0
    monkeypatch.setattr("shardgym.runtime.streams.time", SimpleNamespace(monotonic=lambda: now))
    engine = SimpleNamespace(loop_thread=LoopThread.shared(), ledger=Ledger(), closed=False, cancel=id)
    stream = InTens(engine, source(), None, None, ReadAhead.for_replicas(1)).outcomes()
    assert [next(stream).value for _ in range(30)] == list(range(30))
    assert now == 2  # One slow row before each of the later two batches.
