"""The calls of episodes pass the actor by. But only the actor knows whether their models and services were well."""

import asyncio
import functools
from collections.abc import Callable

from shardgym.shards.actor.holds import Holds
from shardgym.shards.actor.service_watch import ServiceWatch
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.gateway.gateway import CLOSING_SECONDS, Gateway
from shardgym.shards.worker.shared_state import OUTAGE, PAUSED, REVIEWED
from shardgym.shards.worker_messages import Review, Reviewed


class CallReviews:
    """Until a request reaches the gateway, or services are watched, the worker does not ask."""

    def __init__(self, worker: Worker, gateway: Gateway, call_later: Callable[..., object]) -> None:
        self._worker = worker
        self._gateway = gateway
        self._call_later = call_later
        self._clock = asyncio.get_running_loop().time
        self._services: ServiceWatch | None = None
        self._outage = (0.0, "")  # When the services were last not known to be well, and the complaints.

    def begin(self, services: ServiceWatch | None = None) -> None:
        self._services = services or self._services
        self._worker.shared[REVIEWED] = 1

    def note_state(self, outage: str, paused: bool) -> None:
        shared = self._worker.shared
        if outage or shared[OUTAGE]:
            self._outage = self._clock(), outage or self._outage[1]
        shared[OUTAGE], shared[PAUSED] = bool(outage), paused

    def take(self, review: Review) -> None:
        seconds = self._clock() - review.began
        answer: Callable[[], None] = functools.partial(self._answer, review, seconds)
        if self._services is not None:
            answer = functools.partial(self._services.vouch, seconds, answer)
        if self._gateway.may_yet_fail_rows():
            self._call_later(CLOSING_SECONDS, answer)
        else:
            answer()

    def _answer(self, review: Review, seconds: float) -> None:
        failure = self._gateway.review_call(review, seconds)
        until, complaints = self._outage
        if self._worker.shared[OUTAGE] or until > review.began:
            failure = Holds.overlap(complaints, "call")
        self._worker.send(Reviewed(review.number, failure))
