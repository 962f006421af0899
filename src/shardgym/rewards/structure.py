"""Whether two parsed answers are equal: math-verify matches up their parts, and `same_value` compares those."""

import importlib.util
from types import ModuleType
from typing import Any

import sympy

from shardgym.rewards.values import same_value

_USED = {"sympy_expr_eq", "sympy_numeric_eq", "sympy_symbolic_eq", "sympy_compare_symbols"}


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
    same_name = grader.sympy_compare_symbols
    names.update(
        sympy_numeric_eq=_same_leaf,
        sympy_symbolic_eq=lambda *_: False,
        sympy_compare_symbols=lambda one, other: same_name(one, other) or _same_leaf(one, other),
    )
    return grader


def _same_leaf(one: Any, other: Any, *_: Any) -> bool:
    if _is_matrix(one) or _is_matrix(other):
        one, other = one.doit(), other.doit()
        if not (isinstance(one, sympy.MatrixBase) and isinstance(other, sympy.MatrixBase)):
            return bool(one == other)
        return one.shape == other.shape and all(map(_same_leaf, one, other))
    return isinstance(one, sympy.Expr) and isinstance(other, sympy.Expr) and same_value(one, other)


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
    except MemoryError:
        raise
    except Exception:
        # A policy must not escape its 0 by writing what SymPy trips over.
        if _plainly_differ(truth, answer):
            return False
        raise


def _defines(value: Any) -> bool:
    return isinstance(value, sympy.Eq) and value.lhs.is_Symbol and not value.rhs.has(value.lhs)


def _plainly_differ(truth: Any, answer: Any) -> bool:
    if _shape(truth) != _shape(answer) or _names(truth) != _names(answer):
        return True
    if _shape(truth) == "relation":
        return isinstance(truth, sympy.Ne) != isinstance(answer, sympy.Ne)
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
    parts = value.args if isinstance(value, sympy.Tuple | sympy.Set) else [value]
    try:
        return not any(is_undefined(part.doit().evalf()) for part in parts if not part.is_Boolean)
    except MemoryError:
        raise
    except Exception:
        return False
