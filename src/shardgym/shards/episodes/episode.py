"""One stateful env on one replica, as a trainer drives it."""

import asyncio
import pickle
from dataclasses import replace
from typing import Any, NoReturn, Self

from shardgym.backends.routing import NoRouteError, Router
from shardgym.cluster.reply import Reply
from shardgym.config.fields import Section, shown
from shardgym.errors import ClosedError, ConfigProblem, ShardConfigError
from shardgym.outcome import Failure, Outcome, id_of, new_key
from shardgym.shards.episodes.counting import EpisodeCounter
from shardgym.shards.episodes.holder import EpisodeHolder
from shardgym.shards.episodes.records import Ask, Held
from shardgym.shards.episodes.wire import CALL, CLOSE, OPEN, RESET, STEP, VERIFY
from shardgym.shipping import dumps, failure_of


class Episode:
    """Made by `ShardSet.episode`. Each call gives an `Outcome`, runs at most once, and waits for those before it.

    A call that raises in the env fails as `error`, and the episode goes on. After a timeout, a wait that was
    cancelled, or the loss of its replica, its calls fail as `crashed`. After `close` they raise `ClosedError`.
    """

    __slots__ = (
        "__weakref__",
        "_calls",
        "_closed",
        "_counter",
        "_held",
        "_holder",
        "_keep",
        "_key",
        "_refusal",
    )

    def __init__(
        self, holder: EpisodeHolder, router: Router, row: Any, timeout: object, route: object, keep: object
    ) -> None:
        self._closed = True  # For `__del__`, should this raise.
        problems: list[ConfigProblem] = []
        read = Section({"timeout": timeout, "route": route}, "", problems)
        seconds, named = read.number("timeout", None), read.text("route", None)
        if problems:
            raise ShardConfigError(problems)
        self._holder = holder
        self._keep = keep  # A copy of a ShardSet lets go when it is collected.
        self._calls = 0
        self._key = new_key()
        self._refusal: Failure | None = None
        held = self._held = Held(next(holder.ids))
        try:
            held.shard, held.route = router.find(row, named)
            held.timeout = seconds or holder.settings[held.shard].rollout_timeout
            held.row = dumps(row, "row")
        except NoRouteError as error:
            self._refusal = Failure("unroutable", str(error))
        except BaseException as error:
            self._refusal = failure_of(error, "The row cannot cross between processes")
        self._counter = EpisodeCounter(holder.reporter, held.shard)
        self._closed = False

    @property
    def shard(self) -> str | None:
        return self._held.shard

    @property
    def replica(self) -> int | None:
        """Where it was opened. None before that."""
        return self._held.replica

    def reset(self) -> Outcome:
        """Begin with the row. The value is `(observation, info)`."""
        return self._run(RESET, None)

    def step(self, action: Any) -> Outcome:
        """The value is `(observation, reward, terminated, truncated, info)`."""
        return self._run(STEP, action)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """A tool, or any other public method of the env."""
        return self._run(CALL, (_checked(name), args, kwargs))

    def verify(self, completion: Any) -> Outcome:
        """Score a completion by the episode's state, where the env has a verifier."""
        return self._run(VERIFY, completion)

    def close(self) -> None:
        """End the episode, and wait for its env to be closed. Calls under way fail as `cancelled`. Safe to repeat."""
        if (ask := self._last_ask()) is not None:
            self._wait(ask)

    async def areset(self) -> Outcome:
        return await self._arun(RESET, None)

    async def astep(self, action: Any) -> Outcome:
        return await self._arun(STEP, action)

    async def acall(self, name: str, /, *args: Any, **kwargs: Any) -> Outcome:
        return await self._arun(CALL, (_checked(name), args, kwargs))

    async def averify(self, completion: Any) -> Outcome:
        return await self._arun(VERIFY, completion)

    async def aclose(self) -> None:
        if (ask := self._last_ask()) is not None:
            await self._await(ask)

    def __enter__(self) -> Self:
        """Waits for room. If the episode cannot be opened, its first call says why."""
        if not (ask := self._ask(OPEN, None)).done:
            self._wait(ask)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if not (ask := self._ask(OPEN, None)).done:
            await self._await(ask)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is GeneratorExit:  # Its coroutine is being collected, and may not wait.
            self.__del__()
        await self.aclose()

    def __del__(self) -> None:
        if self._last_ask() is not None:
            self._abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An episode stays in the process that opened it. Pass the ShardSet, and open one there."
        )

    def __repr__(self) -> str:
        return f"<Episode on {self.shard}/{self.replica}{', closed' * self._closed}>"

    def _ask(self, verb: str, arguments: Any) -> Ask:
        self._holder.loop_thread.check_process()
        if self._closed:
            raise ClosedError("This episode has been closed. Open a new one with gym.episode(row).")
        ask = Ask(self._held, verb, self._key + self._calls)
        ask.failure = self._refusal
        try:
            if verb not in (OPEN, RESET) and ask.failure is None:
                ask.payload = dumps(arguments, "call's input")
        except BaseException as error:
            ask.failure = failure_of(error, f"The arguments of {verb}() cannot cross between processes")
        ask.done = ask.failure is not None
        return ask

    def _last_ask(self) -> Ask | None:
        was_closed, self._closed = self._closed, True
        if (
            was_closed
            or self._refusal
            or self._holder.loop_thread.pid != self._holder.loop_thread.current_pid
        ):
            return None
        return Ask(self._held, CLOSE)

    def _run(self, verb: str, arguments: Any) -> Outcome:
        ask = self._ask(verb, arguments)
        index, self._calls = self._calls, self._calls + 1
        if not ask.done:
            self._wait(ask)
        return self._counter.count(verb, _outcome(index, ask))

    async def _arun(self, verb: str, arguments: Any) -> Outcome:
        ask = self._ask(verb, arguments)
        index, self._calls = self._calls, self._calls + 1
        if not ask.done:
            await self._await(ask)
        return self._counter.count(verb, _outcome(index, ask))

    def _wait(self, ask: Ask) -> None:
        holder = self._holder
        try:
            holder.loop_thread.check_may_wait()
            ask.waiter = Reply(holder.loop_thread.check_may_wait)
            holder.inbox.append(ask)
            holder.wake()
            ask.waiter.wait()
        except BaseException:
            self._abandon()
            raise

    async def _await(self, ask: Ask) -> None:
        loop = asyncio.get_running_loop()
        try:
            ask.waiter = loop.create_future()
            self._holder.inbox.append(ask)
            loop.call_soon(
                self._holder.wake
            )  # After the other tasks that are ready, so that all travel together.
            await ask.waiter
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """The caller cannot know whether its call has run, so the env's state is of no more use."""
        self._holder.inbox.append(Ask(self._held, CLOSE))
        self._holder.wake()


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise ShardConfigError(f"name must be that of a tool or method, as text, not {shown(name)}.")
    return name


def _outcome(index: int, ask: Ask) -> Outcome:
    held, failure, value = ask.held, ask.failure, None
    try:
        value = None if ask.payload is None else pickle.loads(ask.payload)
    except BaseException as error:
        own = failure_of(error, "The result cannot cross between processes")
        failure = failure or own
    if failure is not None:
        failure = replace(failure, shard=held.shard, replica=held.replica, result=value, id=id_of(ask.key))
        value = None
    return Outcome(
        index, value, failure, held.shard, held.replica, held.route, ask.seconds, 1, ask.waited, ask.key
    )
