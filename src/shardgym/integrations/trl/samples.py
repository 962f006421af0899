"""Rows as a TRL data set, and back."""

import json
from collections.abc import Mapping
from typing import Any

from shardgym.errors import ShardConfigError
from shardgym.integrations.prompts import prompt_of
from shardgym.integrations.rows import Rows, Sample, samples_of
from shardgym.row_values import TRL_ROW

# The whole row. It is a column, and also a key of a prompt's first message, as TRL gives a rollout function the
# prompts alone.
ROW = TRL_ROW
# TRL passes these beside the columns, or reads them itself.
_TRL_NAMES = frozenset(
    {"prompts", "completions", "completion_ids", "environments", "trainer_state", "log_extra", "log_metric"}
    | {"image", "images"}
)
_ARROW_TYPES = {str: "large_string", bool: "bool", int: "int64", float: "float64"}


def dataset(rows: Rows) -> Any:
    """A `datasets.Dataset` with a `prompt` for each row, and a column for each key. `rows` may be a file's path.

    Raises `ShardConfigError` that names the row which cannot be converted.
    """
    import datasets

    samples = samples_of(rows, _sample)
    if len({type(sample["prompt"]) for sample in samples}) > 1:
        raise ShardConfigError(
            "Some prompts are text and some are chat messages. TRL needs one form for all."
        )
    columns, features = {}, {}
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values = [sample.get(key) for sample in samples]
        arrow_type = _arrow_type([value for value in values if value is not None])
        features[key] = datasets.Value(arrow_type) if arrow_type else datasets.Json()
        # A Json column would read the text "4" as a number, unless it is given as JSON.
        columns[key] = values if arrow_type else list(map(json.dumps, values))
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def _sample(row: dict[str, Any], text: str) -> Sample:
    prompt = prompt_of(row)
    if not isinstance(prompt, str):
        prompt = [{**prompt[0], ROW: text}, *prompt[1:]]
    return {key: row[key] for key in row if key not in _TRL_NAMES} | {"prompt": prompt, ROW: text}


def _arrow_type(values: list[Any]) -> str | None:
    """For values that Arrow gives back as they are."""
    kinds = set(map(type, values))
    if kinds == {int} and max(map(abs, values)) >= 2**63:
        return None
    return _ARROW_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def row_of(sample: Mapping[str, Any]) -> Any:
    """The row that a sample was made from. A sample of any other data set is its own row."""
    return json.loads(sample[ROW]) if ROW in sample else dict(sample)


def row_in(prompt: Any) -> Any:
    """Raises `ShardConfigError` for a prompt that does not carry its row."""
    for message in () if isinstance(prompt, str) else prompt:
        if message.get(ROW):
            return json.loads(message[ROW])
    raise ShardConfigError(
        "TRL gives a rollout its prompt alone, and this one does not carry its row. Make the data set with "
        "shardgym.integrations.trl.dataset(rows), from NeMo Gym rows or rows whose `prompt` is chat messages."
    )


def without_row(prompt: Any) -> Any:
    """The prompt as the model saw it: a judge must not be shown the answer key."""
    if isinstance(prompt, str):
        return prompt
    return [{key: value for key, value in message.items() if key != ROW} for message in prompt]
