"""Whether two scalars are equal, at any magnitude.

math-verify rounds to 6 decimal places and drops differences under 1e-15, so that to it all tiny numbers are 0.
"""

from fractions import Fraction
from math import floor, log10
from typing import Any

import sympy

_PLACES = 6
_SMALL = Fraction(1, 1000)
_MAX_POWER = 100
_DIGITS = 60
_WORKING_DIGITS = 1000


def same_value(one: Any, other: Any) -> bool:
    """Compares two SymPy expressions. What SymPy raises is left to the caller."""
    first, second = _exact(one), _exact(other)
    if first == second:
        return True
    if one.has(sympy.Float) and first.is_Rational and _stands_for(_fraction(first), second):
        return True
    if other.has(sympy.Float) and second.is_Rational and _stands_for(_fraction(second), first):
        return True
    if first.is_Rational and second.is_Rational:
        return False
    if first.is_number and second.is_number:
        verdict = _same_number(first, second)
        if verdict is not None:
            return verdict
    elif _differ_at_a_point(first, second):
        return False
    return bool(sympy.simplify(first - second).is_zero)


def factor_between(one: Any, other: Any) -> Any:
    """The number, not 0, by which `one` is a multiple of `other`. None if there is none, or no variable."""
    first, second = _exact(one), _exact(other)
    if not first.free_symbols or first.free_symbols != second.free_symbols:
        return None
    factor = _at_a_point(first / second)
    if factor is None or not (factor.is_number and factor.is_finite) or factor.is_zero:
        return None
    return factor if same_value(first, factor * second) else None


def _exact(value: Any) -> Any:
    """Evaluated, with each decimal as the fraction that its digits spell, and `i` as the root of -1."""
    decimals = {each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)}
    value = value.xreplace(decimals).doit()
    return value.subs({each: sympy.I for each in value.free_symbols if str(each) == "i"})


def _same_number(first: Any, second: Any) -> bool | None:
    """None if they cannot be evaluated."""
    rough, fine = (
        abs((first - second).evalf(digits, maxn=_WORKING_DIGITS * digits // _DIGITS))
        for digits in (_DIGITS // 2, _DIGITS)
    )
    if not all(each.is_Number and each.is_finite for each in (rough, fine)):
        return None
    # A real difference stays as it is when the precision rises. What is left of a 0 shrinks.
    return bool(fine.is_zero or fine * 10**10 < rough)


def _differ_at_a_point(first: Any, second: Any) -> bool:
    """Spares most wrong answers `simplify`, which can take so long that they would get no verdict."""
    difference = _at_a_point(first - second)
    try:
        return difference is not None and _same_number(difference, sympy.S.Zero) is False
    except (TypeError, ValueError):  # The point is outside a function's domain.
        return False


def _at_a_point(value: Any) -> Any:
    """With a fraction in place of each variable. None where that would be wrong or slow."""
    if value.has(sympy.Derivative, sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit):
        return None
    # The point is put in exactly, which is cheap only for low powers.
    if any(power.exp.is_Rational and abs(power.exp) > _MAX_POWER for power in value.atoms(sympy.Pow)):
        return None
    symbols = sorted(value.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 14 * place, 53) for place, symbol in enumerate(symbols)}
    try:
        return value.xreplace(point)
    except (TypeError, ValueError):
        return None


def _stands_for(decimal: Fraction, value: Any) -> bool:
    """Whether a decimal is `value`, rounded to enough places or held in a float."""
    number = value if value.is_Rational else value.evalf(_DIGITS) if value.is_number else sympy.nan
    if not (number.is_Rational or number.is_Float) or not 1e-300 < abs(number) < 1e300:
        return False
    target, places = _fraction(sympy.Rational(number)), _places(decimal)
    if places is None or not decimal:
        return False
    if _is_float_of(decimal, places, target):
        return True
    size = abs(target)
    enough = _PLACES if size >= _SMALL else _PLACES - 1 - floor(log10(size))
    if not value.is_Rational or _places(target) is None:
        return round(decimal, enough) == round(target, enough)
    # The value could have been written in full, so 1.0000001 is not 1, and 0.5 is not 0.5000001.
    return places >= enough and abs(decimal - target) * 2 * 10**places <= 1


def _is_float_of(decimal: Fraction, places: int, target: Fraction) -> bool:
    """A decimal that uses all the digits of a float has its errors too, as 0.30000000000000004 has."""
    size = abs(target)
    if abs(decimal - target) > max(min(size / 10**12, Fraction(1, 10**7)), size / 2**51):
        return False
    if places > 400 or (places == 0 and target.denominator == 1 and size <= 2**53):
        return False
    return 15 <= len(str(abs(decimal * 10**places)).rstrip("0")) <= 17


def _places(number: Fraction) -> int | None:
    """How many decimal places it has. None if they never end, or are too many to have been written."""
    if pow(10, 2000, number.denominator):
        return None
    return next(places for places in range(2001) if not pow(10, places, number.denominator))


def _fraction(rational: Any) -> Fraction:
    return Fraction(int(rational.p), int(rational.q))
