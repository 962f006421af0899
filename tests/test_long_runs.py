"""Virtual weeks of random faults against rows, groups, episodes and a pool, with the three promises checked."""

import asyncio
import math
import pickle
import random
from collections import Counter
from contextlib import nullcontext

import shardgym as sg
from shardgym.shards.control import borrower, directory
from shardgym.testing import FakeCluster, crash
from tests.envs import by_index, config, shard

DAY = 86_400
TIMEOUT = 60
RUNS = Counter()


class Env:
    """A row's reward is its number. An episode's observation is the sum of its actions."""

    async def run(self, row):
        RUNS[row["n"]] += 1
        await asyncio.sleep(row["sleep"])
        if row["do"] == "crash":
            crash()
        if row["do"] == "raise":
            raise ValueError("a bad row")
        return {"reward": math.nan if row["do"] == "nan" else float(row["n"]), "text": "x" * row["size"]}

    async def reset(self, row):
        self.total = row["n"]
        return self.total, {}

    async def step(self, action):
        self.total += action
        await asyncio.sleep(action)
        return self.total, 1.0, False, False, {}


class Scorer(Env):
    pass


class Job:
    """One job and its bad luck. Each fault strikes within a minute of a step's start."""

    def __init__(self, seed, health_timeout, cluster, gym, pool):
        self.random, self.cluster, self.gym, self.pool = random.Random(seed), cluster, gym, pool
        self.parts = ["env/0", "env/1", *["Scorer/0"] * (pool is not None)]
        self.holders = [gym, pickle.loads(pickle.dumps(gym))]
        # Finding a loss, and starting again.
        self.recovery_seconds = 3 * health_timeout + 150
        self.numbers = iter(range(10**9))
        self.seen = Counter()

    def strike(self):
        cluster, pick = self.cluster, self.random.choice
        name, replica = pick(self.parts).split("/")
        actors = [a for a in cluster._world.actors.values() if a.spec.label == f"{name}/{replica}"]
        fault = pick(["kill_worker", "kill_actor", "freeze_actor", "kill_node", "cut", "cut", "slow"])
        node = actors[-1].node_id
        self.seen[fault] += 1
        if fault in ("kill_worker", "kill_actor", "freeze_actor"):
            getattr(cluster, fault)(name, int(replica))
        elif node in cluster.node_ids and fault == "slow":
            cluster.slow(node, 20_000)
            cluster.after(100, lambda: node in cluster.node_ids and cluster.slow(node, math.inf))
        elif node in cluster.node_ids:
            seconds = pick([1, 12, 19, 25, 55, 500]) if fault == "cut" else math.inf
            cluster.cut(node, seconds) if fault == "cut" else cluster.kill_node(node)
            if seconds > 60:
                cluster.after(70, lambda: cluster.add_node({"CPU": 1}))

    def row(self):
        do = self.random.choices(["ok", "raise", "nan", "hang", "crash"], [60, 2, 2, 1, 0.5])[0]
        sleep = 1e9 if do == "hang" else self.random.uniform(0, 40)
        return {
            "n": next(self.numbers),
            "do": do,
            "sleep": sleep,
            "size": self.random.choice([0, 0, 150_000]),
        }

    def check(self, row, outcome):
        kind = "ok" if outcome.ok else outcome.failure.kind
        self.seen[kind] += 1
        own = {"ok": "ok", "raise": "error", "nan": "masked", "hang": "timeout", "crash": "crashed"}[
            row["do"]
        ]
        assert kind in (own, "crashed"), outcome
        if outcome.ok:
            assert outcome.value == {"reward": row["n"], "text": "x" * row["size"]}

    def run_rows(self, gym, retries):
        rows = [self.row() for _ in range(12)]
        outcomes = by_index(gym.run_rollouts(iter(rows), timeout=TIMEOUT, retries=retries))
        for row, outcome in zip(rows, outcomes, strict=True):
            self.check(row, outcome)
            assert RUNS[row["n"]] <= outcome.attempts <= retries + 1

    def run_groups(self, gym, retries):
        rows = [self.row() for _ in range(4)]
        groups = by_index(gym.run_groups(rows, repeats=3, timeout=TIMEOUT, retries=retries))
        for row, group in zip(rows, groups, strict=True):
            assert group.rewards == [row["n"] if out.ok else None for out in group.outcomes]
            assert len(group.outcomes) == 3 and RUNS[row["n"]] <= 3 * (retries + 1)
            for outcome in group.outcomes:
                self.check(row, outcome)

    def play_episode(self, gym, retries):
        total = next(self.numbers)
        with gym.episode({"n": total}, timeout=TIMEOUT) as episode:
            alive = episode.reset().ok
            for action in self.random.choices(range(20), k=5):
                outcome, total = episode.step(action), total + action
                self.seen["step" if outcome.ok else "lost step"] += 1
                if outcome.ok:
                    assert alive and outcome.value[0] == total
                else:
                    assert outcome.failure.kind in ("crashed", "timeout")
                    alive = False

    def score(self, gym, retries):
        rows = [self.row() for _ in range(3)]
        for row, outcome in zip(rows, self.pool.map(rows), strict=True):
            self.check(row, outcome)

    def step(self):
        began = self.cluster.now
        for _ in range(self.random.choice([0, 1, 1, 2])):
            self.cluster.after(self.random.uniform(0, 60), self.strike)
        work = self.random.choice(
            [self.run_rows, self.run_groups, self.play_episode, self.score][: len(self.parts) + 1]
        )
        work(self.random.choice(self.holders), retries=self.random.choice([0, 1, 3]))
        assert self.cluster.now - began < 2 * self.recovery_seconds + 4 * TIMEOUT

    def check_at_rest(self):
        world = self.cluster._world
        assert [(each.state, each.in_flight) for each in self.gym.status()] == [("ready", 0)] * 2
        alive = sorted(actor.spec.label for actor in world.actors.values() if actor.process.alive)
        assert alive == ["", *sorted(self.parts)]  # The first is the directory, for the copy.
        assert len(world.scheduler.groups) == len(self.parts)


def live_through(seed, days, gap_seconds, health_timeout=10, with_pool=True):
    RUNS.clear()
    cluster = FakeCluster([{"CPU": 0}, *[{"CPU": 1}] * 5])
    env = shard(entrypoint=f"{__name__}:Env", replicas=2)
    keys = {"health_timeout": health_timeout, "max_restarts": 4, "restart_window": gap_seconds}
    with (
        sg.build_sharded_gym_actors(config(env, **keys), cluster=cluster) as gym,
        sg.WorkerPool(Scorer, 1, timeout=TIMEOUT, cluster=cluster) if with_pool else nullcontext() as pool,
    ):
        job = Job(seed, health_timeout, cluster, gym, pool)
        while cluster.now < days * DAY:
            job.step()
            cluster.advance(job.recovery_seconds + job.random.uniform(0, gap_seconds))
            job.check_at_rest()
        assert min(each.restarts for each in gym.status()) > keys["max_restarts"]
    assert cluster.is_empty()
    assert len(job.seen) == 13 and job.seen["ok"] > 3 * job.seen["crashed"], job.seen


def test_the_promises_hold_through_a_month_of_faults(monkeypatch):
    # At the usual pace, a month is millions of idle polls. A pool's pace is fixed, so it is in the next test.
    for module in (directory, borrower):
        monkeypatch.setattr(module, "POLL_SECONDS", 3000)
        monkeypatch.setattr(module, "SILENCE_SECONDS", 12_000)
    live_through(seed=1, days=30, gap_seconds=6 * 3600, health_timeout=900, with_pool=False)


def test_the_promises_hold_through_a_dense_night_of_faults_at_the_default_pace():
    live_through(seed=2, days=0.4, gap_seconds=200)
