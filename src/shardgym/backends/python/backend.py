"""A user's plain class as a backend."""

import asyncio
import contextlib
import contextvars
import copy
import functools
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardgym.backends.base import (
    Backend,
    BackendContext,
    Catalog,
    EpisodeEnv,
    StartError,
    call_member,
    unsupported,
)
from shardgym.backends.blocking import call_blocking


def import_object(name: str, key: str) -> Any:
    """What `pkg.mod:Name` names. Raises `StartError` if it is absent; errors inside the module pass."""
    module, _, attribute = name.partition(":")
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise StartError(
            f"ModuleNotFoundError: {error}, which {key} {name!r} needs. Correct the name, install the module "
            "on this node, or ship it with the job's runtime_env."
        ) from None
    try:
        return functools.reduce(getattr, attribute.split("."), found)
    except AttributeError as error:
        raise StartError(f"AttributeError: {error}. Correct {key} {name!r}.") from None


async def find_entrypoint(context: BackendContext) -> tuple[Any, str]:
    """What the shard's `entrypoint` names, and its name for messages."""
    factory: Any = context.shard.entrypoint
    if isinstance(factory, str):
        context.progress("importing", factory)
        factory = await call_blocking(functools.partial(import_object, factory, "entrypoint"))
    name = getattr(factory, "__qualname__", repr(factory))
    context.progress("constructing", f"{name}.__init__")
    return factory, name


def own_options(context: BackendContext) -> dict[str, Any]:
    """A copy, so that no env changes another's."""
    return copy.deepcopy(dict(context.shard.options))


def _has(holder: object, name: str) -> bool:
    return callable(getattr(holder, name, None))


def _is_async(holder: object) -> bool:
    """By the methods that do its main work."""
    main = next(([name] for name in ("run", "verify") if _has(holder, name)), ["reset", "step"])
    return _are_async(holder, main)


def _are_async(holder: object, names: Sequence[str]) -> bool:
    methods = [getattr(holder, name) for name in names if _has(holder, name)]
    return bool(methods) and all(map(inspect.iscoroutinefunction, methods))


def _called(method: Any, *args: Any) -> Any:
    try:
        return method(*args)
    except StopIteration as error:  # Before Python 3.12, a future that is given one never ends.
        raise RuntimeError("verify raised StopIteration") from error


class _Episode(EpisodeEnv):
    def __init__(self, env: Any, row: Any) -> None:
        self._env = env
        self._row = row

    def reset(self) -> Any:
        return self._env.reset(copy.deepcopy(self._row))  # The next reset gets the same row.

    def step(self, action: Any) -> Any:
        if not _has(self._env, "step"):
            raise unsupported(
                f"{type(self._env).__name__} has no step(action). Add one, or use episode.call."
            )
        return self._env.step(action)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_member(functools.partial(getattr, self._env), name, args, kwargs)

    def verify(self, completion: Any) -> Any:
        if not _has(self._env, "verify"):
            return super().verify(completion)
        return self._env.verify(self._row, completion)

    def close(self) -> Any:
        return self._env.close() if _has(self._env, "close") else None


class PythonBackend(Backend):
    """An async `run` takes many rows at once. A sync one takes them in turn, on the main thread.

    Threads would let an environment that keeps its episode in `self` give wrong rewards without a sign.
    One instance takes all rows, and each episode gets a new one.
    """

    _env: Any = None
    _verifier: ThreadPoolExecutor | None = None

    async def start(self) -> Catalog:
        self.context.announce(self.own_routes())
        self._factory, self._name = await find_entrypoint(self.context)
        self._options = self.context.shard.options
        if _has(self._factory, "reset") or not isinstance(self._factory, type):
            with contextlib.suppress(Exception):  # As they are before the first instance may change them.
                self._options = own_options(self.context)
        build = functools.partial(self._factory, **self.context.shard.options)
        # An async environment may need the loop in `__init__`, and a sync one may need there to be none.
        env = self._env = build() if _is_async(self._factory) else await call_blocking(build)
        if not any(_has(env, name) for name in ("run", "verify", "reset")):
            raise StartError(
                f"{self._name} has no run(row) method. Add one, sync or async; or verify(row, completion); or, "
                "for episodes, reset(row) and step(action)."
            )
        self.serial = not _is_async(env)
        self.episodes_block = not _are_async(env, ("reset", "step"))
        return self.own_routes()

    def run(self, row: Any, route: str) -> Any:
        try:
            run = self._env.run
        except AttributeError:
            raise self._lacks("run(row)") from None
        return run(row)

    def verify(self, row: Any, completion: Any, route: str) -> Any:
        if not _has(self._env, "verify"):
            raise self._lacks("verify(row, completion)")
        if self.serial or inspect.iscoroutinefunction(self._env.verify):
            return self._env.verify(row, completion)
        return self._verify_beside_loop(row, completion)

    async def _verify_beside_loop(self, row: Any, completion: Any) -> Any:
        """On one thread, as a sync method never has to expect a second call of itself."""
        self._verifier = self._verifier or ThreadPoolExecutor(1, "verify")
        call = functools.partial(contextvars.copy_context().run, _called, self._env.verify, row, completion)
        result = await asyncio.get_running_loop().run_in_executor(self._verifier, call)
        return await result if inspect.isawaitable(result) else result

    def episode(self, row: Any, route: str) -> EpisodeEnv:
        if not _has(self._env, "reset"):
            raise self._lacks("reset(row)")
        return _Episode(self._factory(**copy.deepcopy(dict(self._options))), row)

    def _lacks(self, method: str) -> Exception:
        ways = {"reset": "an episode, gym.episode(row)", "run": "gym.run_rollouts", "verify": "gym.verify"}
        way = next(way for name, way in ways.items() if _has(self._env, name))
        return unsupported(f"{self._name} has no {method} method. Add one, or use {way}.")

    async def check(self) -> None:
        if _has(self._env, "reset") and not _has(self._env, "run"):  # Then `check` would be a tool.
            return
        if await self._optional("check") is False:
            raise RuntimeError("check() returned False")

    async def close(self) -> None:
        if self._verifier is not None:
            self._verifier.shutdown(wait=False, cancel_futures=True)
        await self._optional("close")

    async def _optional(self, name: str) -> Any:
        method = getattr(self._env, name, None)
        if not callable(method):
            return None
        result = await call_blocking(method) if self.serial else method()
        return await result if inspect.isawaitable(result) else result
