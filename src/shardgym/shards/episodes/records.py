"""What a holder keeps of each episode, and of each call that lacks its outcome."""

from typing import TYPE_CHECKING, Any

from shardgym.outcome import Failure

if TYPE_CHECKING:
    from shardgym.shards.episodes.connection import Connection


class Held:
    """The caller's thread makes it, and from then on it is the loop's.

    The first of its `asks` is under way if it is `busy`. Once it has an `end`, its calls fail with that, but
    for the next one if there is a `cause` that no call has been told of.
    """

    __slots__ = (
        "asks",
        "busy",
        "cause",
        "closers",
        "connection",
        "end",
        "id",
        "queued_at",
        "replica",
        "route",
        "row",
        "sent_at",
        "shard",
        "timeout",
    )

    def __init__(self, id: int) -> None:
        self.id = id
        self.timeout = 0.0
        self.row: bytes | None = None  # Until it is open.
        self.shard: str | None = None
        self.route: str | None = None
        self.replica: int | None = None
        self.connection: Connection | None = None
        self.asks: list[Ask] = []
        self.closers: list[Ask] | None = (
            None  # Those who wait for its env to be closed, once that is asked for.
        )
        self.busy = False
        self.queued_at = self.sent_at = 0.0
        self.cause: Failure | None = None
        self.end: Failure | None = None


class Ask:
    """`waiter` is a future of either kind. One with the verb `OPEN` only waits until its episode is open.

    That one has the `key` of the next call, which is told if the opening fails.
    """

    __slots__ = ("done", "failure", "held", "key", "payload", "seconds", "verb", "waited", "waiter")

    def __init__(self, held: Held, verb: str, key: int = 0) -> None:
        self.held = held
        self.verb = verb
        self.key = key
        self.payload: bytes | None = None  # The arguments, and then the result.
        self.waiter: Any = None
        self.done = False
        self.failure: Failure | None = None
        self.seconds = self.waited = 0.0
