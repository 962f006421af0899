"""Notices, in the key-value store of Ray's head. Every call blocks."""

from collections.abc import Sequence

from shardgym.cluster.protocol import Notice
from shardgym.cluster.ray import private


def post(key: str, text: str) -> None:
    import ray

    private.HeadStore().put(key, f"{ray.get_runtime_context().get_worker_id()} {text}")


def take_down(prefixes: Sequence[str]) -> None:
    store = private.HeadStore()
    for prefix in prefixes:
        store.remove(prefix)


def read(store: private.HeadStore, prefix: str) -> dict[str, Notice]:
    found = {key: value.partition(" ") for key, value in store.items(prefix).items()}
    living = store.living({writer for writer, _, _ in found.values()})
    return {key: Notice(text, writer, writer in living) for key, (writer, _, text) in found.items()}
