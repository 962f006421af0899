"""What `shardgym status` is told of episodes. Each call counts as a row, and each episode's return as a reward."""

from collections.abc import Mapping

from shardgym.outcome import Outcome, is_reward, reward_of
from shardgym.shards.episodes.wire import RESET, STEP, VERIFY
from shardgym.status.meter import Reward
from shardgym.status.notices import NO_SHARD, Load
from shardgym.status.posting import Reporter


class EpisodeCounter:
    """For one episode, on its caller's thread. One in which a call has failed has no return."""

    __slots__ = ("_meter", "_reporter", "_return", "_reward")

    def __init__(self, reporter: Reporter, shard: str | None) -> None:
        self._reporter = reporter
        self._meter = reporter.meter(shard or NO_SHARD, scored=False)
        self._return: float | None = 0.0
        self._reward: Reward | None = None

    def count(self, verb: str, outcome: Outcome) -> Outcome:
        if outcome.failure is not None:
            self._meter.count((outcome,), (outcome.failure,))
            self._return = None
        else:
            self._meter.count((outcome,), ())
            try:
                self._score(verb, outcome)
            except Exception:  # The value is the environment's own.
                self._return = None
        self._reporter.counted()
        return outcome

    def _score(self, verb: str, outcome: Outcome) -> None:
        if verb == STEP and self._return is not None:
            _, reward, terminated, truncated, _ = outcome.value
            self._return += (
                0.0 if reward is None else float(reward)
            )  # OpenEnv's may score only the last step.
            if terminated or truncated:
                if reward is not None and self._reward is None and is_reward(self._return):
                    self._reward = self._meter.count_reward(self._return)
                self._return = None
        elif verb == RESET:
            self._return, self._reward = 0.0, None
        elif verb == VERIFY and (reward := reward_of(outcome.value)) is not None:
            self._reward = self._meter.count_reward(reward, in_place_of=self._reward)


def loads(metrics: Mapping[str, float]) -> dict[str, Load]:
    """From the holder's `metrics()`."""
    shards = [name.removesuffix("/episodes/open") for name in metrics if name.endswith("/episodes/open")]
    return {
        shard: Load(
            episodes_open=int(metrics[f"{shard}/episodes/open"]),
            episodes_waiting=int(metrics[f"{shard}/episodes/waiting"]),
        )
        for shard in shards
    }
