"""Send rows through replicas on other hosts, which are cut off, frozen, slowed and crashed, among kills.

The hosts are those of `tests/hosts/rig.py`, with Ray's own timeouts. Needs root. Raises if a promise breaks.
"""

import argparse
import contextlib
import itertools
import logging
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil
import ray

import shardgym as sg
from benchmarks import envs
from benchmarks.chaos import REPLICAS, SLOTS, require
from benchmarks.harness import Comparison
from tests.hosts import rig
from tests.hosts.controls import Hosts
from tests.support import live_groups

NODES = ("node1", "node2")
# For each fault of a host: how often it strikes, and its seconds. Ray's verdict ends the last two.
HOST_FAULTS = {
    "short cut": (7, 3),
    "12 s cut": (4, 12),
    "short freeze": (3, 3),
    "long freeze": (2, 15),
    "slow link": (4, 8),
    "cut until dead": (1, 75),
    "crash": (1, 20),
}
REST_SECONDS = 2
SLOW_MBIT = 2
# Every hundredth row and its result pass through Ray's object store.
LARGE_BYTES = 500_000
# Fewer restarts than a replica has kills, so that it lives only if they are counted as a rate.
LIMITS = {"max_restarts": 3, "restart_window": 15}
SPARED_SECONDS = 8


class Saboteur:
    """Harms one host at a time on one thread, and kills processes on either host on another."""

    def __init__(self, hosts: Hosts, args: argparse.Namespace) -> None:
        self.struck: Counter[str] = Counter()
        self.given_up: list[str] = []
        self._hosts, self._args = hosts, args
        self._plan = args.only or [kind for kind, (count, _) in HOST_FAULTS.items() for _ in range(count)]
        self.faults = len(self._plan) + args.kills
        self._ends_at = time.monotonic() + self._planned_seconds(self._plan)

    def seconds_left(self) -> float:
        """About how long the faults go on."""
        return 0 if self.struck.total() == self.faults else max(self._ends_at - time.monotonic(), 10)

    def on_progress(self, status: Any) -> None:
        if status.state == "failed":
            self.given_up.append(f"{status.name}: {status.detail}")

    def harm_hosts(self, gym: sg.ShardSet) -> None:
        dice = random.Random(f"{self._args.seed} hosts")
        dice.shuffle(self._plan)
        for number, kind in enumerate(self._plan):
            self._ends_at = time.monotonic() + self._planned_seconds(self._plan[number:])
            time.sleep(REST_SECONDS)
            self._harm(kind, self._hosts.host_of(self._victim(gym, dice, {}).pid) or dice.choice(NODES))
            self.struck[kind] += 1

    def kill_processes(self, gym: sg.ShardSet) -> None:
        dice = random.Random(f"{self._args.seed} kills")
        last_kills: dict[str, float] = {}
        for left in range(self._args.kills, 0, -1):
            time.sleep(max(self._ends_at - time.monotonic(), 0) / (left + 1) * dice.uniform(0.5, 1.5))
            kind = ("killed child", "killed actor")[left % 2]
            while True:
                victim = self._victim(gym, dice, last_kills)
                with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, IndexError):
                    children = psutil.Process(victim.pid).children(recursive=True)
                    os.kill(
                        victim.pid if kind == "killed actor" else dice.choice(children).pid, signal.SIGKILL
                    )
                    break
                time.sleep(0.1)  # It has died with its host, and the driver has yet to notice.
            last_kills[victim.name] = time.monotonic()
            self._say(f"{kind} of {victim.name} on {victim.host}")
            self.struck[kind] += 1

    def _victim(self, gym: sg.ShardSet, dice: random.Random, last_kills: dict[str, float]) -> Any:
        def busy() -> list[Any]:
            spared = {name for name, at in last_kills.items() if time.monotonic() - at < SPARED_SECONDS}
            return [s for s in gym.status() if s.state == "ready" and s.in_flight and s.name not in spared]

        found = within(120, busy)
        require({f"a replica has rows when a fault is due {gym.status()}": bool(found)})
        return dice.choice(found)

    def _harm(self, kind: str, host: str) -> None:
        hosts = self._hosts
        self._say(f"{kind} of {host}")
        if "cut" in kind:
            hosts.cut(host)
        elif "freeze" in kind:
            hosts.freeze(host)
        elif kind == "slow link":
            hosts.slow(host, SLOW_MBIT)
        else:
            hosts.crash(host)
        if kind in ("cut until dead", "crash"):
            require({"Ray declares a lost host dead": within(180, lambda: not hosts.node_id(host))})
        else:
            time.sleep(HOST_FAULTS[kind][1])
        hosts.heal()
        hosts.thaw(host)
        self._say(f"{kind} of {host} is over")
        for name in NODES:  # Faults that follow each other may also have passed for a death.
            hosts.revive(name)

    def _planned_seconds(self, kinds: list[str]) -> float:
        return sum(REST_SECONDS + HOST_FAULTS[kind][1] for kind in kinds)

    def _say(self, text: str) -> None:
        logging.getLogger("shardgym.chaos").info(text)


def within(seconds: float, condition: Callable[[], Any]) -> Any:
    """The first true value of the condition, or its last."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value


def data_of(n: int) -> bytes:
    return random.Random(n).randbytes(envs.PAYLOAD_BYTES if n % 100 else LARGE_BYTES)


def paced_rows(
    count: int, saboteur: Saboteur, attacks: list[Future[None]], sent: Counter[int]
) -> Iterator[dict[str, Any]]:
    """Slow enough to keep the replicas busy until the last fault. More follow if a host is slow to come back."""
    for n in itertools.count():
        if n >= count and all(attack.done() for attack in attacks):
            return
        seconds = saboteur.seconds_left() * REPLICAS * SLOTS / (count - n) if n < count else 1
        sent[n] += 1
        yield {"n": n, "seconds": min(seconds, 8), "data": data_of(n)}


def settled(hosts: Hosts, gym: sg.ShardSet) -> dict[str, bool]:
    statuses = gym.status()
    actors = {pid for pid, command in hosts.left(*NODES).items() if " ray::" in command}
    held = ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)
    return {
        f"every replica serves again {statuses}": all(status.state == "ready" for status in statuses),
        f"no replaced replica runs on {actors}": actors == {status.pid for status in statuses},
        f"no left bundle is held ({held:g} CPUs)": held == REPLICAS,
    }


def run(hosts: Hosts, args: argparse.Namespace) -> None:
    config = envs.config("SquareAsTold", REPLICAS, max_in_flight=SLOTS, placement_strategy="SPREAD", **LIMITS)
    config["shards"][0]["nodes"] = {"role": "worker"}
    saboteur = Saboteur(hosts, args)
    sent: Counter[int] = Counter()
    seen: Counter[int] = Counter()
    attempts: Counter[int] = Counter()
    wrong, began = [], time.monotonic()
    with (
        sg.build_sharded_gym_actors(config, on_progress=saboteur.on_progress) as gym,
        ThreadPoolExecutor() as threads,
    ):
        attacks = [threads.submit(attack, gym) for attack in (saboteur.harm_hosts, saboteur.kill_processes)]
        rows = paced_rows(args.rows, saboteur, attacks, sent)
        for out in gym.run_rollouts(rows, retries=args.retries, timeout=120):
            seen[out.index] += 1
            attempts[out.attempts] += 1
            if not out.ok or out.value != {"reward": out.index**2, "data": data_of(out.index)[::-1]}:
                wrong.append((out.index, out.failure))
        seconds, struck = time.monotonic() - began, saboteur.struck.total()
        errors = [error for attack in attacks if (error := attack.exception())]
        within(60, lambda: all(settled(hosts, gym).values()))
        promises = settled(hosts, gym)
        restarts = sum(status.restarts for status in gym.status())
    within(10, lambda: not hosts.left() and not live_groups())
    promises |= {
        f"every fault struck during the run {errors}": struck == saboteur.faults and not errors,
        "each row has exactly one outcome": seen == sent and len(sent) >= args.rows,
        f"every outcome is right ({len(wrong)} are not) {wrong[:3]}": not wrong,
        f"no replica is given up {saboteur.given_up}": not saboteur.given_up,
        f"no process is left on any host {hosts.left()}": not hosts.left(),
        "no placement group is left": not live_groups(),
    }
    print(f"{len(sent)} rows and {struck} faults in {seconds:.0f} s: {dict(saboteur.struck)}")
    print(f"{restarts} restarts; rows by their attempts: {dict(sorted(attempts.items()))}")
    require(promises)
    print("One right outcome each; no replica given up; no process left on any host")


def run_logged(hosts: Hosts, args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("shardgym").setLevel(logging.INFO if args.verbose else logging.CRITICAL)
    run(hosts, args)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=HOST_FAULTS, help="these faults of hosts, once each")
    parser.add_argument("--retries", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="log each fault, and each change of a replica")
    return parser.parse_args(argv)


def main(argv: list[str]) -> list[Comparison]:
    rig.call(run_logged, parse(argv))
    return []


if __name__ == "__main__":
    main(sys.argv[1:])
