"""The `gymnasium` backend."""

import contextlib
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgym.backends.base import Backend, BackendContext, Catalog, EpisodeEnv, StartError
from shardgym.backends.blocking import call_blocking
from shardgym.backends.gymnasium.wire import Offer, spread
from shardgym.backends.python.backend import own_options

try:
    import gymnasium
except ModuleNotFoundError as missing:
    raise StartError(
        f"ModuleNotFoundError: {missing}, which backend: gymnasium needs. Install shardgym[gymnasium] on this "
        "node, or ship it with the shard's runtime_env."
    ) from None

from shardgym.backends.gymnasium.env_slice import Env, close_all
from shardgym.backends.gymnasium.episodes import SteppedEnv, play, read_episode
from shardgym.backends.gymnasium.server import SliceServer

_EXAMPLE_ROWS = Path(__file__).with_name("example.jsonl")


class GymnasiumBackend(Backend):
    """Builds its share of `num_envs` at start-up, so that a broken env fails there.

    Those go to whoever asks first, and more are built on demand. No env is ever shared: each vector env and
    each episode has its own, and rows have one.
    """

    serial = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._env_id = str(context.shard.env_id)
        self._unused: deque[Env] = deque()
        self._episode_env: Env | None = None
        self._server = SliceServer(context, self._take)
        self._listening = False

    async def start(self) -> Catalog:
        context, shard = self.context, self.context.shard
        context.announce(self.own_routes())
        num_envs = shard.num_envs or shard.replicas
        is_added = context.replica >= shard.replicas
        count = 1 if is_added else len(spread(num_envs, shard.replicas)[context.replica])
        context.progress("constructing", f"{count} of {self._env_id}")
        try:
            await call_blocking(lambda: self._unused.extend(self._make() for _ in range(count)))
        except gymnasium.error.UnregisteredEnv as error:
            raise StartError(
                f"{type(error).__name__}: {error} Correct env_id. If your own module registers it, write "
                f"'pkg.mod:{self._env_id.rpartition(':')[2]}': a replica does not see what the driver registered."
            ) from None
        endpoint = await self._server.listen()
        self._listening = True
        offer = Offer(self._env_id, num_envs, shard.rollout_timeout, shard.health_timeout, endpoint)
        extra = {"gymnasium": offer, "example_files": {shard.routes[0]: str(_EXAMPLE_ROWS)}}
        return replace(self.own_routes(), extra=extra)

    def _make(self) -> Env:
        return gymnasium.make(self._env_id, **own_options(self.context))

    def _take(self) -> Env:
        return self._unused.popleft() if self._unused else self._make()

    def run(self, row: Any, route: str) -> Any:
        episode = read_episode(row)
        env, self._episode_env = self._episode_env, None
        if env is None:
            env = self._take()
        try:
            result = play(env, episode)
        except BaseException:
            # It may have been stopped in the middle of a step, so the next row gets a new one.
            with contextlib.suppress(Exception):
                env.close()
            raise
        self._episode_env = env
        return result

    def episode(self, row: Any, route: str) -> EpisodeEnv:
        return SteppedEnv(self._make, row)

    async def close(self) -> None:
        if self._listening:
            self._server.stop()
        in_use = [] if self._episode_env is None else [self._episode_env]
        await call_blocking(lambda: close_all([self._server, *in_use, *self._unused]))
