"""Notices, in the key-value store of Ray's head. Every call blocks."""

from collections.abc import Sequence

from shardgym.cluster.protocol import Notice
from shardgym.cluster.ray import private


def _own_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_worker_id())


def post(key: str, text: str) -> None:
    private.HeadStore().put(key, f"{_own_id()} {text}")


def take_down(keys: Sequence[str]) -> None:
    store = private.HeadStore()
    for key in keys:
        store.remove(key, as_prefix=key.endswith("/"))


def read(prefix: str, address: str | None = None) -> dict[str, Notice]:
    """Those of the connected cluster, or else of the one at `address`."""
    store, ours = private.HeadStore(address), {_own_id()} if address is None else set()
    found = {key: value.partition(" ") for key, value in store.items(prefix).items()}
    living = ours | store.living({writer for writer, _, _ in found.values()} - ours)
    return {key: Notice(text, writer, writer in living) for key, (writer, _, text) in found.items()}
