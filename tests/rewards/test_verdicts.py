"""Verdicts, in this process. Each row is a ground truth, right answers to it, and wrong ones."""

import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from shardgym.rewards.math import score_pair

GSM8K_CELL = "She sells 16 - 3 = <<16-3=13>>13 eggs, for $2 each.\nSo it is 26 in all.\n#### "

PERCENT = [
    (r"35\%", ["35", "0.35", r"35.0\%", "35%", r"35 \text{ percent}", r"\frac{7}{20}", r"35\,\%"], ["36"]),
    (r"35\%", [r"\text{35\%}", r"35\text{\%}", r"x = 35\%"], [r"0.35\%", r"3500\%", "3.5", "3500"]),
    ("35", [r"35\%"], [r"0.35\%", "0.35"]),
    ("0.35", [r"35\%", r"0.35\%"], [r"3.5\%", "35"]),
    ("12.5%", ["12.5", "0.125", r"12\frac{1}{2}\%", r"\frac18"], ["12", r"\frac{1}{2}\%"]),
    (r"33\frac{1}{3}\%", [r"\frac{1}{3}", r"\frac{100}{3}\%", r"33.333333\%"], [r"\frac{1}{3}\%", r"33\%"]),
    (r"-5\%", ["-0.05", "-5"], [r"5\%"]),
    (r"1,250\%", ["12.5", "1250"], ["250"]),
    (r"10\%, 20\%", ["0.2, 0.1", r"20\%, 10\%"], ["20", r"20\%"]),
    ("1.05", [r"1 + 5\%"], []),
    ("6", [], [r"1 + 5\%"]),
]
MAGNITUDES = [
    (2e-9, [r"2 \times 10^{-9}", "0.000000002", "2e-9"], ["0.0", "0", r"2.1 \times 10^{-9}", "2e - 9"]),
    (2.1e-9, [r"2.1 \cdot 10^{-9}", r"21 \times 10^{-10}"], [r"5.5 \times 10^{-12}", "-2.1e-9"]),
    (r"\frac{1}{3^{45}}", ["3^{-45}", r"\frac{1}{9 \cdot 3^{43}}"], [r"\frac{1}{3^{50}}", "0", "0.0"]),
    (r"\frac{1}{2004!}", [r"\frac{1}{2004 \cdot 2003!}"], [r"\frac{1}{2006!}"]),
    (r"\frac{\pi}{10^{40}}", [r"\pi \cdot 10^{-40}"], [r"\frac{e}{10^{40}}", "0"]),
    (r"\frac{x}{3^{45}}", [r"3^{-45} x"], [r"\frac{x}{3^{50}}"]),
    (r"10^{60} + \sqrt{2}", [r"\sqrt{2} + 100^{30}"], [r"10^{60} + \sqrt{3}", "10^{60}", "1e60"]),
    ("0", ["0.0", r"\sin^2 1 + \cos^2 1 - 1"], ["0.0000001", "e^{-100}", "1e-400"]),
    ("1", ["1.000"], ["1.0000001", "0.9999999", "1 + e^{-100}"]),
    ("0.000001", ["10^{-6}"], ["0.0000012"]),
    ("12345678901234567890", ["12345678901234567890.0"], ["12345678901234567891.0"]),
    (r"\frac{1}{3}", ["0.333333", "0.3333333333", r"0.\overline{3}"], ["0.33", "0.3333"]),
    (r"\frac{1}{81}", ["0.012346"], ["0.0123"]),
    (r"\frac{1}{3 \cdot 10^{9}}", ["3.33333e-10"], ["3.3e-10"]),
    (r"\sqrt{2}", ["1.414214", "1.41421356"], ["1.414"]),
    ("0.1234567", ["0.123457"], ["0.1234568"]),
    ("4", [r"\sqrt[3]{20 + 14\sqrt{2}} + \sqrt[3]{20 - 14\sqrt{2}}"], []),
    ("(1, 2e-9)", [r"(1, 2 \times 10^{-9})"], ["(1, 0.0)", "(1, 3e-9)"]),
    ("[0, 0.0000002]", [r"[0, 2 \times 10^{-7}]"], ["[0, 0.0000001]"]),
    (r"\{1, 3^{-45}\}", [r"\{\frac{1}{3^{45}}, 1\}"], [r"\{1, 3^{-50}\}"]),
    ("x = 0.000000002", ["2e-9", "x = 2e-9"], ["x = 0.0", "0.000000003"]),
    (
        r"\begin{pmatrix} 1 \\ 0.0000002 \end{pmatrix}",
        [r"\begin{pmatrix} 1 \\ 2 \times 10^{-7} \end{pmatrix}"],
        [r"\begin{pmatrix} 1 \\ 0.0000001 \end{pmatrix}", "1"],
    ),
]
NUMBERS = [
    (42, ["42", "42.0"], ["43"]),
    (np.int64(-7), ["-7"], ["7"]),
    (27.0, ["27"], ["27.1"]),
    (np.float32(0.1), [r"\frac{1}{10}"], ["0.11"]),
    (np.float32(1 / 3), [r"\frac{1}{3}"], ["0.33"]),
    (np.float64(6.02e23), [r"6.02 \times 10^{23}"], [r"6.03 \times 10^{23}"]),
    (np.array(2.5), [r"\frac52"], ["2"]),
    (0.1 + 0.2, ["0.3"], ["0.30001"]),
    (float(2**70), ["2^{70}"], ["2^{70} + 2^{30}"]),
    (1234567890123456.0, ["1234567890123456"], ["1234567890123457"]),
    (1e22, ["10^{22}"], ["10^{22} + 1"]),
    (1e20 / 3, [r"\frac{10^{20}}{3}"], ["3.3e19"]),
    (5e-324, [r"5 \times 10^{-324}"], ["0"]),
    (Fraction(-2, 3), [r"-\frac{2}{3}"], [r"\frac{2}{3}"]),
    (Decimal("1.50"), ["1.5"], ["15"]),
    (float("inf"), [r"\infty", r"+\infty"], [r"-\infty", "1"]),
]
MINERVA = [
    ("6.2e14", [r"6.2 \times 10^{14}", "620000000000000", "6.2E+14", "6.2 x 10^14"], ["6.2", "6.2e13"]),
    ("4.5e33", [r"4.5 \times 10^{33} \text{ erg/s}", "45e32", "4.5·10³³"], [r"4.5 \cdot e \cdot 33"]),
    ("1e-5", ["0.00001", "10^{-5}", "10^-5", "1e-05"], ["e - 5", "0"]),
    ("-1.5E-3", ["-0.0015"], ["0.0015"]),
    ("2e-1", ["0.2", "-1 + 2e"], ["2"]),
    ("np.arcsin(10/13)", [r"\arcsin\left(\frac{10}{13}\right)", "0.877636"], [r"\frac{10}{13}"]),
    ("np.sqrt(2*(1+2))*np.pi", [r"\pi\sqrt{6}"], [r"\pi"]),
    ("np.log(2)/np.exp(1)", [r"\frac{\ln 2}{e}"], [r"\ln 2"]),
    ("2**-3", ["0.125"], ["-6"]),
    ("-1./3", [r"-\frac{1}{3}"], ["3", "-1"]),
    (r"\frac{1}{m} t", [r"\frac{t}{m}"], [r"\frac{1}{m}"]),
    (r"\frac{1}{3} E_{1}+\frac{2}{3} E_{2}", [r"\frac{E_1 + 2E_2}{3}"], [r"\frac{2E_1 + E_2}{3}"]),
    (r"c^{2}(\gamma^{2}-1)", [r"c^2 \gamma^2 - c^2"], [r"c^2 \gamma^2"]),
]
CLOCK = [
    ("02:00", ["2:00", r"2:00 \text{ AM}", r"\text{2:00}", "2"], ["3:00", "2:01", "14:00", "3", "1/0", "x"]),
    ("2:30", ["02:30"], ["1:15", "4:60", "2"]),
    (r"\text{4:30 p.m.}", [r"4:30 \text{ p.m.}", "4:30 PM", "16:30", "4:30"], ["4:30 a.m.", r"\frac{4}{30}"]),
    ("12:00 AM", ["0:00"], ["12:00 PM"]),
    (r"05\!:\!00", ["5:00", "5 pm"], ["6:00"]),
    ("1:02:03", ["01:02:03"], ["1:02"]),
    ("3:10", [r"\frac{3}{10}"], ["10:3"]),
    ("3:4", ["0.75", "6:8"], ["4:3"]),
    ("2", ["2:00 PM"], ["3:00", "2:30"]),
]
DATA_SETS = [
    ("025", ["25", "25.0", r"\textbf{(025)}"], ["21", "250"]),
    ("000", ["0"], ["1"]),
    ("73", ["073"], ["730"]),
    (GSM8K_CELL + "9", ["9", r"\$9.00"], ["26", "13"]),
    (GSM8K_CELL + "1,234", ["1234", "1,234", "1{,}234", r"1\,234", "1 234"], ["234", "235", "1, 234"]),
    (GSM8K_CELL + "-3\n", ["-3"], ["3"]),
    (r"As $x = 3$, we have $2x = 6$, so it is $\boxed{\frac{1}{6}}$ of 12.", ["1/6"], ["6", "12"]),
    (r"First $\boxed{3}$. That is the side, and squaring it then gives $\boxed{9}$.", ["9"], ["3"]),
    (r"The roots are $\boxed{1}$ and $\boxed{234}$.", ["234, 1"], ["234", "1234"]),
    (r"So we have $\boxed 7$.", ["7"], ["8"]),
    (r"So we have $\fbox{7}$.", ["7"], ["8"]),
    ("Half of 36 is 18. The answer is: 18", ["18"], ["36"]),
    (r"$\frac{1}{2}$.", ["0.5"], ["2"]),
    (r"10,\!080", ["10080", "10,080"], ["80"]),
    (r"\$1,234.50", ["1234.5", r"1,234.5 \text{ dollars}", "€1234.50"], ["1234"]),
    (r"5\text{ cm}^2", ["5", "5 cm^2", r"5\,\mathrm{cm}^{2}", "5 square centimeters"], ["25"]),
    ("3", [r"3 \mathrm{~m} / \mathrm{s}^{2}", "3 m/s", "3 eggs", "3 eV", "3m"], ["3t", "3 xyz", "3 abc"]),
    (r"30^\circ", ["30", "30°", r"30 \text{ degrees}", r"30^{\circ} \mathrm{C}"], ["60"]),
    (r"2\pi", [r"2\pi \text{ cm}", r"2\pi cm", "2π"], ["2"]),
    ("2500000", [r"2.5 \text{ million}", "2.5 million"], ["2.5"]),
    (r"2\cos t", [r"\cos(t) \cdot 2"], ["2"]),
    ("4ab", ["4ba"], ["4"]),
    ("6", ["2(3)"], ["2(4)"]),
    ("2.5", ["2 1/2", r"2\frac{1}{2}"], []),
    (r"\frac{7}{60}", [r"0.11\overline{6}"], [r"0.\overline{116}"]),
    ("52_8", ["52_{8}", "52"], ["52_9"]),
    (r"\text{(C)}", ["C", r"\textbf{(C)}"], ["B"]),
    ("No solution", [r"\text{no solution}"], ["5"]),
    ("odd", [r"\text{Odd}"], [r"\text{even}"]),
    (r"y = c_1 e^{x} + c_2 \cos 4x", [r"y = c_2 \cos(4x) + c_1 e^x"], ["y = c_1 e^{-x/5} + c_2 e^{x/2}"]),
]
NOTATION = [
    (r"\frac{M}{m}", ["M m^{-1}"], [r"\frac{m}{M}", "1"]),
    (r"\frac{L_{\odot}}{M_\odot}", [r"L_\odot M_{\odot}^{-1}"], ["1"]),
    ("3e8", [r"3 \times 10^8 \frac{\text{m}}{\text{s}}", r"\approx 3 \times 10^8"], ["3"]),
    ("1:2:3", ["2:4:6"], ["1:3:2", r"\frac{1}{6}", "0:0:0"]),
    ("120, 240", ["120,240", "240, 120"], ["120240"]),
    ("204", ["200 + 4 = 204", "m + n = 204"], [r"204 \text{ or } 205", r"\text{not } 204", "200 4"]),
    ("6", ["(2)(3)"], ["(2)(4)"]),
    (r"1 + \sqrt{3} i", [r"2e^{i\pi/3}"], [r"1 - \sqrt{3} i"]),
    (r"\emptyset", [r"\varnothing", r"\{\}"], ["0"]),
]
RELATIONS = [
    ("5x - 7y + 4 = 0", ["7y = 5x + 4", "10x - 14y = -8"], ["5x - 7y = 4", "0 = 0", "x = x"]),
    ("xy = 1", [r"x = \frac{1}{y}"], ["xy = 2"]),
    ("x^2 + 1 = 0", ["2x^2 = -2"], ["x^2 + 2 = 0", "e^x = 0"]),
    ("x > 3", ["6 < 2x", "-x < -3", r"(3, \infty)"], [r"x \ge 3", "-2x > -6", "2x = 6", "ix > 3i"]),
    ("x + y = 2e-9", ["2x + 2y = 4e-9"], ["x + y = 3e-9", "x + y = 0"]),
]
ROWS = [*PERCENT, *MAGNITUDES, *NUMBERS, *MINERVA, *CLOCK, *DATA_SETS, *NOTATION, *RELATIONS]


def boxed(answer):
    return rf"We try 17 first, and then $x = 19$. So it is $\boxed{{{answer}}}$."


@pytest.mark.parametrize(("truth", "right", "wrong"), ROWS, ids=[str(row[0])[-30:] for row in ROWS])
def test_right_answers_get_one_and_wrong_ones_zero(truth, right, wrong):
    scores = {answer: score_pair((boxed(answer), truth)) for answer in right + wrong}
    assert scores == dict.fromkeys(right, 1.0) | dict.fromkeys(wrong, 0.0)


def test_magnitude_never_hides_a_difference_or_makes_one():
    draw = random.Random(0)
    for _ in range(40):
        digits, power = draw.randint(101, 998), draw.randint(-60, 60)
        for truth in (f"{digits / 100}e{power}", float(f"{digits / 100}e{power}")):
            answers = [(digits, power), (digits + 1, power), (digits, power - 1)]
            scores = [score_pair((boxed(rf"{d / 100} \times 10^{{{p}}}"), truth)) for d, p in answers]
            assert scores == [1.0, 0.0, 0.0], truth


def test_an_integer_may_have_more_digits_than_python_prints():
    assert [score_pair((boxed(f"10^{{{power}}}"), 10**5000)) for power in (5000, 4999)] == [1.0, 0.0]


@pytest.mark.parametrize(
    ("output", "truth", "score"),
    [
        ("The answer is 35%.", r"35\%", 1),
        ("The answer is 35%.", "0.35", 1),
        ("The answer is 0.35%.", r"35\%", 0),
        (r"Of 20, the answer is $35\%$.", "0.35", 1),
        ("The answer is 12.5 percent", r"12.5\%", 1),
        ("35", r"35\%", 1),
        ("The answer is 6.2e14 Hz.", "6.2e14", 1),
        ("The answer is 6.2e14 Hz.", "6.2", 0),
        (r"6.2 \times 10^{14}", "6.2e14", 1),
        (r"The answer is $6.2 \times 10^{14}$.", "6.2e14", 1),
        ("0.0", 2e-9, 0),
        (r"5.5 \times 10^{-12}", 2.1e-9, 0),
        (r"\frac{1}{3^{50}}", r"\frac{1}{3^{45}}", 0),
        (r"\frac{1}{3^{45}}", "3^{-45}", 1),
        ("2:00", "02:00", 1),
        ("She arrives at 2:00 p.m.", "14:00", 1),
        ("She arrives at 2:30.", "02:00", 0),
        ("The answer is 4, as 2 + 2 shows.\n#### 1,234", "1234", 1),
        ("It costs $1,234 in all.", GSM8K_CELL + "1,234", 1),
        (r"It is $\boxed{35}\%$.", "0.35", 1),
        (r"\boxed{3} or \boxed{4}", "4", 0),
        (r"\boxed{4}, that is \boxed{4}", "4", 1),
        (r"\boxed{3}. But we dropped a term when we added them up: \boxed{4}", "4", 1),
        (r"\boxed{3}. No, the final answer is 4.", "4", 1),
        (r"\boxed{3}. No, the final answer is 4.", "3", 0),
        (r"\boxed{3} is the final answer. We checked 7.", "3", 1),
        (r"\boxed{4}. I was to put it in \boxed{}.", "4", 1),
        (r"\boxed{4}. Let me check that this is right: \boxed{\frac{8", "4", 1),
        (r"\boxed{\boxed{4}}", "4", 1),
        (r"We have $4$, so \boxed{??}", "4", 0),
        (r"Of 3 and 4, it is \boxed 3", "3", 1),
        ("Of 3 runners, the answer is Evelyn.", r"\text{Evelyn}", 1),
        ("Answer: (B)", r"\text{(B)}", 1),
        ("Answer: B or C", r"\text{(B)}", 0),
        ("The answer is $4t$.", "4t", 1),
        ("The answer is $4t$.", "4", 0),
        ("The answer is $" + "(" * 300 + "8$", "7", 0),
    ],
)
def test_the_final_answer_is_found(output, truth, score):
    assert score_pair((output, truth)) == score


@pytest.mark.parametrize(
    "truth",
    [
        *("", " ", "nan", "$$", GSM8K_CELL, r"\boxed{}", r"\frac{1}{", "5}{", "1 +", "???", "1/0"),
        *(r"\frac{0}{0}", "None", "1.2.3"),
        r"\text{apples} + \frac{1}{2} +",
        "see the solution above",
        "She sells 13 eggs for 9 dollars",
    ],
)
def test_a_ground_truth_that_cannot_be_read_gives_no_verdict(truth):
    for output in (boxed("9"), "It is 9.", "I give up.", "", boxed("2:00"), boxed("1:2:3"), boxed("(" * 50)):
        with pytest.raises(ValueError, match="ground truth"):
            score_pair((output, truth))


@pytest.mark.parametrize("error", [MemoryError, RecursionError, NotImplementedError])
@pytest.mark.parametrize("form", ["%s", "(1, 2, %s)", "x + y = %s", "0 < x < %s"])
def test_a_comparison_that_raises_gives_no_verdict(form, error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("shardgym.rewards.structure.same_value", fail)
    with pytest.raises(error):
        score_pair((boxed(form % r"\sqrt{3 + 2\sqrt{2}}"), form % r"1 + \sqrt{2}"))


def test_an_unreadable_truth_still_settles_the_same_text():
    truth = r"\{x \mid x \neq 1\}"
    assert score_pair((boxed(r"\left\{x\mid x\neq 1\right\}"), truth)) == 1.0
    assert score_pair((boxed(r"\text{none}"), "None")) == 1.0


GARBAGE = [
    *("", "??", "1/0", r"\frac{0}{0}", r"\infty - \infty", r"\{1/0, x\}", "(1/0, 2)", "[2, i]", "1 = 2"),
    *(r"\text{no idea}", "x < y < z < 1", r"x \neq 7", r"\emptyset", r"\mathbb{R}", "(-1)!", r"\log_1 5"),
    *(r"\begin{pmatrix} 1 & 2 \end{pmatrix}^{-1}", r"\sqrt{\sin^2 1 + \cos^2 1 - 1}", r"\gcd(x, 1.5)"),
    *(r"\lim_{x \to \infty} \sin x", r"\max(i, 1)", r"(\max(i, 1), 2)", "f(1)", "(" * 300 + "7" + ")" * 300),
    *(r"x + y = \gcd(x, 1.5)", r"x + y = \frac{1}{0}", r"x + y = \max(i, 1)", r"1 < x < \log_1 5", "x = x"),
]
TRUTHS = [
    *("5", "0.25", r"\sqrt{2}", "x + 1", "(1, 2)", "(1, 2, 3)", r"\{1, 2\}", r"(0, 1] \cup [2, 3)", "02:00"),
    *("x = 5", "x + y = 5", "1 < x < 2", r"x \neq 2", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"35\%"),
]


@pytest.mark.parametrize("truth", TRUTHS)
def test_garbage_is_an_ordinary_zero(truth):
    assert [answer for answer in GARBAGE if score_pair((boxed(answer), truth))] == []


@pytest.mark.parametrize("loop", [r"\boxed{", "{", "1 ", "1,", r"\text{a}", "a", " ", r"\(", "$1", "answer "])
def test_a_model_that_loops_is_wrong_and_no_more(loop):
    assert score_pair((loop * 3000 + boxed("6"), "5")) == 0.0
    assert score_pair((boxed("6") + loop * 3000, "5")) == 0.0
    assert score_pair((boxed(loop * 3000), "5")) == 0.0
