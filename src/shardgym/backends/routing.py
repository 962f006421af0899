"""Which shard a row goes to, given what each shard hosts."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardgym.backends.base import AGENT, RESOURCES, Aggregation, Catalog
from shardgym.config.fields import did_you_mean
from shardgym.errors import ConfigProblem, UnroutableRowsError
from shardgym.row_values import given, is_absent

_MOST_LISTED = 20


class NoRouteError(LookupError):
    """A row has no route. The text says why, and what to change."""


class RoutedRow(dict[str, Any]):
    """A row with a `route` of its own, in place of its call's. The environment gets a plain dict."""

    def __init__(self, row: Mapping[str, Any], route: str | None) -> None:
        super().__init__(row)
        self.route = route

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Router:
    """The first route that a row carries decides. If that is unknown, no later one is tried, because a
    valid but wrong agent would give reward 0 without a sign."""

    def __init__(self, catalogs: Mapping[str, Catalog]) -> None:
        self.agents = {agent: (shard, agent) for shard, hosted in catalogs.items() for agent in hosted.agents}
        self._sources = {name: (shard, to) for shard, c in catalogs.items() for name, to in c.sources.items()}
        self._sources.update(self.agents)
        self._tasksets = {
            name: (shard, to) for shard, c in catalogs.items() for name, to in c.tasksets.items()
        }
        self._refused = {name: why for hosted in catalogs.values() for name, why in hosted.refused.items()}
        self._named = {shard: (shard, c.agents[0]) for shard, c in catalogs.items() if len(c.agents) == 1}
        self._named.update(self._sources)
        self._only = next(iter(self.agents.values())) if len(self.agents) == 1 else None
        self._agent_maps = {shard: c.agent_map for shard, c in catalogs.items() if c.agent_map}
        self._allowed = {name: kinds for c in catalogs.values() for name, kinds in c.allowed_agents.items()}
        self._pairings = {route: pair for c in catalogs.values() for route, pair in c.pairings.items()}

    def find(self, row: Any, route: str | None = None) -> tuple[str, str]:
        """The shard, and the route within it. Raises `NoRouteError`."""
        name = source = None
        if type(row) is not dict:
            if type(row) is Aggregation:
                return row.shard, row.route
            if type(row) is RoutedRow:
                route = row.route
        if type(row) is dict or isinstance(row, Mapping):
            # This runs for every row, so the usual ones make no call of ours.
            if "task_input" in row and (taskset := taskset_of(row)) is not None:
                return self._paired(self._look_up("task_id.taskset", taskset, self._tasksets), None)
            if (reference := row.get("agent_ref")) is not None:
                if type(reference) is dict or isinstance(reference, Mapping):
                    if type(name := reference.get("name")) is not str and is_absent(name):
                        name = None
                elif not is_absent(reference):
                    raise NoRouteError(
                        f'agent_ref must be a mapping such as {{"name": ...}}, not {reference!r:.60}.'
                    )
            if (
                (source := row.get("task_source")) is not None
                and type(source) is not str
                and is_absent(source)
            ):
                source = None
        found = self._choose(name, source, route)
        return self._paired(found, source) if self._allowed else found

    def _paired(self, found: tuple[str, str], source: object) -> tuple[str, str]:
        """A verifier would give 0 to what a kind of agent that it does not accept produces."""
        kind, verifiers = self._pairings.get(found[1], ("", ()))
        for verifier in (source, *verifiers) if kind else ():
            if isinstance(verifier, str) and kind not in (allowed := self._allowed.get(verifier, (kind,))):
                raise NoRouteError(
                    f"{found[1]!r} runs a {kind}, and the allowed_agents of {verifier!r} are {_listed(allowed)}. "
                    "Route the row to such an agent, or set allow_unsupported_pairing: true."
                )
        return found

    def _choose(self, name: object, source: object, route: str | None) -> tuple[str, str]:
        mappable = self._agent_maps and (route is None or name is not None or source is not None)
        if mappable and (mapped := self._mapped(name, source)):
            return mapped
        if name is not None:
            return self._look_up("agent_ref.name", name, self.agents)
        if source is not None:
            return self._look_up("task_source", source, self._sources)
        if route is not None:
            return self._look_up("route", route, self._named)
        if self._only is None:
            raise NoRouteError(
                "The row names no route. Give it agent_ref.name or task_source, or pass a route. "
                f"Hosted: {_listed(self.agents)}."
            )
        return self._only

    def _mapped(self, name: object, source: object) -> tuple[str, str] | None:
        """One shard's map must not take another's rows. Only a row that no shard hosts is open to all maps."""
        keys = [key for key in (name, source) if isinstance(key, str)]
        home = next((self._sources[key][0] for key in keys if key in self._sources), None)
        maps = [agent_map for shard, agent_map in self._agent_maps.items() if home in (shard, None)]
        for key in (*keys, "_default"):
            agents = {agent_map[key] for agent_map in maps if key in agent_map}
            if len(agents) > 1:
                raise NoRouteError(
                    f"The shards' agent_map.{key} differ: {_listed(agents)}. Name a hosted agent in the row."
                )
            if agents:
                return self._look_up(f"agent_map.{key}", agents.pop(), self.agents)
        return None

    def require(self, rows: Iterable[tuple[str, Any]], route: str | None = None) -> None:
        """Raises `UnroutableRowsError` if any of these rows, each given with its place, has no route."""
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}
        for place, row in rows:
            try:
                self.find(row, route)
            except NoRouteError as error:
                cause = str(error) if len(first) < _MOST_LISTED or str(error) in first else "Further causes."
                counts[cause] += 1
                first.setdefault(cause, place)
        if counts:
            raise UnroutableRowsError(
                ConfigProblem(first[cause] + f" and {count - 1} more" * (count > 1), cause)
                for cause, count in counts.items()
            )

    def _look_up(self, key: str, name: object, table: Mapping[str, tuple[str, str]]) -> tuple[str, str]:
        if isinstance(name, str):
            if name in table:
                return table[name]
            if name in self._refused:
                raise NoRouteError(f"{key} {name!r} cannot take rows: {self._refused[name]}")
        remedy = "Map it in environment_server_routes" if table is self._tasksets else "Add it to a shard"
        raise NoRouteError(
            f"No shard hosts {key} {name!r:.100}.{did_you_mean(name, table)} {remedy}, or correct the row. "
            f"Hosted: {_listed(table)}."
        )


def taskset_of(row: Mapping[str, Any]) -> Any:
    """None unless the row is a task that names one."""
    if not isinstance(task := row.get("task_id"), Mapping):
        return None
    return None if given(row, "task_input") is None else given(task, "taskset")


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(sorted(names)[:_MOST_LISTED]) + more or "none"


def find_clashes(catalogs: Mapping[str, Catalog], allowed: Collection[str]) -> list[tuple[list[str], str]]:
    """The entries that run in more shards than they may: for each, those shards and a message."""
    hosted_by: dict[str, list[str]] = {}
    exclusive = set()
    for shard, catalog in catalogs.items():
        for name, kind in {**dict.fromkeys(catalog.agents, AGENT), **catalog.servers}.items():
            hosted_by.setdefault(name, []).append(shard)
            if kind in (AGENT, RESOURCES):
                exclusive.add(name)
    clashes = []
    for name, shards in hosted_by.items():
        if len(shards) > 1 and (name in exclusive or name not in allowed):
            remedy = (
                "An agent or resources server lives in exactly one shard; raise its replicas for more capacity."
                if name in exclusive
                else "Keep it in one, or list it in allowed_duplicate_entries if each should run its own."
            )
            clashes.append(
                (shards, f"{name!r} is hosted by shards {' and '.join(map(repr, shards))}. {remedy}")
            )
    return clashes
