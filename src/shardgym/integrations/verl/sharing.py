"""One pool, or one set of shards, for all the actors of a Ray job.

verl runs none of our code in its driver. So the first actor to ask starts a named holder, which owns the pool and
gives each actor a copy. The holder ends with that actor, and so with the job. If it ends sooner, the next actor
to notice starts another.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import ray

from shardgym import ClosedError, Failure, Outcome, ShardConfigError, ShardGymError, ShardSetupError
from shardgym.cluster.ray.private import refuse_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The first answer waits for a new process, and perhaps for the job's runtime env on another node.
_START_SILENCE_SECONDS = 600.0
_SILENCE_SECONDS = 60.0
_POLL_SECONDS = 0.1
_MOST_DEATHS = 4


class Holder:
    """The object in the named actor. It runs no code of the user's, and each call returns at once."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._started = _in_thread(start)
        self._facts: dict[str, Any] = {}

    def take(self) -> Any:
        """The pool or the shards, the error that their start ended with, or None until then."""
        if not self._started.done():
            return None
        if (error := self._started.exception()) is None:
            return self._started.result()
        return error if isinstance(error, ShardGymError) else ShardSetupError(f"The start failed: {error!r}")

    def exchange(self, facts: dict[str, Any]) -> dict[str, Any]:
        self._facts |= facts
        return self._facts


@dataclass(frozen=True)
class _Loan:
    holder: Any
    copy: Any


class Shared:
    """This process's use of what `start` makes. Equal `settings` mean the same thing throughout the job."""

    _lock: ClassVar = threading.Lock()
    _by_name: ClassVar[dict[str, "Shared"]] = {}

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self._name = name
        self._start = start
        self._holder: Any = None
        self._loan: Future[_Loan] | None = None

    @classmethod
    def of(cls, settings: object, start: Callable[[], Any]) -> "Shared":
        """Raises `ShardConfigError` outside Ray, and `ClusterError` in a Ray Client."""
        refuse_client()
        if not ray.is_initialized():
            raise ShardConfigError(
                "This process is not connected to Ray, as verl's actors are. "
                "To call the reward function yourself, do so inside shardgym.local_cluster()."
            )
        # Jobs may have one namespace, and on a new cluster their ids begin again.
        context = ray.get_runtime_context()
        name = f"shardgym-verl-{context.get_job_id()}-{digest(settings)}"
        with cls._lock:
            return cls._by_name.setdefault(f"{context.gcs_address}/{name}", cls(name, start))

    async def run(
        self, work: Callable[[Any], Awaitable[Outcome]], may_repeat: Callable[[], bool] = lambda: True
    ) -> Outcome:
        """The outcome of `work(copy)`. Work that was lost with the holder is done once more, on the next one.

        Raises the `ShardGymError` of a start that failed.
        """
        outcome, lost = await self._attempt(work)
        if lost and may_repeat():
            outcome, _ = await self._attempt(work)
        return outcome

    async def exchange(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Tell the job's other actors these, and learn what they have told. With no holder, nothing is learnt."""
        with contextlib.suppress(ray.exceptions.RayActorError, TimeoutError):
            if (holder := self._holder) is not None:
                return dict(await asyncio.wait_for(holder.exchange.remote(facts), _SILENCE_SECONDS))
        return {}

    async def _attempt(self, work: Callable[[Any], Awaitable[Outcome]]) -> tuple[Outcome, bool]:
        with self._lock:
            borrowing = self._loan = self._loan or _in_thread(self._borrow)
        loan = borrowing.result() if borrowing.done() else await asyncio.wrap_future(borrowing)
        try:
            outcome = await work(loan.copy)
        except ClosedError as error:
            outcome = Outcome(0, failure=Failure("cancelled", str(error), "ClosedError"))
        if outcome.failure is None or outcome.failure.kind not in ("cancelled", "crashed"):
            return outcome, False
        if self._loan is borrowing and not await _is_lost(loan):
            return outcome, False
        with self._lock:
            if self._loan is borrowing:
                logger.warning("The actor %s is lost, so what it held is started again.", self._name)
                self._loan = None
        return outcome, True

    def _borrow(self) -> _Loan:
        """The start has deadlines of its own, so only the holder's silence and its deaths need a bound here."""
        dead: set[Any] = set()
        last_heard, problem = time.monotonic(), "it has not answered"
        while (
            len(dead) < _MOST_DEATHS and (left := last_heard + _START_SILENCE_SECONDS - time.monotonic()) > 0
        ):
            try:
                # Ray ends the actor with its maker's handle. That is kept after a failed start too, for the others.
                self._holder = self._holder or self._find_or_start_holder()
                answer = ray.get(self._holder.take.remote(), timeout=left)
            except (ray.exceptions.RayError, ValueError) as error:  # ValueError: the name is changing hands.
                if isinstance(error, ray.exceptions.ActorDiedError):
                    dead.add(self._holder)
                    self._holder = None
                problem = str(error)
            else:
                if isinstance(answer, ShardGymError):
                    raise answer
                if answer is not None:
                    answer.status()  # A copy connects meanwhile, and not at the cost of a sample's timeout.
                    return _Loan(self._holder, answer)
                last_heard = time.monotonic()
            time.sleep(_POLL_SECONDS)
        raise ShardSetupError(
            f"The actor {self._name}, which starts the reward workers, has died {len(dead)} times or been silent "
            f"for {_START_SILENCE_SECONDS:g} s. Check that every node has shardgym and free memory. Last: {problem}"
        )

    def _find_or_start_holder(self) -> Any:
        options = {"name": self._name, "get_if_exists": True, "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
        return ray.remote(Holder).options(**options).remote(self._start)


async def _is_lost(loan: _Loan) -> bool:
    try:
        await asyncio.wait_for(loan.holder.exchange.remote({}), _SILENCE_SECONDS)
    except ray.exceptions.RayActorError:
        return True
    except TimeoutError:
        ray.kill(loan.holder)
        return True
    return all(status.state == "stopped" for status in await asyncio.to_thread(loan.copy.status))


def _in_thread(work: Callable[[], T]) -> "Future[T]":
    """Not in an executor, whose threads would hold up the process's exit. No waiter can cancel it for the others."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardgym-verl-start", daemon=True).start()
    return future


def digest(settings: object) -> str:
    """The same in every process, as all have one config. An object that is not plain data counts by its class."""
    text = json.dumps(settings, default=lambda value: type(value).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
