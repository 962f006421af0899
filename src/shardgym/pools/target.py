"""The user's function or class, as a worker holds it."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardgym.outcome import Failure
from shardgym.shipping import TooLargeError

UNLOADABLE_ITEM = "The item cannot be unpickled in the worker: "
UNPICKLABLE_RESULT = "The result cannot be pickled: "


class Target:
    """A class is built here, once."""

    def __init__(self, target: Any, init_args: Sequence[Any], init_kwargs: Mapping[str, Any]) -> None:
        self._is_class = isinstance(target, type)
        self._object = target(*init_args, **init_kwargs) if self._is_class else target

    def function(self, method: str | None) -> Callable[[Any], Any]:
        """What takes each payload of a `journal.Request`."""
        if method is not None:
            return lambda arguments: getattr(self._object, method)(*arguments[0], **arguments[1])
        return self._object if callable(self._object) else self._run  # type: ignore[no-any-return]

    def _run(self, item: Any) -> Any:
        if not hasattr(self._object, "run"):
            raise TypeError(f"{type(self._object).__name__} needs a __call__(item) or run(item) method.")
        return self._object.run(item)

    def close(self) -> Any:
        """May return a coroutine."""
        return self._object.close() if self._is_class and hasattr(self._object, "close") else None


def pickled_failure(error: BaseException, blame: str = "") -> bytes:
    failure = Failure.from_exception(error)
    if not isinstance(error, TooLargeError):
        failure = dataclasses.replace(failure, message=blame + failure.message)
    return pickle.dumps(failure)
