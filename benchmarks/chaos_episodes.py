"""Step episodes through the faults of `chaos.py`, while some steps hang. Raises if a promise breaks.

The envs keep their own record of the steps that reach them, which outlives their workers.
"""

import argparse
import asyncio
import logging
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import shardgym as sg
from benchmarks import envs
from benchmarks.chaos import REPLICAS, Saboteur, cold_start, require
from benchmarks.harness import Comparison, show

AT_ONCE = 256
STEPS = 10
TIMEOUT_SECONDS = 5
HANGING_SHARE = 0.002


async def play_all(gym: sg.ShardSet, saboteur: Saboteur, args: argparse.Namespace) -> list[list[sg.Outcome]]:
    """For each episode, its reset and its steps. It goes on stepping after a failure, as a careless trainer would."""
    played: list[list[sg.Outcome]] = [[] for _ in range(args.episodes)]
    numbers = iter(range(args.episodes))
    # Twice the mean, which leaves about `gap` between faults.
    longest = 2 * args.gap * args.faults * AT_ONCE / (args.episodes * STEPS)

    async def player() -> None:
        for n in numbers:
            dice = random.Random(f"{args.seed} {n}")
            async with gym.episode({"n": n}, timeout=TIMEOUT_SECONDS) as episode:
                played[n].append(await episode.areset())
                for number in range(1, STEPS + 1):
                    seconds = (
                        2 * TIMEOUT_SECONDS if dice.random() < HANGING_SHARE else dice.uniform(0, longest)
                    )
                    played[n].append(await episode.astep((n, number, seconds)))
            saboteur.outcomes += 1

    await asyncio.gather(*(player() for _ in range(AT_ONCE)))
    return played


def step_promises(played: list[list[sg.Outcome]], diary: str) -> dict[str, bool]:
    ran = Counter(tuple(map(int, line.split())) for line in diary.splitlines())
    served = {(n, n, out.index): out for n, outs in enumerate(played) for out in outs[1:] if out.ok}
    good = [sum(out.ok for out in outs) for outs in played]
    kinds = Counter(outs[n].failure.kind for outs, n in zip(played, good, strict=True) if n <= STEPS)
    print(
        f"{len(played)} episodes, {ran.total()} steps run, {len(served)} answered; ended early: {dict(kinds)}"
    )
    return {
        "no step reached the wrong env": all(own == meant for own, meant, _ in ran),
        "no step ran twice": max(ran.values()) == 1,
        "each answered step ran": served.keys() <= ran.keys(),
        "each answer is its own step's": all(out.value[0] == key[1:] for key, out in served.items()),
        "no step ran after a failure": all(number <= good[n] for n, _, number in ran),
        "no call passed after a failure": all(
            out.ok for outs, n in zip(played, good, strict=True) for out in outs[:n]
        ),
        f"episodes ended by crashes and timeouts alone {kinds}": kinds.keys() == {"crashed", "timeout"},
    }


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=21)
    parser.add_argument("--gap", type=float, default=4.0, help="about how many seconds lie between faults")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    logging.disable(logging.WARNING)
    with (
        sg.local_cluster([{"CPU": 0}] + [{"CPU": 1}] * (REPLICAS + 1)) as cluster,
        tempfile.NamedTemporaryFile() as diary,
    ):
        keys = {"max_restarts": args.faults, "placement_strategy": "STRICT_SPREAD"}
        cold = cold_start(envs.config("Witness", 1, {"diary": diary.name}, **keys), 3)
        saboteur = Saboteur(cluster, args.episodes, args.faults, args.seed, None)
        with saboteur.striking(envs.config("Witness", REPLICAS, {"diary": diary.name}, **keys)) as gym:
            played = asyncio.run(play_all(gym, saboteur, args))
        require(saboteur.promises() | step_promises(played, Path(diary.name).read_text()))
    return saboteur.comparisons(cold, ", episodes")


if __name__ == "__main__":
    show(main(sys.argv[1:]))
