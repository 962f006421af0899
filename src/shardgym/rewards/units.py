"""Takes the unit off an answer. math-verify's own way also takes the `t` off `2t` and `\\cos t`."""

import re

_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|mathrm|operatorname) ?"
_POWER = r"(?:\^ ?(?:\d|\{ ?-?\d ?\})|\{\^\d\})?"
_SET_AS_TEXT = (
    rf"(?:{_TEXT}\{{(?! ?(?:and ?\}}|or\b|not\b))(?:[^{{}}\d]|\^\d|\^\{{-?\d\}})+\}}|\\AA\b){_POWER}"
)
_DEGREES = r"(?:\{ ?\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree"
_END = r"(?= ?(?:$|[,;)\]]|\\right|\\\}|\\text ?\{ ?(?:and|or) ?\}))"
_FRACTION_OF_UNITS = re.compile(rf"(?<=[\d}} ])\\frac ?\{{({_SET_AS_TEXT})\}} ?\{{({_SET_AS_TEXT})\}}$")
_WRITTEN_AS_UNIT = re.compile(
    rf"(?<=[\w}})\]%]) ?(?:(?:{_DEGREES}) ?(?:[CF]|{_TEXT}\{{ ?[CF]\}})"
    rf"|(?:(?:{_DEGREES}|/|\\mu) ?)?{_SET_AS_TEXT}(?: ?(?:(?:/|\\cdot) ?)?{_SET_AS_TEXT}){{0,8}}){_END}"
)

# Symbols that are seldom a product of variables, and those that may well be one.
_METRIC = "km|cm|mm|nm|kg|mL"
_SYMBOLS = (
    f"{_METRIC}|dm|mg|ml|ft|in|yd|lbs?|oz|hrs?|min|sec|mph|mol|deg|rad|sq|cc|st|nd|rd|th"
    "|[kMG]?Hz|[kMG]?eV|kJ|kW|k?Pa|atm|amu|USD"
)
_LETTERS = r"[mgshlLJVWNK]|\\Omega"
_WORD = rf"(?:{_SYMBOLS}|{_LETTERS}|[A-Za-z][a-z]{{2,20}})(?![a-zA-Z]){_POWER}"
_BARE = re.compile(rf"(?<=[\d}} %])(?<!\\) ?(?P<unit>{_WORD}(?:(?:[ /]| of ){_WORD}){{0,3}})$")
_SYMBOL = re.compile(rf"(?:{_SYMBOLS})\b")
_SYMBOL_IN_A_LIST = re.compile(rf"(?<=\d) (?:{_METRIC}){_POWER}(?=,|$)")
_LETTER = re.compile(rf"(?:{_LETTERS})\b")
_QUANTITY = re.compile(
    r"(?:[a-zA-Z] ?= ?)?(?:[-+\d.,/^{}() ]|\\%|(?<=\d)[eE]|\\(?:frac|sqrt|pi|times|cdot))+"
)
_NOT_UNITS = re.compile(r"\b(?:sin|cos|tan|cot|log|exp|and|not|plus|minus|squared|cubed|factorial)\b")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf" ?(?:{_TEXT}\{{ ?)?({'|'.join(_SCALES)})\b")


def without_units(text: str) -> list[str]:
    """The answer with no unit. Two readings where it is unclear, as for `5 m` or `2 million`."""
    text = _FRACTION_OF_UNITS.sub(r"\1/\2", _SYMBOL_IN_A_LIST.sub("", text))
    if written := _WRITTEN_AS_UNIT.search(text):
        return [_WRITTEN_AS_UNIT.sub("", text).strip(), *_scaled(text, written.start())]
    bare = _BARE.search(text)
    if bare is None or _NOT_UNITS.search(bare["unit"]):
        return [text]
    quantity, unit = text[: bare.start()].strip(), bare["unit"]
    if not _QUANTITY.fullmatch(quantity):
        return [text]
    if _SYMBOL.match(unit) or _LETTER.match(unit):
        return [quantity, text]
    return [quantity, *_scaled(text, bare.start())] if _is_word(unit) else [text]


def _scaled(text: str, start: int) -> list[str]:
    scale = _SCALE.match(text, start)
    return [rf"{text[:start]} \times 10^{{{_SCALES[scale[1]]}}}"] if scale else []


def _is_word(letters: str) -> bool:
    """Tells `eggs` from `xyz` and `abc`: variables are multiplied in the order of the alphabet."""
    in_order = list(letters) == sorted(set(letters))
    return not in_order and re.search("[aeiouAEIOU]", letters) is not None
