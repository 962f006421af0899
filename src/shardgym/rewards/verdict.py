"""Judges one output against one ground truth. Only workers import this: it loads SymPy."""

import functools
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

from shardgym.rewards import clock, extraction
from shardgym.rewards.spelling import Spelling, spellings, tidy
from shardgym.rewards.structure import is_undefined, same_answer

# The answers to one question repeat. Both caches are bounded in entries, and their keys in length.
CACHED_VERDICTS = 8192
CACHED_TRUTHS = 1024
CACHED_CHARS = 400

_SEARCH = [ExprExtractionConfig(), LatexExtractionConfig()]
_WHOLE = [LatexExtractionConfig(normalization_config=replace(_SEARCH[1].normalization_config, units=False))]
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_MISSING = {"", "nan", "null", "<na>", "n/a"}
_AS_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|math(?:rm|bf|it)) ?\{([^{}]*)\}")
_WORDS = re.compile(r"\(?([^\W\d_]+(?:[ '-][^\W\d_]+)*)\)?\.?")
_PROSE = re.compile(r"(?<![\\a-zA-Z])(?!(?:and|or)\b)[a-zA-Z][a-z]+(?![a-zA-Z])")
_COMMAND_WITH_WORDS = re.compile(r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|begin|end) ?(?:\{[^{}]*\})+")
_IN_BASE = re.compile(r"\d+_\{?(\d+)\}?")


@dataclass(frozen=True)
class _Reading:
    """`value` is None where the parser refuses. `text` is math-verify's normal form, with no spaces."""

    spelling: Spelling
    value: Any
    text: str


def is_right(output: str, ground_truth: str) -> bool:
    """Raises `ValueError` if the ground truth cannot be read, and whatever a comparison raises."""
    truth = extraction.truth_answer(ground_truth)
    if truth.strip("$ ").lower() in _MISSING:
        raise ValueError(f"There is no answer in the ground truth {ground_truth!r:.80}")
    answer = extraction.marked_answer(output)
    if answer is None:
        return _search(output, truth)
    return answer == truth or _judge(answer, truth)


def _search(output: str, truth: str) -> bool:
    # math-verify's own alarms stay off: it reports them as a wrong answer, and some hangs outlast them.
    found = parse(extraction.with_numbers_as_latex(output), _SEARCH, parsing_timeout=None)
    if not found:
        return False
    value, text = found[0], found[-1] if isinstance(found[-1], str) else ""
    if isinstance(value, str) or _is_misread(text) or clock.read_time(tidy(truth)):
        return _judge(text, truth)
    reading = _Reading(Spelling(text), value, text.replace(" ", ""))
    return _any_match([reading], tidy(truth))


def _is_misread(text: str) -> bool:
    return ":" in text or spellings(tidy(text)) != [Spelling(text)]


def _judge(answer: str, truth: str) -> bool:
    short = len(answer) + len(truth) <= CACHED_CHARS
    return (_cached_verdict if short else _verdict)(answer, truth)


def _verdict(answer: str, truth: str) -> bool:
    answer, truth = tidy(answer), tidy(truth)
    if not answer:
        return False
    if answer == truth or _words(answer) == _words(truth) is not None:
        return True
    if (on_the_clock := _same_time(answer, truth)) is not None:
        return on_the_clock
    bases = {found[1] for text in (answer, truth) if (found := _IN_BASE.fullmatch(text))}
    # The parser drops the base.
    return len(bases) < 2 and not extraction.is_runaway(answer, truth) and _any_match(_read(answer), truth)


_cached_verdict = functools.lru_cache(CACHED_VERDICTS)(_verdict)


def _same_time(answer: str, truth: str) -> bool | None:
    """None if neither is a time."""
    given, wanted = clock.read_time(answer), clock.read_time(truth)
    if given and wanted:
        return clock.same_time(given, wanted)
    if wanted and wanted.certain:
        return clock.is_the_hour(wanted, answer)
    if given and clock.is_the_hour(given, truth):
        return True
    return None


def _any_match(answers: list[_Reading], truth: str) -> bool:
    truths = (_cached_truth if len(truth) <= CACHED_CHARS else _read_truth)(truth)
    pairs = [(wanted, given) for wanted in truths for given in answers if _comparable(wanted, given)]
    # Equal texts settle it before any algebra can blow up.
    if any(wanted.text == given.text != "" for wanted, given in pairs):
        return True
    if all(wanted.value is None for wanted in truths) and not _is_label(truth):
        raise ValueError(f"math-verify cannot read the ground truth {truth!r:.80}")
    return any(
        same_answer(wanted.value, given.value)
        for wanted, given in pairs
        if wanted.value is not None and given.value is not None
    )


def _comparable(truth: _Reading, answer: _Reading) -> bool:
    """35% is 35 or 0.35, but it is not 0.35%."""
    one, other = truth.spelling, answer.spelling
    return not ((one.at_face and other.hundredths) or (one.hundredths and other.at_face))


def _read(text: str) -> list[_Reading]:
    return [_Reading(spelling, *_parse(spelling.latex)) for spelling in spellings(text)]


def _read_truth(truth: str) -> list[_Reading]:
    """With no value where the parser's would be nonsense: it takes prose for a product of letters."""
    return [
        replace(each, value=None)
        if each.value is not None and (is_undefined(each.value) or _is_prose(each.spelling.latex))
        else each
        for each in _read(truth)
    ]


_cached_truth = functools.lru_cache(CACHED_TRUTHS)(_read_truth)


def _parse(latex: str) -> tuple[Any, str]:
    if number := _NUMBER.fullmatch(latex):
        # `int` refuses a text of over 4,300 digits.
        return sympy.Float(latex) if number[1] else sympy.Integer(int(Decimal(latex))), latex
    # Without `first_match`, math-verify settles for any piece that parses.
    found = extraction.has_balanced_braces(latex) and parse(
        f"\\boxed{{{latex}}}", _WHOLE, extraction_mode="first_match", parsing_timeout=None
    )
    if not found:
        return None, latex.replace(" ", "")
    value = found[0] if isinstance(found[0], sympy.Basic | sympy.MatrixBase) else None
    return value, (found[-1] if isinstance(found[-1], str) else latex).replace(" ", "")


def _words(text: str) -> str | None:
    """An answer that is only words, such as `\\text{(B)}` or `No solution`, in one spelling."""
    found = _WORDS.fullmatch(" ".join(_AS_TEXT.sub(r"\1", text).split()))
    return found[1].casefold() if found else None


def _is_label(truth: str) -> bool:
    """Words that are the answer itself, so that any other answer is wrong."""
    return _words(truth) is not None and not _is_prose(truth)


def _is_prose(latex: str) -> bool:
    words = _PROSE.findall(_COMMAND_WITH_WORDS.sub(" ", latex))
    spoken = [word for word in words if re.search("[aeiou]", word) and word != "".join(sorted(set(word)))]
    return len(words) >= 3 and len(spoken) >= 2
