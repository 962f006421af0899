"""Environments that are awkward on purpose. Replicas load them as `tests.vector.envs:NAME`."""

import asyncio
import ctypes
import itertools
import os
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

SPACES = {
    "box": lambda: spaces.Box(-1, 1, (2, 3), np.float32),
    "discrete": lambda: spaces.Discrete(5, start=-2),
    "dict": lambda: spaces.Dict(
        image=spaces.Box(0, 255, (4, 4), np.uint8),
        inner=spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(n=spaces.MultiDiscrete([3, 4]))]),
    ),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (), np.float64)]),
    "text": lambda: spaces.Dict(text=spaces.Text(6, charset="abc"), turn=spaces.Discrete(4)),
    "sequence": lambda: spaces.Tuple([spaces.Sequence(spaces.Discrete(3)), spaces.Discrete(2)]),
    "large": lambda: spaces.Box(0, 1, (400_000,), np.float64),
}


class Moody(gymnasium.Env):
    """Its infos come and go, change type, and reuse their memory. They show exactly what it was given."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}

    def __init__(self, kind="box", render_mode=None):
        self.observation_space, self.action_space = SPACES[kind](), SPACES[kind]()
        self.render_mode = render_mode
        self.level = 0
        self._info = {}
        self._scratch = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), self._fill(options=repr(options))

    def step(self, action):
        draw = self.np_random.random(3)
        reward = [int, np.float32, float][int(draw[0] * 3)](draw[0] * 10 + self.level)
        info = self._fill(action=repr(action))
        return self.observation_space.sample(), reward, draw[1] < 0.15, bool(draw[2] < 0.1), info

    def _fill(self, **always):
        self._scratch[:] = draw = self.np_random.random(2)
        maybe = {
            "number": 3 if draw[0] < 0.5 else 2.75,
            "array": self._scratch,
            "nested": {"flag": True, "deep": {"small": np.int8(4)}, "empty": {}},
            "anything": ["a", None],
        }
        self._info.clear()
        self._info.update(
            always, **{key: value for key, value in maybe.items() if self.np_random.random() < 0.4}
        )
        return self._info

    def render(self):
        return self.np_random.integers(0, 255, (2, 2, 3), np.uint8)

    def add(self, amount, *, name=0):
        return self.level + amount + name


class LockedError(Exception):
    def __init__(self):
        super().__init__("the simulator is jammed")
        self.lock = threading.Lock()


COUNT, END, RAISE, RAISE_LOCKED, SEGFAULT, STICK, DAWDLE, LOCK_IN_INFO, LEAK, RUN_LOOP, FAKE_CRASH = range(11)


class Obedient(gymnasium.Env):
    """Observes its steps in this episode, pays 1 for each, and does what the action says.

    With `diary`, it appends a line to that file for each step, and one when it is closed.
    """

    def __init__(self, diary=None, dawdle_seconds=0.0, api_key=None):
        self.observation_space, self.action_space = spaces.Box(0, 1e9, (1,)), spaces.Discrete(11)
        self.diary, self.dawdle_seconds, self.api_key = diary, dawdle_seconds, api_key
        self.level = self.count = 0

    def _write(self, line):
        if self.diary:
            with Path(self.diary).open("a") as file:
                file.write(f"{line}\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._write(f"step {action}")
        self.count += 1
        if action == RAISE:
            raise KeyError("no such move")
        if action == RAISE_LOCKED:
            raise LockedError
        if action == LEAK:
            raise PermissionError(f"{self.api_key} was refused")
        if action == SEGFAULT:
            ctypes.string_at(0)
        if action == STICK:
            sum(itertools.repeat(0, 10**13))  # Holds the GIL, and runs no signal handler.
        if action == DAWDLE:
            time.sleep(self.dawdle_seconds)
        if action == RUN_LOOP:
            asyncio.run(asyncio.sleep(0))
        if action == FAKE_CRASH:
            from shardgym.testing import crash

            crash()
        info = {"lock": threading.Lock()} if action == LOCK_IN_INFO else {}
        return np.full(1, self.count, np.float32), 1.0, bool(action == END), False, info

    def whereabouts(self):
        return os.getpid(), threading.current_thread() is threading.main_thread()

    def close(self):
        self._write("close")


class Widening(Obedient):
    """Each one that a process builds has wider bounds, or with `shapes` a longer observation."""

    built = 0

    def __init__(self, shapes=False):
        super().__init__()
        Widening.built += 1
        self.observation_space = spaces.Box(0, Widening.built, (Widening.built if shapes else 1,))


def lean(observation, gain=1.0):
    """A decent CartPole policy."""
    return int(gain * (observation[2] + observation[3]) > 0)


class Alternate:
    def __init__(self, first=0):
        self._last = 1 - first

    def __call__(self, observation):
        self._last = 1 - self._last
        return self._last


for _class in (Moody, Obedient, Widening):
    gymnasium.register(f"{_class.__name__}-v0", _class, disable_env_checker=True)
