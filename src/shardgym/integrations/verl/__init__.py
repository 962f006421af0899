"""The plug-ins for verl, which its config names. `docs/verl.md` has the keys.

Names load on first use: only `EpisodeLoop` and `ReplayBuffer` need verl, and a pool's workers need none of them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardgym.integrations.verl.episode_loop import EpisodeLoop
    from shardgym.integrations.verl.reward import compute_score
    from shardgym.integrations.verl.sampler import ReplayBuffer
    from shardgym.integrations.verl.samples import records
    from shardgym.integrations.verl.verdicts import MaskedSampleError

__all__ = ["EpisodeLoop", "MaskedSampleError", "ReplayBuffer", "compute_score", "records"]

_MODULES = {
    "EpisodeLoop": "episode_loop",
    "MaskedSampleError": "verdicts",
    "ReplayBuffer": "sampler",
    "compute_score": "reward",
    "records": "samples",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
