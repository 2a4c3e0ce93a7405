"""Further ways to spell a norm of one tensor, each in te beside its NumPy reference."""

import numpy as np
import pytest
from support.cuda import TARGET, Kernel, scheduled
from support.norms import assert_close
from tvm import te, topi

from tvm_norm_rule import explain

SHAPE = (3, 96)
N = SHAPE[-1]


def total(terms):
    return topi.sum(terms, -1, keepdims=True)


def rms(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True))


TAKEN = {
    "square, then divided": (lambda x: x * topi.rsqrt(total(x * x / N)), rms),
    # Dividing first keeps a 16-bit square from overflowing.
    "one factor divided": (lambda x: x * topi.rsqrt(total(x * (x / N))), rms),
    "one factor multiplied": (lambda x: x * topi.rsqrt(total(x * (1 / N) * x)), rms),
}


@pytest.mark.parametrize(("formula", "reference"), TAKEN.values(), ids=TAKEN)
def test_it_is_taken_and_right(formula, reference):
    x = te.placeholder(SHAPE, "float32", "x")
    func = te.create_prim_func([x, formula(x)])
    verdict = explain(func, TARGET)
    assert verdict, verdict.reason

    data = np.random.default_rng(0).normal(size=SHAPE).astype("float32")
    got = np.empty_like(data)
    Kernel(scheduled(func)).run(data, got)
    assert_close(got, reference(data.astype("float64")), "float32")
