"""What a trainer's policy does to a run: it pauses, aborts, answers 503, dies and moves."""

import time
from collections.abc import Callable
from typing import Any, Self

import shardgym as sg
from examples.nemo_gym.scripted_policy import ScriptedPolicy

OUTAGE_SECONDS = 10
# Requests that were on the wire when the pause began arrive within this.
SETTLING_SECONDS = 0.5


class Policies:
    """Two URLs. Each fault returns when it is over, and raises if it met no request."""

    def __init__(self, rows: list[Any], seconds: float) -> None:
        self._start = lambda port=0: ScriptedPolicy(rows, port, seconds).__enter__()
        self.servers = [self._start(), self._start()]
        self.faults: dict[str, Callable[[sg.ShardSet], None]] = {
            "pause": self._pause,
            "abort": self._abort,
            "503": self._refuse,
            "dead URL": self._kill_one,
            "move": self._move,
        }

    @property
    def urls(self) -> list[str]:
        return [server.url for server in self.servers]

    def _requests(self) -> int:
        return sum(server.requests for server in self.servers)

    def _await_generations(self) -> None:
        deadline = time.monotonic() + 60
        while not all(server.hanging for server in self.servers):
            if time.monotonic() > deadline:
                raise RuntimeError("Broken: a URL of the policy gets no requests")
            time.sleep(0.01)

    def _abort(self, gym: sg.ShardSet) -> None:
        self._await_generations()
        for server in self.servers:
            server.abort()

    def _pause(self, gym: sg.ShardSet) -> None:
        self._await_generations()
        with gym.paused():
            time.sleep(SETTLING_SECONDS)
            before = self._requests()
            for server in self.servers:
                server.abort()
            time.sleep(OUTAGE_SECONDS)
            if self._requests() != before:
                raise RuntimeError("Broken: no request reaches a paused policy")

    def _refuse(self, gym: sg.ShardSet) -> None:
        self._await_generations()
        for status, seconds in ((503, OUTAGE_SECONDS), (None, 0)):
            for server in self.servers:
                server.status = status
            time.sleep(seconds)

    def _kill_one(self, gym: sg.ShardSet) -> None:
        self._await_generations()
        self.servers[0].__exit__()
        time.sleep(OUTAGE_SECONDS)
        self.servers[0] = self._start(self.servers[0].port)
        self._await_generations()

    def _move(self, gym: sg.ShardSet) -> None:
        """With no pause, and dead for a while before the new URLs are known."""
        self._await_generations()
        old, self.servers = self.servers, [self._start(), self._start()]
        for server in old:
            server.__exit__()
        time.sleep(OUTAGE_SECONDS / 2)
        gym.set_policy(self.urls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for server in self.servers:
            server.__exit__()
