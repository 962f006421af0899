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

from shardgym.backends.gymnasium.wire import Description, Endpoint, Offer, Order, Raised, packet, spread
from shardgym.errors import ClosedError
from shardgym.outcome import Failure
from shardgym.pickling import dumps
from shardgym.vector.errors import RemoteEnvError, ReplicaLostError
from shardgym.vector.link import Link, exchange

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.05
# A socket closes at once, but the reason comes through Ray. We wait this many pauses for it.
_OBITUARY_PAUSES = 40
# A replica that is still called ready after this many `health_timeout`s of failed dials is cut off from us.
_UNREACHABLE_PATIENCE = 3
_CLOSE_SECONDS = 10.0
_MOST_LISTED = 5


@dataclass(frozen=True)
class Peer:
    """A replica as its owner sees it. `endpoint` is set while it is ready; `detail` says why it went down."""

    generation: int
    endpoint: Endpoint | None
    given_up: bool
    detail: str


class Shard(Protocol):
    """What a vector env needs of the running shard."""

    name: str
    offer: Offer

    def peer(self, replica: int) -> Peer:
        """Raises `ClosedError` once the shards have been shut down."""

    def pause(self, seconds: float) -> None:
        """Wait for the replicas to change."""


class Fleet:
    """For one thread at a time."""

    def __init__(
        self, shard: Shard, *, autoreset_mode: str, wrappers: bytes, timeout: float, restart_timeout: float
    ) -> None:
        self.shard = shard
        self.links = [Link(*own) for own in enumerate(spread(shard.offer.num_envs, shard.offer.replicas))]
        self._autoreset_mode = autoreset_mode
        self._wrappers = wrappers
        self._timeout = timeout
        self._restart_timeout = restart_timeout
        self.let_go = weakref.finalize(self, _drop_all, self.links)

    def encode(self, request: tuple[Any, ...]) -> bytes:
        return packet(dumps(request), self._timeout)

    def ask(self, messages: Mapping[Link, bytes]) -> tuple[dict[Link, Any], dict[Link, Failure]]:
        """One round: the replies, among which may be `Raised`, and the losses. Raises as `open` does."""
        if closed := [link for link in messages if not (link.is_open and link.settled)]:
            self.open(closed)
        return self._round(messages, self._timeout)

    def open(self, links: Sequence[Link]) -> list[Description]:
        """Have these slices served, by a new replica if need be.

        Raises `ReplicaLostError` if that does not happen within `restart_timeout`, or what an env raised.
        """
        deadline = time.monotonic() + self._restart_timeout
        found: dict[Link, Description] = {}
        # A second try, for a replica that was already dying. No third: building the envs may be what kills it.
        for _ in range(2):
            wanted = [link for link in links if link not in found]
            self._connect(wanted, deadline)
            seconds = max(deadline - time.monotonic(), _PAUSE_SECONDS)
            messages = {
                link: packet(dumps(("open", link.session, self._order(link))), seconds) for link in wanted
            }
            replies, losses = self._round(messages, seconds)
            for link, reply in replies.items():
                if not isinstance(reply, Raised):
                    link.mark_open()
                    found[link] = reply
            raise_first(replies.values(), "start-up")
            if not losses:
                return [found[link] for link in links]
            if time.monotonic() >= deadline:
                break
        raise self.lost(losses, "while building the envs", "See the replica's log, or raise restart_timeout.")

    def close(self) -> None:
        """Wait briefly for the envs to be closed. Their replicas close them later in any case."""
        try:
            with contextlib.suppress(ClosedError):
                messages = {
                    link: self.encode(("close",)) for link in self.links if link.is_open and link.settled
                }
                for body in exchange(messages, min(self._timeout, _CLOSE_SECONDS), self._is_current).values():
                    if isinstance(body, memoryview) and isinstance(reply := pickle.loads(body), Raised):
                        logger.warning("An env failed to close: %s", reply.failure)
        finally:
            self.let_go()

    def lost(self, losses: Mapping[Link, Failure], when: str, remedy: str) -> ReplicaLostError:
        links = sorted(losses, key=lambda link: link.replica)
        failures = [replace(losses[link], shard=self.shard.name, replica=link.replica) for link in links]
        lines = [
            f"  {self.shard.name}/{link.replica} (envs {link.indices[0]}-{link.indices[-1]}): {losses[link].message}"
            for link in links[:_MOST_LISTED]
        ]
        head = f"Lost {len(links)} of {len(self.links)} replicas of shard {self.shard.name!r} {when}."
        indices = [index for link in links for index in link.indices]
        return ReplicaLostError("\n".join([head, *lines, remedy]), failures, indices)

    def _order(self, link: Link) -> Order:
        return Order(link.indices, self._autoreset_mode, self._wrappers, link.attributes, link.last)

    def _is_current(self, link: Link) -> bool:
        peer = self.shard.peer(link.replica)
        return peer.endpoint is not None and peer.generation == link.generation

    def _round(
        self, messages: Mapping[Link, bytes], seconds: float
    ) -> tuple[dict[Link, Any], dict[Link, Failure]]:
        results = exchange(messages, seconds, self._is_current)
        losses = {link: result for link, result in results.items() if isinstance(result, Failure)}
        if losses:
            for link in losses:
                link.drop()
            self._explain(losses)
        return {
            link: pickle.loads(body) for link in messages if isinstance(body := results[link], memoryview)
        }, losses

    def _explain(self, losses: dict[Link, Failure]) -> None:
        crashed = [link for link, failure in losses.items() if failure.kind == "crashed"]
        for _ in range(_OBITUARY_PAUSES):
            if not any(map(self._is_current, crashed)):
                break
            self.shard.pause(_PAUSE_SECONDS)
        for link in crashed:
            if not self._is_current(link) and (detail := self.shard.peer(link.replica).detail):
                losses[link] = Failure("crashed", detail)

    def _connect(self, links: Sequence[Link], deadline: float) -> None:
        """Get a trusted connection for each link, waiting for the replicas that restart."""
        waiting = dict.fromkeys(links, "It is not ready.")
        failing_since: dict[Endpoint, float] = {}
        while True:
            dialled = {
                link: at for link in waiting if (at := self._dial(link, waiting, failing_since, deadline))
            }
            greetings = {link: packet(endpoint.key) for link, endpoint in dialled.items()}
            for link, reply in exchange(greetings, deadline - time.monotonic(), self._is_current).items():
                if isinstance(reply, memoryview) and hmac.compare_digest(reply, dialled[link].proof):
                    link.inbox.trusted = True
                    del waiting[link]
                else:
                    link.drop()
                    waiting[link] = reply.message if isinstance(reply, Failure) else "A stranger answered."
                    failing_since.setdefault(dialled[link], time.monotonic())
            if not waiting:
                return
            if time.monotonic() >= deadline:
                raise self.lost(
                    {link: Failure("timeout", why, "TimeoutError") for link, why in waiting.items()},
                    f"and waited restart_timeout ({self._restart_timeout:g} s) in vain",
                    "Raise restart_timeout, or call reset() to wait again.",
                )
            self.shard.pause(_PAUSE_SECONDS)

    def _dial(
        self, link: Link, complaints: dict[Link, str], failing_since: dict[Endpoint, float], deadline: float
    ) -> Endpoint | None:
        peer, now = self.shard.peer(link.replica), time.monotonic()
        if peer.given_up:
            remedy = "Remove the cause or raise max_restarts, and build the shards again."
            raise self.lost({link: Failure("crashed", peer.detail)}, "for good", remedy)
        if peer.endpoint is None:
            complaints[link] = f"It is not ready. {peer.detail}".strip()
            return None
        if (
            now - failing_since.get(peer.endpoint, now)
            > _UNREACHABLE_PATIENCE * self.shard.offer.health_timeout
        ):
            why = (
                f"It is ready, but not at {peer.endpoint.host}, port {peer.endpoint.port}. {complaints[link]}"
            )
            remedy = "Let this node reach the shard's port range (port_range_low to port_range_high)."
            raise self.lost({link: Failure("crashed", why)}, "to the network", remedy)
        if now >= deadline:
            return None
        try:
            link.dial(peer.endpoint, peer.generation)
        except OSError as error:
            complaints[link] = f"Cannot connect: {error}."
            failing_since.setdefault(peer.endpoint, now)
            return None
        return peer.endpoint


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


def _drop_all(links: Sequence[Link]) -> None:
    for link in links:
        link.drop()
