"""The keys of an `openenv` shard."""

from shardgym.backends.listed_routes import read_routes, survey_routes
from shardgym.backends.python.spec import read_entrypoint
from shardgym.config.backend_specs import BackendSpec, read_mapping

SPEC = BackendSpec(
    backend="shardgym.backends.openenv.backend:OpenEnvBackend",
    survey=survey_routes,
    keys={"entrypoint": read_entrypoint, "options": read_mapping, "routes": read_routes},
    required={"entrypoint": "Name the OpenEnv Environment class as 'pkg.mod:Class'."},
    rank=4,
)
