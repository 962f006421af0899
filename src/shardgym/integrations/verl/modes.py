"""What verl's config says about the fate of a sample that raises."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from shardgym.errors import ShardConfigError
from shardgym.outcome import FAILURE_KINDS

# The reward manager that gives the reward 0 for any exception.
SCORES_ERRORS = "rate_limited"


@dataclass(frozen=True)
class Mode:
    """The defaults are for a caller that is not verl. `reward_keys` are the extra keys that verl computes with."""

    is_legacy: bool = False
    has_queue: bool = False
    has_our_sampler: bool = False
    drops_whole_groups: bool = False
    colocates_reward_model: bool = False
    reward_manager: str | None = None
    reward_actors: int = 8
    reward_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: DictConfig | None) -> "Mode":
        if config is None:
            return cls()

        def read(key: str) -> Any:
            return OmegaConf.select(config, key)

        is_v1 = bool(read("trainer.use_v1"))
        sampler = str(read("trainer.v1.sampler.custom_sampler.path")).replace("/", ".")
        filtered_by = read("algorithm.filter_groups.enable") and read("algorithm.filter_groups.metric")
        return cls(
            is_legacy=not is_v1,
            has_queue=is_v1,
            has_our_sampler=is_v1 and sampler.endswith(str(__package__)),
            drops_whole_groups=is_v1 and read("trainer.v1.trainer_mode") not in (None, "sync"),
            colocates_reward_model=bool(
                read("reward.reward_model.enable") and not read("reward.reward_model.enable_resource_pool")
            ),
            reward_manager=read("reward.reward_manager.name"),
            reward_actors=read("reward.num_workers") or cls.reward_actors,
            reward_keys=tuple(filter(None, [filtered_by, *(read("algorithm.gdpo_reward_keys") or ())])),
        )

    @property
    def scores_whole_batches(self) -> bool:
        """Then one sample that raises ends the run, and all must have the same extra keys."""
        return self.is_legacy or self.colocates_reward_model

    def check_for_rewards(self, scored_kinds: Iterable[str]) -> None:
        """Raises `ShardConfigError` if a failure would end the run, or pass as a reward."""
        if self.reward_manager == SCORES_ERRORS:
            raise ShardConfigError(
                "verl's rate_limited reward manager gives the reward 0 to a sample that fails, so none can be "
                "masked. Set reward.reward_manager.name=naive, and bound the load with reward_kwargs.workers."
            )
        self._check_can_drop(scored_kinds)

    def check_for_episodes(self, scored_kinds: Iterable[str]) -> None:
        """Raises `ShardConfigError` if a failure would end the run, or the episode's reward would be lost."""
        if self.colocates_reward_model:
            raise ShardConfigError(
                "A colocated reward model overwrites the rewards of episodes. Set reward.reward_model.enable=false, "
                "or reward.reward_model.enable_resource_pool=true."
            )
        self._check_can_drop(scored_kinds)

    def _check_can_drop(self, scored_kinds: Iterable[str]) -> None:
        unscored = [kind for kind in FAILURE_KINDS if kind not in set(scored_kinds)]
        if not (self.scores_whole_batches and unscored):
            return
        needed = {
            "trainer.use_v1=true": self.is_legacy,
            "reward.reward_model.enable_resource_pool=true": self.colocates_reward_model,
        }
        raise ShardConfigError(
            "In this mode verl cannot drop a sample, so the first one to fail would end the run. "
            f"Set {' and '.join(setting for setting, is_needed in needed.items() if is_needed)}. "
            f"Or give on_failure a reward for every kind: it lacks {', '.join(unscored)}."
        )


def callers_config() -> DictConfig | None:
    """verl passes its config to neither a reward function nor a sampler, but the object that calls them has it."""
    for frame in _possible_callers():
        if frame.f_code.co_varnames[:1] == ("self",):
            config = getattr(frame.f_locals.get("self"), "__dict__", {}).get("config")
            if isinstance(config, DictConfig) and "trainer" in config and "reward" in config:
                return config
    return None


def _possible_callers() -> Iterator[FrameType]:
    """A user's function may call ours in a task of its own, as `asyncio.gather` does. verl then waits in another."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
    with contextlib.suppress(RuntimeError):  # No loop is running.
        for task in asyncio.all_tasks() if "verl" in sys.modules else ():
            waiting: Any = task.get_coro()
            while inspect.iscoroutine(waiting) and waiting.cr_frame is not None:
                yield waiting.cr_frame
                waiting = waiting.cr_await
