"""A vector env's replicas: reaching them, asking them, and saying what became of those that do not answer."""

import contextlib
import hmac
import logging
import pickle
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

from shardgym.backends.gymnasium.wire import Description, Offer, Order, Raised, spread
from shardgym.backends.wire import Endpoint, packet
from shardgym.errors import ClosedError
from shardgym.outcome import Failure
from shardgym.shipping import dumps
from shardgym.vector.connection import Connection, exchange
from shardgym.vector.errors import RemoteEnvError, ReplicaLostError

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.05
# A socket closes at once, but the reason comes through Ray. We wait this many pauses for it.
_OBITUARY_PAUSES = 40
# A replica that is still called ready after this many `health_timeout`s of failed dials is cut off from us.
_UNREACHABLE_PATIENCE = 3
_CLOSE_SECONDS = 10.0
_MOST_LISTED = 5


@dataclass(frozen=True)
class ReplicaView:
    """A replica as its owner sees it. `endpoint` is set while it is ready; `detail` says why it went down."""

    generation: int
    endpoint: Endpoint | None
    given_up: bool
    detail: str


class Shard(Protocol):
    """What a vector env needs of the running shard."""

    name: str
    offer: Offer

    def replicas(self) -> list[int]:
        """Those that a new vector env spreads over, which are no more than its envs."""

    def replica(self, replica: int) -> ReplicaView:
        """Raises `ClosedError` once the shards have been shut down."""

    def open_port(self, replica: int) -> bool:
        """Have the replica serve other hosts than its own. False if it has not done so within a short wait."""

    def pause(self, seconds: float) -> None:
        """Wait for the replicas to change."""


class Fleet:
    """For one thread at a time."""

    def __init__(
        self, shard: Shard, *, autoreset_mode: str, wrappers: bytes, timeout: float, restart_timeout: float
    ) -> None:
        self.shard = shard
        replicas = shard.replicas()
        self.connections = list(map(Connection, replicas, spread(shard.offer.num_envs, len(replicas))))
        self._autoreset_mode = autoreset_mode
        self._wrappers = wrappers
        self._timeout = timeout
        self._restart_timeout = restart_timeout
        self.let_go = weakref.finalize(self, _drop_all, self.connections)

    def encode(self, request: tuple[Any, ...]) -> bytes:
        return packet(dumps(request), self._timeout)

    def ask(
        self, messages: Mapping[Connection, bytes]
    ) -> tuple[dict[Connection, Any], dict[Connection, Failure]]:
        """One round: the replies, among which may be `Raised`, and the losses. Raises as `open` does."""
        if closed := [
            connection for connection in messages if not (connection.is_open and connection.settled)
        ]:
            self.open(closed)
        return self._round(messages, self._timeout)

    def open(self, connections: Sequence[Connection]) -> list[Description]:
        """Have these slices served, by a new replica if need be.

        Raises `ReplicaLostError` if that does not happen within `restart_timeout`, or what an env raised.
        """
        deadline = time.monotonic() + self._restart_timeout
        found: dict[Connection, Description] = {}
        # A second try, for a replica that was already dying. No third: building the envs may be what kills it.
        for _ in range(2):
            wanted = [connection for connection in connections if connection not in found]
            self._connect(wanted, deadline)
            seconds = max(deadline - time.monotonic(), _PAUSE_SECONDS)
            messages = {
                connection: packet(dumps(("open", connection.session, self._order(connection))), seconds)
                for connection in wanted
            }
            replies, losses = self._round(messages, seconds)
            for connection, reply in replies.items():
                if not isinstance(reply, Raised):
                    connection.mark_open()
                    found[connection] = reply
            raise_first(replies.values(), "start-up")
            if not losses:
                return [found[connection] for connection in connections]
            if time.monotonic() >= deadline:
                break
        raise self.lost(losses, "while building the envs", "See the replica's log, or raise restart_timeout.")

    def close(self) -> None:
        """Wait briefly for the envs to be closed. Their replicas close them later in any case."""
        try:
            with contextlib.suppress(ClosedError):
                messages = {
                    connection: self.encode(("close",))
                    for connection in self.connections
                    if connection.is_open and connection.settled
                }
                for body in exchange(messages, min(self._timeout, _CLOSE_SECONDS), self._is_current).values():
                    if isinstance(body, memoryview) and isinstance(reply := pickle.loads(body), Raised):
                        logger.warning("An env failed to close: %s", reply.failure)
        finally:
            self.let_go()

    def lost(self, losses: Mapping[Connection, Failure], when: str, remedy: str) -> ReplicaLostError:
        connections = sorted(losses, key=lambda connection: connection.replica)
        failures = [
            replace(losses[connection], shard=self.shard.name, replica=connection.replica)
            for connection in connections
        ]
        lines = [
            f"  {self.shard.name}/{one.replica} (envs {one.indices[0]}-{one.indices[-1]}): {losses[one].message}"
            for one in connections[:_MOST_LISTED]
        ]
        head = f"Lost {len(connections)} of {len(self.connections)} replicas of shard {self.shard.name!r} {when}."
        indices = [index for connection in connections for index in connection.indices]
        return ReplicaLostError("\n".join([head, *lines, remedy]), failures, indices)

    def _order(self, connection: Connection) -> Order:
        return Order(
            connection.indices, self._autoreset_mode, self._wrappers, connection.attributes, connection.last
        )

    def _is_current(self, connection: Connection) -> bool:
        view = self.shard.replica(connection.replica)
        return view.endpoint is not None and view.generation == connection.generation

    def _round(
        self, messages: Mapping[Connection, bytes], seconds: float
    ) -> tuple[dict[Connection, Any], dict[Connection, Failure]]:
        results = exchange(messages, seconds, self._is_current)
        losses = {connection: result for connection, result in results.items() if isinstance(result, Failure)}
        if losses:
            for connection in losses:
                connection.drop()
            self._explain(losses)
        return {
            connection: pickle.loads(body)
            for connection in messages
            if isinstance(body := results[connection], memoryview)
        }, losses

    def _explain(self, losses: dict[Connection, Failure]) -> None:
        crashed = [connection for connection, failure in losses.items() if failure.kind == "crashed"]
        for _ in range(_OBITUARY_PAUSES):
            if not any(map(self._is_current, crashed)):
                break
            self.shard.pause(_PAUSE_SECONDS)
        for connection in crashed:
            if not self._is_current(connection) and (detail := self.shard.replica(connection.replica).detail):
                losses[connection] = Failure("crashed", detail)

    def _connect(self, connections: Sequence[Connection], deadline: float) -> None:
        """Dial and greet each replica, waiting for the replicas that restart."""
        waiting = dict.fromkeys(connections, "It is not ready.")
        failing_since: dict[Endpoint, float] = {}
        while True:
            dialled = {
                connection: at
                for connection in waiting
                if (at := self._dial(connection, waiting, failing_since, deadline))
            }
            greetings = {connection: packet(endpoint.key) for connection, endpoint in dialled.items()}
            for connection, reply in exchange(
                greetings, deadline - time.monotonic(), self._is_current
            ).items():
                if isinstance(reply, memoryview) and hmac.compare_digest(reply, dialled[connection].proof):
                    connection.inbox.trusted = True
                    del waiting[connection]
                else:
                    connection.drop()
                    waiting[connection] = (
                        reply.message if isinstance(reply, Failure) else "A stranger answered."
                    )
                    failing_since.setdefault(dialled[connection], time.monotonic())
            if not waiting:
                return
            if time.monotonic() >= deadline:
                raise self.lost(
                    {
                        connection: Failure("timeout", why, "TimeoutError")
                        for connection, why in waiting.items()
                    },
                    f"and waited restart_timeout ({self._restart_timeout:g} s) in vain",
                    "Raise restart_timeout, or call reset() to wait again.",
                )
            self.shard.pause(_PAUSE_SECONDS)

    def _dial(
        self,
        connection: Connection,
        complaints: dict[Connection, str],
        failing_since: dict[Endpoint, float],
        deadline: float,
    ) -> Endpoint | None:
        view, now = self.shard.replica(connection.replica), time.monotonic()
        if view.given_up:
            remedy = "Remove the cause or raise max_restarts, call gym.restart, and open a new vector env."
            raise self.lost({connection: Failure("crashed", view.detail)}, "for good", remedy)
        if view.endpoint is None:
            complaints[connection] = f"It is not ready. {view.detail}".strip()
            return None
        if (
            now - failing_since.get(view.endpoint, now)
            > _UNREACHABLE_PATIENCE * self.shard.offer.health_timeout
        ):
            why = f"It is ready, but not at {view.endpoint.host}, port {view.endpoint.port}. {complaints[connection]}"
            remedy = "Let this node reach the shard's port range (port_range_low to port_range_high)."
            raise self.lost({connection: Failure("crashed", why)}, "to the network", remedy)
        if now >= deadline:
            return None
        if (nearby := view.endpoint.nearby()) is None and not self.shard.open_port(connection.replica):
            complaints[connection] = "Its worker is busy, or its actor does not answer."
            return None
        try:
            connection.dial(nearby or view.endpoint, view.generation)
        except OSError as error:
            complaints[connection] = f"Cannot connect: {error}."
            failing_since.setdefault(view.endpoint, now)
            return None
        return view.endpoint


def raise_first(replies: Iterable[Any], during: str) -> None:
    """Raise what the first of the envs that failed raised."""
    for reply in replies:
        if type(reply) is Raised:
            _raise(reply, during)


def _raise(raised: Raised, during: str) -> NoReturn:
    failure = raised.failure
    who = "The envs" if raised.env_index is None else f"Env {raised.env_index}"
    remote = RemoteEnvError(
        f"{who} on {failure.shard}/{failure.replica} raised {failure.type_name} during {during}: "
        f"{failure.message}\n{failure.traceback}".rstrip(),
        failure,
        raised.env_index,
    )
    try:
        own = raised.pickled and pickle.loads(raised.pickled)
    except Exception:
        own = None
    if isinstance(own, Exception):
        raise own from remote
    raise remote


def _drop_all(connections: Sequence[Connection]) -> None:
    for connection in connections:
        connection.drop()
