"""Environments for episodes, whose actions say what to do."""

import asyncio
import contextlib
import os
import random
import sqlite3
import subprocess
import threading
import time
import urllib.request
from pathlib import Path
from random import randrange

import numpy as np

import shardgym as sg
from tests import envs


def build(kind="Counter", cluster=None, replicas=1, keys=None, shard_keys=None, **options):
    options = {name: str(value) if name == "folder" else value for name, value in options.items()}
    shard = envs.shard(
        entrypoint=f"{__name__}:{kind}", replicas=replicas, options=options, **(shard_keys or {})
    )
    return sg.build_sharded_gym_actors(envs.config(shard, **(keys or {})), cluster=cluster)


def kind_of(outcome):
    return "ok" if outcome.ok else outcome.failure.kind


class Counter:
    """Adds its actions to the row's `n`. It leaves the file `closed-N` in its folder."""

    def __init__(self, folder=None, seen=None):
        self.folder, self.seen, self.row = folder, seen, None
        self.database = sqlite3.connect(":memory:")  # It refuses any other thread.

    def reset(self, row):
        self.row, self.total = row, row.get("n", 0)
        self.act(row.get("do"))
        if "seed" in row:
            random.seed(row["seed"])
            np.random.seed(row["seed"])
        return self.total, {"pid": os.getpid()}

    def step(self, action):
        return self.act(action)

    def act(self, action):
        reward = 1.0
        self.database.execute("select 1")
        match action:
            case int():
                self.total += action
            case {"reward": reward}:
                pass
            case {"return": result}:
                return result
            case {"sleep": seconds}:
                self.mark("began")
                time.sleep(seconds)
            case {"compute": seconds}:
                until = time.thread_time() + seconds
                while time.thread_time() < until:
                    pass
            case {"post": variable}:
                with contextlib.suppress(OSError):  # As a careless verifier does.
                    urllib.request.urlopen(f"{os.environ[variable]}/chat/completions", b"{}").read()
            case {"run": seconds}:
                subprocess.run(["sh", "-c", f"sleep {seconds} & echo $! > {self.folder}/child; wait"])
                self.mark("went on")
            case "spin":
                try:
                    while True:
                        with contextlib.suppress(Exception):
                            sum(range(100))
                finally:
                    self.mark("stopped")
            case "unpicklable":
                return threading.Lock(), reward, False, False, {}
            case str():
                envs.SyncEnv().act({"do": action})
        return self.total, reward, False, False, {}

    def mark(self, what):
        if self.folder and self.row:
            Path(self.folder, f"{what}-{self.row.get('n')}").touch()

    def draw(self):
        return random.random(), randrange(10**9), np.random.rand()

    def draw_indirectly(self):
        import scipy.stats

        class Picker:
            pick = random.choice

        return scipy.stats.norm.rvs(), np.random.mtrand._rand.rand(), Picker().pick(range(10**9))

    def start_helper(self):
        self.helper = subprocess.Popen(["sleep", "1000"])
        time.sleep(0.05)  # A process's start is known only to a hundredth of a second.
        return self.helper.pid

    def note(self, name, *, text=""):
        self.seen.append(name + text)
        return self.seen

    async def later(self, value):
        await asyncio.sleep(0.01)
        return value, threading.current_thread() is threading.main_thread()

    def check(self, answer):
        return answer == self.total

    def verify(self, row, completion):
        return {"reward": None if completion is None else float(completion == str(self.total))}

    def close(self):
        with contextlib.suppress(sqlite3.ProgrammingError):
            self.database.close()
            self.mark("home")
        self.mark("closed")
        if self.row and self.row.get("close") == "raise":
            raise OSError("the sandbox is gone")


class AsyncCounter(Counter):
    def __init__(self, **options):
        super().__init__(**options)
        self.loop = asyncio.get_event_loop()

    async def reset(self, row):
        return super().reset(row)

    async def step(self, action):
        match action:
            case {"sleep": seconds}:
                self.mark("began")
                await asyncio.sleep(seconds)
                action = 0
            case "block in a task":
                await asyncio.gather(self.block())
            case {"in a thread": action}:
                return await asyncio.to_thread(lambda: self.fresh().act(action))
            case {"later": action}:
                await asyncio.sleep(0.001)
            case "leave a task that blocks":
                self.loop.call_later(0.1, time.sleep, 1000)
                action = 0
            case "ignore cancel":
                while True:
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.sleep(1000)
        return self.act(action)

    def fresh(self):
        twin = Counter(self.folder)
        twin.reset(self.row)
        return twin

    async def block(self):
        time.sleep(1000)

    verify = None

    async def close(self):
        await asyncio.sleep(0)
        super().close()


class SecondFails:
    """Only the instance of start-up can be built."""

    def __init__(self, folder):
        Path(folder, "built").touch(exist_ok=False)

    def reset(self, row):
        return 0, {}


class Verifier:
    def verify(self, row, completion):
        return float(row["answer"] == completion)
