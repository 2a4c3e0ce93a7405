"""TVM's own kernels are right in `get_pipeline`, and TVM still needs each workaround.

A failure of a test whose name has "tvm_still" means that TVM is fixed, and a workaround can go.
"""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import tvm
from support.cuda import TARGET, KernelFault, Model, cuda_target
from support.graphs import HOST
from support.norms import numpy_type, relax_module
from tvm import relax
from tvm.relax import op
from tvm.s_tir import dlight as dl

from tvm_norm_rule import NormRule, compat, explain_module, get_pipeline
from tvm_norm_rule.frontend.elementwise import emit_bit_cast

NAN, INF = np.nan, np.inf
RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.normal(size=shape).astype(numpy_type(dtype))


def module_of(build, *arrays):
    kinds = {f"x{at}": (array.shape, str(array.dtype)) for at, array in enumerate(arrays)}
    return relax_module(build, **kinds)


def on_cpu(mod, *arrays, pipeline=get_pipeline):
    built = tvm.compile(mod, HOST, relax_pipeline=pipeline(HOST))
    result = relax.VirtualMachine(built, tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    return [t.numpy() for t in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


def on_cuda(mod, *arrays, pipeline=get_pipeline, target=TARGET):
    return Model(mod, pipeline, target).run(*arrays)


def with_nans(*shape, dtype="float32"):
    """Its rows have a NaN first, one within, one last, only -infinity, and then plain numbers."""
    x = normal(*shape, dtype=dtype)
    x[0, 0] = x[1, 3] = x[2, -1] = NAN
    x[3] = -INF
    return x


def full(value, *shape):
    return np.full(shape, value, "float16")


def const(number, like):
    return relax.const(number, compat.tensor_dtype(like))


def rounded(x, dtype):
    return x.astype(numpy_type(dtype)).astype("float32")


# Each has its Relax, its NumPy and its inputs.
ON_BOTH = {
    "relu": (op.nn.relu, lambda x: np.maximum(x, 0), with_nans(5, 8)),
    "clip": (
        lambda x: op.clip(x, -1, 1),
        lambda x: x.clip(-1, 1),
        with_nans(5, 8, dtype="float16"),
    ),
    "minimum": (op.minimum, np.minimum, with_nans(5, 8), with_nans(5, 8)[::-1].copy()),
    "max": (lambda x: op.max(x, 1), lambda x: x.max(1), with_nans(5, 300)),
    "min": (lambda x: op.min(-x, 1), lambda x: (-x).min(1), with_nans(5, 40, dtype="float16")),
    "argmax": (lambda x: op.argmax(x, 1), lambda x: x.argmax(1), with_nans(5, 40)),
    "argmin": (lambda x: op.argmin(x, 1), lambda x: x.argmin(1), with_nans(5, 40)),
    "argmax of zeros": (lambda x: op.argmax(x, 1), lambda x: x.argmax(1), np.eye(9, 4, 0, "uint8")),
    "scatter from the end": (
        op.scatter_nd,
        lambda x, *_: np.where(np.arange(24).reshape(4, 6) == 10, 7, x),
        normal(4, 6),
        np.array([[1, -2]]),
        np.array([7], "float32"),
    ),
    "sort": (op.sort, np.sort, with_nans(5, 40)),
    "pool": (
        lambda x: op.nn.max_pool1d(op.reshape(x, (1, 5, 8)), 4, 4),
        lambda x: x.reshape(1, 5, 2, 4).max(-1),
        with_nans(5, 8),
    ),
    "unequal to itself": (
        lambda x: op.where(op.not_equal(x, x), const(7, x), x),
        lambda x: np.where(x != x, 7, x),
        with_nans(5, 8),
    ),
    "zero over it": (lambda x: const(0, x) / x, lambda x: 0 / x, with_nans(5, 8)),
    "mean": (lambda x: op.mean(x, 1), lambda x: x[:, 0], full(20, 2, 4096)),
    "average": (
        lambda x: op.nn.adaptive_avg_pool2d(x, 1),
        lambda x: x[..., :1, :1],
        full(20, 1, 2, 64, 64),
    ),
    "sum": (lambda x: op.sum(x, 0), lambda x: x[0] * 50000, full(1, 50000, 2)),
    "softmax": (op.nn.softmax, lambda x: np.full_like(x, 1 / 70000), full(0, 1, 70000)),
}
ON_CUDA = {
    "argmax of bfloat16": (
        lambda x: op.argmax(x, 1),
        lambda x: x.astype("float32").argmax(1),
        with_nans(5, 40, dtype="bfloat16"),
    ),
    "max of bfloat16": (
        lambda x: op.max(x, 1),
        lambda x: x.astype("float32").max(1),
        with_nans(5, 40, dtype="bfloat16"),
    ),
    "mask behind a matmul": (
        lambda keep, a, b: op.where(keep, op.matmul(a, b), const(0, a)),
        lambda keep, a, b: np.where(keep, a @ b, 0),
        normal(64, 64) > 0,
        normal(64, 64),
        normal(64, 64),
    ),
    "mask in a sum": (
        lambda keep, x, m: op.sum(op.where(keep, (x - m) * (x - m), const(0, x)), 1),
        lambda keep, x, m: ((x - m) ** 2 * keep).sum(1),
        normal(10, 512) > 0,
        normal(10, 512),
        normal(10, 1),
    ),
    "rounding by a sum": (
        lambda x: (x + const(1536, x)) - const(1536, x),
        np.round,
        normal(64, dtype="float16"),
    ),
    "not less": (
        lambda x: op.logical_not(op.less(x, const(0, x))),
        lambda x: ~(x < 0),
        with_nans(5, 8),
    ),
    "gemv": (op.matmul, np.matmul, normal(100, 256), normal(256)),
    "cumsum": (lambda x: op.cumsum(x, -1), lambda x: x.cumsum(-1), np.arange(1400).reshape(2, -1)),
}
ON_CPU = {
    "half cumsum": (lambda x: op.cumsum(x, 0), lambda x: np.arange(1, 4097.0), full(1, 4096)),
    "unequal": (op.not_equal, np.not_equal, with_nans(5, 8), normal(5, 8)),
    "small tanh": (lambda x: op.tanh(x) / x, np.ones_like, normal(8) * 1e-8),
    "small atanh": (lambda x: op.atanh(x) / x, np.ones_like, normal(8) * 1e-8),
    "bfloat16": (
        lambda x: op.astype(op.astype(x, "bfloat16"), "float32"),
        lambda x: rounded(x, "bfloat16"),
        1 + normal(64) / 256,
    ),
}
CASES = [
    pytest.param(run, cases[name], id=f"{name} {run.__name__}")
    for run, cases in ((on_cuda, ON_BOTH | ON_CUDA), (on_cpu, ON_BOTH | ON_CPU))
    for name in cases
]


def check(run, case, **options):
    build, reference, *arrays = case
    (got,) = run(module_of(build, *arrays), *arrays, **options)
    want = reference(*arrays)
    np.testing.assert_allclose(
        got.astype(float), want.astype(float), 1e-3, 1e-4 * (got.itemsize > 2)
    )


@pytest.mark.parametrize(("run", "case"), CASES)
def test_the_result_is_numpys(run, case):
    check(run, case)


@pytest.mark.standin
@pytest.mark.parametrize(("run", "case"), CASES)
def test_tvm_still_gets_it_wrong(run, case):
    with pytest.raises((AssertionError, KernelFault)):
        check(run, case, pipeline=relax.get_default_pipeline)


def test_a_mask_is_inverted_also_beside_a_norm():
    """Only TVM 0.25 and 0.26 get that wrong."""
    mask, x = normal(4, 64) > 0, normal(4, 64)

    def build(mask, x):
        y = x * op.rsqrt(op.mean(x * x, [1], True))
        return op.where(op.bitwise_not(mask), y, const(0, x))

    assert (on_cuda(module_of(op.bitwise_not, mask), mask)[0] == ~mask).all()
    assert ((on_cuda(module_of(build, mask, x), mask, x)[0] == 0) == mask).all()


def test_a_norms_neighbours_keep_a_nan_too():
    x, w = with_nans(5, 64)[[0, 1, 2, 4]], normal(64)
    mod = module_of(lambda x, w: op.clip(op.nn.relu(op.nn.rms_norm(x, w, [1])), 0, 1), x, w)
    model = Model(mod)
    want = (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * w).clip(0, 1)
    np.testing.assert_allclose(model.run(x, w)[0], want, atol=1e-5)
    assert model.launches in (1, None)


def test_a_norms_neighbours_are_not_cancelled():
    x, w, large = normal(4, 64), normal(64), 1.5 * 2**23

    def build(x, w):
        return (op.nn.rms_norm(x, w, [1]) + const(large, x)) - const(large, x)

    (got,) = on_cuda(module_of(build, x, w), x, w)
    assert got.any() and (got == got.round()).all()


def test_a_16_bit_sum_takes_no_more_launches_than_tvms():
    x = normal(8, 4, 16, 16, dtype="float16")
    mod = module_of(
        lambda x: (op.sum(x * x, 1), op.nn.avg_pool2d(x, 2), op.nn.softmax(x), op.argmax(x, 1)), x
    )
    ours, stock = Model(mod), Model(mod, relax.get_default_pipeline)
    for got, want in zip(ours.run(x), stock.run(x), strict=True):
        np.testing.assert_allclose(got, want, 1e-2, 1e-2)
    assert ours.launches == stock.launches


@pytest.mark.parametrize("rows", ["n", 3])
def test_a_16_bit_softmax_of_a_derived_length_builds_with_what_follows(rows):
    """With 3 rows, no extent of the softmax's operand is `n` itself."""

    def build(x, sinks):
        weights = op.nn.softmax(op.concat([x, sinks], 1))
        return op.strided_slice(
            weights, [1], [1], [compat.type_of(x).shape[1] + 1], assume_inbound=True
        )

    mod = relax_module(build, x=((rows, "n"), "float16"), sinks=((rows, 1), "float16"))
    (got,) = on_cuda(mod, full(0, 3, 3), full(0, 3, 1))
    np.testing.assert_array_equal(got, full(0.25, 3, 3), strict=True)


def every_value(dtype):
    return np.arange(256, dtype="uint8").view(numpy_type(dtype))


OLD_GPU = partial(on_cuda, target=cuda_target("sm_75"))
EMULATING = [pytest.param(OLD_GPU, marks=pytest.mark.standin, id="sm_75"), on_cpu]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("run", EMULATING)
def test_an_emulated_fp8_loads_rounds_and_stores_as_cudas_own(run, dtype):
    codes = every_value(dtype)
    exact = np.sort(codes.astype("float32")[np.isfinite(codes.astype("float32"))])
    ties = (exact[1:] + exact[:-1]) / 2
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), [1e6, -INF, NAN]], dtype="float32")

    def build(codes, x):
        narrow = op.astype(x, dtype)
        return (
            op.astype(codes, "float32"),
            op.astype(-x, dtype),
            op.astype(narrow, "float32") * const(2, x),
        )

    loaded, stored, passed = run(module_of(build, codes, x), codes, x)
    limit = float(ml_dtypes.finfo(dtype).max)
    np.testing.assert_array_equal(loaded, codes.astype("float32"))
    np.testing.assert_array_equal(stored.astype("float32"), rounded(-x.clip(-limit, limit), dtype))
    np.testing.assert_array_equal(passed, rounded(x.clip(-limit, limit), dtype) * 2)


@pytest.mark.parametrize("run", EMULATING)
def test_an_emulated_bfloat16_is_rounded_at_each_step_and_keeps_a_nan(run):
    x, w = normal(4, 64, dtype="bfloat16"), normal(64, dtype="bfloat16")
    x[0, 0] = INF

    def build(x, w):
        return (x * w + w - x * x) * w, op.astype(op.nn.rms_norm(x, w, [1]) * w + w, "float32")

    plain, normed = run(module_of(build, x, w), x, w)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(plain.astype(float), ((x * w + w - x * x) * w).astype(float))
    np.testing.assert_array_equal(normed, rounded(normed, "bfloat16"))
    assert np.isnan(normed[0, 0])


def viewed(x, dtype):
    builder = relax.BlockBuilder.current()
    return emit_bit_cast(builder, builder.normalize(x), dtype)


@pytest.mark.parametrize(
    ("dtype", "integer"),
    [("float8_e4m3fn", "uint8"), ("float8_e5m2", "int8"), ("bfloat16", "int16")],
)
@pytest.mark.parametrize("run", EMULATING)
def test_the_bits_of_an_emulated_type_can_be_viewed(run, dtype, integer):
    """That holds for what is loaded and what is computed, alone and beside a norm."""
    step = 1 if dtype != "bfloat16" else 257
    bits = (np.arange(256) * step).astype(integer).reshape(4, 64)
    stored = bits.view(numpy_type(dtype))
    x, w = normal(4, 64), full(1, 64).astype("float32")

    def build(bits, stored, x, w):
        normed = op.nn.rms_norm(x, w, [1])
        return (
            viewed(stored, integer),
            viewed(bits, dtype),
            op.astype(viewed(bits, dtype), "float32"),
            viewed(op.astype(x, dtype), integer),
            normed,
            viewed(op.astype(normed, dtype), integer),
        )

    arrays = bits, stored, x, w
    of_stored, of_bits, wide, of_x, normed, of_normed = run(module_of(build, *arrays), *arrays)
    assert of_stored.tobytes() == of_bits.tobytes() == bits.tobytes()
    np.testing.assert_array_equal(wide, stored.astype("float32"))
    np.testing.assert_array_equal(of_x, x.astype(stored.dtype).view(integer))
    np.testing.assert_array_equal(of_normed, normed.astype(stored.dtype).view(integer))


@pytest.mark.standin
def test_tvm_still_loads_an_emulated_fp8_zero_as_more():
    codes = every_value("float8_e4m3fn")
    mod = module_of(lambda x: op.astype(x, "float32"), codes)
    assert OLD_GPU(mod, codes, pipeline=relax.get_default_pipeline)[0][0] > 0


def test_a_constant_of_fp8_is_folded_to_its_value():
    codes, x = every_value("float8_e4m3fn"), np.ones(256, "float32")
    mod = module_of(lambda x: x * op.astype(relax.const(codes, "float8_e4m3fn"), "float32"), x)
    np.testing.assert_array_equal(on_cuda(mod, x)[0], codes.astype("float32"))


@pytest.mark.standin  # on a GPU, a failed assertion ends the process's use of it
@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize(
    "then", [lambda rows, _: rows, lambda rows, w: op.nn.rms_norm(rows, w, [1])]
)
def test_a_lookup_beyond_its_table_is_an_error(then, index):
    table, w, tokens = normal(5, 64), normal(64), np.array([4, 0, index])
    mod = module_of(lambda table, w, at: then(op.take(table, at, 0), w), table, w, tokens)
    model = Model(mod)
    assert np.isfinite(model.run(table, w, tokens % 5)[0]).all()
    with pytest.raises(IndexError, match="an index into axis 0 is out of bounds"):
        on_cpu(mod, table, w, tokens)
    with pytest.raises(KernelFault, match="out of bounds"):
        model.run(table, w, tokens)


@pytest.mark.standin
@pytest.mark.parametrize("index", [-7, 6])
@pytest.mark.parametrize(
    "scatter",
    [lambda x, at, new: op.scatter_elements(x, at, new, 1), op.scatter_nd],
    ids=["elements", "nd"],
)
def test_a_scatter_beyond_its_row_is_an_error(scatter, index):
    x, at = normal(4, 6), np.array([[0, 0], [1, index], [2, 0], [3, 0]])
    new = normal(4) if scatter is op.scatter_nd else normal(4, 2)
    mod = module_of(scatter, x, at, new)
    with pytest.raises(IndexError, match="an index of a scatter is out of bounds"):
        on_cpu(mod, x, at, new)
    with pytest.raises(KernelFault, match="out of bounds"):
        on_cuda(mod, x, at, new)


def test_a_sum_of_no_terms_is_zero_where_tvm_still_leaves_it_unwritten():
    mod = relax_module(lambda x: op.sum(x, 1), x=((64, "n"), "float32"))

    def of_nothing(pipeline):
        built = tvm.compile(mod, HOST, relax_pipeline=pipeline(HOST))
        main = relax.VirtualMachine(built, tvm.cpu())["main"]
        main(tvm.runtime.tensor(np.ones((64, 3), "float32")))  # its memory is used again
        return main(tvm.runtime.tensor(np.ones((64, 0), "float32"))).numpy()

    assert not of_nothing(get_pipeline).any()
    assert of_nothing(relax.get_default_pipeline).any()


def in_dlights_list(mod, *first):
    gpu = dl.gpu
    rules = gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    with TARGET:
        return dl.ApplyDefaultSchedule(*first, *rules)(relax.get_pipeline("zero")(mod))


def test_the_rule_in_dlights_list_repairs_a_sum_of_one_term_that_tvm_still_gets_wrong():
    x, w = normal(8, 1), normal(1, 64)
    mod = module_of(lambda x, w: op.sigmoid(op.matmul(x, w)), x, w)
    ours, stock = (
        on_cuda(in_dlights_list(mod, *first), x, w, pipeline=relax.get_default_pipeline)[0]
        for first in ([NormRule()], [])
    )
    np.testing.assert_allclose(ours, 1 / (1 + np.exp(-x @ w)), atol=1e-5)
    assert not np.allclose(stock, ours, atol=1e-2)


@pytest.mark.parametrize(
    ("groups", "pixels"),
    [(None, 16), (2, 24), (2, 40000), pytest.param(None, "n", marks=pytest.mark.slow)],
)
def test_the_rule_in_dlights_list_sums_tvms_variance_stably(groups, pixels):
    def build(x, w):
        if groups:
            return op.nn.group_norm(x, w, w, groups, 1, [2])
        return op.nn.instance_norm(x, w, w, 1, [2])

    mod = relax_module(build, x=((1, 4, pixels), "float32"), w=((4,), "float32"))
    mod = in_dlights_list(mod, NormRule())
    assert all(explain_module(mod, TARGET).values())
    x = np.resize(np.arange(80000, 80004, dtype="float32"), (1, 4, 8 if pixels == "n" else pixels))
    (got,) = on_cuda(mod, x, np.ones(4, "float32"), pipeline=relax.get_default_pipeline)
    np.testing.assert_allclose(got, (x - 80001.5) / np.sqrt(1.25) + 1, atol=2e-2)
