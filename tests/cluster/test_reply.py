import sys
import threading
from concurrent import futures

import pytest

from shardgym.cluster.reply import Reply

WAITS = {
    "wait": lambda replies: futures.wait(replies, 30).done,
    "wait for the first": lambda replies: futures.wait(replies, 30, futures.FIRST_COMPLETED).done,
    "as_completed": lambda replies: list(futures.as_completed(replies, 30)),
}


def run_with_a_step(wait, replies, number, step):
    """Calls `step` before that line of the wait, or else when it would block. Says whether it has that line."""

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines == number or frame.f_code.co_name == "may_wait":
            sys.settrace(None)
            step()
            return None
        return trace

    lines = 0
    sys.settrace(trace)
    try:
        done = wait(replies)
    finally:
        sys.settrace(None)
    return done, lines == number


def may_wait():
    pass


def resolver(replies):
    def resolve():
        replies[0].set_result(1)
        assert replies[1].cancel() and not replies[1].set_running_or_notify_cancel()

    thread = threading.Thread(target=resolve, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize("how", WAITS)
def test_a_wait_gets_each_future_once_whenever_it_is_resolved(how):
    for number in range(1, 1000):
        replies = [Reply(may_wait), Reply(may_wait)]
        # The thread cannot go on while the wait is inside a `with`.
        done, more = run_with_a_step(
            WAITS[how], replies, number, lambda them=replies: resolver(them).join(0.02)
        )
        assert len(done) == len(set(done)) >= (1 if how == "wait for the first" else 2)
        if not more:
            break
    assert 20 < number < 999


@pytest.mark.parametrize("how", WAITS)
def test_ctrl_c_before_any_call_of_a_wait_leaves_its_futures_usable(how):
    def trace(frame, event, _):
        nonlocal calls
        calls += 1
        if calls == number or frame.f_code.co_name == "may_wait":
            raise KeyboardInterrupt

    for number in range(1, 1000):
        replies, calls = [Reply(may_wait), Reply(may_wait)], 0
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(trace)
            WAITS[how](replies)
        (thread := resolver(replies)).join(30)
        assert not thread.is_alive() and replies[0].result(0) == 1
        assert futures.wait(replies, 0).done == set(replies)
        if calls < number:
            break
    assert 10 < number < 999


@pytest.mark.parametrize("how", WAITS)
def test_a_wait_that_could_never_end_is_refused(how):
    def refuse():
        raise LookupError

    with pytest.raises(LookupError):
        WAITS[how]([Reply(refuse)])


def test_it_is_waited_for_beside_other_futures():
    reply, other = Reply(may_wait), futures.Future()
    assert futures.wait([reply, other], 0.01).done == set()
    threading.Timer(0.05, other.set_result, [1]).start()
    assert futures.wait([reply, other], 30, futures.FIRST_COMPLETED).done == {other}
