"""The one answer that each row or item gets."""

import math
import os
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, get_args

from typing_extensions import TypeVar

from shardgym.disks import full_disk_hint
from shardgym.errors import OutcomeError

FailureKind = Literal["timeout", "error", "crashed", "memory", "unroutable", "masked", "cancelled"]
FAILURE_KINDS: tuple[FailureKind, ...] = get_args(FailureKind)
# The `type_name` of a failure that says only that an environment does not offer what was asked of it.
NOT_SUPPORTED = "NotSupported"

# Of each text in a failure. An exception may quote a whole row, or a server's whole answer.
_MOST_TEXT_CHARACTERS = 2**16
_WORD = re.compile(r"\S{0,4096}")

T = TypeVar("T", default=Any)


def new_key() -> int:
    """The key of a call's first row. Its others count on from there, so that a row costs one addition.

    It is drawn by the kernel, as users seed `random`, and forks share its state. It fits a word, and is never 0.
    """
    return (int.from_bytes(os.urandom(8)) >> 2) + 1


def id_of(key: int) -> str:
    """All have one length, so a search for one never finds another."""
    return f"{key:016x}"


@dataclass(frozen=True)
class Failure:
    """Why there is no value. `result` holds the environment's own result, where it gave one.

    `id` is that of its outcome.
    """

    kind: FailureKind
    message: str
    type_name: str | None = None
    traceback: str | None = field(default=None, repr=False)
    http_status: int | None = None
    shard: str | None = None
    replica: int | None = None
    result: Any = field(default=None, repr=False)
    id: str | None = field(default=None, compare=False)

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failure":
        """Describe an exception as plain data, which crosses processes whatever the exception holds."""
        message = text_of(error) or type(error).__name__
        if isinstance(error, OSError) and (hint := full_disk_hint(message)):
            message += f".{hint}"
        return cls(
            kind="memory" if isinstance(error, MemoryError) else "error",
            message=message,
            type_name=type(error).__name__,
            traceback=text_of("".join(map(text_of, traceback.format_exception(error)))),
            http_status=_http_status(error),
        )

    def __str__(self) -> str:
        where = f" on {self.shard}/{self.replica}" if self.replica is not None else ""
        named = f"{self.type_name}: " if self.type_name not in (None, self.message) else ""
        tag = f" [{self.id}]" if self.id else ""
        return f"{self.kind}{where}: {named}{self.message}{tag}"


def text_of(value: object) -> str:
    """A plain `str`, whatever the value's own `__str__` returns or raises. A long one loses its middle."""
    try:
        text = str.__str__(str(value))
    except Exception:
        return ""
    if len(text) <= _MOST_TEXT_CHARACTERS:
        return text
    # Between words, as half a secret would not be found when the text is redacted.
    kept = _MOST_TEXT_CHARACTERS // 4
    head, tail = _WORD.sub("", text[kept::-1], 1)[::-1], _WORD.sub("", text[-kept:], 1)
    return f"{head} [{len(text) - len(head) - len(tail):,} characters left out] {tail}"


def plain_failure(failure: object) -> Failure:
    """A failure that users' code has made, with plain data in each field, and without its `result`."""
    if not isinstance(failure, Failure):
        return Failure("error", text_of(failure))
    kind, status = text_of(failure.kind), failure.http_status
    return Failure(
        kind=next((known for known in FAILURE_KINDS if known == kind), "error"),
        message=text_of(failure.message),
        type_name=None if failure.type_name is None else text_of(failure.type_name),
        traceback=None if failure.traceback is None else text_of(failure.traceback),
        http_status=int(status) if isinstance(status, int) else None,
    )


def is_reward(value: Any) -> bool:
    """Whether this is one finite number, of whatever numeric type."""
    try:
        # `isfinite` refuses text, which `float` would read.
        return getattr(value, "ndim", 0) == 0 and math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def reward_of(result: Any) -> float | None:
    """A result's `reward`, or the result if that is a number. None if it has no finite number there."""
    reward: Any = result.get("reward") if isinstance(result, Mapping) else getattr(result, "reward", result)
    return float(reward) if is_reward(reward) else None


def reward_mask(result: Any) -> Failure | None:
    """The `masked` failure for a mapping whose `reward` is None, NaN or infinite, of whatever numeric type."""
    # The commonest results are told by their type, as asking `Mapping` is slow.
    kind = type(result)
    if kind is float or kind is int or (kind is not dict and not isinstance(result, Mapping)):
        return None
    reward = result.get("reward", 0.0)
    try:
        if reward is not None and (getattr(reward, "ndim", 0) != 0 or math.isfinite(reward)):
            return None
    except (TypeError, ValueError, OverflowError):  # No number, and so not ours to judge.
        return None
    return Failure("masked", f"The reward is {reward}, which no loss can use.", "InvalidReward")


def _http_status(error: BaseException) -> int | None:
    # Between them these cover aiohttp, httpx, requests, openai, Starlette and urllib.
    for holder in (error, _attribute(error, "response")):
        for name in ("http_status", "status", "status_code"):
            status = _attribute(holder, name)
            if isinstance(status, int) and 100 <= status <= 599:
                return int(status)
    return None


def _attribute(holder: object, name: str) -> object:
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


class Outcome(Generic[T]):
    """A value or a failure, for the input at position `index`.

    `shard`, `replica` and `route` say where a row went, `queued_seconds` how long it waited for its start,
    `seconds` how long it ran there, and `attempts` how often it was started. `row` is the caller's own object
    in what `verify` returns, and else None.
    """

    __slots__ = (
        "_key",
        "_value",
        "attempts",
        "failure",
        "index",
        "queued_seconds",
        "replica",
        "route",
        "row",
        "seconds",
        "shard",
    )

    def __init__(
        self,
        index: int,
        value: T | None = None,
        failure: Failure | None = None,
        shard: str | None = None,
        replica: int | None = None,
        route: str | None = None,
        seconds: float = 0.0,
        attempts: int = 1,
        queued_seconds: float = 0.0,
        _key: int = 0,
    ) -> None:
        self._key = _key
        self.index = index
        self._value = value
        self.failure = failure
        self.shard = shard
        self.replica = replica
        self.route = route
        self.seconds = seconds
        self.attempts = attempts
        self.queued_seconds = queued_seconds
        self.row: Any = None

    @property
    def id(self) -> str | None:
        """What the logs call this row. No other has it, and a retry keeps it. None if shardgym did not make this."""
        key = getattr(self, "_key", 0)  # The pickle of an earlier release has none.
        return id_of(key) if key else None

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def value(self) -> T:
        """The result. Raises `OutcomeError` for a failure, so that none is ever read as a reward."""
        if self.failure is not None:
            raise OutcomeError(f"Outcome {self.index} has no value ({self.failure}). Check `.ok` first.")
        return self._value  # type: ignore[return-value]

    def __repr__(self) -> str:
        body = f"value={self._value!r:.200}" if self.failure is None else f"failure={self.failure!r}"
        return f"Outcome(index={self.index}, ok={self.ok}, {body})"
