"""The child process of `offline.py`. It runs in Gym's interpreter, which may lack our packages."""

import difflib
import gc
import logging
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardgym.backends.nemo_gym import patches
from shardgym.backends.nemo_gym.in_gym import missing_gym

if TYPE_CHECKING:
    from shardgym.backends.nemo_gym.offline import Resolved


def main() -> None:
    if problem := missing_gym():
        raise SystemExit(problem)
    gc.set_threshold(500_000)
    logging.disable(logging.WARNING)
    patches.cache_reads()
    with open(int(sys.argv[1]), "r+b") as file:
        file.seek(0)
        configs, with_files, sharing = pickle.load(file)
        replies = {name: _resolve(config, with_files, name in sharing) for name, config in configs.items()}
        file.seek(0)
        pickle.dump(replies, file, 5)


def _resolve(config: dict[str, Any], with_files: bool, shares_venv: bool) -> "Resolved":
    from nemo_gym import component_search_roots

    from shardgym.backends.nemo_gym import errors, packages, resolving
    from shardgym.backends.nemo_gym.offline import Resolved

    resolved = Resolved()
    try:
        config["config_paths"] = _load_paths(config.get("config_paths", []), resolved, with_files)
        resolved.entries = tuple(resolving.entry_names(config))
        resolved.inventory = resolving.take_inventory(config)
    except Exception as error:
        resolved.error = errors.describe_error(error)
    if resolved.inventory and shares_venv:
        servers, roots = resolved.inventory.launched, component_search_roots()
        resolved.lacks = {name: packages.find_lack(server, roots) for name, server in servers.items()}
    return resolved


def _load_paths(paths: list[str], resolved: "Resolved", with_files: bool) -> list[str]:
    """The paths that load. Each is tried alone, as Gym stops at the first that does not."""
    from nemo_gym.config_types import ConfigPathNotFoundError
    from nemo_gym.global_config import GlobalConfigDictParser
    from omegaconf import OmegaConf

    load = GlobalConfigDictParser().load_extra_config_paths
    for path in dict.fromkeys(paths):
        try:
            load([path])
        except ConfigPathNotFoundError as error:
            resolved.missing_paths[path] = _not_found(path, str(error).partition("\n")[0])
        except Exception as error:
            cause = str(error).partition("\n")[0]
            resolved.missing_paths[path] = f"{path} cannot be loaded: {cause}. It must be a YAML mapping."
    good = [path for path in paths if path not in resolved.missing_paths]
    if with_files:
        names, in_merge_order = load(good)
        loaded = {name: load([name]) for name in names}
        # Files are cached, so each is the same object wherever it is loaded.
        rank = {id(content): position for position, content in enumerate(in_merge_order)}
        for name, (included, contents) in sorted(loaded.items(), key=lambda item: rank[id(item[1][1][-1])]):
            resolved.includes[name] = included[1:]
            resolved.files[name] = dict(OmegaConf.to_container(contents[-1]))  # type: ignore[arg-type]
    return good


def _not_found(path: str, message: str) -> str:
    from nemo_gym import component_search_roots

    if f"'{path}'" not in message:
        return (
            f"{path} pulls in a file that is missing: {message.removesuffix(' Looked in:')} Correct it there."
        )
    roots = component_search_roots()
    # A slip is in the file's name or in its server's, so look beside both.
    kind, *rest = Path(path).parts
    pattern = "/".join(["*", *rest[1:-1], "*.y*ml"]) if len(rest) > 1 and kind != "/" else None
    if pattern and not any(part in ("..", "**") for part in rest):
        near = [str(file.relative_to(root)) for root in roots for file in (root / kind).glob(pattern)]
    else:
        near = [str(Path(path).parent / file.name) for file in Path(path).parent.glob("*.y*ml")]
    hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(path, near, 1, 0.9))
    where = "" if kind == "/" else " in the working directory, under NEMO_GYM_EXTRA_ROOTS or in NeMo Gym"
    return f"config path {path} is not found{where}.{hint} Correct it, or add its root."
