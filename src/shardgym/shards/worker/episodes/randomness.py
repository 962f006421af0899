"""Each episode has `random`'s and `numpy.random`'s global generator to itself.

Many envs seed those in `reset`. Episodes run at the same time, so the state cannot be swapped in and out.
Instead the modules' functions are replaced by ones that look which episode is calling.
"""

import contextlib
import contextvars
import functools
import importlib
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# The calling episode's generators, by their class. Each is made when it is first used.
_OWN: contextvars.ContextVar[dict[type, Any] | None] = contextvars.ContextVar("generators", default=None)
_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}


def with_own_generators(base: contextvars.Context) -> contextvars.Context:
    context = base.copy()
    context.run(_OWN.set, {})
    return context


@functools.cache
def keep_apart() -> None:
    """Outside an episode the functions do as before."""
    found = [(random, random.Random, name, name) for name in random.__all__]
    with contextlib.suppress(ImportError):  # Now, as an env may import it only in `reset`.
        legacy = importlib.import_module("numpy.random")
        found += [
            (legacy, legacy.RandomState, name, _NUMPY_ALIASES.get(name, name)) for name in legacy.__all__
        ]
    # The functions are kept alive by their replacements, so no other object has their ids.
    replacements = {
        id(function := getattr(module, name)): _for_the_caller(module, name, function, kind, method)
        for module, kind, name, method in found
        if hasattr(kind, method)
    }
    # This also reaches what `from random import choice` has bound.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            members = vars(module)
            members.update(
                {
                    name: replacements[id(old)]
                    for name, old in members.copy().items()
                    if id(old) in replacements
                }
            )


def _for_the_caller(
    module: ModuleType, name: str, shared: Any, kind: type, method: str
) -> Callable[..., Any]:
    @functools.wraps(shared)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if (own := _OWN.get()) is None:
            return shared(*args, **kwargs)
        return getattr(own.get(kind) or own.setdefault(kind, kind()), method)(*args, **kwargs)

    draw.__module__, draw.__qualname__ = module.__name__, name  # So that it is pickled by its name.
    return draw
