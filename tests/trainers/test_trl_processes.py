"""TRL in processes of its own, with no Ray but the one that shardgym starts."""

import json
import os
import re
import socket
import subprocess
import sys

from tests.support import ROOT, all_gone


def test_two_processes_share_one_set_of_shards_and_hear_of_a_failed_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # What `accelerate launch` and `torchrun` set.
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.trainers.trl_ranks", tmp_path],
            env=os.environ
            | {name: str(value) for name, value in (job | {"RANK": n, "LOCAL_RANK": n}).items()},
            cwd=ROOT,
        )
        for n in range(2)
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    main, other = (json.loads((tmp_path / f"{n}.json").read_text()) for n in range(2))
    assert main["error"].startswith("ShardConfigError") and re.match(
        "ShardSetupError.*entrypoint", other["error"]
    )
    assert main["replica"] == other["replica"] and len(other["processes"]) == 1
    assert (main["reward"], main["shardgym/failures/timeout"]) == ([1.0], [0.5])
    all_gone(main["processes"])
