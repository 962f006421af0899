"""`shardgym show`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from shardgym.cli.output_reader import StoredOutput
from shardgym.cli.show_export import export_gym
from shardgym.cli.show_transcript import describe, has_prompt, result_in
from shardgym.cli.summary import PASS_REWARD, Summary, say
from shardgym.errors import ShardConfigError


def show(
    output: Path,
    /,
    *,
    index: int | None = None,
    pass_reward: float = PASS_REWARD,
    export: Annotated[tuple[Literal["gym"], Path] | None, Parameter(negative="", show_choices=False)] = None,
    overwrite: Annotated[bool, Parameter(negative="")] = False,
) -> int:
    """Print the summary of a file that `shardgym run` wrote, or one rollout of it. It needs no cluster.

    Parameters
    ----------
    output
        The file, which may be unfinished.
    index
        Print the transcript of the rollout with this index.
    pass_reward
        The least reward that passes, for pass@k.
    export
        `--export gym FOLDER` writes the files that `gym eval profile` reads.
    overwrite
        Replace an earlier export.
    """
    if index is not None and export is not None:
        raise ShardConfigError("--index prints one rollout and --export writes all. Pass only one.")
    if not math.isfinite(pass_reward):
        raise ShardConfigError(f"--pass-reward must be a finite number, not {pass_reward}.")
    stored = StoredOutput(output)
    if index is not None:
        _print_rollout(stored, index)
        return 0
    if export is not None:
        *said, command = export_gym(stored, export[1], overwrite)
        say("\n".join([*said, *stored.doubts(), command]))
        return 0
    summary = Summary(stored.selection, pass_reward)
    for _, record in stored.records():
        summary.add(record)
    summary.print(output, stored.meta.get("aggregate_metrics"))
    for doubt in stored.doubts():
        say(doubt)
    return 0


def _print_rollout(stored: StoredOutput, index: int) -> None:
    highest = -1
    for line, record in stored.records():
        if record["index"] == index:
            row = None if has_prompt(result_in(record)) else stored.row_of(record)
            say("\n".join(describe(record, line, row)))
            return
        highest = max(highest, record["index"])
    if (selection := stored.selection) is None:
        why = f"Its highest index is {highest}." if highest >= 0 else "It is empty."
    elif selection.file_of(index) is not None:
        why = "It has not been written yet. Wait for the run, or continue it with `shardgym run --resume`."
    else:
        spans = (
            f"{s.start * selection.repeats} to {s.stop * selection.repeats - 1}" for s in selection.spans
        )
        why = f"The run's indices are {', '.join(spans)}."
    raise ShardConfigError(" ".join([f"{stored.path} has no rollout {index}.", why, *stored.doubts()]))
