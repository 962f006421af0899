"""One Ray node of a Slurm job, run under a warden.

Unlike `ray start`, it has no API server to ask cloud metadata addresses, and can stay on loopback.
"""

import json
import sys
import time
from pathlib import Path

from shardgym.cluster.ray.private import NodeProcesses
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
    options = json.loads((folder / "options.json").read_text())
    node = NodeProcesses({**options, "worker_port_list": ",".join(map(str, options["worker_port_list"]))})
    joined: list[tuple[str, str]] = []
    while True:
        if len(joined) < expected:
            joined = _joined(node)
            draft = folder / "status.draft"
            draft.write_text(json.dumps({"address": node.address, "joined": joined}))
            draft.replace(folder / "status.json")
        for name, code in node.exit_codes().items():
            if name in _VITAL:
                sys.exit(f"Ray's {name} {describe_exit(code)}.")
        time.sleep(_POLL_SECONDS)


def _joined(node: NodeProcesses) -> list[tuple[str, str]]:
    from ray.exceptions import RpcError

    try:
        nodes = node.live_nodes(_REQUEST_TIMEOUT_SECONDS)
    except RpcError:  # Hundreds of nodes that join at once can keep the head from answering.
        return []
    return [(labels.get(GROUP_LABEL, ""), name) for name, labels in nodes]
