"""Rewrites an answer as LaTeX that math-verify's parser reads as it was meant. Text in, text out."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from shardgym.rewards.units import without_units

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|math(?:rm|bf|it))"
_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|exp|ln|log"
_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{FULLWIDTH PERCENT SIGN}": "%",
        "π": r"\pi ",
        **dict.fromkeys("€£¥₹", ""),
        **dict.fromkeys("~\n\t\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}", " "),
    }
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, cycle = found[1] or "0", found[2], found[3]
    return rf"(\frac{{{whole}{fixed}{cycle} - {whole}{fixed}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}})"


_Replacement = str | Callable[[re.Match[str]], str]
_RULE_TEXTS: list[tuple[str, _Replacement]] = [
    # What only sets the type.
    (r"(?<=\d)(?:,\\!|\{,\}) ?(?=\d{3}(?!\d))", ""),
    (r"\\?\$|\\(?:displaystyle|euro|pounds)|(?<!\\)\\[()\[\]!]", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing|∅", r"\\emptyset "),
    (r"_ ?(?:\\odot|\{ ?\\odot ?\})", "_{sun}"),
    (rf"{_TEXT}\s*\{{\s*\}}", " "),
    (r" {2,}", " "),
    (r"^ ?\*\*(.+)\*\*\.? ?$", r"\1"),
    (r"^ ?(?:\\approx|\\sim(?![a-z])|≈|=)", ""),
    (r"^ |(?<!\.\.)(?<!\\right)\.? ?$", ""),
    (r"\\(?:mathrm|text) ?\{([ei])\}", r" \1"),
    (rf"{_TEXT} ?\{{ ?(\(?-?\.?\d[\d.,:/]*\)?(?: [a-zA-Z. ]*)?(?:\\?%)?) ?\}}", r"\1"),
    (rf"{_TEXT} ?\{{ ?(?:\\?%|per ?cent) ?\}}|(?<![a-zA-Z])(?:per ?cent|pct)\b|\\?%", r"\\%"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}"),
    # Python, as in Minerva.
    (r"\b(?:np|numpy|math)\.log10\b", r"\\log_{10}"),
    (r"\b(?:np|numpy|math)\.log\b", r"\\ln"),
    (r"\b(?:np|numpy|math)\.a(sin|cos|tan)\b", r"\\arc\1"),
    (r"\b(?:np|numpy|math)\.(?=[a-z])", ""),
    (rf"(?<![\\a-zA-Z{{])({_FUNCTIONS})(?=\()", r"\\\1"),
    (r"(?<![\\a-zA-Z{])pi(?![a-zA-Z])", r"\\pi"),
    (r"(?<![\\a-zA-Z])inf(?:inity)?\b", r"\\infty"),
    (r" ?\*\* ?", "^"),
    (r"\^ ?(-\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<=\d)\.(?=[/*)+-]|[eE][-+]?\d)", ""),
    # Numbers. The parser adds up those that stand side by side: to it, 1 234 is 235 and 2(3) is 5.
    (r"(?<![\d.^_])[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda found: found[0].replace(" ", "")),
    (
        r"^((?:[a-zA-Z] ?= ?)?[-+]?[1-9]\d{0,2}(?:,\d{3})+)(?![\d,])(?!.*,)",
        lambda found: found[0].replace(",", ""),
    ),
    (r"(?<![\d.^_/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.^}])(\d+) ?(?=\(|\\left\()", r"\1 \\cdot "),
    (r"(?<=[\d}]\))(?= ?(?:\(|\d|\\frac))|(?<=\\right\))(?= ?(?:\\left\(|\d|\\frac))", r" \\cdot "),
    (r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}", _repeating),
    (r"(?<=\d) ?[xX] ?(?=10\^)", r" \\times "),
]
_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _RULE_TEXTS]

_CALL = re.compile(r"(?P<name>\\?sqrt ?|\^ ?)?\(|\)")
_E_NOTATION = re.compile(rf"(?<![\w.^])({_DECIMAL})(?:[eE]| e(?=[-+]?\d))([-+]?\d+)(?![\d.])")
# The parser takes these for a constant and a function, and refuses E_1 and \gamma^2. With an accent they pass.
_REFUSED_AS_VARIABLE = re.compile(r"(?<![a-zA-Z\\])(E)(?=_)|\\(gamma)(?![a-zA-Z]| ?\()")
_MAYBE_EULER = re.compile(r"-?(?:[2-9]|[1-9]\d) ?e[-+][1-9]\d?")
_FRACTION = r"\\frac ?(?:\{[^{}]*\}|\d) ?(?:\{[^{}]*\}|\d)"
_PERCENT = re.compile(rf"((?<![\d.^_])(?:(?:\d+ ?)?{_FRACTION}|{_DECIMAL}(?:/\d+)?))? ?\\%")
_ARITHMETIC_AROUND_PERCENT = re.compile(r"[\d%] ?(?:[-+*]|\\cdot|\\times)(?! ?10\^)")


@dataclass(frozen=True)
class Spelling:
    """One way to read an answer. `at_face` marks `35\\%` read as 35, and `hundredths` as 0.35."""

    latex: str
    at_face: bool = False
    hundredths: bool = False


def tidy(text: str) -> str:
    """The same answer, with one spelling for what has several."""
    text = text.translate(_SIGNS)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return _with_braces(text).strip()


def spellings(text: str) -> list[Spelling]:
    """Every way to read a tidy answer. Most have one."""
    found = []
    for bare in without_units(text):
        latex = _E_NOTATION.sub(r"(\1 \\times 10^{\2})", bare)
        latex = _REFUSED_AS_VARIABLE.sub(r"\\hat{\1\2}", latex)
        if _MAYBE_EULER.fullmatch(bare):  # 2e-1 is 0.2 in Minerva, and 4.43... in MATH.
            found.append(Spelling(bare))
        if "%" not in latex:
            found.append(Spelling(latex))
            continue
        found.append(Spelling(_PERCENT.sub(_hundredths, latex), hundredths=True))
        if not _ARITHMETIC_AROUND_PERCENT.search(latex):
            found.append(Spelling(latex.replace(r"\%", "").strip(), at_face=True))
    return found


def _hundredths(found: re.Match[str]) -> str:
    # No percent sign may reach the parser: the one made for ANTLR 4.9, which Hydra pins, refuses it.
    return rf"\frac{{{found[1]}}}{{100}}" if found[1] else r" \cdot \frac{1}{100}"


def _with_braces(text: str) -> str:
    """`sqrt(...)` and `^(...)` in LaTeX. math-verify's own repair ends at the first `)`."""
    closers: list[str] = []

    def replace(found: re.Match[str]) -> str:
        if found[0] == ")":
            return closers.pop() if closers else ")"
        closers.append("}" if found["name"] else ")")
        return "(" if not found["name"] else "^{" if "^" in found["name"] else r"\sqrt{"

    return _CALL.sub(replace, text)
