"""The env and the policy of `benchmarks.vector`, apart from it so that replicas import nothing else."""

import time
from typing import Any

import gymnasium
import numpy as np


class Busy(gymnasium.Env):
    """A step is `work` turns of a loop. Unlike a sleep or a wait on the clock, that needs a core to itself."""

    def __init__(self, work: int = 0) -> None:
        self.work = work
        self.observation_space = gymnasium.spaces.Box(-1, 1, (8,))
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return np.zeros(8, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        level = 0.0
        for _ in range(self.work):
            level = level * 0.5 + 0.25
        return np.full(8, level, np.float32), 1.0, False, False, {}


def turns_per_microsecond() -> float:
    """How fast this machine runs `Busy`."""
    env, times = Busy(100_000), []
    for _ in range(21):
        began = time.perf_counter()
        env.step(0)
        times.append(time.perf_counter() - began)
    return env.work / (float(np.median(times)) * 1e6)


def swing(observation: Any) -> int:
    """Acrobot: push the second joint the way it is going."""
    return 2 if observation[5] > 0 else 0


def swing_all(observations: Any) -> Any:
    return np.where(observations[:, 5] > 0, 2, 0)


gymnasium.register("Busy-v0", Busy, max_episode_steps=200)
