"""Reward functions that mask a sample together. TRL leaves one out only if all of them give None for it."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from shardgym import ShardSet, WorkerPool
from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.integrations.masking import MaskingRule, Score
from shardgym.integrations.prompts import NO_PROMPT, params_of
from shardgym.integrations.trl import episodes
from shardgym.integrations.trl.background import running
from shardgym.integrations.trl.batch import PLAYED, Batch, FailureLog, Played
from shardgym.integrations.trl.samples import ROW, row_of

logger = logging.getLogger(__name__)

RewardFunc = Callable[..., list[float | None]]
# One scorer's scores. None is TRL's "does not apply to this sample", and no failure.
_Column = list[Score | None]


def reward_funcs(
    *scorers: Any,
    on_failure: Mapping[str, float] | None = None,
    give_up_after: float | None = None,
    **options: Any,
) -> list[RewardFunc]:
    """One TRL reward function for each scorer. A sample that fails in one is None in all.

    A scorer is a `ShardSet`, which verifies the row; a `WorkerPool`, whose item is a dict of `prompt`, `completion`
    and the data set's columns; or a TRL reward function. `on_failure` has rewards for kinds that are not to be
    masked, and `give_up_after` is the seconds of nothing but failures that end the run.
    `options` are those of `ShardSet.verify`, with one retry by default, and pools take their `timeout`.
    Raises `ShardConfigError`.
    """
    scoring = _Scoring(scorers, MaskingRule(on_failure), FailureLog(give_up_after), {"retries": 1, **options})
    names = list(map(_name, scorers))
    functions: list[RewardFunc] = []
    for position, name in enumerate(names):

        def reward(*, _position: int = position, **given: Any) -> list[float | None]:
            return scoring.rewards(_position, given)

        # TRL keys its metrics by this name.
        reward.__name__ = name if names.count(name) == 1 else f"{name}_{position}"
        functions.append(reward)
    return functions


def _name(scorer: Any) -> str:
    if isinstance(scorer, ShardSet | WorkerPool):
        return "gym" if isinstance(scorer, ShardSet) else "pool"
    while isinstance(scorer, functools.partial):
        scorer = scorer.func
    return str(getattr(scorer, "__name__", type(scorer).__name__))


def _gravity(score: Score) -> tuple[bool, bool]:
    return score.reward is None, score.failure is not None


class _Scoring:
    """Scores a batch with every scorer at the first function's call, and keeps that for the others."""

    def __init__(
        self, scorers: Sequence[Any], rule: MaskingRule, failure_log: FailureLog, options: dict[str, Any]
    ) -> None:
        if not scorers:
            raise ShardConfigError("reward_funcs needs a scorer: a ShardSet, a WorkerPool or a function.")
        for scorer in scorers:
            if isinstance(scorer, ShardSet):
                scorer.verify([], [], **options)  # Refuses a bad option now, and not at the first step.
            elif not isinstance(scorer, WorkerPool) and (not callable(scorer) or hasattr(scorer, "forward")):
                raise ShardConfigError(
                    f"A scorer is a ShardSet, a WorkerPool or a reward function, not {shown(scorer)}. "
                    "Pass each as an argument of its own, and call a reward model from a function."
                )
        inspect.signature(ShardSet.verify).bind(None, [], [], **options)
        if options.get("timeout") is not None:
            arguments.positive("timeout", options["timeout"])
        self._scorers = scorers
        self._rule = rule
        self._options = options
        self._completions: object = None
        self._unread: dict[int, list[float | None]] = {}
        self._failure_log = failure_log
        self._warn_once = functools.cache(logger.warning)

    def rewards(self, position: int, given: Mapping[str, Any]) -> list[float | None]:
        if given["completions"] is not self._completions or position not in self._unread:
            self._unread = dict(enumerate(self._score(Batch(given))))
            self._completions = given["completions"]
        return self._unread.pop(position)

    def _score(self, batch: Batch) -> list[list[float | None]]:
        self._require_no_others(batch)
        played = batch.arguments.get(PLAYED) or episodes.finish(batch)
        columns = self._columns(batch, played)
        own: _Column = [each.score if each else None for each in played]
        worst = [
            max(filter(None, scores), key=_gravity, default=None)
            for scores in zip(own, *columns, strict=True)
        ]
        self._failure_log.note(batch, worst)
        masked = [score is not None and score.reward is None for score in worst]
        for environment, each, is_masked in zip(batch.environments, played, masked, strict=True):
            if each and environment and (is_masked or each.gym in self._scorers):
                episodes.withhold_reward(environment)
        return [
            [
                None if is_masked or not score else score.reward
                for score, is_masked in zip(column, masked, strict=True)
            ]
            for column in columns
        ]

    def _require_no_others(self, batch: Batch) -> None:
        batch.require_no_functions_but(len(self._scorers))
        for environment in batch.environments:
            if hasattr(environment, "get_reward") and not isinstance(environment, episodes.Environment):
                raise ShardConfigError(
                    f"{type(environment).__name__}.get_reward cannot be masked, so a failed sample would count as "
                    "reward 0. Move it into a function that reads `environments`, and pass that to reward_funcs."
                )

    def _columns(self, batch: Batch, played: Sequence[Played | None]) -> list[_Column]:
        """Shards and pools work while the functions that block run here, on the thread that TRL would use."""
        scorers = list(enumerate(self._scorers))
        remote = {
            position: self._remote(scorer, batch, played)
            for position, scorer in scorers
            if isinstance(scorer, ShardSet | WorkerPool)
        }
        with running(remote.values()) as remote_columns:
            given = {position: f(**batch.arguments) for position, f in scorers if position not in remote}
            awaited: dict[int, Awaitable[Any]] = {
                p: each for p, each in given.items() if inspect.isawaitable(each)
            }
            with running(awaited.values()) as results:
                given.update(zip(awaited, results.result(), strict=True))
            columns = dict(zip(remote, remote_columns.result(), strict=True))
        for position, rewards in given.items():
            if len(rewards) != batch.size:
                name = _name(self._scorers[position])
                raise ShardConfigError(f"{name} gave {len(rewards)} rewards for {batch.size} completions.")
            columns[position] = [
                None if reward is None else self._rule.of_result(reward) for reward in rewards
            ]
        return [columns[position] for position, _ in scorers]

    async def _remote(
        self, scorer: ShardSet | WorkerPool, batch: Batch, played: Sequence[Played | None]
    ) -> _Column:
        column: _Column = [each.score if each and each.gym is scorer else None for each in played]
        wanted = [index for index, score in enumerate(column) if score is None]
        samples = [batch.sample(index) for index in wanted]
        completions = [batch.completions[index] for index in wanted]
        if isinstance(scorer, ShardSet):
            rows = list(map(row_of, samples))
            self._check_prompts(samples, rows)
            outcomes = await scorer.averify(rows, completions, **self._options)
        else:
            items = [
                {key: sample[key] for key in sample if key != ROW} | {"completion": completion}
                for sample, completion in zip(samples, completions, strict=True)
            ]
            outcomes = await scorer.amap(items, timeout=self._options.get("timeout"))
        for index, outcome in zip(wanted, outcomes, strict=True):
            column[index] = self._rule.score(outcome)
        return column

    def _check_prompts(self, samples: Sequence[Mapping[str, Any]], rows: Sequence[Any]) -> None:
        if any(sample.get("prompt") == NO_PROMPT for sample in samples):
            raise ShardConfigError(
                "A row has no prompt, so the model was asked nothing. Give it a `prompt`, or NeMo Gym's "
                "responses_create_params.input."
            )
        if any((params_of(row) or {}).get("tools") for row in rows):
            self._warn_once(
                "These rows have tools, which TRL does not show to the model. Use rollouts or environment_factory."
            )
