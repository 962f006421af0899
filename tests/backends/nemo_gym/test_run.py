"""Rollouts on real NeMo Gym."""

import contextlib
import json
import os
import signal
import socketserver
import threading

import pandas as pd
import psutil
import pytest

import shardgym as sg
from shardgym.cli.aggregating import aggregate
from shardgym.cli.records import record_of
from shardgym.rows import read_rows
from tests.envs import by_index, kinds
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard, server_pid
from tests.support import (
    ROOT,
    all_gone,
    eventually,
    family,
    footprint,
    live_groups,
    port_is_free,
    python,
    restarted,
)

pytestmark = [pytest.mark.nemo, pytest.mark.usefixtures("ray_cluster")]

EXAMPLE = ROOT / "examples/nemo_gym/two_shards.yaml"


def listeners(pids):
    """Each listening port, with its process."""
    sockets = ((pid, each) for pid in pids for each in psutil.Process(pid).net_connections())
    return {each.laddr.port: pid for pid, each in sockets if each.status == psutil.CONN_LISTEN}


def assert_tables_score(gym, quiz, tools, folder):
    """Each row gets the other's keys, filled with what Gym refuses: mcqa's `grading_mode` cannot be null."""
    quiz = {key: quiz[key] for key in quiz if key not in ("agent_ref", "grading_mode")}
    more = {"task_source": "mcqa", "asked": pd.Timestamp("2025-01-02")}
    frame = pd.DataFrame([quiz | more, tools | {"_ng_task_index": 7, "grading_mode": "none"}])
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_parquet(folder / "rows.parquet")
    rows = frame.to_dict("records") + pd.read_parquet(folder / "rows.parquet").to_dict("records")
    rows += [row for name in ("rows.jsonl", "rows.parquet") for _, row in read_rows(folder / name)]
    outcomes = by_index(gym.run_rollouts(rows, timeout=60))
    written = [json.loads(record_of(0, out)[1], parse_constant=pytest.fail)["value"] for out in outcomes]
    assert [(each["reward"], type(each["_ng_task_index"])) for each in written] == [(1.0, int)] * 8
    assert {each["_ng_task_index"] for each in written[1::2]} == {7}
    (scored,) = gym.verify([quiz | more | {"grading_mode": None}], ["Hello."])
    assert scored.value["reward"] == 0.0


def test_two_shards_on_separate_nodes_score_the_wheels_rows_and_leave_nothing(tmp_path):
    right = example_rows("mcqa") + example_rows("example_multi_step")
    rows = right + [directed(row, "wrong") for row in right]
    cfg = sg.load_config(EXAMPLE, [f"++env.nemo_gym.nemo_gym_log_dir={tmp_path}"])
    with (
        ScriptedPolicy(right) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        assert len({status.node_id for status in gym.status()}) == 3
        gym.require_routes(rows)
        outcomes = by_index(gym.run_rollouts(rows, timeout=60))
        assert [out.value["reward"] for out in outcomes] == [1.0] * 10 + [0.0] * 10
        assert {(out.shard, out.replica) for out in outcomes} == {("mcqa", 0), ("mcqa", 1), ("tools", 0)}
        for row, out in zip(right[:5], outcomes, strict=False):
            message = out.value["response"]["output"][-1]
            assert bytes(message["generation_token_ids"]).decode() == f"\\boxed{{{row['expected_answer']}}}"
            assert (
                bytes(message["prompt_token_ids"]).decode()
                == row["responses_create_params"]["input"][0]["content"][:64]
            )
            assert message["generation_log_probs"] == [-0.5] * 9
        by_source = {**right[0], "agent_ref": None, "task_source": "mcqa"}
        assert next(gym.run_rollouts([by_source])).value["reward"] == 1.0
        assert_tables_score(gym, right[0], right[5], tmp_path)
        processes = footprint(gym)
        ports = [port for port in listeners(processes) if 5000 <= port < 6000]  # The rest are Ray's.
    assert (tmp_path / "mcqa/1/mcqa_simple_agent.log").exists()
    assert len(ports) == 12
    assert all_gone(processes) and all(map(port_is_free, ports)) and not live_groups()


@contextlib.contextmanager
def proxy_with_no_backend(port):
    class Server(socketserver.TCPServer):
        allow_reuse_address = True

    with Server(("127.0.0.1", port), socketserver.BaseRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


def test_a_run_outlives_bad_rows_dead_servers_and_a_dead_policy():
    rows = example_rows("mcqa")
    cfg = gym_config(gym_shard("mcqa", "mcqa"), endpoint_timeout=2)
    policy = ScriptedPolicy(rows).__enter__()
    with sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym:
        outcomes = by_index(
            gym.run_rollouts([directed(rows[0], "status:500"), *rows * 3, {"question": "no prompt"}])
        )
        assert kinds(outcomes) == ["error"] + ["ok"] * 15 + ["error"]
        assert (outcomes[0].failure.http_status, outcomes[16].failure.http_status) == (500, 422)
        assert outcomes[0].failure.message.endswith('policy_model failed: {"error": "scripted failure"}')

        hanging = directed(rows[0], "hang")
        stream = gym.run_rollouts([hanging, *rows], timeout=2)
        assert [next(stream).ok for _ in rows] == [True] * 5
        assert next(stream).failure.kind == "timeout" and gym.status()[0].in_flight == 0
        eventually(lambda: policy.hanging == 0, 10)
        for _ in gym.run_rollouts([hanging] * 3 + rows):
            eventually(lambda: policy.hanging == 3)
            break
        eventually(lambda: policy.hanging == 0, 10)

        (before,) = gym.status()
        processes = family(before.pid)
        stream = gym.run_rollouts([hanging] * 3 + rows[:1])
        outcomes = [next(stream)]
        os.kill(server_pid(before, "mcqa_simple_agent"), signal.SIGKILL)
        outcomes = by_index([*outcomes, *stream])
        assert kinds(outcomes) == ["crashed"] * 3 + ["ok"]
        assert "Server mcqa_simple_agent was killed by SIGKILL" in outcomes[0].failure.message
        assert kinds(gym.run_rollouts(rows)) == ["ok"] * 5
        (after,) = gym.status()
        assert (after.restarts, after.worker_pid) == (1, before.worker_pid)
        assert len(family(after.pid)) == len(processes)

        policy.__exit__()
        outcomes = list(gym.run_rollouts(rows))
        assert all(f"policy_model cannot reach {policy.url}" in out.failure.message for out in outcomes)
        with proxy_with_no_backend(policy.port):
            assert "ConnectionResetError" in next(gym.run_rollouts(rows[:1], timeout=60)).failure.message
        with ScriptedPolicy(rows, port=policy.port):
            assert kinds(gym.run_rollouts(rows)) == ["ok"] * 5

        processes = family(restarted(gym).pid)
        ports = listeners(processes)
        os.kill(processes[0], signal.SIGKILL)
        assert all_gone(processes) and all(port_is_free(port) for port in ports if 6000 <= port < 7000)


def test_a_taskset_row_runs_as_an_episode_and_its_server_aggregates(tmp_path):
    (row, *_) = example_rows("mcqa")
    refs = {"agent_server": {"type": "responses_api_agents", "name": "mcqa_simple_agent"}}
    refs["resources_server"] = {"type": "resources_servers", "name": "mcqa"}
    limits = {"default_episode_timeout_seconds": 60, "cleanup_timeout_seconds": 5}
    overrides = {
        "episodes": {"environment_servers": {"single_agent_turn": {"entrypoint": "app.py", **refs, **limits}}}
    }
    cfg = gym_config(
        gym_shard("mcqa", "mcqa", overrides=overrides), environment_server_routes={"quiz": "episodes"}
    )
    data = {key: value for key, value in row.items() if key not in ("responses_create_params", "agent_ref")}
    task = {
        "task_id": {"taskset": "quiz", "task_id": "1"},
        "task_input": {"responses_create_params": row["responses_create_params"], "task_data": data},
    }
    with (
        ScriptedPolicy([row]) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        (outcome,) = gym.run_rollouts([task], timeout=60)
        assert (outcome.route, outcome.value["reward"]) == ("episodes", 1.0)
        output = tmp_path / "out.jsonl"
        output.write_bytes(line := record_of(0, outcome)[1])
        metrics = aggregate(gym, output, {"episodes": "mcqa"}, 60, {})["episodes"]
        assert metrics["key_metrics"]["pass@1/accuracy"] == 100
        output.write_bytes(line.replace(b'"reward"', b'"score"'))  # mcqa's own metrics raise for this.
        assert "answered 500" in aggregate(gym, output, {"episodes": "mcqa"}, 60, {})["episodes"]["failure"]


def test_smoke_scores_gyms_own_example_rows_on_an_existing_cluster(ray_cluster, tmp_path):
    (tmp_path / "gym.json").write_text(json.dumps(gym_config(gym_shard("mcqa", "mcqa"))))
    with ScriptedPolicy(example_rows("mcqa")) as policy:
        flags = ["--address", ray_cluster.address, "--base-url", policy.url, "--model-name", "m"]
        done = python("-m", "shardgym.smoke", tmp_path / "gym.json", *flags)
    assert done.returncode == 0 and "1.000" in done.stdout, done.stderr
    assert not live_groups()
