"""Rows as pandas, `datasets` and verl's preprocessing give and write them."""

import asyncio
import datetime
import decimal
import gzip
import json
import os
import sys
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardgym as sg
from shardgym.backends.nemo_gym.null_fields import OTHERS, REFUSED, null_fields
from shardgym.backends.nemo_gym.nulls import Nulls, tidied
from shardgym.cli.launching import Launch
from shardgym.integrations.nemo_rl.streaming import groups_of
from shardgym.integrations.prompts import tools_of
from shardgym.integrations.verl import records
from shardgym.row_values import jsonable
from shardgym.rows import placed_rows, read_rows
from tests import envs
from tests.checks.configs import assert_finds, job, shard
from tests.gym_support import example_rows, gym_shard

TWO = job(shard("math"), shard("tools", routes=["search"]), environment_server_routes={"quiz": "math"})
ROUTED = [
    {"agent_ref": {"type": "responses_api_agents", "name": "search"}, "task_id": {"taskset": "not a task"}},
    {"task_source": "math"},
    {"task_id": {"taskset": "quiz"}, "task_input": {"question": "2+2?"}},
    {"agent_ref": {"type": "responses_api_agents"}, "task_source": "search"},
    {},
]
ASKED = {"responses_create_params": {"input": [{"role": "user", "content": "2+2?"}]}}
TOOL = {"type": "function", "name": "add", "strict": None}
GYM_ROWS = [
    {
        "responses_create_params": {
            "input": [{"type": "function_call", "name": "add", "call_id": "1", "arguments": "{}"}],
            "tools": [
                TOOL | {"parameters": {"properties": {"a": {"type": "integer"}}}},
                TOOL | {"parameters": {"properties": {"b": {"enum": ["x"]}}}},
            ],
            "parallel_tool_calls": False,
        },
        "_ng_task_index": 3,
    },
    ASKED | {"options": [{"A": "4"}, {"B": "5"}], "task_source": "mcqa"},
]


def rows_in(path):
    return [row for _, row in read_rows(path)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.parquet"


@pytest.fixture(params=["records", "nullable", "jsonl", "parquet", "read_parquet"])
def through_pandas(request, path):
    """Gives rows, or a file of them, once they have been in a data frame."""

    def convert(rows):
        frame = pd.DataFrame(rows)
        if request.param == "records":
            return frame.to_dict("records")
        if request.param == "nullable":
            return [dict(row) for _, row in frame.convert_dtypes().iterrows()]
        if request.param == "jsonl":
            frame.to_json(path.with_suffix(".jsonl"), orient="records", lines=True)
            return path.with_suffix(".jsonl")
        frame.to_parquet(path)
        return path if request.param == "parquet" else pd.read_parquet(path).to_dict("records")

    return convert


def listed(data):
    return data if isinstance(data, list) else rows_in(data)


def test_gaps_are_absent_routes(through_pandas):
    report = sg.preflight(TWO, data=through_pandas(ROUTED), route="math")
    assert_finds(report, "data", "ok", r"5 rows.*\(math 3, tools 2\)")


def sent(row, *servers):
    """What is posted for a row to servers with these `null_fields`."""

    async def ask(number):
        return servers[number]

    settled = asyncio.run(Nulls(ask).settled(tidied(row), range(len(servers))))
    return json.loads(json.dumps(settled, default=jsonable, allow_nan=False))


def test_gym_is_sent_the_requests_that_went_into_the_table(through_pandas):
    rows = [sent(row, {OTHERS: REFUSED}) for row in listed(through_pandas(GYM_ROWS))]
    assert rows[0] == GYM_ROWS[0] and type(rows[0]["_ng_task_index"]) is int
    assert rows[1].keys() == GYM_ROWS[1].keys() and rows[1].items() >= ASKED.items()


def test_a_null_reaches_gym_unless_it_would_be_refused_and_nan_only_if_it_is_required():
    import fastapi
    import pydantic

    class Run(pydantic.BaseModel, extra="allow"):
        persona: str | None
        turn: int = 0

    class Verify(pydantic.BaseModel, extra="allow"):
        answer: str | None
        tolerance: float | None = 0.5
        mode: str = "strict"
        persona: str = ""
        hints: list = ["Think."]

        @pydantic.field_validator("hints", mode="before")
        def none_is_empty(cls, value):
            return value or []

    class Closed(Verify, extra="forbid"):
        pass

    def fields(path, model):
        def endpoint(body: model): ...

        (app := fastapi.FastAPI()).post(path)(endpoint)
        return null_fields(app)

    servers = fields("/run", Run), fields("/verify", Verify)
    keys = ["persona", "answer", "tolerance", "hints", "unnamed"]
    nulls = dict.fromkeys([*keys, "turn", "mode", "agent_ref", "_ng_task_index"])
    assert list(sent(nulls, *servers)) == keys
    assert sent(dict.fromkeys(nulls, np.nan), *servers) == {"persona": None, "answer": None}
    assert list(sent(nulls, fields("/verify", Closed))) == ["answer", "tolerance", "hints"]
    tool = TOOL | {"parameters": {"properties": {"a": {"default": None}}}}
    data = {"answer": None, "state": {"constraint": None}, "calls": [{"limit": None}]}
    row = {"responses_create_params": {"input": "Hi", "tools": [tool]}, **data}
    assert sent(row, *servers) == sent(row | {"calls": np.array(data["calls"])}, *servers) == row
    task = {"task_input": {"task_data": data | {"gap": np.nan, "mode": None}}}
    assert sent(task, *servers) == {"task_input": {"task_data": data}}


@pytest.mark.nemo
@pytest.mark.parametrize(("name", "key"), [("calendar", "exp_cal_state"), ("xlam_fc", "expected_answers")])
def test_verifiers_that_tell_null_from_absent_get_their_rows_back_from_parquet(path, name, key):
    """The first gives 0 without its null `constraint`, and both give 0 with a gap that is left in."""
    pd.DataFrame(rows := example_rows(name)).to_parquet(path)
    assert [row[key] for row in rows_in(path)] == [row[key] for row in rows]


def test_rows_that_have_been_in_arrow_bring_a_warning_of_their_nested_nulls(path, cluster, caplog):
    import datasets

    rows = [ASKED | {"n": 1, "calls": [{"first": 1}]}, ASKED | {"n": 2, "calls": [{"second": 2}]}]
    pd.DataFrame(rows).to_parquet(path)
    doubt = "nulls in 'calls.first', 'calls.second' may be gaps"
    for data in (pd.read_parquet(path).to_dict("records"), datasets.Dataset.from_list(rows)):
        assert_finds(sg.preflight(TWO, data=data, route="math"), "data", "warn", doubt)
    with sg.build_sharded_gym_actors(envs.config(envs.shard()), cluster=cluster) as gym:
        assert [out.ok for _ in range(2) for out in gym.run_rollouts(data)] == [True] * 4
    assert caplog.text.count(doubt) == 1


def test_the_trainers_adapters_read_gaps_as_absent(through_pandas):
    rows = [ASKED | {"image": "not read", "tools": [TOOL]}, {"prompt": [{"role": "user", "content": "3+3?"}]}]
    data = through_pandas(rows)
    samples = records(data)
    assert [sample["prompt"][0]["content"] for sample in samples] == ["2+2?", "3+3?"]
    assert [len(tools_of(row)) for row in listed(data)] == [1, 0]
    repeats = [{"n": 1}, {"n": 1}, {"n": 2}, {"_ng_task_index": 0}, {"_ng_task_index": 0}]
    assert groups_of(listed(through_pandas(repeats))) == [range(2), range(2, 3), range(3, 5)]


def test_a_table_is_not_taken_for_its_column_names(cluster):
    frame = pd.DataFrame([{"n": 1}])
    assert_finds(sg.preflight(job(shard("math")), data=frame), "data", "fatal", "DataFrame.*to_dict")
    with (
        sg.build_sharded_gym_actors(envs.config(envs.shard()), cluster=cluster) as gym,
        pytest.raises(sg.ShardConfigError, match="rows is a Table.*to_pylist"),
    ):
        gym.run_rollouts(pa.Table.from_pandas(frame))


def test_each_type_of_pandas_becomes_json(path):
    full = {
        "at": pd.Timestamp("2025-01-02 03:04:05.000000006", tz="UTC"),
        "day": datetime.date(2025, 1, 2),
        "took": pd.Timedelta(seconds=1.5),
        "price": decimal.Decimal("0.00000010"),
        "id": uuid.UUID(int=1),
        "text": "é".encode(),
        "image": {"bytes": b"\x89PNG"},
        "vector": np.array([0.5, 1], dtype=np.float32),
        "kind": "a",
    }
    frame = pd.DataFrame([full, {}], index=[7, 2]).astype({"kind": "category"})
    frame.to_parquet(path)
    expected = {
        "at": "2025-01-02T03:04:05.000000006+00:00",
        "day": "2025-01-02",
        "took": 1.5,
        "price": "0.00000010",
        "id": "00000000-0000-0000-0000-000000000001",
        "text": "é",
        "image": {"bytes": "data:application/octet-stream;base64,iVBORw=="},
        "vector": [0.5, 1.0],
        "kind": "a",
    }
    assert rows_in(path) == [expected, dict.fromkeys(expected)]
    assert json.loads(json.dumps(frame.to_dict("records")[0], default=jsonable)) == expected
    frame.rename_axis("task").to_parquet(path)
    assert [row["task"] for row in rows_in(path)] == [7, 2]


def test_maps_and_lists_keep_their_nulls(path):
    counts = pa.array([[(1, None), (2, 5)]], pa.map_(pa.int32(), pa.int32()))
    pq.write_table(pa.table({"counts": counts, "scores": [[1.0, None, np.nan]]}), path)
    assert rows_in(path) == [{"counts": {"1": None, "2": 5}, "scores": [1.0, None, None]}]


def test_files_of_datasets_and_of_the_trainers(path):
    import datasets

    from shardgym.integrations.trl.samples import dataset

    rows = [ASKED | {"state": [{"constraint": None}, {"hour": 9}]}, ASKED | {"state": [{"hour": 8}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path)
    assert [row for _, row in placed_rows(path, pytest.fail)] == rows
    for made in (datasets.Dataset.from_list(records(rows)), dataset(rows)):
        made.to_parquet(path)
        assert rows_in(path) == rows

    def preprocess(example, index):
        return {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": example.pop("question")}],
            "reward_model": {"style": "rule", "ground_truth": example.pop("answer")},
            "extra_info": {"split": "train", "index": index},
        }

    raw = [{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(150)]
    datasets.Dataset.from_list(raw).map(preprocess, with_indices=True).to_parquet(path, batch_size=100)
    assert rows_in(path) == [preprocess(example, index) for index, example in enumerate(raw)]


def test_check_names_the_row_and_the_nulls_that_may_have_been_meant(path):
    pd.DataFrame([{"task_source": name} for name in ["math"] * 70 + ["chess"] * 2]).to_parquet(path)
    assert_finds(sg.preflight(TWO, data=path), "data", "fatal", "2 rows have no home, first at row 70")
    pd.DataFrame([{"state": {"constraint": each}} for each in ("at 9", None)]).to_parquet(path)
    report = sg.preflight(TWO, data=path, route="math")
    assert_finds(report, "data", "warn", "nulls in 'state.constraint' are read as absent")
    pd.DataFrame([{"answer": "4", "task_source": "math"}, {}]).to_parquet(path)
    assert_finds(
        sg.preflight(TWO, data=path, route="math"), "data", "warn", "nulls in 'answer' are read as null"
    )


def test_a_changed_byte_is_found_by_its_pages_checksum_and_a_folder_is_named(path):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    path.write_bytes(pd.DataFrame({"answer": ["right"]}).to_parquet(**options).replace(b"right", b"wrong"))
    with pytest.raises(sg.ShardConfigError, match="damaged.*checksum"):
        rows_in(path)
    with pytest.raises(sg.ShardConfigError, match="is a folder.*read_parquet"):
        rows_in(path.parent)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], "is Parquet that is damaged or cut short"),
        (lambda data: data[:4], "is Parquet that is damaged or cut short"),
        (lambda data: data[:4] + b"\xff" * 40 + data[44:], "is Parquet that is damaged or cut short"),
        (lambda data: b"", "has no rows"),
        (lambda data: pd.DataFrame().to_parquet(), "has no rows"),
        (lambda data: pd.DataFrame({"at": np.array([2**40], "M8[s]")}).to_parquet(), "Python cannot hold"),
        (gzip.compress, "Unpack it"),
        (
            lambda data: pd.DataFrame({"shardgym_row": ["{}", "{"]}).to_parquet(),
            "row 1: is not readable as JSON",
        ),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(path, spoil, message):
    path.write_bytes(spoil(pd.DataFrame({"n": range(100)}).to_parquet()))
    assert_finds(sg.preflight(TWO, data=path, route="math"), "data", "fatal", f"train.parquet.*{message}")


def test_a_pipe_and_a_lack_of_pyarrow_are_named(path, monkeypatch):
    pd.DataFrame({"n": [1]}).to_parquet(path)
    read, write = os.pipe()
    with open(read), open(write, "wb", buffering=0) as pipe:
        pipe.write(path.read_bytes())
        with pytest.raises(sg.ShardConfigError, match="cannot be read from a pipe"):
            rows_in(f"/dev/fd/{read}")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(sg.ShardConfigError, match=r"Install shardgym\[parquet\]"):
        rows_in(path)


def test_one_large_row_group_is_not_held_in_memory(path):
    pq.write_table(pa.table({"text": [os.urandom(1000).hex() for _ in range(16_000)]}), path)
    before = pa.total_allocated_bytes()
    held = max(pa.total_allocated_bytes() - before for _ in read_rows(path))
    assert 0 < held < path.stat().st_size / 2


def test_run_resume_and_smoke_read_parquet(cli, cluster, write, path, monkeypatch, caplog):
    monkeypatch.setattr(
        Launch, "start", lambda _, plan, __: sg.build_sharded_gym_actors(plan, cluster=cluster)
    )
    cfg, output = write("gym.json", json.dumps(envs.config(envs.shard()))), path.with_name("out.jsonl")
    frame = pd.DataFrame({"n": range(100), "at": pd.Timestamp("2025-01-02"), "agent_ref": np.nan})
    frame.to_parquet(path)
    assert cli("smoke", cfg, "--data", path).code == 0
    run = ("run", cfg, "--data", path, "--output", output)
    assert cli(*run).code == 0
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:70])[:-5])
    frame.to_parquet(path, compression="zstd", row_group_size=7)  # The rows are the same.
    assert cli(*run, "--resume").code == 0
    assert sorted((each["index"], each["value"]["reward"]) for each in rows_in(output)) == [
        (n, n) for n in range(100)
    ]
    assert cli(*run[:-1], path.with_name("out.parquet")).code == 0
    assert "out.parquet will hold JSON Lines" in caplog.text
    frame.assign(task_source=["env"] * 99 + ["chess"]).to_parquet(path)
    assert "input has changed" in cli(*run, "--resume").err
    assert "row 99: No shard hosts" in " ".join(cli(*run, "--overwrite").err.split())
    assert "is a folder" in " ".join(cli(*run[:3], path.parent, *run[4:]).err.split())


@pytest.mark.nemo
def test_only_rows_for_nemo_gym_need_a_prompt(cli, write):
    refs = {"agent_server": {"type": "responses_api_agents", "name": "mcqa_simple_agent"}}
    refs["resources_server"] = {"type": "resources_servers", "name": "mcqa"}
    limits = {"default_episode_timeout_seconds": 60, "cleanup_timeout_seconds": 5}
    server = {"environment_servers": {"single_agent_turn": {"entrypoint": "app.py", **refs, **limits}}}
    quiz = gym_shard("quiz", "mcqa", "example_multi_step", overrides={"episodes": server})
    cfg = job(shard("math"), quiz, environment_server_routes={"tasks": "episodes"})
    gym, task = {"task_source": "example_multi_step_simple_agent"}, {"task_id": {"taskset": "tasks"}}
    good = [{"task_source": "math"}, gym | ASKED, task | {"task_input": ASKED}]
    bad = [gym | {"responses_create_params": each} for each in (None, {}, json.dumps(ASKED))]
    bad += [gym | {"question": "2+2?"}, task | {"task_input": {"question": "2+2?"}}]
    data = write("rows.jsonl", "\n".join(map(json.dumps, good + bad)))
    done = cli("check", write("r.json", json.dumps(cfg)), "--data", data)
    assert done.code == 1 and done.out.count("FATAL") == 1, done.out
    assert "5 rows have no responses_create_params.input, first at line 4" in done.out
