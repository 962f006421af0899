"""One set of shards, or one pool, for all the processes of `accelerate`."""

import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardgym import ShardSet, WorkerPool
from shardgym.cluster.ray.private import driver_settings, init_in_place, refuse_client
from shardgym.errors import ShardSetupError
from shardgym.outcome import Failure

Shared = TypeVar("Shared", ShardSet, WorkerPool)

# What a process needs to join an embedded cluster.
_RAY_SETTINGS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


@dataclass(frozen=True)
class _Invitation:
    host: str
    address: str
    settings: dict[str, str] = field(repr=False)
    copy: bytes = field(repr=False)


@contextlib.contextmanager
def shared(build: Callable[..., Shared], /, *args: Any, **kwargs: Any) -> Iterator[Shared]:
    """Call `build(*args, **kwargs)` in the main process alone, and give each other process a copy of what it returns.

    Every process enters the block, after its `GRPOConfig` has been made. If one cannot, all raise: that one its own
    error, and the others `ShardSetupError`.
    """
    from accelerate import PartialState

    state = PartialState()
    with contextlib.ExitStack() as undo:
        if state.num_processes == 1:
            yield undo.enter_context(build(*args, **kwargs))
            return
        with _told_to_all() as invitations:
            if state.is_main_process:
                held = undo.enter_context(build(*args, **kwargs))
                invitations.append(_invitation(held))
        with _told_to_all():
            if not state.is_main_process:
                held = undo.enter_context(_accept(invitations[0], undo))
        yield held
        state.wait_for_everyone()  # The main process must not end what another still uses.


@contextlib.contextmanager
def _told_to_all() -> Iterator[list[Any]]:
    """After the block the list has what any process put into it. An error in one is raised in all, so none waits."""
    from accelerate.utils import gather_object

    told: list[Any] = []
    try:
        yield told
    except Exception as error:
        gather_object([Failure.from_exception(error)])
        raise
    told[:] = gather_object(told)
    for each in told:
        if isinstance(each, Failure):
            raise ShardSetupError(f"Another process could not start or join the shards or pool ({each}).")


def _invitation(held: ShardSet | WorkerPool) -> _Invitation:
    copy = pickle.dumps(held)  # First, as it refuses a local pool, with which there is no Ray to ask.
    import ray

    settings = {name: os.environ[name] for name in _RAY_SETTINGS if name in os.environ}
    return _Invitation(socket.gethostname(), ray.get_runtime_context().gcs_address, settings, copy)


def _accept(invitation: _Invitation, undo: contextlib.ExitStack) -> Any:
    is_embedded = invitation.address.startswith("127.")
    if is_embedded and invitation.host != socket.gethostname():
        raise ShardSetupError(
            f"The Ray of the main process serves only its own machine, {invitation.host}. "
            "Start Ray on every machine, and set RAY_ADDRESS."
        )
    import ray

    refuse_client()
    if not ray.is_initialized():
        loopback = {}
        if is_embedded:
            undo.enter_context(driver_settings(invitation.settings))
            loopback = {"_node_ip_address": "127.0.0.1"}
        init_in_place(invitation.address, **loopback)
        undo.callback(ray.shutdown)
    return pickle.loads(invitation.copy)
