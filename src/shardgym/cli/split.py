"""`shardgym split`."""

import os
import sys
from pathlib import Path

from shardgym.cli.app import FAILED
from shardgym.cli.check import print_text
from shardgym.errors import ConfigProblem, ShardConfigError


def split(
    recipe: Path, /, *overrides: str, shards: int, data: Path | None = None, output: Path | None = None
) -> int:
    """Print a sharded recipe that inherits from an unsharded one.

    If fewer shards are the most, it prints that recipe, says what ties the entries together, and exits 1.

    Parameters
    ----------
    recipe
        A recipe whose Gym block has config_paths.
    overrides
        Hydra overrides. They are written into the new recipe.
    shards
        How many shards to make.
    data
        JSON Lines or Parquet. Shards are then balanced by their share of its rows, and not by server count.
    output
        Write this new file instead, with a relative path to the original.
    """
    from shardgym.config.loading import load_config, read_recipe
    from shardgym.redaction import find_secrets, redact
    from shardgym.split.splitter import split_recipe
    from shardgym.split.writing import write_recipe

    if recipe.exists() and not (recipe.is_file() or recipe.is_dir()):
        raise ShardConfigError(f"{recipe} is a pipe, and the new recipe needs a file to inherit from.")
    if output is not None and os.path.lexists(output):
        raise ShardConfigError(f"{output} exists already. Remove it, or choose another --output.")
    values = load_config(recipe, overrides)
    try:
        result = split_recipe(values, shards, data)
    except ShardConfigError as error:
        secrets = find_secrets([values, dict(os.environ)])
        safe = [ConfigProblem(problem.path, redact(problem.message, secrets)) for problem in error.problems]
        raise ShardConfigError(safe) from None

    parent = recipe.expanduser().absolute()
    if output is not None:
        parent = Path(os.path.relpath(parent.parent.resolve() / parent.name, output.resolve().parent))
    text = write_recipe(result, str(parent), read_recipe(recipe), read_recipe(recipe, overrides))
    if output is None:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    else:
        try:
            output.write_text(text, encoding="utf-8")
        except OSError as error:
            raise ShardConfigError(f"{output} cannot be written: {error.strerror}.") from None
    if (made := len(result.shares)) == shards:
        return 0
    reasons = result.ties or ["Each agent has a shard of its own already."]
    lines = [f"{shards} shards are out of reach: the most is {made}, which is what was written.", *reasons]
    print_text("\n  ".join(lines) + "\nFor more capacity, raise a shard's replicas.", sys.stderr)
    return FAILED
