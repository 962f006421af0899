"""Finding where a row was must neither harm its worker nor hold up its timeout."""

import asyncio
import contextlib
from unittest.mock import AsyncMock, Mock

import pytest

from shardgym.outcome import Failure
from shardgym.process.stacks import DUMP_ONE_SIGNAL
from shardgym.shards.actor import frozen_stacks
from shardgym.shards.actor.actor import ReplicaActor
from shardgym.shards.actor.late_rows import LateRows
from shardgym.shards.messages import Death
from shardgym.shards.worker.shared_state import EXECUTING


@pytest.mark.parametrize(("busy", "asked"), [([], 7), ([7], 7), ([8, 7], 8)])
def test_a_live_worker_is_asked_for_the_stack_of_one_thread_only(monkeypatch, busy, asked):
    monkeypatch.setattr(frozen_stacks, "send_signal", send := Mock())
    monkeypatch.setattr(frozen_stacks, "_busy_threads", AsyncMock(return_value=busy))
    with contextlib.closing(frozen_stacks.FrozenStacks()) as stacks:
        assert asyncio.run(stacks.look(7, in_main_thread=False)) == ()
    send.assert_called_once_with(asked, DUMP_ONE_SIGNAL)


def test_a_row_that_is_being_located_gets_its_timeout_before_the_worker_stops():
    verdicts, arrival, answered = Mock(recorded=lambda _, failure, __: failure), Mock(), []
    late = LateRows(Mock(shared={EXECUTING: 0}), Mock(), verdicts, str)
    late.add(1, arrival, Failure("timeout", "No result."), "", inquire=False)

    async def stop_worker(_):
        answered.extend(call.args[1].kind for call in arrival.answer.call_args_list)

    actor = Mock(_deadlines=Mock(late=late), _stop_worker=stop_worker)
    asyncio.run(ReplicaActor._wind_down(actor, Death("It was condemned."), 1))
    assert answered == ["timeout"] and not late.numbers
