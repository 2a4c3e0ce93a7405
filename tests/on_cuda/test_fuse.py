"""FuseNorms on graphs as importers spell them."""

import logging
import random

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.cuda import TARGET, Kernel, scheduled
from support.graphs import launches, lower, random_arguments, run
from support.norms import Spec, assert_close, relax_module
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import FuseNorms, compat, explain, get_pipeline
from tvm_norm_rule.cuda import nvrtc

H = 64
X, W, SQUARE = ((1, "n", H), "float16"), ((H,), "float16"), ((H, H), "float16")


def f32(x):
    return op.astype(x, "float32")


def f16(x):
    return op.astype(x, "float16")


def number(value):
    return relax.const(value, "float32")


def mean(x):
    return op.mean(x, [-1], keepdims=True)


def rstd(x):
    return op.rsqrt(mean(op.power(x, number(2))) + number(1e-6))


def normed(x):
    return x * rstd(x)


def llama(x, w):
    return w * f16(normed(f32(x)))


def cohere(x, w):
    x = f32(x)
    return f16(f32(w) * ((x - (m := mean(x))) * rstd(x - m)))


def repeated_mean(x, w):
    x = f32(x)
    return f16((x - mean(x)) / op.sqrt(mean((x - mean(x)) * (x - mean(x))) + number(1e-5))) * w


def by_sum(x, w):
    x = f32(x)
    root = op.sqrt(number(1e-6) + op.sum(op.square(x), [2]) / number(H))
    return f16(op.expand_dims(number(1) / root, -1) * x) * w


def with_statistics(x, w):
    x = f32(x)
    m = mean(x)
    r = op.rsqrt(op.variance(x, [-1], keepdims=True) + number(1e-5))
    return f16((x - m) * r) * w, m, f16(r)


def odd_exponent(x, w):
    x = f32(x)
    square = op.power(x, f32(relax.const([2], "int64")))
    return f16(x * op.power(mean(square) + number(1e-6), number(-0.5))) * w


ONE_KERNEL = {
    "llama": llama,
    "gemma": lambda x, w: f16(normed(f32(x)) * (number(1) + f32(w))),
    "gpt-oss": lambda x, w: f16(f32(w) * normed(f32(x))),
    "t5": lambda x, w: w * f16(f32(x) * rstd(f32(x))),
    "cohere": cohere,
    "repeated mean": repeated_mean,
    "sum and reciprocal": by_sum,
    "statistics": with_statistics,
    "exponent behind a cast": odd_exponent,
    "int8 detour": lambda x, w: llama(op.astype(x, "int8"), w),
    "operator between casts": lambda x, w: f16(op.nn.rms_norm(f32(x), f32(w), [-1])),
    "residual": lambda x, w: (llama(h := x + x * x, w), h),
    "residual and operator": lambda x, w: (op.nn.rms_norm(h := x + w, w, [-1]), h),
    "residual kept in float32": lambda x, w: (w * f16(normed(h := f32(x) + f32(w))), f16(h)),
    "quantised": lambda x, w: op.astype(op.clip(op.round(llama(x, w)), -127, 127), "int8"),
    "divided before the sum": lambda x, w: (
        f16((v := f32(x)) * op.rsqrt(op.sum(v * (v / number(H)), [-1], True))) * w
    ),
    "activation": lambda x, w: op.nn.silu(llama(x, w)) + x,
    "shared input cast": lambda x, w: (w * f16(normed(wide := f32(x))), wide),
    "two weights": lambda x, w: ((y := f16(normed(f32(x)))) * w, y + w),
    "constant weight": lambda x, w: llama(x, f16(relax.const(np.arange(H, dtype="float32")))),
    "broadcast": lambda x, w: (
        f16((v := f32(x)) * op.broadcast_to(rstd(v), compat.type_of(x).shape)) * w
    ),
}


def fuse_and_check(mod):
    """The kernels after FuseNorms. Results, and a second run, must change nothing."""
    before = tvm_ffi.structural_hash(mod)
    fused = FuseNorms()(mod)
    assert tvm_ffi.structural_hash(mod) == before
    relax.analysis.well_formed(fused)
    assert tvm_ffi.structural_equal(FuseNorms()(fused), fused)
    stock, ours, args = lower(mod), lower(fused), random_arguments(mod)
    assert len(launches(ours)) <= len(launches(stock))
    for got, want in zip(run(ours, *args), run(stock, *args), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)
    return launches(ours)


def norms(kernels):
    return [kernel for kernel in kernels if explain(kernel, TARGET)]


@pytest.mark.parametrize("build", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_becomes_one_kernel_that_computes_the_same(build):
    mod = relax_module(build, x=X, w=W)
    (kernel,) = fuse_and_check(mod)
    assert explain(kernel, TARGET)


def test_the_fused_kernel_runs_as_cuda():
    mod = relax_module(lambda x, r, w: (llama(h := x + r, w), h), x=X, r=X, w=W)
    (kernel,) = launches(lower(FuseNorms()(mod)))
    spec = Spec(X[0], residual=True, eps=1e-6)
    inputs = spec.random_inputs()
    h, y = spec.empty_outputs(inputs)
    Kernel(scheduled(kernel)).run(*inputs.values(), h, y)
    for got, want in zip((y, h), spec.reference(inputs)):
        assert_close(got, want, "float16")


def outputs_of(kernel):
    return sum(kernel.script().count(f"T.writes({p.name}[") for p in compat.buffer_params(kernel))


def test_a_residual_add_stays_in_the_matmul_that_takes_it_for_free():
    mod = relax_module(lambda x, w, m: (llama(h := op.matmul(x, m) + x, w), h), x=X, w=W, m=SQUARE)
    matmul, norm = fuse_and_check(mod)
    assert "T_add" in matmul.script() and outputs_of(norm) == 1


def test_a_residual_add_is_taken_when_the_matmul_cannot_take_it():
    def build(x, w, m):
        h = (product := op.matmul(x, m)) + x
        return llama(h, w), h, product

    _, norm = fuse_and_check(relax_module(build, x=X, w=W, m=SQUARE))
    assert outputs_of(norm) == 2


def test_a_weight_cast_that_is_used_elsewhere_is_a_further_output():
    mod = relax_module(lambda x, w: (f16(normed(f32(x)) * (wide := f32(w))), wide), x=X, w=W)
    (kernel,) = norms(fuse_and_check(mod))
    assert outputs_of(kernel) == 2


def test_two_norms_of_one_input_and_two_in_a_row():
    def build(x, w):
        wide = f32(x)
        return llama(f16(normed(wide)) * w, w), f16(normed(wide * wide))

    kernels = fuse_and_check(relax_module(build, x=X, w=W))
    assert len(kernels) == len(norms(kernels)) == 1


def test_makes_no_cycle():
    def build(x, w, m):
        y = llama(h := x + x, w)
        gate = op.matmul(h, m)
        return (y * gate) + op.matmul(y, m)

    assert len(norms(fuse_and_check(relax_module(build, x=X, w=W, m=SQUARE)))) == 1


def test_a_user_that_stands_between_the_norms_operations_is_moved_behind_it():
    def build(x, w, m):
        emit = relax.BlockBuilder.current().emit
        h = emit(x + x)
        early, late = emit(op.matmul(h, m)), emit(op.matmul(w, m))
        return llama(h, late), early

    kernels = fuse_and_check(relax_module(build, x=X, w=W, m=SQUARE))
    assert [bool(explain(kernel, TARGET)) for kernel in kernels] == [False, True, False]


def test_an_extent_that_a_match_cast_defines():
    def build(x, w):
        kind = compat.TensorType((1, tvm.tirx.Var("m", "int64"), H), "float16")
        return llama(relax.BlockBuilder.current().match_cast(x, kind), w)

    assert len(norms(fuse_and_check(relax_module(build, x=X, w=W)))) == 1


def test_bfloat16_as_the_compute_type():
    def build(x):
        two, eps = (relax.const(value, "bfloat16") for value in (2, 1e-3))
        return x * op.rsqrt(mean(op.power(x, two)) + eps)

    (kernel,) = launches(lower(FuseNorms()(relax_module(build, x=((3, H), "bfloat16")))))
    spec = Spec((3, H), "bfloat16", weight=None, eps=1e-3)
    inputs = spec.random_inputs()
    (y,) = spec.empty_outputs(inputs)
    eps = [np.array(1e-3, y.dtype)] * (len(kernel.params) - 2)  # an argument in TVM 0.25
    Kernel(scheduled(kernel)).run(inputs["x"], *eps, y)
    assert_close(y, spec.reference(inputs)[0], "bfloat16")


def test_extents_that_are_expressions():
    def build(x, w):
        return llama(op.concat([x, x], axis=1), w)

    kernels = launches(lower(FuseNorms()(relax_module(build, x=X, w=W))))
    assert len(kernels) == len(norms(kernels)) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda x, w: op.nn.softmax(x) * w,
        lambda x, w: op.nn.silu(op.nn.rms_norm(x, w, [-1])),
        lambda x, w: (v := f32(x)) * op.rsqrt(mean(op.exp(v))),
        lambda x, w: rstd(f32(x)),
    ],
    ids=["softmax", "one kernel already", "no square", "statistic only"],
)
def test_leaves_all_else_alone(build):
    mod = relax_module(build, x=((2, 5, H), "float16"), w=W)
    assert tvm_ffi.structural_equal(FuseNorms()(mod), mod)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_keep_their_results_and_gain_no_kernel(seed):
    rng = random.Random(seed)

    def build(x, w, m):
        flip = lambda a: op.flip(a, -1)  # noqa: E731
        steps = [
            lambda a, b: llama(a, w),
            lambda a, b: cohere(a, flip(w)),
            lambda a, b: by_sum(a, w) * flip(b),
            lambda a, b: op.nn.rms_norm(a, w, [-1]),
            lambda a, b: f16((v := f32(a)) * (r := rstd(v))) + f16(r) * b,
            lambda a, b: a + b,
            lambda a, b: a + b,
            lambda a, b: op.nn.relu(a) * w,
            lambda a, b: op.matmul(a, m) * relax.const(0.1, "float16"),
            lambda a, b: flip(a),
        ]
        values = [x]
        for _ in range(9):
            values.append(rng.choice(steps)(rng.choice(values[-2:]), rng.choice(values)))
        return values[-1], rng.choice(values[1:-1])

    assert fuse_and_check(relax_module(build, x=X, w=W, m=SQUARE))


def test_logs_one_line_for_each_rewrite(caplog):
    with caplog.at_level(logging.INFO, "tvm_norm_rule"):
        FuseNorms()(relax_module(lambda x, w: cohere(op.nn.softmax(llama(x, w)), w), x=X, w=W))
    assert [record.message.split()[-2] for record in caplog.records] == ["rms_norm", "layer_norm"]


def test_get_pipeline_compiles_a_model_with_the_rules_kernel():
    mod = relax_module(lambda x, w, m: op.matmul(llama(x, w), m), x=X, w=W, m=SQUARE)
    arch = str(TARGET.attrs["arch"])
    with nvrtc.compiling_for(arch):
        built = tvm.compile(mod, TARGET, relax_pipeline=get_pipeline(TARGET))
    ptx = nvrtc.compile_cuda(built.mod.imports[0].imports[0].inspect_source("cuda"), arch).ptx
    assert ptx.count(".entry") == 2 and "fused_rms_norm" in ptx and "shfl.sync.bfly" in ptx


def test_any_function_name_will_do():
    names = ("main", "tag0", "tag_1", "group", "fused_rms_norm")
    named = tvm.IRModule(
        {n: relax_module(llama, x=X, w=W)["main"].with_attr("global_symbol", n) for n in names}
    )
    assert len(norms(launches(lower(FuseNorms()(named))))) == 1


def test_a_kernel_gets_several_sizes_in_its_own_order():
    """No input has the batch or the length as an extent, so both are passed as numbers."""

    def build(like, w):
        batch, length = compat.type_of(like).shape.values
        flat = op.nn.softmax(op.broadcast_to(w, (batch * length, 8)))
        return op.nn.rms_norm(op.reshape(flat, (batch, length, 8)) + w, w, [-1])

    mod = relax_module(build, like=(("batch", "length"), "float32"), w=((8,), "float32"))
    arrays = np.zeros((2, 5), "float32"), np.arange(8, dtype="float32")
    assert_close(run(lower(FuseNorms()(mod)), *arrays)[0], run(lower(mod), *arrays)[0], "float32")
