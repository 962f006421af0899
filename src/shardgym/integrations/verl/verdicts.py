"""The masking rule in verl's terms: a reward is returned, a masked sample raises, and a lost cause ends the run."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from shardgym.errors import OutcomeError
from shardgym.integrations.masking import FailureStreak, MaskingRule, Score, failure_counts
from shardgym.integrations.verl import notes
from shardgym.integrations.verl.modes import SCORES_ERRORS, Mode

logger = logging.getLogger(__name__)

KEYS = ("on_failure", "give_up_after")
_KEYS_WAIT_SECONDS = 30.0

# Gives some facts to the job's other actors, and returns all that they have given.
Exchange = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


class MaskedSampleError(OutcomeError):
    """Raised so that verl leaves a failed sample out of its batch."""


class RunEnded(BaseException):
    """Passes a reward manager that turns each `Exception` into the reward 0."""


@contextlib.asynccontextmanager
async def ending_the_run_on_errors(mode: Mode) -> AsyncIterator[None]:
    """verl would drop the sample, and in the modes that refill their batch it would do so for ever."""
    try:
        yield
    except Exception as error:
        if mode.has_queue and not isinstance(error, MaskedSampleError):
            await notes.end_the_run(error)
        elif mode.is_legacy and mode.reward_manager == SCORES_ERRORS:
            raise RunEnded(str(error)) from None
        raise error.with_traceback(None) from None  # One error of a start is raised for every sample.


class Verdicts:
    """Those of one reward function or agent loop, in one process. Raises `ShardConfigError`."""

    def __init__(self, mode: Mode, settings: Mapping[str, Any]) -> None:
        self.mode = mode
        self.rule = MaskingRule(settings.get("on_failure"))
        self.scored_kinds = tuple(settings.get("on_failure") or ())
        self._streak = FailureStreak(settings.get("give_up_after"))
        self._extra_keys: dict[str, tuple[str, ...]] = {}
        if mode.drops_whole_groups and not mode.has_our_sampler:
            logger.warning(
                "In this mode a masked sample takes its group with it, and verl's own sampler draws prompts for ever "
                "if no group is whole. Set trainer.v1.sampler.custom_sampler.path=pkg://%s and .name=ReplayBuffer.",
                __package__,
            )

    async def give(
        self, score: Score, extras: Mapping[str, Any] | None, source: str, exchange: Exchange
    ) -> dict[str, Any]:
        """The `score` and the extra keys of a sample from this data source.

        Raises `MaskedSampleError`, or `ShardGymError` once nothing but failures have come for too long.
        """
        self._streak.note(score.failure)
        if score.failure is None:
            extras = {"acc": score.reward} if extras is None else extras  # As verl does for a bare number.
            if self.scored_kinds and source not in self._extra_keys:
                self._extra_keys[source] = tuple(extras)
                await exchange({source: tuple(extras)})
        else:
            if self.mode.has_our_sampler:
                await notes.count(score.failure)
            if score.reward is None:
                raise MaskedSampleError(f"This sample is left out of the batch. {score.failure}")
            extras = await self._stand_ins(score.reward, source, exchange)
        # A masked sample is in no batch, so the other kinds would always count 0.
        counts = failure_counts([score.failure])
        flags = {key: counts[key] for key in (f"failures/{kind}" for kind in self.scored_kinds)}
        return {**extras, **flags, "score": score.reward}

    async def _stand_ins(self, reward: float, source: str, exchange: Exchange) -> dict[str, Any]:
        """The keys that the scorer would have given. verl's metrics pass over None."""
        deadline = time.monotonic() + _KEYS_WAIT_SECONDS
        while source not in self._extra_keys:
            self._extra_keys |= await exchange({})
            if self._extra_keys or not self.mode.scores_whole_batches or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        keys = self._extra_keys.get(source, next(iter(self._extra_keys.values()), ()))
        needed = [key for key in self.mode.reward_keys if key in keys or not self.mode.scores_whole_batches]
        extras: dict[str, Any] = {key: 0.0 if key == "acc" else None for key in keys}
        return extras | {key: 0.0 if key == "acc" else reward for key in needed if key != "reward"}
