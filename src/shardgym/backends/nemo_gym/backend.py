"""The NeMo Gym backend: it posts each row to the right server of its `Stack`."""

import asyncio
import importlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardgym.backends.base import AGENT, Backend, Catalog, RowFailedError, Ticket, agent_map_of
from shardgym.backends.models import ROW_HEADER
from shardgym.backends.nemo_gym import protocol
from shardgym.backends.nemo_gym.inventory import CLEAR_PATH, FINISH_PATH, HEAD, Inventory
from shardgym.backends.nemo_gym.liveness import Liveness
from shardgym.backends.nemo_gym.numbering import Numbering
from shardgym.backends.nemo_gym.stack import Stack
from shardgym.outcome import Failure

if TYPE_CHECKING:
    import aiohttp

try:
    from orjson import loads
except ImportError:  # It comes with NeMo Gym, which may be in another venv.
    from json import loads  # type: ignore[assignment]

# A broken request may be the first sign of a dead server. This long, we wait to be able to name it.
_DEATH_NOTICE_SECONDS = 2.0


def catalog_of(inventory: Inventory) -> Catalog:
    servers, collector = inventory.servers, inventory.collector
    return Catalog(
        agents=tuple(name for name in inventory.fronts if servers[name].type == AGENT),
        sources=inventory.sources,
        tasksets=inventory.tasksets,
        refused=inventory.refused,
        servers={name: server.type for name, server in servers.items()},
        ray_users=tuple(name for name, server in inventory.launched.items() if server.uses_ray),
        extra={
            "example_files": {
                route: server.example_file
                for name, server in servers.items()
                if server.example_file and (route := inventory.sources.get(name, name)) in inventory.fronts
            }
        },
        agent_map=agent_map_of(collector.settings),
        allowed_agents=collector.allowed_agents,
        pairings={
            name: (route.agent_kind, route.verifiers)
            for name, route in collector.routes.items()
            if route.agent_kind
        },
    )


class NemoGymBackend(Backend):
    _stack: Stack | None = None
    _session: "aiohttp.ClientSession | None" = None
    _watchers: tuple[asyncio.Task[None], ...] = ()
    _lost = ""

    async def start(self) -> Catalog:
        context = self.context
        context.progress("resolving the config", "importing NeMo Gym")
        stack = self._stack = Stack(context)
        http = importlib.import_module("aiohttp")  # Only now, so that it overlaps the imports of Gym.
        await stack.resolve()
        inventory = self._inventory = stack.inventory
        context.announce(catalog_of(inventory))
        context.add_models(inventory.models, inventory.endpoint_wait_seconds)
        if inventory.idle and context.replica == 0:
            context.note(f"no config path defines a server for these overlays: {', '.join(inventory.idle)}")
        await stack.launch()

        self._head_url = stack.urls[HEAD]
        self._urls = {route: f"{stack.urls[front]}/run" for route, front in inventory.fronts.items()}
        self._uses = {
            route: frozenset({HEAD, *inventory.reachable(front)}) for route, front in inventory.fronts.items()
        }
        self._running: dict[int, frozenset[str]] = {}
        self._numbering = Numbering(context.job_id)
        # A shared cookie jar would give all episodes one session on the resources server.
        self._session = http.ClientSession(
            connector=http.TCPConnector(limit=0),
            timeout=http.ClientTimeout(),
            cookie_jar=http.DummyCookieJar(),
        )
        self._watch(stack, self._session)
        return catalog_of(inventory)

    def _watch(self, stack: Stack, session: "aiohttp.ClientSession") -> None:
        context = self.context
        self._liveness = Liveness(
            session, stack.urls, stack.children, self._running, context.shard.health_timeout
        )

        def lose(server: str, reason: str, by_rows: bool = False) -> None:
            self._lost = server
            context.lose(reason, stack.can_revive(server), by_rows)
            for watcher in self._watchers:
                watcher.cancel()

        async def watch_deaths() -> None:
            lose(*await stack.first_death())

        async def watch_answers() -> None:
            lose(*await self._liveness.until_frozen(context.refuse))

        def check(watcher: asyncio.Task[None]) -> None:
            if not watcher.cancelled() and (error := watcher.exception()):
                context.fail(f"Watching the servers failed: {error!r}")

        self._watchers = (asyncio.create_task(watch_deaths()), asyncio.create_task(watch_answers()))
        for watcher in self._watchers:
            watcher.add_done_callback(check)

    async def revive(self) -> None:
        if self._stack is not None and self._session is not None:
            await self._stack.revive(self._lost)
            self._watch(self._stack, self._session)

    async def run(self, row: Any, route: str) -> Any:
        if not isinstance(row, Mapping):
            raise TypeError(f"A NeMo Gym row is a mapping, not {type(row).__name__}.")
        ticket, facts = self.context.ticket(), self._inventory.collector.routes[route]
        self._running[ticket.number] = self._uses[route]
        try:
            if not 1 < facts.cohort == ticket.size:
                return await self._collect(row, route, ticket)
            async with self._numbering.together(facts, ticket):
                return await self._collect(row, route, ticket)
        finally:
            del self._running[ticket.number]

    async def _collect(self, given: Mapping[str, Any], route: str, ticket: Ticket) -> Any:
        collector, clock = self._inventory.collector, asyncio.get_running_loop().time
        facts, began = collector.routes[route], clock()
        with self._numbering.numbered(given, facts, ticket) as row:
            body = protocol.prepared(row, facts, collector.create_params)
            if facts.captures:
                await self._post(HEAD, self._head_url + CLEAR_PATH, protocol.identity(row), ticket)
            answer = await self._post(route, self._urls[route], body, ticket)
        self._liveness.note_answer(self._uses[route])
        result = protocol.result_of(row, facts, answer)
        if not facts.captures or not isinstance(result, dict):
            return result
        ended = {"row": row, "result": result, "agent": facts.agent, "seconds": clock() - began}
        return await self._post(HEAD, self._head_url + FINISH_PATH, ended, ticket)

    async def _post(self, server: str, url: str, body: Any, ticket: Ticket) -> Any:
        """Cancelling this closes the connection, and each Gym server passes that on, up to the policy."""
        import aiohttp

        session: Any = self._session
        data = json.dumps(body, default=_plain).encode()
        headers = {"Content-Type": "application/json", ROW_HEADER: str(ticket.number)}
        try:
            async with session.post(url, data=data, headers=headers) as response:
                answer = await response.read()
        except aiohttp.ClientError as error:
            await asyncio.sleep(_DEATH_NOTICE_SECONDS)
            message = f"The connection to server {server} broke: {error}"
            raise RowFailedError(Failure("crashed", message, type(error).__name__)) from None
        if response.status >= 400:
            await asyncio.sleep(_DEATH_NOTICE_SECONDS / 10)
            raise RowFailedError(protocol.http_failure(server, response.status, answer))
        return loads(answer)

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
