"""The list of checks: ours, and those that users register."""

import importlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from shardgym.checks.report import Finding
from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.checks.job import Job

CheckFunction = Callable[["Job"], Iterable[Finding] | Finding | None]
F = TypeVar("F", bound=CheckFunction)

# In the order of the report. Only the first has checks that run at start-up.
_OUR_PACKS = tuple(
    f"shardgym.checks.{name}"
    for name in (
        "rules.config",
        "rules.gym",
        "rules.data",
        "rules.capacity",
        "rules.host",
        "rules.reach",
        "trainer.env_rules",
        "trainer.silent_faults",
        "trainer.path_rules",
        "trainer.recipe_rules",
    )
)


@dataclass(frozen=True)
class Check:
    name: str
    run: CheckFunction
    applies: Callable[["Job"], object] | None
    at_start: bool
    timeout_seconds: float

    @property
    def rank(self) -> int:
        module = getattr(self.run, "__module__", None)
        return _OUR_PACKS.index(module) if module in _OUR_PACKS else len(_OUR_PACKS)

    @property
    def is_ours(self) -> bool:
        return self.rank < len(_OUR_PACKS)


_lock = threading.Lock()
_checks: dict[tuple[bool, str], Check] = {}


def register_check(
    name: str,
    *,
    applies: Callable[["Job"], object] | None = None,
    at_start: bool = False,
    timeout_seconds: float = 60.0,
) -> Callable[[F], F]:
    """A decorator for a function that takes a `Job` and yields findings. Yielding none is a pass.

    The check is left out where `applies(job)` is false. With `at_start` it also runs at the top of
    `build_sharded_gym_actors`. It replaces a check of the same name, be that one of ours.
    """
    if not isinstance(name, str) or not name.strip():
        raise ShardConfigError('A check needs a name: write @register_check("name").')

    def register(function: F) -> F:
        check = Check(name, function, applies, at_start, timeout_seconds)
        with _lock:
            _checks[check.is_ours, name] = check
        return function

    return register


def unregister_check(name: str) -> None:
    """Forget a check that was registered. One of ours that it had replaced comes back."""
    with _lock:
        _checks.pop((False, name), None)


def registered(*, at_start: bool = False) -> list[Check]:
    for pack in _OUR_PACKS[:1] if at_start else _OUR_PACKS:
        importlib.import_module(pack)
    with _lock:
        by_name = {check.name: check for check in sorted(_checks.values(), key=lambda check: check.rank)}
    return [check for check in by_name.values() if check.at_start or not at_start]
