"""verl's reward function: a scorer on the job's one pool, or a recipe's verifiers on its one set of shards."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

from omegaconf import DictConfig, OmegaConf

from shardgym import ShardSet, WorkerPool
from shardgym.config.fields import did_you_mean, shown
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.integrations.verl import recipes, scorer, verdicts
from shardgym.integrations.verl.modes import Mode, callers_config
from shardgym.integrations.verl.recipes import Recipe, plain
from shardgym.integrations.verl.samples import row_or_failure
from shardgym.integrations.verl.sharing import Shared, digest
from shardgym.integrations.verl.verdicts import Verdicts, ending_the_run_on_errors
from shardgym.outcome import Failure, Outcome

_POOL_KEYS = (
    "workers",
    "timeout",
    "cpus_per_worker",
    "memory_per_worker",
    "pg_pack_strategy",
    "pg_ready_timeout",
    "start_timeout",
)
_SCORER_KEYS = ("scorer", "scorer_kwargs", *_POOL_KEYS, *verdicts.KEYS)
_RECIPE_KEYS = (*recipes.KEYS, "retries", *verdicts.KEYS)
# verl adds these itself, beside a reward model or under its gdpo manager.
_OF_VERL = ("reward_router_address", "reward_model_tokenizer", "experiment_name")


async def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **reward_kwargs: Any
) -> dict[str, Any]:
    """Score one sample, as `reward_kwargs` say. The result has `score`, and the scorer's other keys.

    Raises `MaskedSampleError` for a failure that `on_failure` does not score. Any other error, as for a
    bad key or a pool that cannot start, also ends verl's run.
    """
    caller = _Caller.of(callers_config())
    sample = {
        "data_source": data_source,
        "solution_str": solution_str,
        "ground_truth": ground_truth,
        "extra_info": extra_info,
    }
    async with ending_the_run_on_errors(caller.mode):
        return await caller.function(reward_kwargs).score(sample, reward_kwargs)


class _Caller:
    """A reward manager's config, and the functions that were made for it."""

    _lock: ClassVar = threading.Lock()
    _by_id: ClassVar[dict[int, "_Caller"]] = {}

    def __init__(self, config: DictConfig | None) -> None:
        self._config = config  # So that its id stays its own.
        self.mode = Mode.of(config)
        self._functions: dict[str, _ByScorer | _ByRecipe] = {}

    @classmethod
    def of(cls, config: DictConfig | None) -> "_Caller":
        with cls._lock:
            if id(config) not in cls._by_id:
                cls._by_id[id(config)] = cls(config)
            return cls._by_id[id(config)]

    def function(self, kwargs: Mapping[str, Any]) -> "_ByScorer | _ByRecipe":
        # Other values may differ from sample to sample, under a reward manager of the user's own.
        own = {key: plain(kwargs[key]) for key in kwargs if key in _SCORER_KEYS or key in _RECIPE_KEYS}
        name = digest([own, sorted(kwargs)])
        with self._lock:
            if name not in self._functions:
                kind = _ByScorer if kwargs.get("recipe") is None else _ByRecipe
                decide = Verdicts(self.mode, own)
                self.mode.check_for_rewards(decide.scored_kinds)
                self._functions[name] = kind(kwargs, decide)
            return self._functions[name]


class _ByScorer:
    def __init__(self, kwargs: Mapping[str, Any], decide: Verdicts) -> None:
        self._verdicts = decide
        name = scorer.MATH if kwargs.get("scorer") is None else scorer.check_name(kwargs["scorer"])
        further = {key: value for key, value in kwargs.items() if key not in (*_SCORER_KEYS, "recipe")}
        if not isinstance(named := kwargs.get("scorer_kwargs", {}), Mapping):
            raise ShardConfigError(f"scorer_kwargs must be a mapping, not {shown(named)}.")
        for key in [*further, *named] if name == scorer.MATH else ():
            if key not in _OF_VERL:
                raise ShardConfigError(
                    f"reward_kwargs has {key!r}, and neither a scorer nor a recipe to take it."
                    + did_you_mean(key, [*_SCORER_KEYS, "recipe"])
                )
        once = [key for key, value in further.items() if key in _OF_VERL or OmegaConf.is_config(value)]
        constants = {**{key: further[key] for key in once}, **named}
        self._keys = [key for key in further if key not in constants]
        options = {"workers": decide.mode.reward_actors} | {k: kwargs[k] for k in _POOL_KEYS if k in kwargs}
        self._pool = Shared.of(
            [name, options, sorted(self._keys), {key: plain(value) for key, value in constants.items()}],
            functools.partial(_start_pool, name, self._keys, _detached(constants), options),
        )

    async def score(self, sample: dict[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        item = sample | {key: kwargs[key] for key in self._keys}
        outcome = await self._pool.run(lambda pool: pool.asubmit(item))
        result, extras = outcome.value if outcome.ok else (None, None)
        rule = self._verdicts.rule
        score = rule.of_result(result) if outcome.ok else rule.score(outcome)
        return await self._verdicts.give(score, extras, str(sample["data_source"]), self._pool.exchange)


class _ByRecipe:
    def __init__(self, kwargs: Mapping[str, Any], decide: Verdicts) -> None:
        self._verdicts = decide
        given = {
            key: plain(value) for key, value in kwargs.items() if key not in _OF_VERL and value is not None
        }
        self._recipe = Recipe.of(given, _RECIPE_KEYS, "With a recipe, reward_kwargs")
        self._retries = given.get("retries", 0)

    async def score(self, sample: dict[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        async def verify(gym: ShardSet) -> Outcome:
            if isinstance(row := row_or_failure(sample["extra_info"]), Failure):
                return Outcome(0, failure=row)
            options = {"retries": self._retries, **self._recipe.options}
            return (await gym.averify([row], [sample["solution_str"]], **options))[0]

        shards = self._recipe.shards
        score = self._verdicts.rule.score(await shards.run(verify))
        return await self._verdicts.give(score, None, str(sample["data_source"]), shards.exchange)


def _detached(values: Mapping[str, Any]) -> dict[str, Any]:
    """A scorer may read a nested kwarg by attribute, as it can under verl."""
    return {
        key: OmegaConf.create(plain(value)) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


def _start_pool(name: str, keys: list[str], constants: dict[str, Any], options: dict[str, Any]) -> WorkerPool:
    warmup = functools.partial(scorer.warm_up, name, [*keys, *constants], _SCORER_KEYS)
    try:
        return WorkerPool(scorer.Scorer, init_args=(name, constants), warmup=warmup, **options)
    except ShardGymError as error:
        raise type(error)(
            f"The pool of reward.custom_reward_function.reward_kwargs ({name}) did not start. {error}"
        ) from None
