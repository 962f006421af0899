"""Whether two parsed answers are equal: math-verify matches up their parts, and `same_value` compares those."""

import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import sympy

from shardgym.rewards.values import factor_between, same_value

_USED = {
    "sympy_expr_eq",
    "sympy_numeric_eq",
    "sympy_symbolic_eq",
    "sympy_compare_symbols",
    "sympy_solve_and_compare",
    "solve",
}


class _Undecided(BaseException):
    """Carries an error past the grader, which takes any `Exception` inside a relation for a difference."""


def _private_grader() -> ModuleType:
    """A second copy of math-verify's grader, which compares scalars our way.

    It has no hook for that, and to patch the shared module would change the scores of its other users.
    """
    spec = importlib.util.find_spec("math_verify.grader")
    if spec is None or spec.loader is None:
        raise ImportError("This math-verify has no grader module. Run: pip install 'math-verify==0.9.*'")
    grader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(grader)
    names = vars(grader)
    if missing := _USED - names.keys():
        raise ImportError(f"This math-verify has no {min(missing)}. Run: pip install 'math-verify==0.9.*'")
    same_name, same_solutions = grader.sympy_compare_symbols, grader.sympy_solve_and_compare
    names.update(
        sympy_numeric_eq=_same_leaf,
        sympy_symbolic_eq=lambda *_: False,
        sympy_compare_symbols=lambda one, other: same_name(one, other) or _same_leaf(one, other),
        sympy_solve_and_compare=lambda one, other, *digits: (
            _is_multiple(one, other)
            or (one.rel_op == other.rel_op == "==" and same_solutions(one, other, *digits))
        ),
        solve=_solutions,
    )
    return grader


def _past_the_grader(compare: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    try:
        return compare(one, other)
    except Exception as error:
        raise _Undecided(error) from None


def _is_multiple(one: Any, other: Any) -> bool:
    """Whether one relation is the other with terms moved and both sides scaled, as 6 < 2x is x > 3."""
    if not all(isinstance(side, sympy.Expr) and not _is_matrix(side) for side in (*one.args, *other.args)):
        return False
    factor = _past_the_grader(factor_between, one.lhs - one.rhs, other.lhs - other.rhs)
    if factor is None:
        return False
    if one.rel_op == other.rel_op == "==":
        return True
    return bool(factor.is_real) and one.rel_op == (other if factor.is_positive else other.reversed).rel_op


def _solutions(equation: Any, symbols: Any) -> Any:
    try:
        found = sympy.solve(equation, symbols)
    except MemoryError as error:
        raise _Undecided(error) from None
    if not found:
        raise ValueError("Two equations are not the same for having no solution")
    return found


def _same_leaf(one: Any, other: Any, *_: Any) -> bool:
    if _is_matrix(one) or _is_matrix(other):
        one, other = one.doit(), other.doit()
        if not (isinstance(one, sympy.MatrixBase) and isinstance(other, sympy.MatrixBase)):
            return bool(one == other)
        return one.shape == other.shape and all(map(_same_leaf, one, other))
    scalars = isinstance(one, sympy.Expr) and isinstance(other, sympy.Expr)
    return scalars and _past_the_grader(same_value, one, other)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, sympy.MatrixBase | sympy.MatrixExpr)


_GRADER = _private_grader()


def is_undefined(value: Any) -> bool:
    return bool(value.has(sympy.nan, sympy.zoo))


def same_answer(truth: Any, answer: Any) -> bool:
    """Raises what the comparison raises, unless the answer is plainly wrong.

    This goes around `math_verify.verify`, which gives False for an exception and for its own alarm.
    """
    if isinstance(truth, sympy.Ne) and isinstance(answer, sympy.Ne):  # math-verify raises KeyError.
        truth, answer = (sympy.Eq(*each.args, evaluate=False) for each in (truth, answer))
    if _defines(truth) and _defines(answer) and truth.lhs == answer.lhs:
        truth, answer = truth.rhs, answer.rhs  # Or math-verify solves both for every variable.
    try:
        return not is_undefined(answer) and bool(_GRADER.sympy_expr_eq(truth, answer, 6, 15))
    except (Exception, _Undecided) as caught:
        error = caught.args[0] if isinstance(caught, _Undecided) else caught
    # A policy must not escape its 0 by writing what SymPy trips over.
    if not isinstance(error, MemoryError) and _plainly_differ(truth, answer):
        return False
    raise error


def _defines(value: Any) -> bool:
    return isinstance(value, sympy.Eq) and value.lhs.is_Symbol and not value.rhs.has(value.lhs)


def _plainly_differ(truth: Any, answer: Any) -> bool:
    if _shape(truth) != _shape(answer) or _names(truth) != _names(answer):
        return True
    if isinstance(truth, sympy.Ne) != isinstance(answer, sympy.Ne):
        return True
    return _can_be_evaluated(truth) and not _can_be_evaluated(answer)


def _shape(value: Any) -> object:
    if _is_matrix(value):
        return "matrix"
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.And):
        return isinstance(value, sympy.And), len(value.args)
    return "relation" if value.is_Relational else isinstance(value, sympy.Expr)


def _names(value: Any) -> set[str]:
    return {symbol.name for symbol in value.atoms(sympy.Symbol)}


def _can_be_evaluated(value: Any) -> bool:
    if isinstance(value, sympy.Tuple | sympy.Set | sympy.And | sympy.Rel):
        return all(map(_can_be_evaluated, value.args))
    try:
        return bool(getattr(value, "is_Boolean", False)) or not is_undefined(value.doit().evalf())
    except MemoryError:
        raise
    except Exception:
        return False
