"""Norms that TVM cannot build, or computes wrongly, and that FuseNorms fixes."""

import numpy as np
import pytest
from support.cuda import Kernel, Model, scheduled
from support.graphs import launches, lower, random_arguments, run
from support.norms import Spec, assert_close, relax_module
from support.views import Graph, concat
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import FuseNorms

H = 64


@pytest.mark.parametrize(
    ("dtype", "eps"), [("bfloat16", 1e-5), ("bfloat16", 3.0), ("float64", 3.0)]
)
def test_layer_norm_in_a_type_that_topi_refuses(dtype, eps):
    spec, affine = Spec(("n", H), dtype, centre=True, bias=True, eps=eps), ((H,), dtype)
    mod = relax_module(
        lambda *a: op.nn.layer_norm(*a, [-1], epsilon=eps),
        x=(spec.shape, dtype),
        w=affine,
        b=affine,
    )
    (kernel,) = launches(lower(FuseNorms()(mod)))
    spec.check(Kernel(scheduled(kernel)))


def test_bfloat16_layer_norm_over_a_middle_axis_compiles():
    affine = ((5,), "bfloat16")
    mod = relax_module(
        lambda *a: op.nn.layer_norm(*a, [1]), x=((2, 5, 3), "bfloat16"), w=affine, b=affine
    )
    args = random_arguments(mod)
    x, w, b = (array.astype(float) for array in args)
    want = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w[
        :, None
    ] + b[:, None]
    assert_close(run(lower(FuseNorms()(mod)), *args)[0], want, "bfloat16")


@pytest.mark.parametrize("shape", [(64,), (4, 64)], ids=str)
def test_rms_norm_over_all_axes(shape):
    spec, axes = Spec(shape, axes=len(shape), weight="float16"), list(range(len(shape)))
    mod = relax_module(
        lambda x, w: op.nn.rms_norm(x, w, axes), x=(shape, "float16"), w=(shape, "float16")
    )
    (kernel,) = launches(lower(FuseNorms()(mod)))
    spec.check(Kernel(scheduled(kernel)))


@pytest.mark.parametrize("axes", [[0], [1], [0, 2]], ids=str)
def test_rms_norm_over_other_axes_than_the_last(axes):
    shape = (6, 40, 16)
    weight = tuple(shape[axis] for axis in axes)
    mod = relax_module(
        lambda x, w: op.nn.rms_norm(x, w, axes), x=(shape, "float32"), w=(weight, "float32")
    )
    x, w = random_arguments(mod)
    along_axes = w.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])
    want = (
        x / np.sqrt(np.mean(x.astype(float) ** 2, tuple(axes), keepdims=True) + 1e-5) * along_axes
    )
    model = Model(mod)
    assert_close(model.run(x, w)[0], want, "float32", steps=8)
    assert model.launches in (1, None)


HALF_NORMS = {
    "mean": (lambda x, a: x * op.rsqrt(op.mean(x * x, a, keepdims=True)), False),
    "variance": (lambda x, a: (x - op.mean(x, a, True)) * op.rsqrt(op.variance(x, a, True)), True),
    "std": (lambda x, a: (x - op.mean(x, a, True)) / op.std(x, a, True), True),
}


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 4099), 1), ((1, 70001), 1), ((4099, 2), 0)], ids=str
)
@pytest.mark.parametrize(("build", "centre"), HALF_NORMS.values(), ids=HALF_NORMS)
def test_a_float16_mean_divides_before_it_rounds(build, centre, shape, axis):
    """Neither the sums nor the counts are float16 numbers. The last is left to stock."""
    x = np.random.default_rng(0).normal(20, 5, shape).astype("float16")
    (got,) = Model(relax_module(lambda x: build(x, [axis]), x=(shape, "float16"))).run(x)
    d = x.astype(float) - centre * x.astype(float).mean(axis, keepdims=True)
    assert_close(got, d / np.sqrt(np.mean(d * d, axis, keepdims=True)), "float16", steps=3)


def with_weights(norm, shape, dtype, weight):
    return relax_module(norm, x=(shape, dtype), w=(weight, dtype), b=(weight, dtype))


UNBUILDABLE = {
    "layer_norm in bfloat16": (
        lambda *a: op.nn.layer_norm(*a, [-1]),
        "bfloat16",
        "only support float32",
    ),
    "layer_norm in float64": (
        lambda *a: op.nn.layer_norm(*a, [-1]),
        "float64",
        "only support float32",
    ),
    "rms_norm over all axes": (
        lambda x, w, _: op.nn.rms_norm(x, w, [0]),
        "float32",
        "dimension mismatch",
    ),
    "power in bfloat16": (lambda x, w, _: op.power(x, w), "bfloat16", "only applies to float"),
    "one-sided clip in bfloat16": (lambda x, *_: op.clip(x, 0.0, np.inf), "bfloat16", "inff"),
}


@pytest.mark.parametrize(("build", "dtype", "error"), UNBUILDABLE.values(), ids=UNBUILDABLE)
def test_tvm_still_cannot_build_it(build, dtype, error):
    mod = with_weights(build, (H,), dtype, (H,))
    Model(mod)
    with pytest.raises(Exception, match=error):
        Model(mod, relax.get_default_pipeline)


def test_tvm_still_cancels_in_a_group_norms_variance():
    mod = with_weights(lambda *a: op.nn.group_norm(*a, 1, 1, [2]), (1, 1, 4), "float32", (1,))
    x = np.arange(80000, 80004, dtype="float32").reshape(1, 1, 4)
    arguments = x, np.ones(1, "float32"), np.zeros(1, "float32")
    want = (x - x.mean()) / x.std()
    np.testing.assert_allclose(Model(mod).run(*arguments)[0], want, atol=1e-4)
    assert not np.allclose(run(lower(mod), *arguments)[0], want, atol=0.1)


def test_tvm_still_rounds_a_float16_sum_before_it_divides():
    mod = relax_module(lambda x: op.mean(x, [-1]), x=((4096,), "float16"))
    assert run(lower(mod), np.full(4096, 20, "float16"))[0] != 20


def test_a_kernel_may_read_both_results_of_each_of_many_norms():
    """FuseOps goes wrong by the order of a hash table, so it takes many to meet that for sure."""

    def build(g):
        sums = [g.input(2, 3 + at, 16) + g.input(2, 3 + at, 16) for at in range(20)]
        return concat([part for total in sums for part in (total, total.norm())], 1)

    graph = Graph(build)
    assert len(launches(lower(FuseNorms()(graph.mod)))) > 2
    graph.check()
