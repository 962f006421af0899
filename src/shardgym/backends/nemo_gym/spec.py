"""The keys of a `nemo_gym` shard, and what Gym's own parser says that it hosts."""

from collections.abc import Callable, Sequence

from shardgym.config.backend_specs import BackendSpec, Survey
from shardgym.config.plan import ShardSpec

NAME = "nemo_gym"


def _survey(shards: Sequence[ShardSpec], is_unseen: Callable[[str], bool]) -> dict[str, Survey]:
    """The `details` of each shard are its `Resolved`."""
    from shardgym.backends.nemo_gym.backend import catalog_of
    from shardgym.backends.nemo_gym.offline import Resolved, resolve_shards
    from shardgym.backends.nemo_gym.venvs import main_venv

    unseen = {
        shard.name: Resolved(unavailable=f"{path} is a path in the container, and not on this machine.")
        for shard in shards
        for path in reversed((main_venv(shard), *shard.config_paths))
        if is_unseen(path)
    }
    surveys = {}
    for name, resolved in (unseen | resolve_shards([s for s in shards if s.name not in unseen])).items():
        if resolved.inventory is None or resolved.missing_paths:
            surveys[name] = Survey(
                None, resolved.unavailable or f"shard {name!r} does not resolve.", resolved
            )
        else:
            surveys[name] = Survey(catalog_of(resolved.inventory), details=resolved)
    return surveys


def _from_driver(shard: ShardSpec) -> dict[str, object]:
    from shardgym.backends.nemo_gym.driver_files import read_driver_files

    return {"driver_files": read_driver_files(shard)}


SPEC = BackendSpec(
    backend="shardgym.backends.nemo_gym.backend:NemoGymBackend",
    survey=_survey,
    keys={"config_paths": lambda shard, key: shard.texts(key, non_empty=True)},
    required={"config_paths": "List the shard's Gym config files, or choose another backend."},
    inherited_keys={
        "endpoint_timeout": lambda block, key: block.number(key, 15.0),
        "server_venv": lambda block, key: block.text(key, "per_server"),
        "gym_venv": lambda block, key: block.text(key, "current"),
        "server_launch": lambda block, key: block.choice(key, ("auto", "stock", "fork"), "auto"),
    },
    from_driver=_from_driver,
    actor_cpus=8,
    needs_ports=True,
    sees_peers=True,
    runs_on_fake=False,
    rank=1,
)
