"""The rollouts of real models that the nemo-gym wheel ships, and a policy that plays them again."""

import importlib.metadata
import json
from dataclasses import dataclass
from itertools import groupby

from tests.gym_support import ScriptedPolicy, example_rows


@dataclass(frozen=True)
class Recording:
    """`row` is what to run. `response` is the Responses object that was scored."""

    row: dict
    response: dict
    reward: float

    @property
    def output(self):
        """All that the model and the environment said."""
        return self.response["output"]


def recordings(server, agent):
    """A record lacks the answer key, so each is matched to its example row by the prompt."""
    rows = {_heard(_input(row)): {**row, "agent_ref": {"name": agent}} for row in example_rows(server)}
    wheel = importlib.metadata.distribution("nemo-gym")
    with wheel.locate_file(f"resources_servers/{server}/data/example_rollouts.jsonl").open() as lines:
        records = list(map(json.loads, lines))
    return [Recording(rows[_heard(_input(r))], r["response"], r["reward"]) for r in records]


def tool_outputs(items):
    return [json.loads(item["output"]) for item in items if item.get("type") == "function_call_output"]


class ReplayingPolicy(ScriptedPolicy):
    """Gives the turn that followed the same conversation in a recording. Any other conversation gets a 500."""

    def __init__(self, recordings):
        super().__init__()
        self._turns = {}
        for recording in recordings:
            so_far = list(_input(recording.row))
            for by_model, group in groupby(recording.output, _is_by_model):
                items = list(group)
                if by_model:
                    self._turns[_heard(so_far)] = _chat_message(items)
                so_far += items

    def reply(self, row, messages, directives):
        return self._turns[_heard(messages)]


def _input(row):
    return row["responses_create_params"]["input"]


def _is_by_model(item):
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _heard(items):
    """What the model was told, the same for Responses items and chat messages. A tool's answer is its call's id."""
    told = (item for item in items if not _is_by_model(item))
    return tuple(item.get("call_id") or item.get("tool_call_id") or _text(item) for item in told)


def _text(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _chat_message(items):
    """One turn, without its reasoning, which these verifiers do not read."""
    text = "".join(_text(item) for item in items if item["type"] == "message")
    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {"name": item["name"], "arguments": item["arguments"]},
        }
        for item in items
        if item["type"] == "function_call"
    ]
    return {"content": text or None, "tool_calls": calls or None}
