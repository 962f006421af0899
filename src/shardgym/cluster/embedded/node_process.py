"""One node of a local cluster. It runs in a fork under a warden, so the node ends with its driver."""

import json
import os
import signal
from typing import Any

# Ray would start a worker for each CPU, and a simulated node may claim many more than there are.
_SYSTEM_CONFIG = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


def preload() -> None:
    """Import Ray, and take out its API server, which asks cloud metadata addresses where it runs."""
    from ray._private import node, services

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This Ray starts its API server in a new way. shardgym will not run it embedded.")

    if not hasattr(node.Node, "start_api_server") or not hasattr(services, "start_api_server"):
        refuse()
    node.Node.start_api_server = lambda *args, **kwargs: None
    services.start_api_server = refuse


def run(reply_fd: int, options: dict[str, Any]) -> None:
    """Start the node, write its addresses to `reply_fd`, and wait to be stopped."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = "gcs_address" not in options
    params = RayParams(
        node_ip_address="127.0.0.1",
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=head,
        no_monitor=True,
        _system_config=_SYSTEM_CONFIG if head else None,
        **options,
    )
    node = Node(params, head=head, shutdown_at_exit=False, spawn_reaper=False)
    services.wait_for_node(node.gcs_address, node.plasma_store_socket_name, 60)
    reply = {"address": node.gcs_address, "node_id": node.node_id}
    os.write(reply_fd, json.dumps(reply).encode())
    os.close(reply_fd)
    signal.pause()
