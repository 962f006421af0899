"""Judges one output against one ground truth. Only workers import this: it loads SymPy."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from shardgym.rewards import clock, extraction, parsing
from shardgym.rewards.spelling import Spelling, spellings, tidy
from shardgym.rewards.structure import is_undefined, same_answer

# The answers to one question repeat. The caches are bounded in entries, and their keys in length.
CACHED_VERDICTS = 8192
CACHED_TRUTHS = 1024
CACHED_CHARS = 400

_MISSING = {"", "nan", "null", "<na>", "n/a"}
_AS_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|math(?:rm|bf|it)) ?\{([^{}]*)\}")
_WORDS = re.compile(r"\(?([^\W\d_]+(?:[ '-][^\W\d_]+)*)\)?\.?")
_PROSE = re.compile(r"(?<![\\a-zA-Z])(?!(?:and|or)\b)[a-zA-Z][a-z]+(?![a-zA-Z])")
_COMMAND_WITH_WORDS = re.compile(r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|begin|end) ?(?:\{[^{}]*\})+")
_NO_SENTENCE = re.compile(r"(?!.*[a-zA-Z]{2}.* [a-zA-Z]{2}).{1,200}")
_COMMAS_ONLY = re.compile(r"-?\d{1,3}(?:,\d{3})+")
_LONG_RATIO = re.compile(r"\d{1,99}(?: ?: ?\d{1,99}){2,}")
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
    right = _search(output, truth) if answer is None else (answer == truth or _judge(answer, truth))
    if not right and not (_cached_is_legible if len(truth) <= CACHED_CHARS else _is_legible)(truth):
        raise ValueError(f"math-verify cannot read the ground truth {truth!r:.80}")
    return right


def _is_legible(truth: str) -> bool:
    """Whether an answer that does not match this truth is known to be wrong."""
    truth = tidy(truth)
    if truth == "None":  # An answer in some data sets, and a missing cell in more.
        return False
    if clock.read_time(truth) or _LONG_RATIO.fullmatch(truth) or _is_label(truth):
        return True
    return any(each.value is not None for each in _truths(truth, parsing.needs_case(truth)))


_cached_is_legible = functools.lru_cache(CACHED_TRUTHS)(_is_legible)


def _search(output: str, truth: str) -> bool:
    if _NO_SENTENCE.fullmatch(whole := output.strip()) and _judge(whole, truth):
        return True
    if (stated := extraction.stated_answer(output[-200:])) and _words(stated) and _judge(stated, truth):
        return True  # math-verify finds no words.
    value, text = parsing.search(extraction.searchable(output))
    if not text:
        return False
    # Where we can read the text, our reading stands. math-verify joins what it finds in a row with "and".
    answer = text.replace(" and ", ", ")
    if value is None or _is_readable(tidy(answer)):
        return _judge(answer, truth)
    truth = tidy(truth)
    return _any_match([_Reading(Spelling(text), value, text.replace(" ", ""))], truth, cased=False)


def _is_readable(answer: str) -> bool:
    return bool(clock.read_time(answer)) or any(each.value is not None for each in _read(answer, cased=False))


def _judge(answer: str, truth: str) -> bool:
    short = len(answer) + len(truth) <= CACHED_CHARS
    return (_cached_verdict if short else _verdict)(answer, truth)


def _verdict(answer: str, truth: str) -> bool:
    truth = tidy(truth)
    if "," in truth and _COMMAS_ONLY.fullmatch(answer):  # Beside a list, 120,240 is a list.
        answer = answer.replace(",", ", ")
    answer = tidy(answer)
    if not answer:
        return False
    cased = parsing.needs_case(truth) or parsing.needs_case(answer)
    if answer == truth or (_words(answer) == _words(truth) is not None and not _is_product(truth)):
        return True
    if (on_the_clock := _same_time(answer, truth)) is not None:
        return on_the_clock
    if _LONG_RATIO.fullmatch(answer) or _LONG_RATIO.fullmatch(truth):
        return _same_ratio(answer, truth)
    if extraction.is_runaway(answer, truth):
        return False
    bases = {found[1] for text in (answer, truth) if (found := _IN_BASE.fullmatch(text))}
    # The parser drops the base.
    return len(bases) < 2 and _any_match(_read(answer, cased), truth, cased)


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


def _same_ratio(answer: str, truth: str) -> bool:
    """For three terms or more. The parser divides, so that 1:2:3 would be 1:3:2."""
    if not (_LONG_RATIO.fullmatch(answer) and _LONG_RATIO.fullmatch(truth)):
        return False
    given, wanted = ([int(term) for term in text.split(":")] for text in (answer, truth))
    return any(given) and [term * sum(wanted) for term in given] == [term * sum(given) for term in wanted]


def _any_match(answers: list[_Reading], truth: str, cased: bool) -> bool:
    truths = _truths(truth, cased)
    pairs = [(wanted, given) for wanted in truths for given in answers if _comparable(wanted, given)]
    # Equal texts settle it before any algebra can blow up.
    if any(wanted.text == given.text != "" for wanted, given in pairs):
        return True
    return any(
        same_answer(wanted.value, given.value)
        for wanted, given in pairs
        if wanted.value is not None and given.value is not None
    )


def _comparable(truth: _Reading, answer: _Reading) -> bool:
    """35% is 35 or 0.35, but it is not 0.35%."""
    one, other = truth.spelling, answer.spelling
    return not ((one.at_face and other.hundredths) or (one.hundredths and other.at_face))


def _read(text: str, cased: bool) -> list[_Reading]:
    return [_Reading(each, *parsing.parse_whole(each.latex, cased=cased)) for each in spellings(text)]


def _truths(truth: str, cased: bool) -> list[_Reading]:
    return (_cached_truth if len(truth) <= CACHED_CHARS else _read_truth)(truth, cased)


def _read_truth(truth: str, cased: bool) -> list[_Reading]:
    """With no value where the parser's would be nonsense: it takes prose for a product of letters."""
    return [
        replace(each, value=None)
        if each.value is not None and (is_undefined(each.value) or _is_prose(each.spelling.latex))
        else each
        for each in _read(truth, cased)
    ]


_cached_truth = functools.lru_cache(CACHED_TRUTHS)(_read_truth)


def _words(text: str) -> str | None:
    """An answer that is only words, such as `\\text{(B)}` or `No solution`, in one spelling."""
    found = _WORDS.fullmatch(" ".join(_AS_TEXT.sub(r"\1", text).split()))
    return found[1].casefold() if found else None


def _is_product(truth: str) -> bool:
    """Two letters such as `Mm`, which are no word."""
    return len(truth) == 2 and parsing.needs_case(truth)


def _is_label(truth: str) -> bool:
    """Words that are the answer itself, so that any other answer is wrong."""
    return _words(truth) is not None and not _is_prose(truth)


def _is_prose(latex: str) -> bool:
    words = _PROSE.findall(_COMMAND_WITH_WORDS.sub(" ", latex))
    spoken = [word for word in words if re.search("[aeiou]", word) and word != "".join(sorted(set(word)))]
    return len(words) >= 3 and len(spoken) >= 2
