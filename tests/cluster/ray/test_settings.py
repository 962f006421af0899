"""Ray ignores a variable that it does not know, so a renamed setting would stop working in silence."""

from pathlib import Path

import ray

from shardgym.cluster.embedded.node_defaults import job_node_defaults


def test_this_ray_reads_every_setting_that_we_make():
    server = (Path(ray.__file__).parent / "core/src/ray/gcs/gcs_server").read_bytes()
    assert [name for name in job_node_defaults(8, head=True) if f"{name}\0".encode() not in server] == []
    assert b"RAY_gcs_server_rpc_thread_num\0" not in server


def test_only_the_head_is_sized_for_the_whole_job():
    head, worker = job_node_defaults(128, head=True), job_node_defaults(128, head=False)
    assert head["RAY_gcs_server_rpc_server_thread_num"] == "128"
    assert "RAY_num_server_call_thread" not in worker
    assert worker["RAY_num_workers_soft_limit"] == "16"
    assert job_node_defaults(1, head=True)["RAY_num_server_call_thread"] == "1"


def test_a_user_who_profiles_keeps_the_timeline(monkeypatch):
    assert job_node_defaults(8, head=False)["RAY_enable_timeline"] == "0"
    monkeypatch.setenv("RAY_PROFILING", "1")
    assert "RAY_enable_timeline" not in job_node_defaults(8, head=False)
