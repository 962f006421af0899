"""The `openenv` backend. It runs an `Environment` itself, in place of OpenEnv's server."""

import functools
import os
from typing import Any

from shardgym.backends.base import Backend, Catalog, EpisodeEnv, StartError, unsupported
from shardgym.backends.blocking import call_blocking
from shardgym.backends.python.backend import find_entrypoint, own_options

# OpenEnv imports Gradio, which reports to its makers unless it is told not to.
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
try:
    from openenv.core.env_server import Environment
except ModuleNotFoundError as missing:
    raise StartError(
        f"ModuleNotFoundError: {missing}, which backend: openenv needs. Install shardgym[openenv] on this node, "
        "or ship it with the shard's runtime_env."
    ) from None

from shardgym.backends.openenv.episode import Interface, OpenEnvEpisode


class OpenEnvBackend(Backend):
    """Builds one instance at start-up, so that a broken env fails there, and closes it again."""

    async def start(self) -> Catalog:
        context = self.context
        context.announce(self.own_routes())
        factory, name = await find_entrypoint(context)
        self._factory = factory
        env = await call_blocking(functools.partial(factory, **own_options(context)))
        if not isinstance(env, Environment):
            raise StartError(f"{name} is no OpenEnv Environment. Name one, or set backend: python.")
        self._interface = Interface(env)
        await call_blocking(env.close)
        self.episodes_block = not self._interface.is_async
        self.episodes_take_turns = bool(env.REQUIRES_SINGLE_THREAD_EXECUTOR)
        if not env.SUPPORTS_CONCURRENT_SESSIONS:
            self.most_episodes = 1
            if context.replica == 0 and context.shard.max_episodes > 1:
                context.note(
                    f"{name} does not set SUPPORTS_CONCURRENT_SESSIONS, so each replica holds one episode at a "
                    "time. Set it if its instances share no state, or add replicas."
                )
        return self.own_routes()

    def run(self, row: Any, route: str) -> Any:
        raise unsupported(f"Shard {self.context.shard.name!r} has episodes only. Use gym.episode(row).")

    def episode(self, row: Any, route: str) -> EpisodeEnv:
        arguments = self._interface.reset_arguments(row)
        return OpenEnvEpisode(self._factory(**own_options(self.context)), self._interface, arguments)
