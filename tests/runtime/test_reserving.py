import asyncio

import pytest

from shardgym.cluster.head import SilentHeadError
from shardgym.placement.fit import Demand
from shardgym.placement.resources import Resources
from shardgym.runtime.reserving import reserve

DEMAND = Demand.of_workers("worker", 2, Resources(1), "PACK")


@pytest.mark.parametrize("steps", range(1, 40))
def test_a_cancellation_at_any_step_loses_no_reservation(cluster, steps):
    async def cancel_midway():
        reserving = asyncio.create_task(reserve(cluster, DEMAND, 60))
        for _ in range(steps):
            await asyncio.sleep(0)
        reserving.cancel()
        await asyncio.wait([reserving])
        if not reserving.cancelled():
            await cluster.release(reserving.result().reservation)

    cluster.loop_thread.run(cancel_midway())
    assert cluster.is_empty()


@pytest.mark.parametrize("call", ["nodes", "reserve", "locate"])
@pytest.mark.parametrize(("timeout", "waited"), [(0.1, 3), (10, 10), (600, 30)])
def test_a_head_that_falls_silent_at_any_step_is_given_the_deadline(
    cluster, monkeypatch, call, timeout, waited
):
    monkeypatch.setattr(cluster, call, lambda *_: asyncio.sleep(1000))
    with pytest.raises(SilentHeadError, match=f"for {waited} s"):
        cluster.loop_thread.run(reserve(cluster, DEMAND, timeout))
    assert cluster.now == pytest.approx(waited, abs=0.5)
