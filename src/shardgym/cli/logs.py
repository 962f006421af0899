"""`shardgym logs`."""

import sys
import time
from typing import TYPE_CHECKING

from shardgym.cli.app import FAILED
from shardgym.cli.status import Address, Switch
from shardgym.errors import ShardConfigError
from shardgym.terminal import for_a_terminal

if TYPE_CHECKING:
    from shardgym.status.log_feed import LogFeed

_FOLLOW_SECONDS = 0.5
_FOLLOW_TAIL = 20


def logs(
    shard: str,
    /,
    *,
    address: Address = None,
    follow: Switch = False,
    tail: int | None = None,
    job: str | None = None,
) -> int:
    """Print the logs of a live job's shard or pool, from whichever hosts have them.

    Parameters
    ----------
    shard
        A shard or a pool, such as math, or one replica, such as math/0.
    follow
        Go on printing what comes, until the job ends or Ctrl-C.
    tail
        Begin with this many lines of each file. Default: all, or 20 with --follow.
    job
        The job's id or its end, if several have this shard.
    """
    from shardgym.status.finding import find
    from shardgym.status.log_feed import LogFeed, choose

    if tail is not None and tail < 0:
        raise ShardConfigError(f"--tail is a number of lines, and cannot be {tail}.")
    found = find(address)
    for remark in found.remarks():
        _say(remark)
    if not found.jobs:
        return FAILED
    feed = LogFeed(choose(found, shard, job), _FOLLOW_TAIL if follow and tail is None else tail)
    said: set[str] = set()
    while follow:
        _print(feed, said, to_the_end=False)
        time.sleep(_FOLLOW_SECONDS)
        if not feed.refresh():
            _print(feed, said, to_the_end=True)
            _say("The job has ended.")
            return 0
    if not _print(feed, said, to_the_end=True) and not said and tail != 0:
        _say(
            f"{shard} has logged nothing."
            if feed.folders()
            else f"{shard} has not started yet, and has no log."
        )
    return FAILED if said else 0


def _print(feed: "LogFeed", said: set[str], to_the_end: bool) -> bool:
    """Says whether there was a line."""
    printed = False
    for source, text in feed.read(to_the_end):
        prefix = for_a_terminal(source).replace("\n", " ") + " | "
        lines = for_a_terminal(text.replace("\r\n", "\n")).removesuffix("\n")
        print(prefix + lines.replace("\n", "\n" + prefix), flush=True)
        printed = True
    for problem in feed.problems:
        if problem not in said:
            said.add(problem)
            _say(problem)
    return printed


def _say(text: str) -> None:
    print(for_a_terminal(text), file=sys.stderr)
