"""`power` through get_pipeline, in kernels that are no norm and in those that are."""

import numpy as np
import pytest
from support.cuda import Model
from support.norms import STEP, numpy_type, relax_module
from tvm import relax, te, tirx
from tvm.relax import op

from tvm_norm_rule.workarounds.power import with_safe_powers

BASES = np.array([-3, -1.5, -1, -0.25, 0, 0.5, 1, 2.5])
EXPONENTS = (0, 1, 2, 3, 4, 7, -1, -2, -3, 9, 10, 0.5, 1.5)


def assert_powers(results, bases, exponents, dtype):
    for got, exponent in zip(results, exponents, strict=True):
        with np.errstate(all="ignore"):
            want = (bases.astype(float) ** exponent).astype(numpy_type(dtype)).astype(float)
        np.testing.assert_allclose(got.astype(float), want, 2 * STEP[dtype], err_msg=f"{exponent}")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_constant_exponents(dtype):
    mod = relax_module(
        lambda x: [op.power(x, relax.const(e, dtype)) for e in EXPONENTS], x=((8,), dtype)
    )
    assert_powers(Model(mod).run(BASES.astype(numpy_type(dtype))), BASES, EXPONENTS, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_exponents_that_are_known_only_at_run_time(dtype):
    exponents = np.array(EXPONENTS, dtype)[:, None]
    mod = relax_module(op.power, x=((8,), dtype), y=(exponents.shape, dtype))
    assert_powers(Model(mod).run(BASES.astype(dtype), exponents)[0], BASES, EXPONENTS, dtype)


def test_one_to_any_power_is_one():
    x, y = np.array([[1], [-1]], "float32"), np.array([np.inf, -np.inf, np.nan], "float32")
    (got,) = Model(relax_module(op.power, x=((2, 1), "float32"), y=((3,), "float32"))).run(x, y)
    np.testing.assert_array_equal(got, [[1, 1, 1], [1, 1, np.nan]])


def test_powers_within_a_norms_kernel():
    def build(x, e):
        y = x * op.rsqrt(op.mean(x * x, [-1], keepdims=True))
        return op.power(y, relax.const(3.0)), op.power(y, relax.const(-5.0)), op.power(y, e)

    x = BASES.astype("float32")[None] + 0.125
    model = Model(relax_module(build, x=((1, 8), "float32"), e=((1,), "float32")))
    results = model.run(x, np.array([3], "float32"))
    assert model.launches in (1, None)
    assert_powers(results, x / np.sqrt(np.mean(x.astype(float) ** 2)), (3, -5, 3), "float32")


def test_a_hand_scheduled_kernel_keeps_only_the_powers_of_a_scalar_parameter():
    x = te.placeholder((8,), "float32")
    theta = tirx.Var("theta", "float32")

    def is_kept(base):
        y = te.compute((8,), lambda i: tirx.power(base(i), x[i]))
        func = te.create_prim_func([x, y, theta]).with_attr("tirx.is_scheduled", True)
        return with_safe_powers(func).same_as(func)

    assert is_kept(lambda _: theta) and not is_kept(lambda i: x[i])


def test_tvm_still_gives_nan_for_a_negative_base():
    mod = relax_module(op.power, x=((1,), "float32"), y=((1,), "float32"))
    model = Model(mod, relax.get_default_pipeline)
    assert np.isnan(model.run(np.array([-2], "float32"), np.array([3], "float32"))[0])
