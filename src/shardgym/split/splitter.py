"""Splitting a recipe, and proving with Gym's own parser that the shards hold what the whole did."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardgym.backends.base import ENVIRONMENT, MODEL
from shardgym.backends.nemo_gym.backend import catalog_of
from shardgym.backends.nemo_gym.inventory import Inventory
from shardgym.backends.nemo_gym.offline import Resolved, resolve_shards
from shardgym.backends.routing import Router
from shardgym.checks.job import DataLike
from shardgym.checks.row_tally import tally_rows
from shardgym.config.block import find_block
from shardgym.config.parsing import draft_plan, missing_variables
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ConfigProblem, ShardConfigError, ShardGymError
from shardgym.split.assigning import Share, deal, furnish
from shardgym.split.pieces import directives, find_pieces, loose_settings
from shardgym.split.ties import Graph, TiedPieces

logger = logging.getLogger(__name__)

_MOST_NAMED = 6


class SplitError(ShardGymError):
    """No split was found that keeps the recipe as it is."""


@dataclass(frozen=True)
class Split:
    """`block` has the keys to set in the Gym block at `path`. `ties` explains why there are not more shards."""

    path: str
    block: dict[str, Any]
    shares: Sequence[Share]
    ties: Sequence[str]


def split_recipe(recipe: Mapping[str, Any], count: int, data: DataLike | None = None) -> Split:
    """Into `count` shards, or as many as there can be. Raises `ShardConfigError` or `SplitError`."""
    plan = _unsharded_plan(recipe, count)
    (shard,) = plan.shards
    whole = resolve_shards([shard], with_files=True)[shard.name]
    inventory = _sound(whole)
    rows: Counter[str] = Counter()
    if data is not None:
        tally = tally_rows(data, Router({shard.name: catalog_of(inventory)}))
        if problems := tally.problems():
            raise ShardConfigError(problems)
        for doubt in tally.doubts:
            logger.warning(doubt)
        rows.update({route: total for (_, route), total in tally.routed.items()})

    pieces = find_pieces(shard.config, whole)
    for strict in (False, True):
        graph = Graph(pieces, whole, strict=strict)
        groups = graph.groups()
        most = sum(bool(group.agents) for group in groups)
        shares = deal(groups, max(min(count, most), 1), rows)
        block = _block(plan, shares, furnish(shares, graph, shard.config_paths, inventory.idle))
        if settings := loose_settings(pieces, graph.pinned, whole):
            block.setdefault("common_overrides", {}).update(settings)
        parts = resolve_shards(draft_plan({**find_block(recipe)[0], **block})[0].shards)
        if not (differences := list(_differences(whole, parts))):
            if duplicates := [
                name for name, hosted_by in _shards_by_server(parts).items() if len(hosted_by) > 1
            ]:
                block["allowed_duplicate_entries"] = duplicates
            _share_ports(shard, block["shards"], parts)
            return Split(plan.path, block, shares, _explain(groups, graph) if most < count else ())
    raise SplitError(
        "\n  ".join(
            ["Every split that was tried would change the job. Write the shards by hand.", *differences]
        )
    )


def _unsharded_plan(recipe: Mapping[str, Any], count: int) -> ShardPlan:
    if count < 1:
        raise ShardConfigError(f"--shards must be 1 or more, not {count}.")
    plan, problems = draft_plan(recipe)
    if plan.sharded:
        raise ShardConfigError(
            f"{plan.key('shards')} is set already. Split the recipe that it was made from."
        )
    # Variables are needed to run a job, not to split one, but they may be the cause of another problem.
    if problems != missing_variables(plan.required_env, plan.key("required_env")):
        raise ShardConfigError(problems)
    return plan


def _sound(whole: Resolved) -> Inventory:
    problems = [*whole.missing_paths.values(), *filter(None, [whole.error, whole.unavailable])]
    problems += [
        f"{server.name}.{reference.field} needs {reference.name!r}, which no config path defines. Add its file."
        for server, reference in (whole.inventory.dangling() if whole.inventory else ())
    ]
    if problems or whole.inventory is None:
        raise ShardConfigError(ConfigProblem("", problem) for problem in problems)
    return whole.inventory


def _block(plan: ShardPlan, shares: Sequence[Share], common: list[str]) -> dict[str, Any]:
    # A text is no overlay, so it cannot be claimed; it moves from the block into overrides.
    texts = directives(plan.shards[0].config)

    def claims(names: list[str], prefix: str = "") -> dict[str, Any]:
        overlays = [name for name in names if name not in texts]
        overrides = {name: texts[name] for name in names if name in texts}
        both = {f"{prefix}inherited_overlays": overlays, f"{prefix}overrides": overrides}
        return {key: value for key, value in both.items() if value}

    shards = [{"name": one.name, "config_paths": one.config_paths, **claims(one.overlays)} for one in shares]
    block = {"config_paths": None, **dict.fromkeys(texts), "shards": shards, **claims(common, "common_")}
    if plan.shards[0].readiness:  # Only an unsharded job has the readiness timeout added to its budget.
        block["spinup_timeout"] = round(plan.spinup_timeout)
    return block


def _share_ports(whole: ShardSpec, shards: list[dict[str, Any]], parts: Mapping[str, Resolved]) -> None:
    """Shards get equal slices of the range. If that is too few for one, each gets a range to its size."""
    needs = [len(part.settings()) + 1 for part in parts.values()]
    low, count = whole.port_range_low, whole.port_range_high - whole.port_range_low + 1
    if max(needs) <= count // len(needs):
        return
    if sum(needs) > count:
        raise ShardConfigError(
            f"The shards need {sum(needs)} ports, and {low}-{whole.port_range_high} has {count}. "
            "Widen port_range_low to port_range_high."
        )
    for shard, need in zip(shards, needs, strict=True):
        size = need * count // sum(needs)
        shard.update(port_range_low=low, port_range_high=low + size - 1)
        low += size


def _shards_by_server(parts: Mapping[str, Resolved]) -> dict[str, list[str]]:
    hosted_by: dict[str, list[str]] = {}
    for shard, part in parts.items():
        for name in part.inventory.servers if part.inventory else ():
            hosted_by.setdefault(name, []).append(shard)
    return hosted_by


def _without_relays(resolved: Resolved) -> dict[str, dict[Any, Any]]:
    """Gym names the relays that it generates after the names that are free, and rows bypass them."""
    servers = resolved.inventory.servers if resolved.inventory else {}
    return {
        name: settings
        for name, settings in resolved.settings().items()
        if (servers[name].type, servers[name].implementation) != (ENVIRONMENT, "legacy_agent")
    }


def _differences(whole: Resolved, parts: Mapping[str, Resolved]) -> Iterator[str]:
    before = _without_relays(whole)
    for shard, part in parts.items():
        if part.inventory is None or part.missing_paths:
            yield f"Shard {shard!r} would not resolve: {part.error or ' '.join(part.missing_paths.values())}"
            return
        for server, reference in part.inventory.dangling():
            yield f"{server.name} would lose {reference.name}."
        for name, settings in _without_relays(part).items():
            if name not in before:
                yield f"Shard {shard!r} would gain the server {name}."
            elif changed := [
                key for key in {**before[name], **settings} if before[name].get(key) != settings.get(key)
            ]:
                yield f"{name} would get another {', '.join(map(str, changed))} on shard {shard!r}."
    hosted_by, gpu_servers = _shards_by_server(parts), whole.gpu_servers()
    servers = whole.inventory.servers if whole.inventory else {}
    for name in before:
        copies = len(hosted_by.get(name, ()))
        if not copies or (copies > 1 and (servers[name].type != MODEL or name in gpu_servers)):
            yield f"{name} would run in {copies} shards."


def _explain(groups: Sequence[TiedPieces], graph: Graph) -> list[str]:
    """A line for each group that holds several agents."""
    lines = []
    for group in sorted(groups, key=lambda group: -len(group.agents)):
        if len(group.agents) > 1:
            ties = [f"{entry}{' (claims GPUs)' * (entry in graph.gpu_servers)}" for entry in group.ties()]
            names = [piece.name for piece in group.pieces if piece.needs.keys() & set(group.agents)]
            why = f"they are tied by {_some(ties)}" if ties else f"they are defined in {_some(names)}"
            lines.append(f"{len(group.agents)} agents stay together ({_some(group.agents)}): {why}.")
            lines += [
                f"{entry} cannot be shared, as {_some(files)} sets it beside an environment. "
                "Move that entry out of the file, into the recipe's block."
                for entry in group.ties()
                if (files := graph.captors(entry))
            ]
    return lines


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
