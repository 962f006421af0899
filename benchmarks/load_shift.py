"""What `max_replicas` gains when the load moves from one of two shards to the other, with 8 CPUs in all.

Each side is a new job on a Ray node of 8 CPUs. The rows sleep, so that a CPU is worth the same on a machine that has
fewer. The first shard takes steps until the job has settled. Then every step goes to the second, and the clock runs.
"""

import statistics
import sys
import time
from typing import Any

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show

CPUS = 8
ROWS = 56
ROW_SECONDS = 0.25
STEPS_BEFORE = 5
STEPS_AFTER = 30
ROUNDS = 2


class Sleeper:
    def run(self, row: dict[str, Any]) -> float:
        time.sleep(ROW_SECONDS)
        return 1.0


def step_seconds(gym: sg.ShardSet, route: str) -> float:
    began = time.perf_counter()
    rewards = [outcome.value for outcome in gym.run_rollouts([{}] * ROWS, route=route)]
    if rewards != [1.0] * ROWS:
        raise RuntimeError("The step is not whole.")
    return time.perf_counter() - began


def steps_after_the_move(**sizes: int) -> list[float]:
    env = {"backend": "python", "entrypoint": "benchmarks.load_shift:Sleeper", "actor_cpus": 1, **sizes}
    shards = [{"name": name, "routes": [name], **env} for name in ("first", "second")]
    with sg.build_sharded_gym_actors({"shards": shards, "placement_strategy": "PACK"}) as gym:
        for _ in range(STEPS_BEFORE):
            step_seconds(gym, "first")
        if (count := sum(each.state == "ready" for each in gym.status())) != CPUS:
            raise RuntimeError(f"The job has {count} replicas before the move, not {CPUS}.")
        return [step_seconds(gym, "second") for _ in range(STEPS_AFTER)]


def main(argv: list[str]) -> list[Comparison]:
    contenders = {
        "elastic": lambda: steps_after_the_move(replicas=1, max_replicas=CPUS - 1),
        "fixed": lambda: steps_after_the_move(replicas=CPUS // 2),
    }
    with sg.local_cluster([{"CPU": CPUS}]):
        got = interleave(contenders, ROUNDS)

    def compare(name: str, figure: Any, target: float | None = None) -> Comparison:
        ours, theirs = (list(map(figure, got[side])) for side in contenders)
        return Comparison(name, "a fixed 4 and 4", "s", ours, theirs, target, inverse=True)

    return [
        compare(f"Mean of the {STEPS_AFTER} steps after the load moves", statistics.mean, 1.5),
        compare("Their median", statistics.median),
        compare("The first of them, in which the CPUs move", lambda seconds: seconds[0]),
    ]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
