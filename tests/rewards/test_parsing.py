import pytest
import sympy
from latex2sympy2_extended import latex2sympy

from shardgym.rewards.parsing import parse_whole


@pytest.mark.parametrize(
    "latex",
    [
        *(
            "(1, 2]",
            "(1, 2, 3)",
            r"\{2, 1\}",
            r"(0, 1) \cup [2, 3)",
            "(x + 1)(x + 2)",
            "1 < x < 2",
            "|x| - |y|",
        ),
        # The quick mode refuses these.
        *("x^2 + 3x + 2", "x_1 + 2", r"4 \pi^{2} - 1"),
    ],
)
def test_the_quick_parse_gives_what_the_librarys_own_gives(latex):
    value, _ = parse_whole(latex, cased=False)
    assert sympy.srepr(value) == sympy.srepr(latex2sympy(latex, is_real=True))
