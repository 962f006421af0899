"""Finding out why an item failed."""

import pytest

import shardgym as sg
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
