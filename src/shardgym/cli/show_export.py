"""An output as the files of NeMo Gym's own collector, which `gym eval profile` reads."""

import json
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardgym.backends.nemo_gym.aggregation import SERVER_STAMP
from shardgym.backends.nemo_gym.numbering import ROLLOUT, TASK
from shardgym.cli.output_meta import metrics_path, replacing
from shardgym.cli.output_reader import StoredOutput
from shardgym.cli.records import Record, gym_numbers, plain, reward_in, route_of
from shardgym.cli.run_data import Selection, routed_rows
from shardgym.cli.show_transcript import has_prompt, result_in
from shardgym.cli.summary import Summary
from shardgym.errors import ShardConfigError, bad_file

# Gym's tools find each of these from the name of the first.
ROLLOUTS = "rollouts.jsonl"
INPUTS = "rollouts_materialized_inputs.jsonl"
METRICS = "rollouts_aggregate_metrics.json"


def export_gym(output: StoredOutput, folder: Path, overwrite: bool) -> Iterator[str]:
    """Writes the files, and yields what to tell the user. Raises `ShardGymError`."""
    if next(output.records(), None) is None:
        raise bad_file(output.path, "has no rollout yet. Export it once the run has written some.")
    selection = output.selection
    sources = [output.source(file) for file in selection.files] if selection else []
    _prepare(folder, [output.path, *filter(None, sources)], overwrite)
    known = selection if all(sources) else None
    summary, masked = Summary(selection), 0
    routes: dict[int, str] = {}
    with replacing(folder / INPUTS) as inputs, replacing(folder / ROLLOUTS) as rollouts:
        for _, record in output.records():
            summary.add(record)
            masked += reward_in(record) is None
            rollouts.write(_line(_rollout(record)))
            if known is not None and known.file_of(record["index"]) is not None:
                routes[record["row"]] = route_of(record)
            else:
                inputs.write(_line(_input_from_result(record)))
        if known is not None:
            inputs.writelines(map(_line, _inputs(known, list(filter(None, sources)), routes)))
    if summary.current(output.meta.get("aggregate_metrics")) and metrics_path(output.path).is_file():
        with replacing(folder / METRICS) as copy, metrics_path(output.path).open("rb") as metrics:
            shutil.copyfileobj(metrics, copy)
    else:
        (folder / METRICS).unlink(missing_ok=True)

    yield f"Wrote {summary.rollouts} rollouts to {folder}."
    if masked:
        yield f"{masked} failed or have no reward. They have mask_sample, so Gym counts them apart."
    if known is None:
        yield (
            "The run's data was not found as it was, so the inputs have only the prompts that the results repeat. "
            "`shardgym run --resume` records where the data is now."
        )
    partial = selection is not None and summary.rollouts < selection.rollouts
    if selection is not None and partial:
        yield f"The output is unfinished: {selection.rollouts - summary.rollouts} rollouts are missing."
    words = ["gym", "eval", "profile", "--inputs", str(folder / INPUTS), "--rollouts", str(folder / ROLLOUTS)]
    yield f"Next: {shlex.join(words + ['++allow_partial_rollouts=True'] * partial)}"


def _prepare(folder: Path, read: list[Path], overwrite: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        existing = [folder / name for name in (ROLLOUTS, INPUTS, METRICS) if (folder / name).exists()]
    except OSError as error:
        raise bad_file(
            folder, f"cannot be a folder to export to: {error.strerror}. Choose another."
        ) from None
    for path in existing:
        if any(map(path.samefile, read)):
            raise ShardConfigError(f"The export would replace {path}, which it reads. Choose another folder.")
    if existing and not overwrite:
        raise ShardConfigError(f"{existing[0]} exists. Choose another folder, or pass --overwrite.")


def _identity(record: Record) -> dict[str, Any]:
    return {**gym_numbers(record), "agent_ref": {"name": route_of(record)}}


def _rollout(record: Record) -> dict[str, Any]:
    """A failure gets no reward at all, so that not even a reader who overlooks the mask can take it for 0."""
    if (reward := reward_in(record)) is None:
        failure = (
            {"kind": "no_reward", "message": "The result has no reward."}
            if record["ok"]
            else record["failure"]
        )
        why = {"failure_kind": failure["kind"], "failure_reason": failure.get("message")}
        return {**_identity(record), "mask_sample": True, **why}
    result = dict(record["value"]) if isinstance(record["value"], dict) else {}
    response = result.get("response") or {}
    if not isinstance(response, dict) or not isinstance(response.get("usage") or {}, dict):
        result["own_response"] = result.pop("response")  # A Python environment's, which Gym would trip over.
    return {**result, "reward": reward, **_identity(record)}


def _input_from_result(record: Record) -> dict[str, Any]:
    result, key = result_in(record), "responses_create_params"
    return {**({key: result[key]} if has_prompt(result) else {}), **_identity(record)}


def _inputs(selection: Selection, paths: list[Path], routes: Mapping[int, str]) -> Iterator[dict[str, Any]]:
    """One for each rollout that was asked for, so that Gym sees which are missing."""
    for path, span in zip(paths, selection.spans, strict=True):
        for number, (_, row) in zip(span, routed_rows(path, None, len(span)), strict=False):
            row.pop(SERVER_STAMP, None)
            row.pop("agent_ref", None)
            if number in routes:
                row["agent_ref"] = {"name": routes[number]}
            yield from ({**row, TASK: number, ROLLOUT: repeat} for repeat in range(selection.repeats))


def _line(row: Mapping[str, Any]) -> bytes:
    # Gym's parser refuses NaN, and half of a surrogate pair even if it is escaped.
    return json.dumps(plain(row), ensure_ascii=False).encode(errors="replace") + b"\n"
