"""How a row travels in a verl data set."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from shardgym.config.fields import shown
from shardgym.integrations.prompts import NO_PROMPT, prompt_of, text_of
from shardgym.integrations.rows import Rows, Sample, samples_of
from shardgym.outcome import Failure
from shardgym.row_values import VERL_ROW

ROW_KEY = VERL_ROW
_REMEDY = f"Put json.dumps(row) into extra_info.{ROW_KEY}, as shardgym.integrations.verl.records does."


def records(rows: Rows, *, data_source: str = "shardgym", agent_name: str | None = None) -> list[Sample]:
    """A record of a verl data set for each row, ready for parquet. `agent_name` chooses verl's agent loop.

    `rows` may be a file's path. The prompt is the row's NeMo Gym input, or else its own `prompt`.
    Raises `ShardConfigError` for a row that is not JSON, or whose prompt is missing or more than text.
    """
    indices = itertools.count()

    def record(row: dict[str, Any], text: str) -> Sample:
        return {
            "data_source": data_source,
            "prompt": _messages_of(row),
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": next(indices), ROW_KEY: text},
            **({} if agent_name is None else {"agent_name": agent_name}),
        }

    return samples_of(rows, record)


def _messages_of(row: Mapping[str, Any]) -> list[dict[str, str]]:
    """Only roles and texts, which parquet leaves as they are."""
    if (prompt := prompt_of(row)) in (NO_PROMPT, ""):
        raise ValueError(
            "it has no prompt. Give it `responses_create_params` with an `input`, or a `prompt`."
        )
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if any(message.get("tool_calls") for message in prompt):
        raise ValueError("its prompt has a tool call, and only messages of text are supported.")
    return [{"role": message["role"], "content": text_of(message.get("content"))} for message in prompt]


def row_in(extra_info: Any) -> dict[str, Any]:
    """The row of a sample. Raises `ValueError`."""
    given = extra_info.get(ROW_KEY) if isinstance(extra_info, Mapping) else None
    if given is None:
        raise ValueError(f"The sample has no row. {_REMEDY}")
    if isinstance(given, Mapping):
        if _has_none(given):
            raise ValueError(
                f"The row holds None, which parquet puts in for the keys of other rows. {_REMEDY}"
            )
        return dict(given)
    try:
        row = json.loads(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The row is not JSON ({error}). {_REMEDY}") from None
    if not isinstance(row, dict):
        raise ValueError(f"The row is {shown(row)}, and no mapping. {_REMEDY}")
    return row


def row_or_failure(extra_info: Any) -> dict[str, Any] | Failure:
    try:
        return row_in(extra_info)
    except ValueError as error:
        return Failure("unroutable", str(error), "InvalidRow")


def _has_none(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_none, value.values()))
    return any(map(_has_none, value)) if isinstance(value, list | tuple) else value is None
