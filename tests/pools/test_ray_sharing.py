"""A pool that real Ray actors share."""

import os
import signal
import time

import psutil
import pytest

import shardgym as sg
from tests.pools.items import act, kinds, lines
from tests.pools.on_the_fake import copy_of
from tests.sized_envs import Sized
from tests.support import all_gone, eventually, family

ray = pytest.importorskip("ray")


@ray.remote(num_cpus=0)
class Holder:
    def hold(self, pool=None):
        self.pool = pool or sg.WorkerPool(act, 1, timeout=600)
        return self.pool

    def do(self, function):
        return function(self)


def get(reference):
    return ray.get(reference, timeout=120)


def test_copies_work_while_the_owner_is_busy_and_end_with_it(ray_cluster, tmp_path):
    def block(holder):
        while True:
            time.sleep(1)

    def lease_and_hang(holder):
        with holder.pool.lease() as worker:
            worker.run(("note", tmp_path / "leased", ("sleep", 600)))

    owner, borrower = Holder.remote(), Holder.remote()
    copy = get(owner.hold.remote())
    owner.do.remote(block)
    get(borrower.hold.remote(copy))
    theirs = borrower.do.remote(lambda holder: kinds(holder.pool.map(range(5000))))
    assert kinds(copy.map([*range(5000), ("hang",)], timeout=0.5)) == [*range(5000), "timeout"]
    assert get(theirs) == list(range(5000))

    borrower.do.remote(lease_and_hang)
    leased = int(eventually(lambda: lines(tmp_path / "leased"), 120)[0])
    ray.kill(borrower)
    assert copy.submit(1).result(120).value == 1
    all_gone([leased])

    futures = [copy.submit(("note", tmp_path / "began", ("sleep", 600))) for _ in range(5)]
    eventually(lambda: lines(tmp_path / "began"))
    pids = [*family(copy.status()[0].host_pid), broker_pid(copy)]
    ray.kill(owner)
    assert kinds(future.result(120) for future in futures) == ["cancelled"] * 5
    all_gone(pids)
    ray.util.remove_placement_group(sg.CPUActorLauncher.build_placement_group(sg.CPUResourcesConfig()))


def broker_pid(copy):
    return get(copy._engine.ticket().broker.__ray_call__.remote(lambda _: os.getpid()))


def test_a_copy_outlasts_its_broker(ray_cluster, tmp_path):
    with sg.WorkerPool(act, 1, timeout=600) as pool, get(ray.put(pool)) as copy:
        futures = [copy.submit(("meet", tmp_path, 3)), *map(copy.submit, range(20))]
        eventually(lambda: os.listdir(tmp_path), 120)
        psutil.Process(broker_pid(copy)).send_signal(signal.SIGKILL)
        eventually(lambda: len(os.listdir(tmp_path)) == 2, 120)  # It runs again, in a new worker.
        (tmp_path / "go").touch()
        assert kinds(future.result(120) for future in futures) == [3, *range(20)]
        assert futures[0].result().attempts > 1
        pid = broker_pid(copy)
    all_gone([pid])


def test_large_items_cross_the_broker_in_maps_and_leases(ray_cluster):
    row = {"blob": bytes(3_000_000), "result": 2_000_000}
    with sg.WorkerPool(Sized, 1) as owner, copy_of(owner) as pool:
        outcomes = pool.map([row] * 20)
        with pool.lease() as worker:
            outcomes.append(worker.run(row))
    assert {(out.value["got"], len(out.value["blob"])) for out in outcomes} == {(3_000_000, 2_000_000)}
