"""Scoring of math answers with math-verify, in a local pool that kills what does not end."""

import importlib.util
import logging
import numbers
import os
import threading
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.outcome import Outcome
from shardgym.pools.pool import WorkerPool

__all__ = ["compute_score", "compute_scores", "failure_counts", "score_pair", "shutdown", "warmup"]

logger = logging.getLogger(__name__)

GroundTruth = str | float | Decimal | numbers.Real

_WORKERS_VARIABLE = "SHARDGYM_MATH_WORKERS"
_WARMUP_ANSWERS = (
    "42",
    r"-\frac{3}{4}",
    r"2\sqrt{3} + \pi",
    "x^2 + 2x + 1",
    "(1, 2]",
    r"\{1, 2\}",
    "y = 0.5x",
)


class MissingExtraError(ShardGymError, ImportError):
    """math-verify is not installed."""


class _Shared:
    """The pool and the counts of this process. A fork starts with neither."""

    lock: threading.Lock
    start_lock: threading.RLock
    pool: WorkerPool | None
    failures: Counter[str]

    @classmethod
    def reset(cls) -> None:
        cls.lock, cls.start_lock, cls.pool, cls.failures = (
            threading.Lock(),
            threading.RLock(),
            None,
            Counter(),
        )


_Shared.reset()
os.register_at_fork(after_in_child=_Shared.reset)


def compute_score(
    model_output: str, ground_truth: GroundTruth, timeout_score: float = 0.0, timeout: float = 30
) -> float:
    """1.0 if the output's answer equals the ground truth, and 0.0 if not. Called as verl's scorer is.

    With no verdict, as after `timeout` seconds, this gives `timeout_score`, logs why, and counts it in
    `failure_counts`. Safe from any thread. Raises `ImportError` if math-verify is not installed.
    """
    pair = _pair(model_output, ground_truth)
    outcome = _pool().submit(pair, timeout=arguments.positive("timeout", timeout)).result()
    _note(outcome, pair)
    return float(outcome.value) if outcome.ok else timeout_score


def compute_scores(
    model_outputs: Iterable[str], ground_truths: Iterable[GroundTruth], timeout: float = 30
) -> list[Outcome[float]]:
    """An outcome for each pair, in order, so that having no verdict is never taken for a wrong answer.

    Raises `ShardConfigError` if the lengths differ, and `ImportError` if math-verify is not installed.
    """
    if isinstance(model_outputs, str) or isinstance(ground_truths, str):
        raise ShardConfigError("compute_scores takes two lists. For one answer, call compute_score.")
    outputs, truths = list(model_outputs), list(ground_truths)
    if len(outputs) != len(truths):
        raise ShardConfigError(f"Got {len(outputs)} model outputs and {len(truths)} ground truths.")
    pairs = list(map(_pair, outputs, truths))
    outcomes = _pool().map(pairs, timeout=arguments.positive("timeout", timeout))
    for outcome, pair in zip(outcomes, pairs, strict=True):
        _note(outcome, pair)
    return outcomes


def failure_counts() -> Counter[str]:
    """How many answers have had no verdict in this process, by kind of failure, such as `timeout`."""
    with _Shared.lock:
        return _Shared.failures.copy()


def shutdown() -> None:
    """End the pool's processes, once the answers under way are scored. The next call starts them again."""
    with _Shared.start_lock:
        pool, _Shared.pool = _Shared.pool, None
    if pool is not None:
        pool.shutdown(wait=True)


def score_pair(pair: tuple[str, GroundTruth]) -> float:
    """Score `(model_output, ground_truth)` in this process, with no time limit: for a `WorkerPool`.

    With no verdict this raises: `ValueError` for a ground truth that cannot be read, or what SymPy raised.
    """
    from shardgym.rewards.verdict import is_right

    return float(is_right(*_pair(*pair)))


def warmup() -> None:
    """Load math-verify and fill its parser's caches: the `warmup` for a pool of `score_pair`."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its alarms are off.
    for answer in _WARMUP_ANSWERS:
        score_pair((f"The answer is $\\boxed{{{answer}}}$.", "x + 1"))
    score_pair(("With no box, the answer is 42.", "x + 1"))


def _pair(model_output: Any, ground_truth: Any) -> tuple[str, str]:
    if not isinstance(model_output, str):
        raise ShardConfigError(f"model_output must be text, not {shown(model_output)}.")
    return str(model_output), _as_text(ground_truth)


def _as_text(truth: Any) -> str:
    if type(truth).__name__ == "ndarray" and truth.ndim == 0:
        truth = truth[()]
    if isinstance(truth, bool) or not isinstance(truth, str | numbers.Real | Decimal):
        raise ShardConfigError(f"ground_truth must be text or a number, not {shown(truth)}.")
    if isinstance(truth, numbers.Integral):
        return f"{Decimal(int(truth)):f}"  # `str` refuses over 4,300 digits.
    if isinstance(truth, str | numbers.Rational):
        return str(truth)
    number = Decimal(str(truth))
    if number.is_nan():
        raise ShardConfigError(
            "ground_truth is NaN, as for a missing cell. Drop the row, or give its answer."
        )
    if number.is_infinite():
        return r"-\infty" if number < 0 else r"\infty"
    # In full, as 2e-9 may also mean Euler's number, and with a point, which says that it may be rounded.
    digits = f"{number:f}"
    return digits if "." in digits else f"{digits}.0"


def _note(outcome: Outcome, pair: tuple[str, str]) -> None:
    if outcome.failure is not None:
        with _Shared.lock:
            _Shared.failures[outcome.failure.kind] += 1
        logger.warning("No verdict on the output that ends in %r (%s)", pair[0][-80:], outcome.failure)


def _pool() -> WorkerPool:
    with _Shared.start_lock:
        if _Shared.pool is None:
            if importlib.util.find_spec("math_verify") is None:
                raise MissingExtraError("Scoring math needs math-verify. Run: pip install 'shardgym[math]'")
            _Shared.pool = WorkerPool.local(score_pair, _workers(), warmup=warmup)
        return _Shared.pool


def _workers() -> int:
    if given := os.environ.get(_WORKERS_VARIABLE, "").strip():
        return arguments.count(_WORKERS_VARIABLE, int(given) if given.isdecimal() else given)
    # Two at least, so that one hang does not stop all scoring.
    return min(max(len(os.sched_getaffinity(0)), 2), 8)
