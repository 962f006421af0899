"""The keys of a `python` shard."""

from shardgym.backends.listed_routes import read_routes, survey_routes
from shardgym.config.backend_specs import IMPORT_STRING, BackendSpec, read_mapping
from shardgym.config.fields import Section


def _entrypoint(shard: Section, key: str) -> str | type | None:
    if isinstance(given := shard.values.get(key), type):
        return given
    entrypoint = shard.text(key, None)
    if entrypoint is not None and not IMPORT_STRING.fullmatch(entrypoint):
        shard.note(key, f"must have the form 'pkg.mod:Class', not {entrypoint!r}.")
    return entrypoint


SPEC = BackendSpec(
    backend="shardgym.backends.python.backend:PythonBackend",
    survey=survey_routes,
    keys={"entrypoint": _entrypoint, "options": read_mapping, "routes": read_routes},
    required={"entrypoint": "Name the class as 'pkg.mod:Class'."},
    rank=2,
)
