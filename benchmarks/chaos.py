"""Send rows through replicas while killing child processes, actors and a node. Raises if a promise breaks.

With NeMo Gym, a server is also frozen, and the policy has the faults of `policy_faults.py`.
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

if not __package__:  # Run as a script.
    sys.path.insert(0, str(Path(__file__).parents[1]))

import shardgym as sg
from benchmarks import envs, memory
from benchmarks.harness import Comparison, interleave, show
from benchmarks.nemo import MCQA_SERVERS, config_paths
from benchmarks.policy_faults import Policies
from examples.nemo_gym.scripted_policy import directed, example_rows
from tests.gym_support import server_pid

REPLICAS = 4
SLOTS = 16
# What it takes to notice these faults.
ALLOWANCE_SECONDS = {"Killed node": 5, "Frozen server": 5}


class Saboteur(threading.Thread):
    """Strikes when the count of outcomes passes each of some seeded marks, and times each recovery."""

    def __init__(self, cluster: Any, rows: int, faults: int, seed: int, policies: Policies | None) -> None:
        super().__init__(daemon=True)
        self.gym: Any = None
        self.outcomes = 0
        self.recoveries: defaultdict[str, list[float]] = defaultdict(list)
        self.processes: set[psutil.Process] = set()
        self.down: dict[str, tuple[str, float, int]] = {}
        self._cluster = cluster
        self._dice = random.Random(seed)
        kinds = ["Killed node", *(("Killed child", "Killed actor")[n % 2] for n in range(faults - 1))]
        self._policy_faults = policies.faults if policies else {}
        if policies:  # Two of each, in place of kills.
            own = ["Frozen server", *policies.faults] * 2
            kinds[1 : 1 + len(own)] = own
        if len(kinds) > faults:
            raise ValueError(f"Pass --faults={len(kinds)} or more.")
        self._dice.shuffle(kinds)
        self.strikes = sum(kind not in self._policy_faults for kind in kinds)
        self.finished = self._in_time = False
        # One mark in each stretch of the run, and none so late that the run would end first.
        stretch = 0.85 * rows / faults
        self._plan = [((n + self._dice.random()) * stretch, kind) for n, kind in enumerate(kinds)]

    def on_progress(self, status: Any) -> None:
        if (
            status.state == "ready"
            and status.name in self.down
            and status.restarts > self.down[status.name][2]
        ):
            kind, struck_at, _ = self.down.pop(status.name)
            self.recoveries[kind].append(time.perf_counter() - struck_at)

    def serving(self) -> list[Any]:
        """The replicas that are up. Their processes are noted for the count at the end."""
        statuses = [s for s in self.gym.status() if s.state == "ready" and s.name not in self.down]
        for actor in (psutil.Process(status.pid) for status in statuses):
            self.processes.update([actor, *actor.children(recursive=True)])
        return statuses

    def run(self) -> None:
        for mark, kind in self._plan:
            while self.outcomes < mark or not (statuses := self.serving()):
                time.sleep(0.02)
            if kind in self._policy_faults:
                self._policy_faults[kind](self.gym)
                continue
            victim = self._dice.choice(statuses)
            self.down[victim.name] = (kind, time.perf_counter(), victim.restarts)
            if kind == "Killed node":
                self._cluster.kill_node(victim.node_id)
            elif kind == "Frozen server":
                os.kill(server_pid(victim, self._dice.choice(MCQA_SERVERS)), signal.SIGSTOP)
            elif kind == "Killed actor":
                os.kill(victim.pid, signal.SIGKILL)
            else:
                self._dice.choice(psutil.Process(victim.pid).children(recursive=True)).kill()
        self.finished = True

    @contextlib.contextmanager
    def striking(self, config: Any, **options: Any) -> Iterator[sg.ShardSet]:
        """The shards, under attack. They are shut down once they have recovered."""
        with sg.build_sharded_gym_actors(config, on_progress=self.on_progress, **options) as self.gym:
            self.start()
            yield self.gym
            self._in_time = self.finished
            deadline = time.monotonic() + 120
            while (self.is_alive() or self.down) and time.monotonic() < deadline:
                time.sleep(0.1)
            self.serving()

    def promises(self) -> dict[str, bool]:
        _, left = psutil.wait_procs(list(self.processes), timeout=10)
        recovered = sum(map(len, self.recoveries.values()))
        return {
            "every fault struck during the run": self._in_time,
            f"every replica came back ({recovered} of {self.strikes})": recovered == self.strikes,
            f"no process is left {left}": all(each.status() == psutil.STATUS_ZOMBIE for each in left),
            "no placement group is left": all(
                g["state"] == "REMOVED" for g in ray.util.placement_group_table().values()
            ),
        }

    def comparisons(self, cold: float, suffix: str) -> list[Comparison]:
        comparisons = []
        for kind, seconds in sorted(self.recoveries.items()):
            extra = ALLOWANCE_SECONDS.get(kind, 0)
            beside = f"twice a cold start{f', plus {extra} s' * bool(extra)}"
            name = f"{kind} to serving again{suffix}"
            comparisons.append(
                Comparison(name, beside, "s", seconds, [2 * cold + extra] * len(seconds), 1, at_most=True)
            )
        return comparisons


def cold_start(config: Any, count: int, **options: Any) -> float:
    starts = []
    for _ in range(count):
        with sg.build_sharded_gym_actors(config, **options) as gym:
            starts.append(gym.status()[0].start_seconds)
    return statistics.median(starts)


def require(promises: dict[str, bool]) -> None:
    if broken := [promise for promise, kept in promises.items() if not kept]:
        raise RuntimeError(f"Broken: {'; '.join(broken)}")


def workload(
    args: argparse.Namespace, stack: contextlib.ExitStack
) -> tuple[Any, Policies | None, list[Any], list[float]]:
    """A function from a replica count to a config, the policy, the rows, and their right rewards."""
    keys = {"max_restarts": args.faults, "max_in_flight": SLOTS, "placement_strategy": "STRICT_SPREAD"}
    # Rows are slow enough to leave about `gap` between faults.
    seconds = args.gap * args.faults * REPLICAS * SLOTS / args.rows
    if not args.gym:
        rows = [{"n": n} for n in range(args.rows)]
        return (
            lambda count: envs.config("Square", count, {"seconds": seconds}, **keys),
            None,
            rows,
            [n**2 for n in range(args.rows)],
        )
    known = example_rows("mcqa")
    rows = [known[n % 5] if n % 3 else directed(known[n % 5], "wrong") for n in range(args.rows)]
    shard = {"name": "env", "config_paths": config_paths(["mcqa"]), "actor_cpus": 1}
    return (
        lambda count: {"shards": [{**shard, "replicas": count}], "server_venv": "current", **keys},
        stack.enter_context(Policies(known, seconds)),
        rows,
        [float(n % 3 > 0) for n in range(args.rows)],
    )


def run_faults(args: argparse.Namespace, cluster: Any, stack: contextlib.ExitStack) -> list[Comparison]:
    config, policies, rows, right = workload(args, stack)
    options = {"base_urls": policies.urls, "model_name": "scripted"} if policies else {}
    cold = cold_start(config(1), args.cold_starts, **options)
    saboteur = Saboteur(cluster, args.rows, args.faults, args.seed, policies)
    seen: Counter[int] = Counter()
    wrong = []
    with saboteur.striking(config(REPLICAS), **options) as gym:
        for out in gym.run_rollouts(rows, retries=args.faults, timeout=120):
            saboteur.outcomes += 1
            seen[out.index] += 1
            if not out.ok or out.value["reward"] != right[out.index]:
                wrong.append(out)
    own = {
        "each row has exactly one outcome": seen == Counter(range(args.rows)),
        f"every outcome is right {wrong[:3]}": not wrong,
    }
    require(saboteur.promises() | own)
    print(f"{args.rows} rows, {args.faults} faults: one right outcome each; no process left")
    return saboteur.comparisons(cold, ", NeMo Gym" * args.gym)


def print_peak(rows: int) -> None:
    config = envs.config("Square", REPLICAS, {"seconds": 0})
    with memory.printing_peak(), sg.build_sharded_gym_actors(config) as gym:
        if sum(out.ok for out in gym.run_rollouts({"n": n} for n in range(rows))) != rows:
            raise RuntimeError("some rows failed")


def driver_memory(address: str) -> list[Comparison]:
    def peak(rows: int) -> memory.Peak:
        script = f"from benchmarks.chaos import print_peak; print_peak({rows})"
        return memory.peak_of(script, {"RAY_ADDRESS": address})

    got = interleave({"many": lambda: peak(100_000), "few": lambda: peak(10_000)}, 2)
    return memory.growth(10_000, got["few"], got["many"])


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=21)
    parser.add_argument("--gap", type=float, default=2.0, help="about how many seconds lie between faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold-starts", type=int, default=3)
    parser.add_argument("--gym", action="store_true", help="run real NeMo Gym replicas")
    parser.add_argument("--no-memory", action="store_true", help="skip the driver's memory")
    args = parser.parse_args(argv)
    with (
        sg.local_cluster([{"CPU": 0}] + [{"CPU": 1}] * (REPLICAS + 1)) as cluster,
        contextlib.ExitStack() as stack,
    ):
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        growth = [] if args.no_memory else driver_memory(cluster.address)
        return run_faults(args, cluster, stack) + growth


if __name__ == "__main__":
    show(main(sys.argv[1:]))
