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
        _replace_generator(legacy)
        found += [
            (legacy, legacy.RandomState, name, _NUMPY_ALIASES.get(name, name)) for name in legacy.__all__
        ]
    # The functions are kept alive by their replacements, so no other object has their ids.
    replacements = {
        id(function := getattr(module, name)): _Draw(module, name, function, kind, method)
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


def _own(kind: type) -> Any:
    """None outside an episode."""
    own = _OWN.get()
    return None if own is None else own.get(kind) or own.setdefault(kind, kind())


class _Draw:
    """No function, which would take `self` where a class has it as an attribute."""

    def __init__(self, module: ModuleType, name: str, shared: Any, kind: type, method: str) -> None:
        functools.update_wrapper(self, shared)
        self.__module__ = module.__name__
        self._name, self._shared, self._kind, self._method = name, shared, kind, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = _own(self._kind)
        return (self._shared if own is None else getattr(own, self._method))(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _replace_generator(legacy: Any) -> None:
    """SciPy and scikit-learn draw from the generator itself."""
    kind, shared = legacy.RandomState, legacy.mtrand._rand

    def of_the_callers(_: object, name: str) -> Any:
        return getattr(_own(kind) or shared, name)

    stand_in = legacy.mtrand._rand = type(kind.__name__, (kind,), {"__getattribute__": of_the_callers})()
    if (stats := sys.modules.get("scipy.stats")) is not None:
        for distribution in list(vars(stats).values()):
            if getattr(distribution, "_random_state", None) is shared:
                distribution._random_state = stand_in
