"""The workload and the baseline of `python -m benchmarks.pools --only groups`.

Each truth has 8 different outputs of about 1,500 characters, and 6 of them are right. Half of those spell the
answer as the truth does, and half in another way. The 2 wrong answers differ. Each round draws new truths.
"""

import logging
import random
from collections.abc import Callable

GROUP = 8
STEPS = 12

Pair = tuple[str, str]


def plain_math_verify(pair: Pair) -> float:
    """As verl calls it, less what only costs time: the alarms, for which the pool stands in, and the report."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    output, truth = pair
    truths = parse(f"\\boxed{{{truth}}}", [LatexExtractionConfig()], parsing_timeout=None)
    answers = parse(output, [ExprExtractionConfig(), LatexExtractionConfig()], parsing_timeout=None)
    # Each list ends with its text, so that equal texts are found before any algebra.
    return float(verify(truths[::-1], answers[::-1], timeout_seconds=None))


def warm(score: Callable[[Pair], float]) -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its alarms are off.
    for pair in items(12 * GROUP, seed=-1)[0]:
        score(pair)


def items(count: int, seed: int) -> tuple[list[Pair], list[float]]:
    """Pairs of output and truth, group by group, and the right score for each."""
    draw = random.Random(seed)
    pairs, scores = [], []
    while len(pairs) < count:
        kind = len(pairs) // GROUP % 6
        numbers = draw.randint(2, 99), draw.randint(102, 999), draw.choice([2, 3, 5, 7, 11])
        truth, other = _spellings(*numbers, off=0)[kind]
        answers = [(truth, 1.0), (other, 1.0)] * 3
        answers += [(_spellings(*numbers, off=off)[kind][off % 2], 0.0) for off in (1, 2)]
        for answer, score in draw.sample(answers, GROUP):
            pairs.append((_output(answer, draw), truth))
            scores.append(score)
    return pairs[:count], scores[:count]


def _spellings(a: int, b: int, c: int, off: int) -> list[tuple[str, str]]:
    """Two spellings each of an integer, a fraction, a root, a polynomial, an interval and a set."""
    a += off
    return [
        (f"{a * b}", f"x = {a * b}"),
        (rf"\frac{{{a}}}{{{b}}}", rf"\dfrac{{{a * c}}}{{{b * c}}}"),
        (rf"{a}\sqrt{{{c}}}", rf"\sqrt{{{a * a * c}}}"),
        (f"x^2 + {a + b}x + {a * b}", f"(x + {a})(x + {b})"),
        (f"({a}, {b}]", rf"\left({a}, {b}\right]"),
        (rf"\{{{a}, {b}\}}", rf"\{{{b}, {a}\}}"),
    ]


def _output(answer: str, draw: random.Random) -> str:
    steps = []
    for number in range(1, STEPS + 1):
        p, q = draw.randint(2, 99), draw.randint(2, 99)
        steps.append(
            rf"Step {number}: we put \( y = {p} \) into the equation, and then simplify both of its sides:"
            f"\n\\[\n\\frac{{{q}y + {p}}}{{{p}}} = {q + 1}\n\\]\n"
        )
    return "\n".join([*steps, rf"Therefore, the answer is \(\boxed{{{answer}}}\)."])
