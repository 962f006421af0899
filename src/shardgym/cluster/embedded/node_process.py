"""One node of a local cluster. It runs in a fork under a warden, so the node ends with its driver."""

import json
import os
import signal
from typing import Any

from shardgym.cluster.ray.private import NodeProcesses

# Ray would start a worker for each CPU, and a simulated node may claim many more than there are.
_SYSTEM_CONFIG = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


def run(reply_fd: int, options: dict[str, Any]) -> None:
    """Start the node, write its addresses to `reply_fd`, and wait to be stopped."""
    own = {
        "node_ip_address": "127.0.0.1",
        "min_worker_port": 0,
        "max_worker_port": 0,
        "dashboard_agent_listen_port": 0,
        "include_log_monitor": "gcs_address" not in options,
    }
    node = NodeProcesses(own | options, _SYSTEM_CONFIG)
    node.wait_until_joined(60)
    reply = {"address": node.address, "node_id": node.node_id}
    os.write(reply_fd, json.dumps(reply).encode())
    os.close(reply_fd)
    signal.pause()
