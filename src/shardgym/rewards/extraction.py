"""Finds the final answer in a model's output or in a worked solution. Text in, text out."""

import re
from dataclasses import dataclass
from itertools import accumulate

# How much longer and deeper than the ground truth an answer may be.
_SPARE_CHARS = 1000
_SPARE_DEPTH = 12

_BRACKET = re.compile(r"[()\[\]{}]")
_OPENED_IN_A_LOOP = re.compile(rf"([(\[{{][^)\]}}]{{0,30}}?)\1{{{_SPARE_DEPTH},}}")
_BOX = r"\\(?:boxed|fbox|framebox)"
_BOX_START = re.compile(_BOX)
_BRACES = re.compile(rf"(?P<box>{_BOX}\s*\{{)|\\[\\{{}}]|[{{}}]")
_BOX_WITH_NO_BRACES = re.compile(r"\\boxed\s+([^\s${][^$\n]{0,80})(?:\$|\Z)")
_PERCENT_SIGN = re.compile(r"(?:\s|\\[,;! )]|\$){0,6}\\?%")
_JOINING_WORD = re.compile(r"\b(?:and|or)\b|[,;]")
_NEW_SENTENCE = re.compile(r"[.!?][\s$]+[A-Z]")
_SECOND_THOUGHT = re.compile(r"(?i:final answer).{0,100}?\sis:?\s*(?:[-$\d]|\\[(\[])")
_GSM8K_OUTPUT = re.compile(r"####[ \t]*(-?\\?\$?-?\d[\d,./]*\\?%?)\s*\Z")
_BARE_LATEX = re.compile(r"(?=.*\\[a-z])(?:\\[a-zA-Z]+(?![a-zA-Z])|[a-zA-Z](?![a-zA-Z])|[^a-zA-Z$\n])+")
_STATED = re.compile(r"(?i:answer(?: is:?|:))\s*(.+)\Z")

_MATH_OR_MISREAD_NUMBER = re.compile(
    r"\$\$[^$]{1,500}\$\$|\$[^$\n]{1,500}\$|\\\(.{1,500}?\\\)|\\\[[\s\S]{1,500}?\\\]"
    r"|(?:(?<![^\s=*(])|(?<=[a-z]:))(?P<number>-?\d[\d,]{0,30}(?:\.\d+)?"
    r"(?:[eE][-+]?\d+|\s?(?:[x×*]|\\times)\s?10(?:\^-?\d+|\^\{-?\d+\}|⁻?[⁰¹²³⁴-⁹]+)|\s?\\?%"  # noqa: RUF001
    r"|(?::\d\d){1,2}(?:\s?(?i:[ap]\.?m\b))?))"
)


@dataclass(frozen=True)
class _Box:
    start: int
    end: int
    content: str


def marked_answer(output: str) -> str | None:
    """What a model boxed, put after `####` or wrote alone. None if its answer has to be searched for."""
    if boxes := _boxes(output):
        return None if _SECOND_THOUGHT.search(output, boxes[-1].end) else _last_answer(output, boxes)
    if unbraced := _BOX_WITH_NO_BRACES.findall(output):
        return str(unbraced[-1]).strip()
    if line := _GSM8K_OUTPUT.search(output[-200:]):
        return line[1]
    return output.strip() if len(output) <= 200 and _BARE_LATEX.fullmatch(output.strip()) else None


def truth_answer(truth: str) -> str:
    """The answer in a ground truth, which may be a whole solution."""
    if boxes := _boxes(truth):
        return _last_answer(truth, boxes)
    if unbraced := _BOX_WITH_NO_BRACES.findall(truth):
        return str(unbraced[-1]).strip()
    if "####" in truth:
        return truth.rpartition("####")[2].strip().partition("\n")[0]
    return stated_answer(truth) or truth.strip()


def stated_answer(text: str) -> str | None:
    """What follows `answer is` or `Answer:` on the last line."""
    stated = _STATED.search(text.strip())
    return stated[1] if stated else None


def searchable(output: str) -> str:
    """Puts dollars around `6.2e14`, `35%` and `2:30` in prose, where math-verify would take only a part.

    Drops brackets that were opened in a loop, on which its parser would take minutes.
    """
    output = _OPENED_IN_A_LOOP.sub(" ? ", output)
    return _MATH_OR_MISREAD_NUMBER.sub(lambda found: f"${found[0]}$" if found["number"] else found[0], output)


def has_balanced_braces(text: str) -> bool:
    depth = 0
    for token in _BRACES.finditer(text):
        depth += 1 if token["box"] or token[0] == "{" else -(token[0] == "}")
        if depth < 0:
            return False
    return depth == 0


def is_runaway(answer: str, truth: str) -> bool:
    """Whether a model looped inside its box. The parser would take minutes, and the loop escape its 0."""
    too_long = len(answer) > _SPARE_CHARS + 4 * len(truth) and not answer.lstrip("-").isdecimal()
    return too_long or _depth(answer) > _SPARE_DEPTH + _depth(truth)


def _depth(text: str) -> int:
    return max(accumulate(1 if each in "([{" else -1 for each in _BRACKET.findall(text)), default=0)


def _boxes(text: str) -> list[_Box]:
    """The closed boxes that hold something. One pass, as a looping model may open thousands."""
    first = _BOX_START.search(text)
    if first is None:
        return []
    opened: list[re.Match[str]] = []
    boxes: list[_Box] = []
    for token in _BRACES.finditer(text, first.start()):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())["box"]:
            holds_a_box = boxes and boxes[-1].start > opening.start()
            if not holds_a_box and (content := text[opening.end() : token.start()].strip()):
                sign = r"\%" if _PERCENT_SIGN.match(text, token.end()) and "%" not in content else ""
                boxes.append(_Box(opening.start(), token.end(), content + sign))
    return boxes


def _last_answer(text: str, boxes: list[_Box]) -> str:
    """The last box, with those listed just before it, so that boxing several guesses wins nothing."""
    listed = [boxes[-1]]
    for box in reversed(boxes[:-1]):
        gap = text[box.end : listed[-1].start]
        # The distances are math-verify's.
        joined = len(gap) < 70 and _JOINING_WORD.search(gap) and not _NEW_SENTENCE.search(gap)
        if len(gap) >= 10 and not joined:
            break
        listed.append(box)
    return ", ".join(dict.fromkeys(box.content for box in reversed(listed)))
