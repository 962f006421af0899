"""A function with verl's signature, as a pool's worker loads and calls it."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardgym.config.fields import did_you_mean
from shardgym.errors import ShardConfigError

MATH = f"{__name__}:score_math"
_SAMPLE_KEYS = ("data_source", "solution_str", "ground_truth", "extra_info")
_FORMS = "Write scorer as package.module:function, or as path/to/file.py:function."


def score_math(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, **of_verl: Any
) -> float:
    from shardgym.rewards.math import score_pair

    return score_pair((solution_str, ground_truth))


class Scorer:
    """An item is a call's keyword arguments. `constants` are those that travel only once."""

    def __init__(self, name: str, constants: Mapping[str, Any]) -> None:
        self._function = _load(name)
        self._constants = constants

    async def _finish(self, result: Any) -> tuple[Any, dict[str, Any] | None]:
        return _parts(await result)

    def __call__(self, item: Mapping[str, Any]) -> Any:
        """The score, and the other keys if it came in a dict."""
        result = self._function(**item, **self._constants)
        return self._finish(result) if inspect.isawaitable(result) else _parts(result)


def _parts(result: Any) -> tuple[Any, dict[str, Any] | None]:
    if not isinstance(result, Mapping):
        return result, None
    if "score" not in result:
        raise ValueError(f"The scorer's dict has no `score`, only {list(result)!r:.200}.")
    return result["score"], {key: value for key, value in result.items() if key != "score"}


def warm_up(name: str, keys: Sequence[str], own_keys: Sequence[str]) -> None:
    """Load the scorer before the workers are forked, and see that it takes the further `keys`."""
    function = _load(name)
    try:
        inspect.signature(function).bind(**dict.fromkeys([*_SAMPLE_KEYS, *keys]))
    except TypeError as error:
        hint = "".join(did_you_mean(key, own_keys) for key in keys if repr(key) in str(error))
        raise ShardConfigError(
            f"The scorer {name} cannot be called with {', '.join([*_SAMPLE_KEYS, *keys])}: {error}.{hint} "
            "Correct reward_kwargs, or the scorer's signature."
        ) from None
    if importlib.util.find_spec(
        "numpy"
    ):  # verl's samples hold its types, and an item's limit covers imports.
        importlib.import_module("numpy")
    if name == MATH:
        if importlib.util.find_spec("math_verify") is None:
            raise ShardConfigError("The math scorer needs math-verify. Run: pip install 'shardgym[math]'")
        from shardgym.rewards.math import warmup

        warmup()


def check_name(name: object) -> str:
    """Raises `ShardConfigError`."""
    if not isinstance(name, str) or not name.removeprefix("pkg://").removeprefix("file://"):
        raise ShardConfigError(f"scorer must name a function, not {name!r:.60}. {_FORMS}")
    return name


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    source, _, attribute = name.removeprefix("pkg://").removeprefix("file://").partition(":")
    attribute = attribute or "compute_score"
    module = _from_file(source) if source.endswith(".py") else _from_package(source.replace("/", "."))
    if not callable(function := getattr(module, attribute, None)):
        hint = did_you_mean(attribute, dir(module))
        raise ShardConfigError(f"scorer: {source} has no function {attribute!r}.{hint} {_FORMS}")
    return function  # type: ignore[no-any-return]


def _from_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ShardConfigError(
            f"scorer: there is no module {name!r} on this node. Install it, or put it on PYTHONPATH. {_FORMS}"
        ) from None


def _from_file(path: str) -> Any:
    if not os.path.isfile(path := os.path.abspath(path)):
        raise ShardConfigError(
            f"scorer: there is no file {path} on this node. Give a path that every node sees."
        )
    spec: Any = importlib.util.spec_from_file_location("shardgym_verl_scorer", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # For the files beside it.
    spec.loader.exec_module(module)
    return module
