"""What the logs learn of the calls of episodes, which pass the actor by."""

from dataclasses import replace

from shardgym.outcome import Failure, id_of
from shardgym.runtime.failure_log import log_failure
from shardgym.shards.worker.failures import redacted
from shardgym.shards.worker.shared_state import CALL_KEYS, MOST_CALL_KEYS


class CallRecords:
    """The keys of the calls that lack an answer are in the shared state, for the actor to log if the worker dies."""

    def __init__(self, shared: memoryview, secrets: tuple[str, ...], failure_log: int | None) -> None:
        self._shared = shared
        self._secrets = secrets
        self._failure_log = failure_log
        self._free = list(range(CALL_KEYS, CALL_KEYS + MOST_CALL_KEYS))
        self._places: dict[int, int] = {}

    def begin(self, key: int) -> None:
        if key and self._free:
            self._places[key] = place = self._free.pop()
            self._shared[place] = key

    def end(self, key: int) -> None:
        if (place := self._places.pop(key, None)) is not None:
            self._shared[place] = 0
            self._free.append(place)

    def leave_to_actor(self) -> None:
        """The generation ends. The actor reads the keys that are left, and clears them."""
        self._free += self._places.values()
        self._places.clear()

    def recorded(self, key: int, failure: Failure, seconds: float) -> Failure:
        """Log the failure, and return it, without secrets. An episode's later failures quote it, with its id."""
        failure = redacted(failure, self._secrets)
        if not key:
            return failure
        if self._failure_log is not None:
            log_failure(self._failure_log, key, failure, seconds)
        return replace(failure, id=id_of(key))
