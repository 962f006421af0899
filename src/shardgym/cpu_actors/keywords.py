"""Which keywords of a call are the launcher's, and which go to the worker's constructor."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.cluster.ray import private
from shardgym.errors import ShardConfigError

logger = logging.getLogger(__name__)

# Each belongs to one builder, and is an easy slip in the other.
_SIBLINGS = {
    "actor_num_cpus": "actor_num_cpus_per_worker",
    "actor_num_cpus_per_worker": "actor_num_cpus",
    "actor_memory_per_worker": "actor_memory",
}
# A constructor that names one of these gets it too, as it did before they were options.
_SHARED = (*_SIBLINGS, "capture_child_tasks")
# xtuner has no such options, so its programs mean them for the constructor.
_WITHHELD = ("actor_cpus", "start_timeout")


def _parameters(remote_class: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(private.plain_class(remote_class).__init__).parameters.values())


def open_parameters(remote_class: Any, args: Sequence[Any]) -> set[str]:
    """The keywords that the constructor names, less those that `args` fill. `**kwargs` names none."""
    return {
        each.name
        for position, each in enumerate(_parameters(remote_class), -1)  # `self` is not among `args`.
        if each.kind is each.KEYWORD_ONLY
        or (each.kind is each.POSITIONAL_OR_KEYWORD and position >= len(args))
    }


def for_constructor(
    remote_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`kwargs`, and those of the launcher's `given` options that the constructor gets too.

    Raises `ShardConfigError` for an option of the other builder, or warns if a `**kwargs` takes it.
    """
    named = open_parameters(remote_class, args)
    worker = private.plain_class(remote_class).__name__
    for name, meant in _SIBLINGS.items():
        if name in kwargs and name not in named:
            slip = f"{name} is no option of this call, and {worker}'s constructor does not name it"
            if not any(each.kind is each.VAR_KEYWORD for each in _parameters(remote_class)):
                raise ShardConfigError(f"{slip}. Write {meant}.")
            logger.warning("%s. It goes to its **kwargs. To size the actor, write %s.", slip, meant)
    wanted = {name: value for name, value in given.items() if name in named and value is not None}
    for name in _WITHHELD:
        if name in wanted:
            logger.warning(
                "%s is an option of the launcher, so %s's constructor does not get it. To give it to the "
                "constructor, pass it by position, or rename that parameter.",
                name,
                worker,
            )
    return {**kwargs, **{name: wanted[name] for name in _SHARED if name in wanted}}
