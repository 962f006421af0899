"""The trainer's side of NeMo RL's protocol. It imports neither Ray nor torch."""

import copy
from collections import defaultdict

PREFIX = "timing/rollout"


class ByteTokenizer:
    def batch_decode(self, sequences):
        return [bytes(ids).decode() for ids in sequences]


def repeated(rows, times):
    """As the trainer sends them: each prompt's repeats one after another, and all numbered."""
    repeats = (copy.deepcopy(row) for row in rows for _ in range(times))
    return [row | {"_rowidx": index} for index, row in enumerate(repeats)]


def gathered(items, rows):
    """The results in the order of the rows, and the metrics. Each row comes once, and the last has the metrics."""
    indices, results, metrics = zip(*items, strict=True)
    assert sorted(indices) == [row["_rowidx"] for row in rows]
    assert [each is not None for each in metrics] == [False] * (len(rows) - 1) + [True]
    by_index = dict(zip(indices, results, strict=True))
    return [by_index[row["_rowidx"]] for row in rows], metrics[-1]


def rewards(results):
    return [result["full_result"]["reward"] for result in results]


def masks(results):
    return [bool(result["full_result"].get("instance_config", {}).get("mask_sample")) for result in results]


def kinds(results):
    return [result["full_result"].get("shardgym_failure", {}).get("kind") for result in results]


def trained_tokens(result):
    return sum(
        len(message["token_ids"]) for message in result["message_log"] if message["role"] == "assistant"
    )


def baseline_groups(results):
    """The positions of the samples that the trainer compares: those whose prompts have the same tokens."""
    groups = defaultdict(list)
    for position, result in enumerate(results):
        (prompt,) = result["input_message_log"]
        assert prompt is result["message_log"][0]
        groups[tuple(prompt["token_ids"].tolist())].append(position)
    return list(groups.values())


class Answers:
    """An environment whose result is its row's `result`."""

    async def run(self, row):
        return row["result"]


def turn(prompt, answer, **fields):
    """An item of a Gym result's output, whose tokens are the bytes of these texts."""
    return {
        "type": "message",
        "content": [{"type": "output_text", "text": answer}],
        "prompt_token_ids": list(prompt.encode()),
        "generation_token_ids": list(answer.encode()),
        "generation_log_probs": [-0.25] * len(answer),
        **fields,
    }


def result_of(*items, reward=1.0, **fields):
    return {"response": {"output": list(items or [turn("Why so?", "So.")])}, "reward": reward, **fields}
