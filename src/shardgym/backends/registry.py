"""From a shard's `backend` key to its class."""

from shardgym.backends.base import Backend, BackendContext
from shardgym.backends.python.backend import import_object
from shardgym.config.backend_specs import spec_of


def create_backend(context: BackendContext) -> Backend:
    backend: Backend = import_object(spec_of(context.shard.backend).backend, "backend")(context)
    return backend
