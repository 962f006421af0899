"""What a caller asks of the shards, checked. Each check raises `ShardConfigError`."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, NamedTuple

from shardgym.backends.base import Verification
from shardgym.config.fields import Section, is_number, shown
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.tables import check_table


class Terms(NamedTuple):
    """A call has `repeats` or a `group_size`, never both."""

    timeout: float | None
    route: str | None
    retries: int
    priority: float
    deadline: float | None
    max_pending: int | None
    group_size: int
    repeats: int

    @classmethod
    def checked(
        cls,
        timeout: Any = None,
        route: Any = None,
        retries: Any = 0,
        priority: Any = 0,
        deadline: Any = None,
        max_pending: Any = None,
        group_size: Any = 1,
        repeats: Any = 1,
    ) -> "Terms":
        given = cls(timeout, route, retries, priority, deadline, max_pending, group_size, repeats)
        if given == _DEFAULTS and type(retries) is type(priority) is type(group_size) is type(repeats) is int:
            return given
        problems: list[ConfigProblem] = []
        read = Section(given._asdict(), "", problems)
        if priority is not None and not is_number(priority):
            read.note("priority", f"must be a number, not {shown(priority)}. A higher one goes first.")
        if deadline is not None and not is_number(deadline):
            read.note(
                "deadline", f"must be a number of seconds, not {shown(deadline)}. Use None for no deadline."
            )
        terms = cls(
            read.number("timeout", None),
            read.text("route", None),
            read.integer("retries", 0, least=0),
            float(priority) if is_number(priority) else 0,
            max(float(deadline), 0.0) if is_number(deadline) else None,
            read.integer("max_pending", None),
            read.integer("group_size", 1),
            read.integer("repeats", 1),
        )
        if terms.max_pending is not None and terms.max_pending < terms.group_size:
            read.note(
                "max_pending", f"must be at least group_size, {terms.group_size}, as a group is read whole."
            )
        if problems:
            raise ShardConfigError(problems)
        return terms


_DEFAULTS = Terms(None, None, 0, 0, None, None, 1, 1)
_COLLECT = "Collect it first: [each async for each in it]."


def check_rows(rows: object, *, allow_async: bool = False) -> None:
    """Refuses what is plainly not a collection of rows."""
    check_table("rows", rows)
    if _are_many(rows):
        return
    if not isinstance(rows, AsyncIterable):
        raise ShardConfigError(
            f"rows must be an iterable of rows, not one {type(rows).__name__}. Put a row in a list."
        )
    if not allow_async:
        raise ShardConfigError(
            f"rows is an async iterable, which only arun_rollouts and arun_groups take. {_COLLECT}"
        )


def verifications(rows: Any, completions: Any) -> list[Verification]:
    check_rows(rows)
    if isinstance(completions, AsyncIterable) and not _are_many(completions):
        raise ShardConfigError(f"completions is an async iterable. {_COLLECT}")
    for name, values in (("rows", rows), ("completions", completions)):
        if isinstance(values, set | frozenset):
            raise ShardConfigError(f"{name} is a set, which has no order to pair them by. Use a list.")
    # A Responses object is a pydantic model, which iterates over its fields.
    if not _are_many(completions) or isinstance(completions, Mapping) or hasattr(completions, "model_dump"):
        raise ShardConfigError(
            f"completions must have one completion for each row, and not be one {type(completions).__name__}. "
            "Put a completion in a list."
        )
    rows, completions = list(rows), list(completions)
    if len(rows) != len(completions):
        raise ShardConfigError(
            f"rows has {len(rows)} entries and completions has {len(completions)}. Give one completion for each "
            "row, and repeat a row that has several."
        )
    return list(map(Verification, rows, completions))


def _are_many(values: object) -> bool:
    return not isinstance(values, (str, bytes, dict)) and (
        isinstance(values, Iterable) or hasattr(values, "__getitem__")
    )
