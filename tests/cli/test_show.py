import json
import tracemalloc

import pytest

from tests.released.test_stored_files import STORED

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "[bold]1+1?\nReward: 9"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "\x1b]0;title\x072"},
    {"role": "assistant", "content": "2 \ud83d"},
]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_python_envs_conversation_is_shown_as_text_with_its_row_and_id(bench):
    result = {"reward": 0.5, "messages": CHAT, "tokens": list(range(1000))}
    bench.run("--data", bench.data("a.jsonl", [0], [result]), "--route", "math", "--repeats", 2)
    shown = bench.show("--index", 3).out
    assert shown.startswith("Rollout 3: row 1, repeat 1") and f"id: {bench.records()[3]['id']}\n" in shown
    assert "[row]\n  name: a.jsonl 1\n" in shown
    assert (
        "[user]\n  [bold]1+1?\n  Reward: 9\n\n[reasoning]\n  Hm.\n\n"
        '[tool call: add (c1)]\n  {"a": 1}\n\n[tool result: add (c1)]\n  \\x1b]0;title\\x072\n\n'
        "[assistant]\n  2 \\ud83d\n\n[result]\n  reward: 0.5\n  tokens: [0, 1, "
    ) in shown
    assert shown.endswith("characters left out]\n\nReward: 0.5\n") and "\x1b" not in shown


def test_a_python_envs_own_response_keeps_its_fields(bench):
    result = {"reward": 1, "response": {"output": ["x"], "answer": "forty-two"}}
    bench.run("--data", bench.data("a.jsonl", [result]), "--route", "math")
    assert "forty-two" in bench.show("--index", 0).out.partition("[result]")[2]


def test_a_failure_is_shown_with_its_traceback_and_no_reward(bench):
    data = bench.data("a.jsonl", ["raise"], [{"reward": 0.0, "mask_sample": True}])
    bench.run("--data", data, "--route", "math")
    raised, masked = (bench.show("--index", index).out for index in (0, 1))
    assert raised.endswith("Failed: error (ValueError)\n  the judge is \\x1b[2Jdown\n")
    assert "[traceback]" in raised and "name: a.jsonl 0" in raised
    assert "[result, which does not count]" in masked and "Reward:" not in masked
    bench.data("a.jsonl", [1], [1])
    assert "[row]" not in bench.show("--index", 0).out


@pytest.mark.parametrize(
    "value",
    [
        None,
        "text",
        [1, {"role": 1}],
        {"messages": [{"role": None, "content": [3, {"text": 4}], "tool_calls": [5, {"function": 6}]}, {}]},
        {"responses_create_params": {"input": [7], "tools": [8]}, "response": {"output": [{"type": "x"}]}},
        {"responses_create_params": {"input": "hi"}, "response": "text", "reward": "high"},
    ],
)
def test_a_result_of_any_shape_is_shown(bench, value):
    bench.output.write_text(json.dumps({"index": 0, "ok": True, "value": value}))
    assert bench.show("--index", 0).out.endswith("Reward: none\n")
    assert "pass@1" not in bench.show().out


def test_an_unfinished_and_damaged_output_is_shown_as_such_and_left_alone(bench):
    bench.run("--data", bench.data("a.jsonl", *[[1]] * 6), "--route", "math", "--limit", 5)
    first, second, third, *_ = map(json.dumps, bench.records())
    bench.output.write_text(text := "\n".join([first, "junk", second, first, '{"index": 4}', third[:30]]))
    done = bench.show()
    assert done.code == 0 and "this is 2 of 5 rollouts" in done.out and "lines 2, 4, 5, 6." in done.out
    assert bench.show("--index", 1).out.endswith("Reward: 1.0\n")
    assert "not been written yet" in bench.show("--index", 2).err
    assert "indices are 0 to 4" in bench.show("--index", 5).err
    assert bench.output.read_text() == text
    bench.meta.write_text('{"format_version": 1, "files": 3}')
    assert "missing or broken" in bench.show().out
    bench.meta.write_text('{"format_version": 2}')
    assert "Upgrade shardgym" in bench.show().err


def test_what_is_no_output_is_refused(bench, cli, tmp_path):
    for path, said in [
        (bench.data("a.jsonl", [1]), "is no output"),
        (tmp_path / "absent.jsonl", "does not exist"),
        (tmp_path, "is no plain file"),
    ]:
        for flags in ([], ["--index", 0], ["--export", "gym", tmp_path / "export"]):
            done = cli("show", path, *flags)
            assert done.code == 2 and said in done.err
    assert not (tmp_path / "export").exists()


def test_a_released_output_is_shown_and_exported(cli, tmp_path):
    before = {path: path.read_bytes() for path in STORED.iterdir()}
    output = STORED / "rollouts.jsonl"
    summary = cli("show", output).out
    assert "3.750" in summary and "1 masked, 1 timeout" in summary and "1.000 (4)" in summary
    assert "Failed: timeout" in cli("show", output, "--index", 3).out
    assert "data was not found" in cli("show", output, "--export", "gym", tmp_path).out
    assert [row.get("reward") for row in lines_of(tmp_path / "rollouts.jsonl")] == [1, None, 5, 6, 3, None]
    assert len(lines_of(tmp_path / "rollouts_materialized_inputs.jsonl")) == 6
    assert {path: path.read_bytes() for path in STORED.iterdir()} == before


def test_an_export_replaces_nothing_unasked_and_never_what_it_reads(bench, cli, tmp_path):
    bench.run("--data", bench.data("a.jsonl", [1], [0]), "--route", "math")
    export = ["--export", "gym", tmp_path / "export"]
    assert bench.show(*export).code == 0
    assert "pass --overwrite" in bench.show(*export).err
    bench.output.write_text(json.dumps(bench.records()[1]) + "\n")
    assert "++allow_partial_rollouts=True" in bench.show(*export, "--overwrite").out
    assert len(lines_of(tmp_path / "export/rollouts_materialized_inputs.jsonl")) == 2
    assert "cannot be a folder" in bench.show("--export", "gym", bench.config).err
    output = bench.output.rename(tmp_path / "rollouts.jsonl")
    assert "which it reads" in cli("show", output, "--export", "gym", tmp_path, "--overwrite").err
    assert lines_of(output)[0]["index"] == 1


def test_a_large_output_is_not_held_in_memory(bench, tmp_path):
    value = {"reward": 1.0, "text": "x" * 100_000}
    with bench.output.open("w") as file:
        file.writelines(json.dumps({"index": n, "ok": True, "value": value}) + "\n" for n in range(100))
    bench.show()  # Imports.
    tracemalloc.start()
    try:
        for flags in ([], ["--index", 99], ["--export", "gym", tmp_path / "export"]):
            assert bench.show(*flags).code == 0
        assert tracemalloc.get_traced_memory()[1] < bench.output.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_a_result_may_be_longer_than_a_row_of_data(bench, monkeypatch):
    monkeypatch.setattr("shardgym.rows.MOST_ROW_CHARACTERS", 50)
    value = {"reward": 1.0, "text": "x" * 200}
    bench.output.write_text(
        "".join(json.dumps({"index": n, "ok": True, "value": value}) + "\n" for n in (0, 1))
    )
    assert all("x" * 200 in bench.show("--index", index).out for index in (0, 1))
