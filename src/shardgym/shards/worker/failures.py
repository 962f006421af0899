"""What a backend has raised, as plain data. Whatever it holds, its row gets an outcome."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from shardgym.backends.base import RowFailedError, StartCrashError, StartError
from shardgym.outcome import Failure, plain_failure
from shardgym.redaction import redact
from shardgym.shards.worker_messages import Failed
from shardgym.shipping import dumps

_MOST_TRACEBACK_LINES = 24


def row_failure(error: BaseException) -> tuple[Failure, bytes | None]:
    """The failure, and the pickle of the result that it keeps, if there is one and it can be pickled."""
    if not isinstance(error, RowFailedError) or not hasattr(error, "failure"):
        return Failure.from_exception(error), None
    kept = getattr(error.failure, "result", None)
    try:
        return plain_failure(error.failure), None if kept is None else dumps(kept, "result")
    except BaseException:
        return plain_failure(error.failure), None


def redacted(failure: Failure, secrets: Iterable[str]) -> Failure:
    trace = failure.traceback and redact(failure.traceback, secrets)
    return replace(failure, message=redact(failure.message, secrets), traceback=trace)


def start_failure(error: BaseException) -> Failed:
    failure = Failure.from_exception(error)
    if isinstance(error, StartError):
        return Failed("crashed" if isinstance(error, StartCrashError) else "error", failure.message)
    trace = "\n".join(
        f"    {line}" for line in (failure.traceback or "").splitlines()[-_MOST_TRACEBACK_LINES:]
    )
    text = f"{failure.type_name}: {failure.message}\n{trace}"
    return Failed("timeout" if isinstance(error, TimeoutError) else "error", text)


def is_own_cancellation(error: BaseException) -> bool:
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
