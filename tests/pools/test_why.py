"""Finding out why an item failed."""

import logging
import signal
import sys
import time

import pytest

import shardgym as sg
from shardgym.pools.processes import Worker
from tests.pools.on_the_fake import copy_of
from tests.support import eventually
from tests.waiting import either, line_of, log_of


def test_a_timeout_says_at_which_line_the_item_was():
    blocking = ["sleep", "spin", "C with the GIL", "C for ever", "C that a signal ends"]
    awaiting = ["await", "gather", "spin"]
    items = [*blocking, *({"async": way} for way in awaiting), {"async": {"thread": "sleep"}}]
    items.append({"async": {"thread": "C for ever"}})
    with sg.WorkerPool.local(either, workers=3, timeout=0.4) as pool:
        outcomes = pool.map(items)
    for outcome, way in zip(outcomes, [*blocking, *awaiting, "thread", "C for ever"], strict=True):
        assert outcome.failure.kind == "timeout" and f"It was at {line_of(way)}" in outcome.failure.message
        assert outcome.failure.traceback.startswith("Stack at the timeout")


def test_a_local_pool_leaves_its_owners_output_as_it_is(capfd):
    with sg.WorkerPool.local(either, workers=1) as pool:
        pool.map(["talk", "raise"])
    assert capfd.readouterr() == ("one line\nand another\n", "a record\n")


class _Tee:
    def __init__(self, stream):
        self.write, self.flush = stream.write, stream.flush


class _Talker:
    def __init__(self):
        sys.stdout = _Tee(sys.stdout)
        logging.warning("constructor")

    def __call__(self, _):
        logging.warning("item")


def _set_up_logging():
    logging.basicConfig(format="<%(shardgym_id)s> %(message)s", force=True)
    logging.warning("warmup")


def test_code_may_log_the_id_and_replace_stdout_before_any_item(capfd):
    with sg.WorkerPool.local(_Talker, workers=1, warmup=_set_up_logging) as pool:
        (outcome,) = pool.map([None])
    assert capfd.readouterr().err == f"<> warmup\n<> constructor\n<{outcome.id}> item\n"


def _end_at_the_signal(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while not signal.sigpending():
        time.sleep(0.001)


def test_an_item_that_ends_while_its_stack_is_fetched_has_timed_out(monkeypatch):
    last_stack = Worker.last_stack

    async def until_the_item_ends(worker):
        stack = await last_stack(worker)
        await worker.wait(10)
        return stack

    monkeypatch.setattr(Worker, "last_stack", until_the_item_ends)
    with sg.WorkerPool.local(_end_at_the_signal, workers=1, timeout=0.2) as pool:
        (outcome,) = pool.map([None])
    assert not outcome.ok and outcome.failure.kind == "timeout"


@pytest.mark.usefixtures("ray_cluster")
def test_the_log_has_each_failure_under_its_id_whoever_sent_the_item():
    with sg.WorkerPool(either, workers=1, timeout=0.5) as pool, copy_of(pool) as copy:
        folder = pool.status()[0].log_dir
        for holder in (pool, copy):
            *passed, talked, raised, late, died = holder.map(
                [*[None] * 100, "talk", "raise", "sleep", "exit"]
            )
            with holder.lease() as worker:
                leased = [worker.run(None), worker.run("raise")][1]
            said = {raised: "in block", late: line_of("sleep"), died: "code 7", leased: "ValueError"}
            said[holder.submit("raise").result()] = "ValueError"
            eventually(lambda said=said: all(words in log_of(folder, out.id) for out, words in said.items()))
            eventually(lambda talked=talked: "and another" in log_of(folder, talked.id, "worker.log"))
            assert not any(log_of(folder, outcome.id) for outcome in [*passed, talked])
