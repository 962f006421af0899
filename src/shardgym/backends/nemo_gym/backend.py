"""The NeMo Gym backend: it posts each row to the right server of its `Stack`."""

import asyncio
import importlib
import json
from typing import TYPE_CHECKING, Any

from shardgym.backends.base import AGENT, Backend, Catalog, RowFailedError
from shardgym.backends.nemo_gym import protocol
from shardgym.backends.nemo_gym.endpoints import Endpoints
from shardgym.backends.nemo_gym.inventory import Inventory
from shardgym.backends.nemo_gym.stack import Stack
from shardgym.outcome import Failure

if TYPE_CHECKING:
    import aiohttp

try:
    from orjson import loads
except ImportError:  # It comes with NeMo Gym, which may be in another venv.
    from json import loads  # type: ignore[assignment]

_PROBE_SECONDS = 1.0
# A broken request may be the first sign of a dead server. This long, we wait to be able to name it.
_DEATH_NOTICE_SECONDS = 2.0
_MOST_BODY_CHARACTERS = 4000


def catalog_of(inventory: Inventory) -> Catalog:
    servers = inventory.servers
    return Catalog(
        agents=tuple(name for name in inventory.fronts if servers[name].type == AGENT),
        sources=inventory.sources,
        tasksets=inventory.tasksets,
        refused=inventory.refused,
        servers={name: server.type for name, server in servers.items()},
        ray_users=tuple(name for name, server in servers.items() if server.uses_ray),
        extra={
            "example_files": {
                route: server.example_file
                for name, server in servers.items()
                if server.example_file and (route := inventory.sources.get(name, name)) in inventory.fronts
            }
        },
    )


class NemoGymBackend(Backend):
    _stack: Stack | None = None
    _session: "aiohttp.ClientSession | None" = None
    _watchers: tuple[asyncio.Task[None], ...] = ()

    async def start(self) -> Catalog:
        context = self.context
        context.progress("resolving the config", "importing NeMo Gym")
        stack = self._stack = Stack(context)
        http = importlib.import_module("aiohttp")  # Only now, so that it overlaps the imports of Gym.
        await stack.resolve()
        inventory = self._inventory = stack.inventory
        context.announce(catalog_of(inventory))
        if inventory.idle and context.replica == 0:
            context.note(f"no config path defines a server for these overlays: {', '.join(inventory.idle)}")
        await stack.launch()

        self._urls = {route: f"{stack.urls[front]}/run" for route, front in inventory.fronts.items()}
        self._uses = {route: inventory.reachable(front) for route, front in inventory.fronts.items()}
        self._endpoints = Endpoints(inventory)
        self._answered_at = 0.0
        self._requests: dict[asyncio.Timeout, tuple[str, float]] = {}
        # A shared cookie jar would give all episodes one session on the resources server.
        self._session = http.ClientSession(
            connector=http.TCPConnector(limit=0),
            timeout=http.ClientTimeout(),
            cookie_jar=http.DummyCookieJar(),
        )
        self._watchers = (asyncio.create_task(self._watch_servers(stack)),)
        await self._await_endpoints(inventory.endpoint_wait_seconds)
        self._watchers += (asyncio.create_task(self._watch_endpoints()),)
        return catalog_of(inventory)

    async def _await_endpoints(self, limit_seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + limit_seconds
        while limit_seconds > 0:
            await self._endpoints.probe()
            if not self._endpoints.worth_waiting():
                return
            if loop.time() >= deadline:
                raise TimeoutError(
                    f"{self._endpoints.describe()} after {limit_seconds:g} s. Start that server, correct its "
                    "URL, or raise model_endpoint_readiness_timeout_seconds (0 skips this wait)."
                )
            self.context.progress("waiting for model endpoints", self._endpoints.describe())
            await asyncio.sleep(_PROBE_SECONDS)

    async def _watch_servers(self, stack: Stack) -> None:
        self.context.fail(await stack.first_death())

    async def _watch_endpoints(self) -> None:
        loop = asyncio.get_running_loop()
        limit = self.context.shard.endpoint_timeout
        asked_at = 0.0
        while True:
            await asyncio.sleep(min(_PROBE_SECONDS, limit / 2))
            if self._requests:
                _, oldest = next(iter(self._requests.values()))
                if (
                    loop.time() - max(oldest, self._answered_at, asked_at) >= limit
                    or self._endpoints.dropping
                ):
                    asked_at = loop.time()
                    await self._endpoints.probe(self._session)
                else:
                    await self._endpoints.probe()
            else:  # A trainer may stop its policy between steps.
                self._endpoints.forget()
            self.context.progress("serving", self._endpoints.describe())
            if dead := self._endpoints.dead_models(limit):
                for abort, (route, began) in self._requests.items():
                    if dead & self._uses[route] and loop.time() - began >= limit and abort.when() is None:
                        abort.reschedule(loop.time())

    async def run(self, row: Any, route: str) -> Any:
        agent = route if self._inventory.servers[route].type == AGENT else None
        body = json.dumps(protocol.request_body(row, agent), default=_plain).encode()
        status, answer = await self._post(route, body)
        self._answered_at = asyncio.get_running_loop().time()
        if status >= 400:
            await asyncio.sleep(_DEATH_NOTICE_SECONDS / 10)
            text = protocol.error_text(answer)[:_MOST_BODY_CHARACTERS]
            raise RowFailedError(
                Failure("error", f"{route} answered {status}: {text}", "HTTPError", None, status)
            )
        return protocol.result_of(row, loads(answer))

    async def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
        """Cancelling this closes the connection, and each Gym server passes that on, up to the policy."""
        import aiohttp

        session: Any = self._session
        abort = asyncio.timeout(None)
        try:
            async with abort:
                self._requests[abort] = route, asyncio.get_running_loop().time()
                try:
                    headers = {"Content-Type": "application/json"}
                    async with session.post(self._urls[route], data=body, headers=headers) as response:
                        return response.status, await response.read()
                finally:
                    del self._requests[abort]
        except aiohttp.ClientError as error:
            await asyncio.sleep(_DEATH_NOTICE_SECONDS)
            message = f"The connection to server {route} broke: {error}"
            raise RowFailedError(Failure("crashed", message, type(error).__name__)) from None
        except TimeoutError:
            limit = self.context.shard.endpoint_timeout
            message = f"{self._endpoints.describe()} for {limit:g} s (endpoint_timeout). Check that server."
            raise RowFailedError(Failure("crashed", message, "EndpointDown")) from None

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        if self._session is not None:
            await self._session.close()
        if self._stack is not None:
            await self._stack.stop()


def _plain(value: Any) -> Any:
    """Rows from a data loader often hold NumPy or torch values."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A NeMo Gym row must be JSON, and this one holds a {type(value).__name__}.")
