"""A training loop in miniature: groups of rollouts, group-relative advantages, and masked failures."""

import math
import random
import statistics
from typing import Any

import shardgym as sg

GROUP_SIZE = 8


class Addition:
    """The policy is one number: the log-odds of taking care over the sum. Now and then the grader breaks."""

    def run(self, row: dict[str, Any]) -> dict[str, Any]:
        dice = random.Random(row["seed"])
        careful = dice.random() < 1 / (1 + math.exp(-row["logit"]))
        answer = row["a"] + row["b"] + (0 if careful else dice.choice([-10, -1, 1, 10]))
        if dice.random() < 0.02:
            raise ConnectionError("the grader is away")
        return {"reward": float(answer == row["a"] + row["b"]), "careful": careful}


def main() -> None:
    shard = {"name": "addition", "backend": "python", "entrypoint": "__main__:Addition", "replicas": 2}
    dice = random.Random(0)
    logit = -1.0
    with sg.build_sharded_gym_actors({"shards": [shard]}) as gym:
        for step in range(6):
            prompts = [
                {"a": dice.randrange(100), "b": dice.randrange(100), "logit": logit} for _ in range(16)
            ]
            rows = [{**prompt, "seed": dice.random()} for prompt in prompts for _ in range(GROUP_SIZE)]
            groups: list[list[dict[str, Any]]] = [[] for _ in prompts]
            masked = 0
            for out in gym.run_rollouts(rows, timeout=60, group_size=GROUP_SIZE, retries=1):
                if out.ok:
                    groups[out.index // GROUP_SIZE].append(out.value)
                else:
                    masked += 1  # Left out of the loss: a failure is not a wrong answer.

            gradient = []
            for group in filter(None, groups):
                baseline = statistics.mean(result["reward"] for result in group)
                gradient += [(result["reward"] - baseline) * result["careful"] for result in group]
            logit += 5 * statistics.mean(gradient)
            reward = statistics.mean(result["reward"] for group in groups for result in group)
            print(f"step {step}: mean reward {reward:.2f}, {masked} masked")


if __name__ == "__main__":
    main()
