"""Real NeMo Gym: `verify` on mcqa, beside our own rollouts of the same rows on the same replica."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show
from benchmarks.nemo import ROLLOUTS, build
from examples.nemo_gym.scripted_policy import ScriptedPolicy, example_rows


def rewards_per_second(score: Callable[[], Iterable[sg.Outcome]]) -> float:
    """Only right answers count, and neither side is given any other."""
    began = time.perf_counter()
    return sum(out.value["reward"] for out in score()) / (time.perf_counter() - began)


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args(argv).rounds
    examples = example_rows("mcqa")
    rows = examples * (ROLLOUTS // len(examples))
    answers = [f"\\boxed{{{row['expected_answer']}}}" for row in rows]
    with (
        sg.local_cluster([{"CPU": 4}]),
        ScriptedPolicy(examples) as policy,
        build({"a": ["mcqa"]}, policy.url) as gym,
    ):
        contenders = {
            "verify": lambda: rewards_per_second(lambda: gym.verify(rows, answers)),
            "rollouts": lambda: rewards_per_second(lambda: gym.run_rollouts(rows)),
        }
        interleave(contenders, 1)
        got = interleave(contenders, rounds)
    beside = "our rollouts, instant policy"
    return [Comparison("`verify` on mcqa", beside, "rows/s", got["verify"], got["rollouts"], 3)]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
