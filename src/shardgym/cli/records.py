"""One line of an output: making it, and what a reader may rely on in it. `docs/run.md` describes the format."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardgym.backends.nemo_gym.numbering import ROLLOUT, TASK
from shardgym.outcome import Failure, Outcome, reward_of

Record = dict[str, Any]
_PAGE = 1024


def record_of(index: int, outcome: Outcome, repeats: int = 1, file: int = 0) -> tuple[Record, bytes]:
    """An outcome as a record, and as its line. A value that JSON cannot hold makes it a failure."""
    record: Record = {
        "index": index,
        "ok": outcome.ok,
        "route": outcome.route,
        "shard": outcome.shard,
        "replica": outcome.replica,
        "id": outcome.id,
        "seconds": round(outcome.seconds, 4),
        "file": file,
        "row": index // repeats,
        "repeat": index % repeats,
    }
    failure = outcome.failure
    try:
        body = {"value": outcome.value} if failure is None else {"failure": vars(failure)}
        whole = record | plain(body)
        return whole, json.dumps(whole).encode() + b"\n"
    except Exception as error:
        why = f"The result is not JSON: {error}"
        failure = failure or Failure(
            "error", why, type(error).__name__, shard=outcome.shard, replica=outcome.replica
        )
        record |= {"ok": False, "failure": {**vars(failure), "result": None}}
    return record, json.dumps(record).encode() + b"\n"


def plain(value: Any) -> Any:
    """As strict JSON holds it. Raises `TypeError`."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        # JSON has no NaN, and null would read as "none".
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value))
    for method in ("tolist", "model_dump"):  # NumPy and torch; pydantic.
        if hasattr(value, method):
            return plain(getattr(value, method)())
    raise TypeError(f"it holds a {type(value).__name__}. Return plain data.")


def checked(line: Any) -> Record | None:
    """The record that a parsed line is, with what the first release did not write filled in. None if it is none."""
    if not isinstance(line, dict) or type(line.get("ok")) is not bool:
        return None
    record = {"route": None, "shard": None, "file": 0, "row": line.get("index"), "repeat": 0, **line}
    failure = record.get("failure")
    fits = (
        all(type(record.get(key)) is int and record[key] >= 0 for key in ("index", "file", "row", "repeat"))
        and all(isinstance(record[key], str | None) for key in ("route", "shard"))
        and (
            "value" in record
            if record["ok"]
            else isinstance(failure, dict) and type(failure.get("kind")) is str
        )
    )
    return record if fits else None


def route_of(record: Record) -> str:
    return record["route"] or "none"


def reward_in(record: Record) -> float | None:
    """None for a failure, whatever its result says, and for a value with no finite reward."""
    return reward_of(record["value"]) if record["ok"] else None


def gym_numbers(record: Record) -> dict[str, int]:
    """A result's own are those of its replica, and do not hold across replicas, files or a resume."""
    return {TASK: record["row"], ROLLOUT: record["repeat"]}


class IndexSet:
    """A set of indices at a byte each, for outputs of many millions of lines."""

    def __init__(self) -> None:
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def add(self, index: int) -> None:
        self._pages[index // _PAGE][index % _PAGE] = 1

    def __contains__(self, index: int) -> bool:
        page = self._pages.get(index // _PAGE)
        return page is not None and bool(page[index % _PAGE])
