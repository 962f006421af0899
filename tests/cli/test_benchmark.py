"""`shardgym run` with repeats, a limit and several files."""

import gzip
import itertools
import json
import os
import re
import statistics
import time

import pytest

from shardgym import Failure, Outcome, ShardSet
from shardgym.backends.base import Aggregation
from shardgym.cli.launching import Launch
from shardgym.cli.output_meta import metrics_path
from shardgym.cli.run import run
from shardgym.cli.run_data import RunData
from shardgym.cli.summary import pass_at_k
from shardgym.errors import ShardConfigError


def cells(printed):
    return [re.split(r"\s*│\s*", line.strip("│ ")) for line in printed.splitlines() if line.startswith("│")]


def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass():
    for scored, passed, k in itertools.product(range(1, 7), range(7), range(1, 7)):
        if passed <= scored >= k:
            draws = itertools.combinations([True] * passed + [False] * (scored - passed), k)
            assert pass_at_k(scored, passed, k) == pytest.approx(statistics.mean(map(any, draws)))


def test_each_file_has_its_route_and_failures_are_neither_right_nor_wrong(bench, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    masked = {"reward": 0.0, "mask_sample": True}
    bench.data("a=b:c.jsonl", [1, 0, 0, 0], [1, "raise", masked, 1], ["raise"], [0], [1])
    bench.data("[code].jsonl", [0.5], [{"reward": 2}, 0])
    own = bench.data("own.jsonl", [1], task_source="code")
    flags = ["--data", "a=b:c.jsonl", "--route", "math", "--data", "[code].jsonl", "--route", "code"]
    done = bench.run(*flags, "--data", own, "--route", "", "--repeats", 4, "--limit", 4)
    assert done.code == 1
    assert cells(done.out) == [
        ["code", "12", "0.833", "0"],
        ["[code].jsonl", "8", "0.750", "0"],
        ["own.jsonl", "4", "1.000", "0"],
        ["math", "16", "0.300", "5 error, 1 masked"],
        ["code", "3", "0.500", "0.611", "0.667"],
        ["[code].jsonl", "2", "0.250", "0.417", "0.500"],
        ["own.jsonl", "1", "1.000", "1.000", "1.000"],
        ["math", "4", "0.417 (3)", "0.500 (3)", "0.500 (2)"],
    ]
    assert "6 of 28 rollouts failed" in done.out and "--index 5" in done.out
    assert bench.show().out == done.out
    assert cells(bench.show("--pass-reward", 0.5).out)[5] == ["[code].jsonl", "2", "0.750", "0.917", "1.000"]
    written = bench.records()
    assert [(r["index"], r["file"], r["row"], r["repeat"]) for r in written] == [
        (4 * row + repeat, file, row, repeat)
        for file, row in [(0, 0), (0, 1), (0, 2), (0, 3), (1, 5), (1, 6), (2, 7)]
        for repeat in range(4)
    ]
    assert len({record["id"] for record in written}) == 28


@pytest.fixture
def two_files(bench):
    first, second = bench.data("a.jsonl", *[[1, 0]] * 4), bench.data("b.jsonl", *[[1]] * 3)
    return ["--data", first, "--route", "math", "--data", second, "--route", "code"]


def test_a_larger_limit_extends_a_trial_and_keeps_its_lines(bench, two_files):
    assert bench.run(*two_files, "--repeats", 2, "--limit", 1).code == 0
    trial = bench.output.read_text()
    assert bench.run(*two_files, "--repeats", 2, "--limit", 2, "--resume").code == 0
    assert [record["index"] for record in bench.records()] == [0, 1, 2, 3, 8, 9, 10, 11]
    assert bench.run(*two_files, "--repeats", 2, "--resume").code == 0
    assert [record["index"] for record in bench.records()] == list(range(14))
    assert bench.output.read_text().startswith(trial)


def test_an_output_cut_at_any_point_resumes_to_whole_groups(bench, two_files):
    flags = [*two_files, "--repeats", 2, "--limit", 2]
    summary, whole = bench.run(*flags).out, bench.output.read_bytes()
    ends = [found.end() for found in re.finditer(b"\n", whole)]
    for cut in (3, ends[0], ends[1] - 1, ends[1], ends[2] + 9, len(whole) - 1):
        bench.output.write_bytes(whole[:cut])
        assert bench.run(*flags, "--resume").out == summary
        assert [record["index"] for record in bench.records()] == [0, 1, 2, 3, 8, 9, 10, 11]


def test_a_resume_names_what_has_changed_and_touches_nothing(bench, two_files):
    options = ["--repeats", 2, "--limit", 2]
    bench.run(*two_files, *options)
    before = bench.output.read_bytes(), bench.meta.read_bytes()
    other = bench.data("c.jsonl", [0])
    for flags, said in [
        ([*two_files, "--limit", 2], "begun with --repeats 2"),
        ([*two_files, "--repeats", 2, "--limit", 1], "begun with --limit 2"),
        ([*two_files[:4], *options], r"begun with --data \S+a.jsonl --data \S+b.jsonl"),
        ([*two_files[4:], *two_files[:4], *options], r"number 1 was \S+a.jsonl"),
        ([*two_files[:4], "--data", other, "--route", "code", *options], r"number 2 was \S+b.jsonl"),
        ([*two_files[:-1], "math", *options], "b.jsonl was begun with --route code"),
    ]:
        done = bench.run(*flags, "--resume")
        assert done.code == 2 and re.search(said, done.err), done.err
    bench.data("b.jsonl", [1], [1], [0])
    assert "b.jsonl has other rows" in bench.run(*two_files, *options, "--resume").err
    assert (bench.output.read_bytes(), bench.meta.read_bytes()) == before


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: json.dumps(list(map(json.loads, text.splitlines()))).encode(),
    ],
)
def test_a_converted_output_is_shown_and_never_cut_as_a_torn_one(bench, two_files, convert):
    summary = bench.run(*two_files).out
    bench.output.write_bytes(converted := convert(bench.output.read_text()))
    assert bench.show().out == summary
    assert "no longer plain JSON Lines" in bench.run(*two_files, "--resume").err
    assert bench.output.read_bytes() == converted


@pytest.mark.parametrize("packer", ["gzip", "gzip --keep", "bgzip"])
def test_a_packed_output_keeps_its_summary_when_a_new_run_takes_its_name(bench, two_files, cli, packer):
    packed = bench.output.with_name(f"{bench.output.name}.gz")
    overwrite = ["--overwrite"] if packer == "gzip --keep" else []
    bench.run(*two_files)
    for repeats in (2, 3):
        empty_last_member = gzip.compress(b"", mtime=0) * (packer == "bgzip")
        packed.write_bytes(gzip.compress(bench.output.read_bytes()) + empty_last_member)
        if not overwrite:
            bench.output.unlink()
        before = cli("show", packed).out
        assert f"pass@{repeats - 1}" in before
        assert f"pass@{repeats}" in bench.run(*two_files, "--repeats", repeats, *overwrite).out
        assert cli("show", packed).out == before
        os.utime(packed, (time.time() + 60,) * 2)  # As after a copy that does not keep times.
        assert cli("show", packed).out == before


def test_a_packed_outputs_meta_file_is_not_replaced_if_it_cannot_be_set_aside(bench, two_files, cli):
    output = bench.output.with_name("o" * 236)
    run = ("run", bench.config, "--output", output, *two_files)
    summary = cli(*run).out
    packed = output.with_suffix(".gz")
    packed.write_bytes(gzip.compress(output.read_bytes()))
    output.unlink()
    assert "Cannot set aside" in cli(*run, "--repeats", 2).err
    assert cli("show", packed).out == summary


def test_bad_arguments_are_refused_with_their_remedy(bench, two_files):
    first, second = two_files[1], two_files[5]
    for flags, said in [
        (two_files[:-2], "one --route for each --data"),
        (["--data", first, second], "Put --data before each file"),
        (["--data", first, "--data", first], "given twice"),
        ([*two_files, "--repeats", 0], "--repeats: must be a whole number"),
        ([*two_files, "--limit", -1], "--limit: must be a whole number"),
        ([*two_files, "--metrics-timeout", "nan"], "--metrics-timeout: must be a positive"),
        ([*two_files, "--repeats", 2, "--group-size", 2], "Leave out --group-size"),
        ([*two_files, "--limit", 3, "--group-size", 2], "would cut a group"),
        ([*two_files, "--group-size", 3], "would reach into the next file"),
        ([*two_files[:-1], "chess"], "b.jsonl, line 1 and 2 more: No shard hosts route 'chess'"),
        (["--data", first, "--data", bench.data("empty.jsonl")], "empty.jsonl holds no row"),
    ]:
        done = bench.run(*flags)
        assert done.code == 2 and said in done.err, done.err
        assert not bench.output.exists()


def test_the_preflight_checks_each_file_with_its_own_route(bench, two_files, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_ONLY", "1")
    assert "(math 2, code 2)" in bench.run(*two_files, "--limit", 2).out
    done = bench.run(*two_files[:3], "chess", *two_files[4:])
    assert done.code == 1 and re.search(r"4 rows have no home, first at\s+\S+a.jsonl,\s+line 1", done.out)


def test_the_function_still_takes_one_path_and_one_route(bench):
    data = bench.data("a.jsonl", [1], [0], [1])
    assert run(bench.config, data=data, output=bench.output, route="code", group_size=2) == 0
    assert [(record["index"], record["route"]) for record in bench.records()] == [
        (n, "code") for n in range(3)
    ]


def test_missing_metrics_are_a_warning_and_leave_the_exit_code_to_the_rollouts(bench, monkeypatch):
    # This environment is asked as a Gym route would be, and cannot answer.
    monkeypatch.setattr("shardgym.cli.run.routes_to_aggregate", lambda *_: {"math": "math"})
    flags = ["--data", bench.data("c.jsonl", [{"reward": 1}]), "--route", "math"]
    done = bench.run(*flags)
    assert done.code == 0 and "Warning: NeMo Gym's metrics of math are missing" in done.out

    def cannot_start(*_):
        raise ShardConfigError("No cluster is at that address.")

    monkeypatch.setattr(Launch, "start", cannot_start)
    done = bench.run(*flags, "--resume")
    assert done.code == 0 and "are missing: No cluster" in done.out and "pass@1" in done.out


def test_a_resume_asks_only_for_missing_metrics_and_keeps_the_others(bench, two_files, monkeypatch):
    monkeypatch.setattr("shardgym.cli.run.routes_to_aggregate", lambda *_: {"math": "math", "code": "code"})
    real, well = ShardSet.run_rollouts, {"math"}

    def answer(gym, rows, **options):
        if not (isinstance(rows, list) and isinstance(rows[0], Aggregation)):
            return real(gym, rows, **options)
        return [
            Outcome(n, {"agent_ref": {"name": each.route}, "key_metrics": {f"mean/{each.route}": 1}})
            if each.route in well
            else Outcome(n, failure=Failure("timeout", "Late."))
            for n, each in enumerate(rows)
        ]

    monkeypatch.setattr(ShardSet, "run_rollouts", answer)
    assert "metrics of code are missing" in bench.run(*two_files).out
    well = {"code"}
    shown = bench.run(*two_files, "--resume").out
    assert "mean/math" in shown and "mean/code" in shown and "missing" not in shown
    stored = json.loads(metrics_path(bench.output).read_text())
    assert [entry["agent_ref"]["name"] for entry in stored] == ["code", "math"]


def test_the_data_is_hashed_once_whatever_the_repeats(bench):
    given = [(bench.data("a.jsonl", [1], [0]), None)]
    once, often = (RunData(given, repeats, None, 1).input for repeats in (1, 64))
    assert often == {"rows": 128, "sha256": once["sha256"]}


def test_a_path_that_cannot_be_looked_up_is_named(bench, two_files, cli, tmp_path):
    path = tmp_path / ("a" * 300)
    for done in (
        cli("show", path),
        bench.run("--data", path),
        cli("run", bench.config, *two_files, "--output", path),
    ):
        assert done.code == 2 and path.name in done.err
