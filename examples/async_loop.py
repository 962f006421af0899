"""An asynchronous training loop in miniature: rollouts go on while it trains, and stale ones are cancelled."""

import asyncio
import itertools
import math
import random
import statistics
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import shardgym as sg

REPEATS = 4
BATCH_GROUPS = 8
MOST_PENDING = 24
MOST_STALENESS = 2


class Addition:
    """The policy is one number: the log-odds of taking care over the sum. One prompt in ten takes very long."""

    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        await asyncio.sleep(60 if row["prompt"] % 10 == 9 else random.uniform(0.01, 0.05))
        careful = random.random() < 1 / (1 + math.exp(-row["logit"]))
        return {"reward": float(careful or random.random() < 0.1), "careful": careful}


def gradient(group: sg.Group) -> float:
    scored = [out.value for out in group.outcomes if out.ok]  # A failure is not a wrong answer.
    baseline = sum(result["reward"] for result in scored) / max(len(scored), 1)
    return sum((result["reward"] - baseline) * result["careful"] for result in scored) / REPEATS


def main() -> None:
    shard = {"name": "addition", "backend": "python", "entrypoint": "__main__:Addition"}
    prompts, logit = itertools.count(), -1.0
    pending: dict[Future[sg.Group], int] = {}  # With the step at which each was submitted.
    with sg.build_sharded_gym_actors({"shards": [shard], "max_in_flight": 64}) as gym:
        for step in range(6):
            batch: list[sg.Group] = []
            while len(batch) < BATCH_GROUPS:
                while len(pending) < MOST_PENDING:
                    pending[gym.submit({"prompt": next(prompts), "logit": logit}, repeats=REPEATS)] = step
                done, _ = wait(pending, return_when=FIRST_COMPLETED)
                for future in itertools.islice(done, BATCH_GROUPS - len(batch)):
                    batch.append(future.result())
                    del pending[future]

            with gym.paused():  # No request reaches a real policy while its weights change.
                logit += 5 * statistics.mean(map(gradient, batch))
                for future in [future for future, began in pending.items() if step - began >= MOST_STALENESS]:
                    future.cancel()
                    del pending[future]

            held_out = [{"prompt": 0, "logit": logit}] * 16
            checked = [out for out in gym.run_rollouts(held_out, priority=1, deadline=30) if out.ok]
            reward = statistics.mean(out.value["reward"] for out in checked)
            waited = max(out.queued_seconds for out in checked)
            print(f"step {step}: validation reward {reward:.2f}, after {waited * 1000:.0f} ms in the queue")

        print(f"{gym.metrics()['addition/failures/cancelled']} rollouts of stale groups were cancelled")


if __name__ == "__main__":
    main()
