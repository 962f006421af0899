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
    preparation = _Preparation(private.constructor_name(plain))
    first = type("Prepared", (), {"__slots__": (), "_shardgym_preparation": preparation})
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    both = types.new_class(plain.__name__, (first, plain), exec_body=lambda body: body.update(names))
    options = private.declared_options(remote_class)
    return ray.remote(**options)(both) if options else ray.remote(both)


class _Preparation:
    def __init__(self, constructor: str) -> None:
        self._constructor = constructor

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_load, (self._constructor,)


def _on_load(constructor: str) -> None:
    # Ray also loads the class in each process that is given a handle, which may be an actor of the same name.
    if private.is_before_its_actor() and ray.get_runtime_context().get_task_function_name() == constructor:
        _prepare()


@functools.cache
def _prepare() -> None:
    devices.show_own_only()
    try:
        sentries.kill_descendants_at_death()
    except OSError as error:
        logger.warning("The processes that this actor starts may outlive it: %s", error)
