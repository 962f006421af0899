"""Noticing a Gym server that lives, and does not serve.

A verifier that blocks its event loop looks frozen while it is only busy. So silence alone keeps new rows away,
and no more. The server is given up once the rows that it could have been working for have all ended.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import psutil

from shardgym.process.child import Child

if TYPE_CHECKING:
    import aiohttp

# Time is counted in looks, so a job that is suspended as a whole finds no server silent afterwards.
_LOOKS = 20  # In each `health_timeout`.
_LOOKS_BETWEEN_PROBES = 4
# With no row waiting for it, a server may be finishing work that was cancelled.
_IDLE_PATIENCE = 3


class Frozen(NamedTuple):
    """`by_rows` says that a row may have done it."""

    server: str
    reason: str
    by_rows: bool


@dataclass
class _Pulse:
    """`excuses` are the rows that were running when the server was last known to work."""

    probe: asyncio.Task[None] | None = None
    silent_looks: int = 0
    stopped_looks: int = 0
    unexcused_looks: int = 0
    excuses: set[int] = field(default_factory=set)
    had_rows: bool = False


class Liveness:
    """`running` has, by a key of its own, the servers that each running row or request may call."""

    def __init__(
        self,
        session: "aiohttp.ClientSession",
        urls: Mapping[str, str],
        children: Mapping[str, Child],
        running: Mapping[int, frozenset[str]],
        health_timeout: float,
    ) -> None:
        self._session = session
        self._urls = urls
        self._children = children
        self._running = running
        self._look_seconds = health_timeout / _LOOKS
        self._pulses = {name: _Pulse() for name in children}
        self._answered: set[frozenset[str]] = set()

    def note_answer(self, servers: frozenset[str]) -> None:
        self._answered.add(servers)

    async def until_frozen(self, on_doubt: Callable[[str], None]) -> Frozen:
        """`on_doubt(reason)` is called when a server seems not to serve, and with "" when all do again."""
        doubt, looks = "", 0
        try:
            while True:
                await asyncio.sleep(self._look_seconds)
                looks += 1
                for name, pulse in self._pulses.items():
                    if frozen := self._look(name, pulse, may_probe=not looks % _LOOKS_BETWEEN_PROBES):
                        return frozen
                self._answered.clear()
                doubts = (
                    f"server {name} {'is stopped' if pulse.stopped_looks else 'does not answer'}"
                    for name, pulse in self._pulses.items()
                    if pulse.stopped_looks or pulse.silent_looks >= _LOOKS / 2
                )
                if (now := "; ".join(doubts)) != doubt:
                    on_doubt(doubt := now)
        finally:
            for pulse in self._pulses.values():
                if pulse.probe is not None:
                    pulse.probe.cancel()

    def _look(self, name: str, pulse: _Pulse, may_probe: bool) -> Frozen | None:
        pulse.stopped_looks = pulse.stopped_looks + 1 if _is_stopped(self._children[name].pid) else 0
        if pulse.stopped_looks > _LOOKS / 2:
            return Frozen(
                name, f"Server {name} has been stopped by a signal, such as SIGSTOP.", by_rows=False
            )
        if pulse.probe is None or pulse.probe.done():
            pulse.probe = asyncio.create_task(self._probe(name)) if may_probe else None
            pulse.silent_looks = 0
            return None
        pulse.silent_looks += 1
        rows = {number for number, servers in self._running.items() if name in servers}
        if pulse.silent_looks == 1 or any(name in servers for servers in self._answered):
            pulse.had_rows = bool(rows) or (pulse.had_rows and pulse.silent_looks > 1)
            pulse.excuses = rows
            pulse.unexcused_looks = 0
        elif pulse.excuses.isdisjoint(rows):
            pulse.unexcused_looks += 1
        if pulse.unexcused_looks < _LOOKS * (1 if rows else _IDLE_PATIENCE):
            return None
        seconds = pulse.silent_looks * self._look_seconds
        cause = " A row has probably made it loop or block for ever." * pulse.had_rows
        return Frozen(name, f"Server {name} has not answered for {seconds:.0f} s.{cause}", pulse.had_rows)

    async def _probe(self, name: str) -> None:
        """Until it answers, with any status."""
        import aiohttp

        while True:
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with self._session.get(f"{self._urls[name]}/livez", allow_redirects=False) as response:
                    await response.read()
                    return
            await asyncio.sleep(self._look_seconds)


def _is_stopped(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return pid is not None and psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
