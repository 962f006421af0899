"""A user's plain class as a backend."""

import functools
import inspect
import pkgutil
from typing import Any

from shardgym.backends.base import Backend, Catalog, StartError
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


class PythonBackend(Backend):
    """An async `run` takes many rows at once. A sync one takes them in turn, on the main thread.

    Threads would let an environment that keeps its episode in `self` give wrong rewards without a sign.
    """

    _env: Any = None

    async def start(self) -> Catalog:
        shard = self.context.shard
        factory: Any = shard.entrypoint
        self.context.announce(self.own_routes())
        if isinstance(factory, str):
            self.context.progress("importing", factory)
            factory = await call_blocking(functools.partial(import_object, factory, "entrypoint"))
        name = getattr(factory, "__qualname__", repr(factory))
        self.context.progress("constructing", f"{name}.__init__")
        build = functools.partial(factory, **shard.options)
        # An async environment may need the loop in `__init__`, and a sync one may need there to be none.
        is_async = inspect.iscoroutinefunction(getattr(factory, "run", None))
        self._env = build() if is_async else await call_blocking(build)
        if not callable(getattr(self._env, "run", None)):
            raise StartError(f"{name} has no run(row) method. Add one, sync or async.")
        self.serial = not inspect.iscoroutinefunction(self._env.run)
        return self.own_routes()

    def run(self, row: Any, route: str) -> Any:
        return self._env.run(row)

    def verify(self, row: Any, completion: Any, route: str) -> Any:
        return self._env.verify(row, completion)

    async def check(self) -> None:
        if await self._optional("check") is False:
            raise RuntimeError("check() returned False")

    async def close(self) -> None:
        await self._optional("close")

    async def _optional(self, name: str) -> Any:
        method = getattr(self._env, name, None)
        if not callable(method):
            return None
        result = await call_blocking(method) if self.serial else method()
        return await result if inspect.isawaitable(result) else result
