"""Preparing the process of a user's own actor, before any of the user's code runs in it.

A constructor would be too late, as importing the class's module may start CUDA or a child. So the actor's class
gets a first base that does the work as it is unpickled.
"""

import functools
import logging
import types
from typing import Any

import ray

from shardgym.cluster.ray import devices, private
from shardgym.process import sentries

logger = logging.getLogger(__name__)


def prepared(remote_class: Any) -> Any:
    """The same actor class, whose actors see only their own GPUs and leave no process behind."""
    plain = private.plain_class(remote_class)
    first = type("Prepared", (), {"__slots__": (), "_shardgym_preparation": _Preparation(plain.__name__)})
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    both = types.new_class(plain.__name__, (first, plain), exec_body=lambda body: body.update(names))
    options = private.declared_options(remote_class)
    return ray.remote(**options)(both) if options else ray.remote(both)


class _Preparation:
    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_load, (self._class_name,)


def _on_load(class_name: str) -> None:
    # Ray also loads the class in each process that is given a handle.
    if private.is_actor_or_task():
        running = ray.get_runtime_context().get_task_function_name() or ""
        if running.endswith(f".{class_name}.__init__"):
            _prepare()


@functools.cache
def _prepare() -> None:
    devices.show_own_only()
    try:
        sentries.kill_descendants_at_death()
    except OSError as error:
        logger.warning("The processes that this actor starts may outlive it: %s", error)
