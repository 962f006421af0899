"""A scorer and an environment that do as the policy's text says."""

import os
import time
from pathlib import Path


def misbehave(text):
    if text.startswith("hang"):
        time.sleep(3600)
    if text.startswith("crash"):
        os._exit(1)
    if text.startswith("raise"):
        raise ValueError("no answer")


def compute_score(data_source, solution_str, ground_truth, extra_info):
    misbehave(solution_str)
    right = solution_str.startswith(ground_truth)
    return {"score": float(right), "acc": float(right), "host": os.getppid()}


class Tally:
    """Each step's reward is the number that it is told. It leaves a file for as long as it is open."""

    def __init__(self, folder):
        self.mark = Path(folder, f"open-{id(self)}")

    def reset(self, row):
        self.mark.touch()
        if row.get("broken"):
            raise OSError("no such level")
        return "Say a number.", {}

    def step(self, text):
        misbehave(text)
        return f"Heard {text}.", float(text.split()[0]), text.endswith("stop"), False, {}

    def close(self):
        self.mark.unlink(missing_ok=True)
