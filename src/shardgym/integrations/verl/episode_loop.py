"""A verl agent loop that plays shardgym's episodes."""

import inspect
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

from verl.experimental.agent_loop import AgentLoopBase

from shardgym import ShardSet
from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.integrations.prompts import tools_of
from shardgym.integrations.verl import recipes, verdicts
from shardgym.integrations.verl.modes import Mode
from shardgym.integrations.verl.playing import PLAYS, play
from shardgym.integrations.verl.recipes import Recipe, plain
from shardgym.integrations.verl.samples import row_or_failure
from shardgym.integrations.verl.sharing import digest
from shardgym.integrations.verl.transcript import Transcript
from shardgym.integrations.verl.verdicts import Verdicts, ending_the_run_on_errors
from shardgym.outcome import Failure, Outcome

_KEYS = (*recipes.KEYS, "play", "generation_timeout", *verdicts.KEYS)
_OF_VERL = (*inspect.signature(AgentLoopBase).parameters, "name", "tools")
_GENERATION_SECONDS = 3600.0


class _Entry:
    """An entry of verl's list of agent loops. verl makes a new loop for each sample, and this outlasts them."""

    _lock: ClassVar = threading.Lock()
    _by_digest: ClassVar[dict[tuple[Mode, str], "_Entry"]] = {}

    def __init__(self, mode: Mode, settings: Mapping[str, Any]) -> None:
        self.verdicts = Verdicts(mode, settings)
        mode.check_for_episodes(self.verdicts.scored_kinds)
        self.recipe = Recipe.of(settings, _KEYS, "EpisodeLoop")
        self.generation_seconds = arguments.positive(
            "generation_timeout", settings.get("generation_timeout", _GENERATION_SECONDS)
        )
        self.how = settings.get("play", "auto")
        if self.how not in PLAYS:
            raise ShardConfigError(f"play must be one of {', '.join(PLAYS)}, not {shown(self.how)}.")

    @classmethod
    def of(cls, mode: Mode, settings: Mapping[str, Any]) -> "_Entry":
        with cls._lock:
            if (key := (mode, digest(settings))) not in cls._by_digest:
                cls._by_digest[key] = cls(mode, settings)
            return cls._by_digest[key]


class EpisodeLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays each sample's row as an episode, on the job's one set of shards for `recipe`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = {
            key: plain(value) for key, value in kwargs.items() if key not in _OF_VERL and value is not None
        }

    async def run(self, sampling_params: dict[str, Any], **sample: Any) -> Any:
        """The `AgentLoopOutput`, with the episode's reward. Raises as `compute_score` does."""
        mode = Mode.of(self.config)
        async with ending_the_run_on_errors(mode):
            entry = _Entry.of(mode, self._settings)
            transcript = Transcript(self, sampling_params, entry.generation_seconds)
            shards = entry.recipe.shards
            outcome = await shards.run(
                lambda gym: _play(gym, entry, transcript, sample), may_repeat=lambda: not transcript.turns
            )
            rule = entry.verdicts.rule
            if outcome.failure is None or mode.scores_whole_batches:
                score = rule.score(outcome)
            else:
                score = rule.of_failure(outcome.failure, has_answered=transcript.turns > 0)
            verdict = await entry.verdicts.give(score, None, str(sample.get("data_source")), shards.exchange)
        return transcript.output(verdict, int(sample.get("global_steps", 0)))


async def _play(gym: ShardSet, entry: _Entry, transcript: Transcript, sample: Mapping[str, Any]) -> Outcome:
    if isinstance(row := row_or_failure(sample.get("extra_info")), Failure):
        return Outcome(0, failure=row)
    try:
        transcript.prepare(sample["raw_prompt"], tools := tools_of(row))
        async with gym.episode(row, **entry.recipe.options) as episode:
            return await play(episode, transcript, tools, entry.how)
    except ShardGymError:
        raise
    except Exception as error:  # Such as a chat template that refuses the environment's messages.
        return Outcome(0, failure=Failure.from_exception(error))
