"""The files beside an output: what was asked of the run, and NeMo Gym's aggregate metrics."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from shardgym.cli.run_data import DataFile, RunData, Selection
from shardgym.errors import ShardConfigError, ShardGymError

FORMAT_VERSION = 1


def meta_path(output: Path) -> Path:
    return _beside(output, "meta.json")


def metrics_path(output: Path) -> Path:
    return _beside(output, "metrics.json")


def _beside(output: Path, ending: str) -> Path:
    if output.suffix != ".gz":
        return Path(f"{output}.{ending}")
    # An output is never written as gzip, but may have been packed since.
    with contextlib.suppress(OSError):
        if Path(f"{(aside := _aside(output))}.meta.json").exists():
            return Path(f"{aside}.{ending}")
    return output.with_suffix(f".{ending}")


def _aside(packed: Path) -> str:
    """Named by its last bytes, as a later output may be packed to the same name."""
    with packed.open("rb") as file:
        file.seek(max(packed.stat().st_size - 2**16, 0))
        return f"{packed}.{hashlib.sha256(file.read()).hexdigest()[:8]}"


def set_aside_for_packed(output: Path) -> None:
    """Before a new run to `output`: the files beside it may be those of an earlier one that was gzipped."""
    packed = Path(f"{output}.gz")
    if os.path.isfile(packed) and meta_path(packed) == meta_path(output):
        for ending in ("metrics.json", "meta.json"):
            try:
                with contextlib.suppress(FileNotFoundError):
                    _beside(output, ending).replace(f"{_aside(packed)}.{ending}")
            except OSError as error:
                raise ShardGymError(
                    f"Cannot set aside the meta file of {packed}: {error.strerror}. Choose another output."
                ) from None


def meta_of(data: RunData) -> dict[str, Any]:
    selection = data.selection
    routes = {file.route for file in selection.files}
    return {
        "format_version": FORMAT_VERSION,
        "input": data.input,
        "group_size": selection.group_size,
        "route": routes.pop() if len(routes) == 1 else None,
        "repeats": selection.repeats,
        "limit": selection.limit,
        "files": [dataclasses.asdict(file) for file in selection.files],
    }


def read_meta(output: Path) -> tuple[dict[str, Any], Selection] | None:
    """None if it is missing or broken. Raises `ShardConfigError` for a later format."""
    try:
        meta = dict(json.loads(meta_path(output).read_bytes()))
        version = meta["format_version"]
        selection = _selection(meta) if version == FORMAT_VERSION else None
    except (OSError, ValueError, TypeError, LookupError, RecursionError):
        return None
    if selection is None:
        raise ShardConfigError(f"{output} has format version {version!r:.20}. Upgrade shardgym.")
    return meta, selection


def _selection(meta: Mapping[str, Any]) -> Selection:
    listed = meta.get("files") or [{"path": None, "route": meta["route"], **meta["input"]}]
    files = tuple(DataFile(each["path"], each["route"], each["rows"], each["sha256"]) for each in listed)
    found = Selection(files, meta.get("repeats", 1), meta.get("limit"), meta["group_size"])
    counts = [found.repeats, found.group_size, 1 if found.limit is None else found.limit]
    counts += [file.rows for file in files]
    if not all(type(count) is int and 0 < count < 2**62 for count in counts):
        raise ValueError("A count is no whole number.")
    if not all(isinstance(file.path, str | None) for file in files):
        raise ValueError("A path is no text.")
    return found


def why_not_resumed(begun: Selection, now: Selection) -> str | None:
    """What has changed, and what to do. None if `now` goes on with what was `begun`."""
    anew = "Choose another output, or pass --overwrite instead."
    if len(begun.files) != len(now.files):
        names = " ".join(f"--data {file.path or 'FILE'}" for file in begun.files)
        return f"the input has changed, as it was begun with {names}. Use that, or choose another output."
    for position, (old, new) in enumerate(zip(begun.files, now.files, strict=True), 1):
        if (old.rows, old.sha256) != (new.rows, new.sha256):
            if old.path in (None, new.path):
                return f"the input has changed since it was begun: {new.path} has other rows. {anew}"
            return f"the input has changed: --data number {position} was {old.path}, with other rows. {anew}"
        if old.route != new.route:
            return f"{new.path} was begun with {_flag('--route', old.route)}. Use that."
    if begun.repeats != now.repeats:
        return f"it was begun with --repeats {begun.repeats}. Use that."
    if begun.group_size != now.group_size:
        return f"it was begun with --group-size {begun.group_size}. Use that."
    if now.rollouts < begun.rollouts:
        return f"it was begun with {_flag('--limit', begun.limit)}, and a limit can only grow. Use that."
    return None


def _flag(name: str, value: object) -> str:
    return f"no {name}" if value is None else f"{name} {value}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Raises `ShardGymError` if it cannot be written."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ShardGymError(f"Cannot write {path}: {error.strerror}. Fix that, and try again.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
