"""From a shard's `backend` key to its class."""

from shardgym.backends.base import Backend, BackendContext
from shardgym.backends.python.backend import import_object

_BUILT_IN = {
    "nemo_gym": "shardgym.backends.nemo_gym.backend:NemoGymBackend",
    "python": "shardgym.backends.python.backend:PythonBackend",
    "gymnasium": "shardgym.backends.gymnasium.backend:GymnasiumBackend",
}


def create_backend(context: BackendContext) -> Backend:
    name = context.shard.backend
    backend: Backend = import_object(_BUILT_IN.get(name, name), "backend")(context)
    return backend
