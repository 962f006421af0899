"""What the models did to each running row, and what that makes of its outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from shardgym.outcome import Failure
from shardgym.shards.gateway.upstream import Url

if TYPE_CHECKING:
    from shardgym.shards.gateway.exchange import Exchange

MOST_TEXT_CHARACTERS = 4000


class RunningRows(Protocol):
    """What the gateway needs of the actor's rows, which it knows by their numbers."""

    def is_running(self, number: int) -> bool: ...

    def begun(self, routes: frozenset[str] | None, up_to: int) -> list[int]: ...

    def last_begun(self) -> int: ...

    def are_being_dropped(self) -> bool: ...

    def fail(self, numbers: list[int], failure: Failure) -> None: ...


@dataclass
class Trace:
    """`waits` has, for each request under way, what tells the outage that holds it up, if one does.

    `refusals` are those that still stand. A turn's falls with any later turn at that model, as the agent has
    then found a way on. A verifier's falls only if the same request passes, as it may score a gap as 0.
    """

    homes: dict[str, Url] = field(default_factory=dict)
    requests: int = 0
    abandoned: tuple[float, str] | None = None  # When its client last gave up on a request, and which.
    refusals: dict[tuple[str, int | None], tuple[Failure, bool]] = field(default_factory=dict)
    waits: dict["Exchange", Callable[[], Failure | None]] = field(default_factory=dict)
    model_seconds: float = 0.0
    given_up: Failure | None = None  # For an episode's call, which only its worker can end.

    def note(self, model: str, body: bytes, judging: bool, refusal: Failure | None) -> None:
        """Take the end of one request."""
        if refusal is not None:
            self.refusals[model, hash(body) if judging else None] = refusal, judging
        elif self.refusals:
            self.refusals.pop((model, hash(body) if judging else None), None)

    def describe(self) -> str:
        """For a timeout: the oldest request under way, or else the time that the others have taken."""
        if self.waits:
            more = len(self.waits) - 1
            return next(iter(self.waits)).describe() + f" It had {more} more under way." * bool(more)
        return f"Its requests to models, {self.requests} in all, had taken {self.model_seconds:.1f} s."

    def review(self, failure: Failure | None, seconds: float) -> tuple[Failure | None, bool]:
        """The row's true failure, and whether its models are the cause."""
        if failure is not None and failure.kind == "timeout":
            outage = next(filter(None, (held_up() for held_up in self.waits.values())), None)
            if outage is not None or not self.refusals:
                return outage or failure, bool(self.waits) or self.model_seconds > seconds / 2
        if not self.refusals:
            return failure, self.abandoned is not None
        refusal, judging = next(iter(self.refusals.values()))
        if judging and refusal.kind == "error" and (failure is None or failure.kind == "masked"):
            return replace(
                refusal, kind="masked", type_name=failure.type_name if failure else "judge_failed"
            ), True
        return refusal, True


def refusal_failure(model: str, status: int, text: str) -> Failure:
    message = f"A request of {model} failed: {text[:MOST_TEXT_CHARACTERS] or f'HTTP {status}, with no text'}"
    return Failure("error", message, "HTTPError", None, status)
