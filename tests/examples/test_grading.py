from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from examples.problems import Problem

# A completion, the numbers that it earns, and some that it must not.
NUMBERS = [
    ("So 5 * 250 = $1,250.00.", "1250", "250"),
    ("1250, or rather 7", "7", "1250"),
    ("To answer this, take 3 apples. The total is (18).", "18", "3"),
    ("Pages 1-3", "3", "-3 -2"),
    ("1,2,3", "3", "1.2"),
    ("About .5", "0.5", "5"),
    ("No idea", "", "0"),
    ("答案是-5", "-5", "5"),
    ("It is \u22123", "-3", "3"),
    ("-$5", "-5", "5"),
    ("$10 - $15 = -$5", "-5", "5"),
    (r"So -\$5.", "-5", "5"),
    ("So -€5.", "-5", "5"),
    ("From $3-$5", "5", "-5"),
    ("She pays $5 for one and $10 in all", "10", "5"),
    (r"\boxed{-$5}", "-5", "5"),
    (r"\boxed{\frac{1}{2}}", "0.5", "2 1"),
    (r"So $\dfrac{1}{2}$ of $x$.", "0.5", "2"),
    (r"So -\frac{1}{2}.", "-0.5", "2 0.5"),
    ("So 3/4.", "0.75", "4"),
    ("So 1 1/2 cups", "1.5", "2 0.5"),
    ("So 2½ cups", "2.5", "2"),
    ("So 2^{10}", "1024", "10 2"),
    ("So 10²", "100", "10"),
    (r"So 3\sqrt{4}", "6", "4"),
    ("So √9", "3", "9"),
    ("So 2π", "", "2"),
    (r"So \(x + 2\)", "", "2"),
    (r"So 3 \times 10^-7", "3e-7", "7 -7 0 4e-7"),
    ("So 1.5e3", "1500", "3"),
    ("So 25 m^2, or 25 m²", "25", "2"),
    (r"\boxed{x <= 5}", "", "5"),
    (r"\boxed{x >= 5}", "", "5"),
    (r"\boxed{x != 5}", "", "5"),
    (r"\boxed{3!=6}", "6", "3"),
    ("So $1.5 million in all", "1500000 1.5", "5 1500"),
    (r"\boxed{5 thousand eggs}", "5000 5", "1000"),
    (r"\boxed{2\text{ billion people}}", "2000000000 2", "2000000"),
    ("So 3 thousandths", "", "3000"),
    ("So 3/4 million", "0.75", "4 4000000"),
    ("So 12.5 %", "12.5 0.125", "5"),
    ("So 12.5%", "12.5 0.125", "5"),
    (r"\boxed{1{,}000}", "1000", "0 1"),
    (r"\boxed{1\,000}", "1000", "0"),
    (r"\boxed{1,\!000}", "1000", "0"),
    (r"\boxed{1 000}", "1000", "0"),
    ("So 1{,}000.", "1000", "0"),
    (r"\boxed{18 eggs}", "18", "1"),
    (r"\boxed{18 \text{ kg}}", "18", "1"),
    (r"\boxed{7}, or \boxed{18}, after 3 steps", "18", "7 3"),
    (r"It goes in \boxed{}: 18", "18", ""),
    (r"\[\begin{aligned} t &= 2 \times 9 \\ &= \mathbf{18} \end{aligned}\]", "18", "9"),
    ("0.1", "0.1 0.10000000149011612", "0.1000001"),
    ("12345678901234567", "12345678901234567", "12345678901234568"),
]


@pytest.mark.parametrize(("completion", "right", "wrong"), NUMBERS)
def test_the_whole_final_answer_earns_the_reward(completion, right, wrong):
    expected = dict.fromkeys(right.split(), 1) | dict.fromkeys(wrong.split(), 0)
    assert {n: Problem("q", Decimal(n)).reward(completion) for n in expected} == expected


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{3}", "About 0.333333", "About 0.33"),
        ("1/2", r"\boxed{0.5}", r"\boxed{2}"),
        (r"2\sqrt{2}", r"So $\sqrt{8}$.", r"So $\sqrt{2}$."),
        (r"\pi", r"So $\pi$.", "So 3."),
        ("x^2 - 1", r"\boxed{(x-1)(x+1)}", r"\boxed{x^2}"),
        (r"(1, \infty)", r"\boxed{(1,\infty)}", r"\boxed{[1,\infty)}"),
        ("1,2", r"\boxed{2, 1}", r"\boxed{1.2}"),
        (r"10,\!000", "So 10000", "So 0"),
        (r"1.6 \times 10^{-19}", "So 1.6e-19", "So 0.0"),
        (r"50\%", "So 50%", "So 5%"),
        ("Yes", r"\boxed{\text{Yes}}", r"\boxed{No}"),
    ],
)
def test_latex_answers_are_graded_from_any_thread(answer, right, wrong):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(Problem("q", answer).reward, [right, wrong] * 2)) == [1, 0] * 2


@pytest.mark.slow
def test_an_answer_that_takes_forever_earns_nothing_and_grading_goes_on():
    completions = r"\boxed{9^{9^{9^9}}}", r"\boxed{\frac{4}{2}}"
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(Problem("q", Decimal(2)).reward, completions)) == [0, 1]
