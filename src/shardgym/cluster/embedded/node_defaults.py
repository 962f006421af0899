"""The settings of each Ray node that we start, unless the user's environment has its own."""

import os

# Ray's default of a second keeps up to a gigabyte of finished rows in its object store, and so in the driver's RSS.
NODE_DEFAULTS = {"RAY_free_objects_period_milliseconds": "100"}

_PATIENCE_SECONDS = 120
_MOST_IDLE_WORKERS = 16


def job_node_defaults(cpus: int, head: bool) -> dict[str, str]:
    """Those of a node in a batch job, where hundreds of nodes and thousands of actors may join at once.

    Ray's own values are in its `ray_config_def.h`. docs/slurm.md says what is left as it is, and why.
    """
    settings: dict[str, int] = {
        # Ray gives up on a head that is only busy: after 5 s for the first of these, and 60 s for the others.
        "gcs_rpc_server_connect_timeout_s": _PATIENCE_SECONDS,
        "gcs_rpc_server_reconnect_timeout_s": _PATIENCE_SECONDS,
        "gcs_server_request_timeout_seconds": _PATIENCE_SECONDS,
        "worker_register_timeout_seconds": _PATIENCE_SECONDS,
        # The head passes each node's report on to every other node. Ray allows a node ten in a second.
        "raylet_report_resources_period_milliseconds": 500,
        # Each worker sends these to the head, for a dashboard that we do not run.
        "task_events_report_interval_ms": 5000,
        # Ray keeps an idle worker for each CPU, and each holds a connection to the head.
        "num_workers_soft_limit": min(cpus, _MOST_IDLE_WORKERS),
    }
    if "RAY_PROFILING" not in os.environ:
        # Otherwise each call sends the head its timings, for `ray.timeline` alone.
        settings["enable_timeline"] = 0
    if head:
        settings |= {
            # Ray sizes these at a quarter of the cores. The bound on calls in flight follows the first.
            "gcs_server_rpc_server_thread_num": max(1, cpus),
            "gcs_server_rpc_client_thread_num": max(1, cpus),
            "num_server_call_thread": max(1, cpus // 2),
            # The head pings every worker each 10 s, and hangs up on one whose answer takes 20 s.
            "grpc_keepalive_time_ms": 60_000,
            "grpc_keepalive_timeout_ms": 60_000,
        }
    return NODE_DEFAULTS | {f"RAY_{name}": str(value) for name, value in settings.items()}
