"""For a backend that hosts the routes which its shard lists, and no more."""

from collections.abc import Callable, Sequence

from shardgym.backends.base import catalog_of_routes
from shardgym.config.backend_specs import Survey
from shardgym.config.fields import Section
from shardgym.config.plan import ShardSpec


def read_routes(shard: Section, key: str) -> tuple[str, ...]:
    """By default a shard hosts one route, of its own name."""
    return shard.texts(key, non_empty=True) or (shard.text("name", ""),)


def survey_routes(shards: Sequence[ShardSpec], is_unseen: Callable[[str], bool]) -> dict[str, Survey]:
    return {shard.name: Survey(catalog_of_routes(shard.routes, shard.config)) for shard in shards}
