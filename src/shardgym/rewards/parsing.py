"""Turns LaTeX into SymPy, with math-verify's parser."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from antlr4 import PredictionMode  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import (  # type: ignore[import-untyped]
    ConversionConfig,
    _Latex2Sympy,
    normalize_latex,
)
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse
from math_verify.grader import should_treat_as_complex

from shardgym.rewards.extraction import has_balanced_braces

_KEEPING_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)
_AS_IT_STANDS = replace(_KEEPING_UNITS, boxed="none")
_SEARCH = [ExprExtractionConfig(), LatexExtractionConfig(normalization_config=_KEEPING_UNITS)]

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_FRACTION = re.compile(r"(-?)\\frac\{([0-9]{1,99})\}\{([1-9][0-9]{0,98})\}")
_NUMBERS_SIDE_BY_SIDE = re.compile(r"(?=.*(?: |\..*\.))[\d. ]+")
_NOT_VARIABLES = re.compile(r"\\(?:text[a-z]*|mbox|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_CHAIN = re.compile(r"(?:[^=,;]*[^=,;<>!]=){2,}([^=,;]+)")


class _QuickParser(_Latex2Sympy):  # type: ignore[misc]
    """Predicts in ANTLR's SLL mode, which gives the tree of its default mode or a syntax error.

    The default mode does not cache what it finds for a bracket or a comma, and spends most of a verdict on it.
    """

    def create_parser(self, latex_str: str) -> Any:
        parser = super().create_parser(latex_str)
        parser._interp.predictionMode = PredictionMode.SLL
        return parser


def parse_whole(latex: str, *, cased: bool) -> tuple[Any, str]:
    """The value, or None if the parser refuses, and the text in normal form with no spaces."""
    if number := _NUMBER.fullmatch(latex):
        # `int` refuses a text of over 4,300 digits.
        return sympy.Float(latex) if number[1] else sympy.Integer(int(Decimal(latex))), latex
    if fraction := _FRACTION.fullmatch(latex):
        return sympy.Rational(int(fraction[1] + fraction[2]), int(fraction[3])), latex
    if _NUMBERS_SIDE_BY_SIDE.fullmatch(latex):  # The parser would add them up.
        return None, latex
    text = normalize_latex(latex, _AS_IT_STANDS)
    value = _value(text, cased) if has_balanced_braces(text) else None
    if value is None and (chain := _CHAIN.fullmatch(text)):
        value = _value(chain[1], cased)
    return value, text.replace(" ", "")


def search(output: str) -> tuple[Any, str]:
    """The last value that math-verify finds in prose, or None, and the last text that it tried to read."""
    # Its own alarms stay off: it reports them as a wrong answer, and some hangs outlast them.
    found = parse(output, _SEARCH, parsing_timeout=None)
    value = found[0] if found and not isinstance(found[0], str) else None
    return value, found[-1] if found and isinstance(found[-1], str) else ""


def needs_case(latex: str) -> bool:
    """Whether a letter stands for two variables, as in M/m. The parser's habit is to make them one."""
    letters = set(_NOT_VARIABLES.sub("", latex))
    return any(letter.isupper() and letter.lower() in letters for letter in letters)


def _value(text: str, cased: bool) -> Any:
    # Or the x of `x + 2 i` would be another variable than that of `x + 2i`.
    is_real = not should_treat_as_complex(re.sub(r"\bi\b", "", text))
    config = ConversionConfig(lowercase_symbols=not cased)
    for parser in (_QuickParser, _Latex2Sympy):
        try:
            value = parser(is_real=is_real, config=config).parse(text)
        except MemoryError:
            raise
        except Exception:  # Its syntax errors have no class of their own.
            continue
        return value if isinstance(value, sympy.Basic | sympy.MatrixBase) else None
    return None
