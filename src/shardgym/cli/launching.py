"""What `smoke` and `run` share: the cluster's address, the policy, and a start with live progress."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shardgym.cli.app import DryRunDone
from shardgym.config.dry_run import for_dry_run
from shardgym.config.parsing import parse_shard_plan
from shardgym.config.plan import ShardPlan
from shardgym.shards.build import build_sharded_gym_actors, with_policy
from shardgym.shards.control.replica_table import ReplicaStatus
from shardgym.shards.shard_set import ShardSet

_STYLES = {"ready": "green", "failed": "red", "restarting": "yellow"}
_MOST_LIVE_ROWS = 24


@Parameter(name="*", negative="")
@dataclass(frozen=True)
class Launch:
    address: Annotated[
        str | None, Parameter(help="A running Ray cluster. Default: RAY_ADDRESS, else embedded.")
    ] = None
    base_url: Annotated[
        Sequence[str], Parameter(help="The policy's OpenAI-compatible URL. May be repeated.")
    ] = ()
    model_name: Annotated[str | None, Parameter(help="The name that the policy is served under.")] = None

    def plan(self, cfg: Any) -> ShardPlan:
        return with_policy(parse_shard_plan(cfg), self.base_url or None, self.model_name)

    def start(self, plan: ShardPlan, console: Console) -> ShardSet:
        """Under Gym's `dry_run` the command ends here, with success: the start has logged what it built."""
        gym = self._build(for_dry_run(plan) or plan, console)
        if gym.dry_run:
            console.print("No row was run, and no output was written.")
            raise DryRunDone
        return gym

    def _build(self, plan: ShardPlan, console: Console) -> ShardSet:
        if self.address:
            os.environ["RAY_ADDRESS"] = self.address
        seen = {(s.name, n): ReplicaStatus(s.name, n) for s in plan.shards for n in range(s.replicas)}

        def on_progress(status: ReplicaStatus) -> None:
            if (key := (status.shard, status.replica)) not in seen:  # It was added after the start.
                return
            before, seen[key] = seen[key], status
            if (
                not console.is_terminal
                and status.state in ("starting", "ready")
                and _doing(status) != _doing(before)
            ):
                console.print(
                    f"{status.name}: {_doing(status)}", markup=False, highlight=False, soft_wrap=True
                )

        if not console.is_terminal:
            return build_sharded_gym_actors(plan, on_progress=on_progress)
        with Live(
            console=console, transient=True, get_renderable=lambda: _progress_table(list(seen.values()))
        ):
            return build_sharded_gym_actors(plan, on_progress=on_progress)


def _doing(status: ReplicaStatus) -> str:
    return f"ready after {status.start_seconds:.1f} s" if status.state == "ready" else status.phase


def _progress_table(statuses: list[ReplicaStatus]) -> Table:
    ready = sum(status.state == "ready" for status in statuses)
    table = Table(
        "Replica", "Node", "Doing", "Waiting for", box=None, caption=f"{ready} of {len(statuses)} ready"
    )
    if len(statuses) > _MOST_LIVE_ROWS:
        statuses = sorted(statuses, key=lambda status: status.state == "ready")[:_MOST_LIVE_ROWS]
    for status in statuses:
        doing = Text(_doing(status), _STYLES.get(status.state, ""))
        table.add_row(status.name, (status.node_id or "")[:8], doing, Text(status.detail[:80]))
    return table
