"""Score NeMo Gym's example rows on two shards, with a scripted policy or a real vLLM server."""

import argparse
import contextlib
import sys
from pathlib import Path

from scripted_policy import ScriptedPolicy, directed, example_rows

import shardgym as sg


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", help="a vLLM server, such as http://localhost:8000/v1")
    parser.add_argument("--model-name", help="the name that it serves its model under")
    args = parser.parse_args()
    if args.base_url and not args.model_name:
        parser.error("--base-url needs --model-name")
    try:
        rows = example_rows("mcqa") + example_rows("example_multi_step")
    except ModuleNotFoundError:
        sys.exit("This example needs 'shardgym[nemo]', on Python 3.13.14 or newer.")

    with contextlib.ExitStack() as stack:
        url = args.base_url or stack.enter_context(ScriptedPolicy(rows)).url
        if not args.base_url:
            rows = [directed(row, "wrong") if number % 3 == 2 else row for number, row in enumerate(rows)]
        config = Path(__file__).with_name("two_shards.yaml")
        with sg.build_sharded_gym_actors(
            config, base_urls=[url], model_name=args.model_name or "scripted"
        ) as gym:
            gym.require_routes(rows)
            outcomes = sorted(gym.run_rollouts(rows, timeout=600), key=lambda out: out.index)
    for out in outcomes:
        print(
            f"row {out.index} on {out.shard}/{out.replica}:",
            f"reward {out.value['reward']}" if out.ok else out.failure,
        )
    return int(not all(out.ok for out in outcomes))


if __name__ == "__main__":
    sys.exit(main())
