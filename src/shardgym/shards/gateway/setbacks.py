"""What a model server's answer means, and whether a request goes on trying. Nothing here waits."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

CONNECT_SECONDS = 5.0
_FIRST_BACKOFF_SECONDS = 0.05
_MOST_BACKOFF_SECONDS = 1.0
# An attempt that lasted this long was being served, so its time is no part of an outage.
SERVED_SECONDS = 1.0
# One request may be what kills or stalls its server.
_MOST_LOST_GENERATIONS = 4
_MOST_RETRY_AFTER_SECONDS = 600.0
# As in NeMo Gym's client, these get three tries.
_FLAKY_STATUSES = (404, 408, 500)
_FLAKY_REPEATS = 2
_FLAKY_SECONDS = 0.5
_DOWN_STATUSES = (502, 503, 504, 520)
# vLLM's spelling and SGLang's. Generated text cannot match, as JSON escapes its quotes.
_ABORTED = re.compile(rb'"finish_reason"\s*:\s*(\{\s*"type"\s*:\s*)?"abort"')
_CANCELLED_RESPONSE = re.compile(rb'"status"\s*:\s*"cancelled"')
_SPENT_KEY = re.compile(rb"insufficient_quota|budget_exceeded")
_FULL_CONTEXT = re.compile(rb"context[ _](length|window|size)|max_(completion_)?tokens|model length")


@dataclass(frozen=True)
class Setback:
    """An attempt that may be made again. `cause` is the server's text, or the name of the connection's error."""

    kind: Literal["unreachable", "down", "throttled", "aborted", "flaky"]
    url: str
    cause: str
    status: int | None = None
    retry_after: float | None = None

    def describe(self, model: str) -> str:
        if self.kind == "aborted":
            return f"{model} aborts its requests at {self.url}"
        if self.status is None:
            return f"{model} cannot reach {self.url} ({self.cause})"
        return f"{model} gets HTTP {self.status} from {self.url} ({self.cause})"


def is_aborted(path: str, body: bytes) -> bool:
    if path.endswith("/responses"):
        return b'"cancelled"' in body and bool(_CANCELLED_RESPONSE.search(body))
    return b'"abort"' in body and bool(_ABORTED.search(body))


def is_full_context(status: int, body: bytes) -> bool:
    return status == 400 and bool(_FULL_CONTEXT.search(body))


def setback_of(url: str, path: str, status: int, headers: Mapping[str, str], body: bytes) -> Setback | None:
    """None for an answer that stands, good or bad."""
    if status < 400:
        return Setback("aborted", url, "the request was aborted") if is_aborted(path, body) else None
    text, retry_after = body.decode(errors="replace"), _seconds(headers.get("Retry-After"))
    if status == 429 and not _SPENT_KEY.search(body):
        return Setback("throttled", url, text, status, retry_after)
    if status in _DOWN_STATUSES:
        return Setback("down", url, text, status, retry_after)
    return Setback("flaky", url, text, status) if status in _FLAKY_STATUSES else None


def _seconds(retry_after: str | None) -> float | None:
    """The header gives seconds or a date."""
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, float(retry_after))  # type: ignore[arg-type]
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())  # type: ignore[arg-type]
    return None


class Patience:
    """One request's allowance for setbacks: `seconds` of outage, and a few of each other kind."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._lost = 0.0
        self._spent = 0.0
        self._throttled = 0.0
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._flaky = 0
        self._lost_generations = 0

    def after(self, setback: Setback, took_seconds: float, has_other_url: bool) -> float | None:
        """The wait before the next attempt, or None to give up."""
        if setback.kind == "flaky":
            self._flaky += 1
            return None if self._flaky > _FLAKY_REPEATS else 0 if has_other_url else _FLAKY_SECONDS
        if took_seconds > SERVED_SECONDS and setback.kind not in ("unreachable", "throttled"):
            self._lost, self._backoff = 0.0, _FIRST_BACKOFF_SECONDS
            # Each weight update may abort a long generation, however many there are.
            if setback.kind != "aborted":
                self._lost_generations += 1
                self._spent += took_seconds
                if self._lost_generations > _MOST_LOST_GENERATIONS and self._spent >= self.seconds:
                    return None
        else:
            self._lost += took_seconds
        if has_other_url:
            return 0
        if setback.kind == "throttled" and setback.retry_after:
            self._throttled += setback.retry_after
            return setback.retry_after if self._throttled <= _MOST_RETRY_AFTER_SECONDS else None
        if self._lost >= self.seconds:
            return None
        wait = min(max(self._backoff, setback.retry_after or 0), self.seconds - self._lost)
        self._lost += wait
        self._backoff = min(2 * self._backoff, _MOST_BACKOFF_SECONDS)
        return wait
