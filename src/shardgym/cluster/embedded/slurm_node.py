"""One Ray node of a Slurm job, run under a warden.

Unlike `ray start`, it has no API server to ask cloud metadata addresses, and can stay on loopback.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from shardgym.cluster.embedded.node_process import preload
from shardgym.process.child import describe_exit

GROUP_LABEL = "shardgym/group"
_VITAL = ("gcs_server", "raylet")
_POLL_SECONDS = 0.25
_REQUEST_TIMEOUT_SECONDS = 30


def main() -> None:
    """Run `FOLDER EXPECTED`: start from the folder's `options.json`, and keep its `status.json` current.

    The status lists the nodes that have joined, until there are `EXPECTED` of them.
    """
    folder, expected = Path(sys.argv[1]), int(sys.argv[2])
    node = _start(json.loads((folder / "options.json").read_text()))
    joined: list[tuple[str, str]] = []
    while True:
        if len(joined) < expected:
            joined = _joined(node)
            draft = folder / "status.draft"
            draft.write_text(json.dumps({"address": node.gcs_address, "joined": joined}))
            draft.replace(folder / "status.json")
        for name, process in node.dead_processes():
            if name in _VITAL:
                sys.exit(f"Ray's {name} {describe_exit(process.returncode)}.")
        time.sleep(_POLL_SECONDS)


def _start(options: dict[str, Any]) -> Any:
    preload()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    options["worker_port_list"] = ",".join(map(str, options["worker_port_list"]))
    params = RayParams(include_dashboard=False, no_monitor=True, **options)
    return Node(params, head=options["gcs_address"] is None, shutdown_at_exit=False, spawn_reaper=False)


def _joined(node: Any) -> list[tuple[str, str]]:
    from ray.exceptions import RpcError

    try:
        nodes = node.get_gcs_client().get_all_node_info(timeout=_REQUEST_TIMEOUT_SECONDS).values()
    except RpcError:  # Hundreds of nodes that join at once can keep the head from answering.
        return []
    return [(info.labels.get(GROUP_LABEL, ""), info.node_name) for info in nodes if info.state == info.ALIVE]
