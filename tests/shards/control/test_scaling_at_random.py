"""Seeded mixes of scale, restart, max_replicas, pauses and faults, on the fake."""

import asyncio
import contextlib
import logging
import pickle
import random
from collections import Counter

import pytest

import shardgym as sg
from shardgym.shards.control.orders import Restart, Scale
from shardgym.testing import FakeCluster
from tests.envs import config, shard


@pytest.mark.parametrize("faults", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_nothing_hangs_runs_twice_or_leaks(seed, faults, caplog):
    dice, began, story = random.Random(seed), Counter(), []
    cluster = FakeCluster([{"CPU": dice.choice([1, 2, 4])}] * 5)
    loop, world, errors = cluster.loop_thread.loop, cluster._world, []
    loop.set_exception_handler(lambda _, context: errors.append(context))

    async def run(row):
        began[row["n"]] += 1
        await asyncio.sleep(row["s"])
        return 1.0

    cluster.host("env", run=run)
    cluster.delay_start("env", dice.choice([0, 1, 8]))
    keys = {
        "placement_strategy": dice.choice(["PACK", "SPREAD", "STRICT_SPREAD"]),
        "max_in_flight": 2,
        "max_restarts": dice.choice([0, 1, 5]),
        "placement_timeout": 20,
        "rollout_timeout": 60,
    }
    first = dice.choice([1, 2, 3])
    most = dice.choice([first, 6])
    gym = sg.build_sharded_gym_actors(
        config(shard(replicas=first, max_replicas=most), **keys), cluster=cluster
    )
    holders = [gym, pickle.loads(pickle.dumps(gym))]
    futures, orders, pause, lost = [], [], None, set()
    story.append((keys, first, most))
    try:
        for _ in range(25):
            holder, what = dice.choice(holders), dice.random()
            timeout = dice.choice([None, None, 0.3, 5])
            if what < 0.3:
                did = ("rows", dice.choice([1, 5, 30]))
                for _ in range(did[1]):
                    futures.append(holder.submit({"n": len(futures), "s": dice.choice([0, 0.3, 3, 10])}))
            elif what < 0.65:
                did = (
                    Scale("env", dice.randint(1, 6), timeout)
                    if what < 0.53
                    else Restart("env", dice.choice([None, 0, 1, 2]), timeout)
                )
                orders.append((did, asyncio.run_coroutine_threadsafe(holder._order(did), loop)))
            elif what < 0.7:
                did = "pause" if pause is None else "resume"
                if pause is None:
                    (pause := gym.paused()).__enter__()
                else:
                    pause.__exit__()
                    pause = None
            elif what < 0.75:
                did = "copy"
                holders.append(pickle.loads(pickle.dumps(holder)))
            elif what < 0.8:
                did = ("occupy", dice.choice(cluster.node_ids))
                if did[1] not in lost:
                    free = {n.id: n.free.cpus for n in cluster.loop_thread.run(cluster.nodes())}[did[1]]
                    cluster.occupy(did[1], cpus=free, seconds=dice.choice([5, 40]))
            elif faults:
                kind = dice.choice(
                    ["kill_actor", "kill_worker", "freeze_actor", "cut", "kill_node", "fail_start"]
                )
                node = dice.choice(cluster.node_ids[1:])
                did = (kind, node)
                if kind == "cut":
                    did += (dice.choice([2, 20, 50]),)
                    cluster.cut(*did[1:])
                elif kind == "kill_node":
                    if len(lost) < 2:
                        lost.add(node)
                        cluster.kill_node(node)
                elif kind == "fail_start":
                    cluster.fail_start("env", ImportError("x"), times=1)
                else:
                    did = (kind, dice.choice(gym.status()).replica)
                    with contextlib.suppress(sg.ShardConfigError):  # It has had no actor yet.
                        getattr(cluster, kind)("env", did[1])
            else:
                continue
            story.append((round(cluster.now, 2), holders.index(holder), did))
            cluster.advance(dice.choice([0, 0.01, 0.26, 0.5, 2, 7, 30, 61]))
        if pause is not None:
            pause.__exit__(None, None, None)
        if seed % 4 == 3:  # Shut down in the midst of it all.
            gym.shutdown()
        waited = [*futures, *(future for _, future in orders)]
        for _ in range(150):
            if all(future.done() for future in waited):
                break
            cluster.advance(20)
        assert not [o for o, f in orders if not f.done()], "an order hangs"
        assert all(f.done() for f in futures), "a row hangs"
        for order, future in orders:
            error = future.exception()
            assert error is None or isinstance(error, sg.ShardGymError), (order, error)
            if not faults and error and seed % 4 != 3:
                words = ("serves again", "placement_timeout", "has no replica", "cannot have")
                assert any(w in str(error) for w in words), (order, str(error))
        assert max(began.values(), default=1) == 1, "a row ran twice"
        if seed % 4 != 3:
            bad = Counter(str(o.failure)[:200] for f in futures if not (o := f.result().outcomes[0]).ok)
            assert faults or not bad, f"rows lost: {bad}"
            cluster.fail_start("env", ImportError("x"), times=0)
            cluster.advance(200)
            gym.scale("env", 2)
            cluster.advance(100)
            live = [
                a.spec.label
                for a in world.actors.values()
                if a.process.alive and a.spec.label.startswith("env/")
            ]
            for holder in holders:
                assert [(s.state, s.phase) for s in holder.status()] == [("ready", "serving")] * 2, (
                    "not settled"
                )
            assert (len(live), len(world.scheduler.groups)) == (2, 2), "leak"
            for holder in holders:
                assert all(o.ok for o in holder.run_rollouts([{"n": -1, "s": 1}] * 4)), "no service"
    finally:
        print(*story, [(s.name, s.state, s.phase, s.detail) for s in gym.status()], sep="\n")
        for holder in holders:
            holder.shutdown()
    cluster.advance(200)
    assert cluster.is_empty(), "left after shutdown"
    tasks = cluster.loop_thread.call(
        lambda: [repr(t.get_coro()) for t in asyncio.all_tasks(loop) if t is not asyncio.current_task()]
    )
    assert not tasks, "tasks left"
    assert not errors, "loop errors"
    assert not [r.getMessage() for r in caplog.records if r.levelno >= logging.ERROR], "logged errors"
