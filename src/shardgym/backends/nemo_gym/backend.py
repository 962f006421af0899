"""The NeMo Gym backend: it posts each row to the right server of its `Stack`."""

import asyncio
import contextlib
import functools
import importlib
import itertools
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardgym.backends.base import (
    AGENT,
    RESOURCES,
    Aggregation,
    Backend,
    Catalog,
    Ticket,
    agent_map_of,
    unsupported,
)
from shardgym.backends.nemo_gym import aggregation, protocol
from shardgym.backends.nemo_gym.client import Client
from shardgym.backends.nemo_gym.completions import response_of
from shardgym.backends.nemo_gym.episode import GymEpisode
from shardgym.backends.nemo_gym.inventory import CLEAR_PATH, FINISH_PATH, HEAD, Inventory
from shardgym.backends.nemo_gym.liveness import Liveness
from shardgym.backends.nemo_gym.nulls import Nulls, tidied
from shardgym.backends.nemo_gym.numbering import Numbering
from shardgym.backends.nemo_gym.patches import NULLS_PATH
from shardgym.backends.nemo_gym.resources import ResourcesServer
from shardgym.backends.nemo_gym.stack import Stack
from shardgym.backends.nemo_gym.venvs import describe_built

if TYPE_CHECKING:
    import aiohttp

_Work = Callable[[Mapping[str, Any], str, Ticket], Awaitable[Any]]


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
            },
            "without_policy": inventory.without_policy,
        },
        agent_map=agent_map_of(collector.settings),
        allowed_agents=collector.allowed_agents,
        pairings={
            name: (route.agent_kind, route.verifiers)
            for name, route in collector.routes.items()
            if route.agent_kind
        },
        start_limits=inventory.start_limits,
    )


class NemoGymBackend(Backend):
    episodes_block = False
    _stack: Stack | None = None
    _session: "aiohttp.ClientSession | None" = None
    _watchers: tuple[asyncio.Task[None], ...] = ()
    _lost = ""

    async def start(self) -> Catalog:
        context = self.context
        context.progress("resolving the config", "importing NeMo Gym")
        stack = self._stack = Stack(context)
        importlib.import_module("aiohttp")  # Only now, so that it overlaps the imports of Gym.
        await stack.resolve()
        inventory = self._inventory = stack.inventory
        if inventory.dry_run:  # Under it, each of Gym's servers exits once it is built.
            catalog = replace(catalog_of(inventory), ray_users=())
            context.announce(catalog)
            await stack.interpreters()
            return replace(catalog, dry_run=describe_built(context.shard, inventory))
        context.announce(catalog_of(inventory))
        context.add_models(inventory.models, inventory.endpoint_wait_seconds)
        if inventory.idle and context.replica == 0:
            context.note(f"no config path defines a server for these overlays: {', '.join(inventory.idle)}")
        await stack.launch()

        self._head_url = stack.urls[HEAD]
        fronts = {route: front for route, front in inventory.fronts.items() if front in stack.urls}
        self._urls = {route: stack.urls[front] for route, front in fronts.items()}
        self._uses = {
            route: frozenset({HEAD, *inventory.reachable(front)}) for route, front in fronts.items()
        }
        self._running: dict[int, frozenset[str]] = {}
        self._keys = itertools.count()
        self._numbering = Numbering(context.job_id)
        self._client = Client(stack.urls)
        self._session = self._client.session
        self._nulls = Nulls(
            lambda name: self._client.post(name, stack.urls[name] + NULLS_PATH, None, context.ticket().number)
        )
        self._resources = {
            name: ResourcesServer(
                server,
                stack,
                self._client,
                lambda: context.ticket().number,
                functools.partial(self._working, frozenset(inventory.reachable(name))),
                self._nulls,
            )
            for name, server in inventory.servers.items()
            if server.type == RESOURCES
        }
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
        if route in self._inventory.without_policy:
            raise unsupported(
                f"Shard {self.context.shard.name!r} was started with no policy, for verify and episodes alone. "
                "For rollouts, pass base_urls= and model_name= at the start, or --base-url and --model-name."
            )
        if type(row) is Aggregation:
            return await self._aggregate(row)
        with self._working(self._uses[route]):
            return await self._in_group(self._collect, _checked(row), route)

    async def _aggregate(self, asked: Aggregation) -> dict[str, Any]:
        if (route := asked.route) not in self._urls:
            raise unsupported(f"This shard no longer hosts {route}. Use the config that ran its rows.")
        url, body = self._urls[route] + aggregation.PATH, {"verify_responses": json.loads(asked.results)}
        with self._working(self._uses[route]):
            answer = await self._client.post(route, url, body, self.context.ticket().number)
        return aggregation.entry_of(route, self._inventory.collector.routes[route], answer)

    async def verify(self, row: Any, completion: Any, route: str) -> Any:
        return await self._in_group(functools.partial(self._score, completion), _checked(row), route)

    def episode(self, row: Any, route: str) -> GymEpisode:
        row = _checked(row)
        collector, server = self._inventory.collector, self._verifier(row, route)
        facts = collector.routes[route]

        def fields() -> dict[str, Any]:
            with self._numbering.numbered(row, replace(facts, cohort=1), self.context.ticket()) as copy:
                return protocol.flattened(copy, facts, collector.create_params)

        return GymEpisode(server, facts, row, fields)

    def _verifier(self, row: Mapping[str, Any], route: str) -> ResourcesServer:
        names = [
            name for name in self._inventory.collector.routes[route].verifiers if name in self._resources
        ]
        if not names:
            raise unsupported(
                f"{route} has no resources server, and so no /verify and no episode: its agent does the scoring. "
                "Use gym.run_rollouts(rows)."
            )
        return self._resources[row["task_source"] if row.get("task_source") in names else names[0]]

    def _receivers(self, row: Mapping[str, Any], route: str) -> list[str]:
        """The servers that read a rollout's row, in their order."""
        facts, source = self._inventory.collector.routes[route], row.get("task_source")
        verifiers = [source] if source in facts.verifiers else facts.verifiers
        return [name for name in (facts.agent, *verifiers) if name in self._uses[route]]

    @contextlib.contextmanager
    def _working(self, servers: frozenset[str]) -> Iterator[None]:
        self._running[key := next(self._keys)] = servers
        try:
            yield
            self._liveness.note_answer(servers)
        finally:
            del self._running[key]

    async def _in_group(self, work: _Work, row: Mapping[str, Any], route: str) -> Any:
        ticket, facts = self.context.ticket(), self._inventory.collector.routes[route]
        if not 1 < facts.cohort == ticket.size:
            return await work(row, route, ticket)
        async with self._numbering.together(facts, ticket):
            return await work(row, route, ticket)

    async def _score(self, completion: Any, given: Mapping[str, Any], route: str, ticket: Ticket) -> Any:
        collector, server = self._inventory.collector, self._verifier(given, route)
        facts = collector.routes[route]
        await server.require_stateless(facts.cohort)
        given = await server.settled(given)
        with self._numbering.numbered(given, facts, ticket) as row:
            fields = protocol.flattened(row, facts, collector.create_params)
            response = response_of(completion, protocol.create_params(fields), facts.parses_reasoning)
            return await server.verify(server.verify_request(fields, response))

    async def _collect(self, given: Mapping[str, Any], route: str, ticket: Ticket) -> Any:
        collector, clock = self._inventory.collector, asyncio.get_running_loop().time
        facts, began, post = collector.routes[route], clock(), self._client.post
        given = await self._nulls.settled(given, self._receivers(given, route))
        with self._numbering.numbered(given, facts, ticket) as row:
            body = protocol.prepared(row, facts, collector.create_params)
            if facts.captures:
                await post(HEAD, self._head_url + CLEAR_PATH, protocol.identity(row), ticket.number)
            answer = await post(route, f"{self._urls[route]}/run", body, ticket.number)
        result = protocol.result_of(row, facts, answer)
        if not facts.captures or not isinstance(result, dict):
            return result
        ended = {"row": row, "result": result, "agent": facts.agent, "seconds": clock() - began}
        return await post(HEAD, self._head_url + FINISH_PATH, ended, ticket.number)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        if self._session is not None:
            await self._session.close()
        if self._stack is not None:
            await self._stack.stop()


def _checked(row: Any) -> Mapping[str, Any]:
    if not isinstance(row, Mapping):
        raise TypeError(f"A NeMo Gym row is a mapping, not {type(row).__name__}.")
    return tidied(row)
