"""What a person reads of the IR: indices, and the formula of a plan."""

import pytest
from on_cuda.test_views import embedded
from support.cuda import TARGET, scheduled
from support.norms import Spec, relax_norm
from support.programs import ROOT
from support.views import Graph, concat

from tvm_norm_rule import explain, explain_module
from tvm_norm_rule.ir.index import axis, predicate

A, B = axis("a", 24), axis("b", 6)


@pytest.mark.parametrize(
    ("index", "text"),
    [
        ((A * 4 + B) // 3, "((4*a + b) // 3)"),
        (-A + B * 8 - 2, "8*b - a - 2"),
        (A % 5 * B, "(a % 5)*b"),
        (predicate(A - B - 3), "[b + 3 <= a]"),
        (A - A, "0"),
    ],
)
def test_an_index_prints_as_arithmetic(index, text):
    assert str(index) == text


def test_the_formula_has_the_casts_the_epsilon_and_every_output():
    func = Spec(("n", 64), centre=True, stats=True, eps=1e-6).func()
    assert explain(func, TARGET).formula.splitlines() == [
        "for row < n, column < 64:",
        "  t0 = float32(x[64*row + column])",
        "  t1 = sum(t0)",
        "  t2 = t1 / 64",
        "  t3 = t0 - t2",
        "  t4 = sum(t3 * t3)",
        "  t5 = rsqrt(t4 / 64 + 1e-06)",
        "  compute[64*row + column] = float16(t3 * t5) * w[column]",
        "  T_divide[row] = t2",
        "  compute'[row] = t5",
    ]
    assert explain(scheduled(func), TARGET).formula == explain(func, TARGET).formula


@pytest.mark.parametrize("page", ["docs/rule.md", "docs/design.md"])
def test_the_docs_show_what_is_printed(page):
    plan, text = explain(relax_norm("rms_norm", ("n", 4096)), TARGET), (ROOT / page).read_text()
    assert plan.formula in text and str(plan) in text


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (embedded, "input0[768*t0 + column]"),
        (lambda g: concat([g.input(2, 8), g.input(2, 24)], 1).norm(), " if [8 <= column] else "),
    ],
    ids=["lookup", "concatenation"],
)
def test_views_show_in_the_offsets(build, words):
    (plan,) = explain_module(Graph(build).mod, TARGET).values()
    assert words in plan.formula
