import asyncio

import psutil
import pytest

import shardgym as sg
from shardgym.errors import ClosedError, PoolTimeoutError
from tests.pools.contract import HANG
from tests.pools.items import Sandbox, act, kinds, lines
from tests.support import eventually


class TestLease:
    def test_each_lease_gets_a_prewarmed_worker_with_no_state(self, tmp_path, no_leak):
        with sg.WorkerPool.local(Sandbox, 1, init_kwargs={"folder": tmp_path}) as pool:
            for turn in (1, 2):
                eventually(lambda turn=turn: len(lines(tmp_path / "built")) == turn)
                with pool.lease() as sandbox:
                    assert kinds([sandbox.run(1), sandbox.run(2)]) == [[1], [1, 2]]
                    assert sandbox.call("total", start=10).value == 13
                    assert sandbox.call("missing").failure.type_name == "AttributeError"
                    assert len(lines(tmp_path / "built")) == turn
            with pytest.raises(ClosedError, match="not held"):
                sandbox.run(3)
        assert lines(tmp_path / "closed")[:2] == lines(tmp_path / "built")[:2]

    def test_more_tasks_than_workers_take_turns(self, tmp_path):
        async def episode(pool, number):
            async with pool.lease() as sandbox:
                await sandbox.arun(number)
                await asyncio.sleep(0.01)
                return (await sandbox.acall("total")).value

        async def scenario(pool):
            return await asyncio.gather(*(episode(pool, number) for number in range(8)))

        with sg.WorkerPool.local(Sandbox, 2, init_args=[tmp_path]) as pool:
            assert asyncio.run(scenario(pool)) == list(range(8))

    def test_waiting_while_all_are_leased_has_a_deadline(self):
        with sg.WorkerPool.local(act, 1, wait_timeout=0.3) as pool:
            with pool.lease():
                with pytest.raises(PoolTimeoutError, match="0.1 s.*leased"), pool.lease(0.1):
                    pass
                (starved,) = pool.map([1])
                assert starved.failure.kind == "timeout" and "never started" in starved.failure.message
            assert kinds(pool.map([1])) == [1]

    def test_a_lease_that_is_left_mid_call_frees_its_worker(self):
        async def scenario(pool):
            with pytest.raises(TimeoutError):
                async with pool.lease() as worker:
                    await asyncio.wait_for(worker.arun(HANG), 0.1)
            return await asyncio.wait_for(pool.asubmit(1), 20)

        with sg.WorkerPool.local(act, 1, 600) as pool:
            assert asyncio.run(scenario(pool)).value == 1

    def test_a_leased_worker_that_dies_between_calls_is_reported(self):
        with sg.WorkerPool.local(act, 1) as pool, pool.lease() as worker:
            psutil.Process(worker.run(("pid",)).value).kill()
            assert kinds([worker.run(1), worker.run(2)]) == ["crashed", "crashed"]
