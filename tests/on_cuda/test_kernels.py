"""Runs the generated CUDA and compares it with NumPy."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Kernel, checked, scheduled
from support.norms import Spec, assert_close, numpy_type, relax_norm, rounded
from tvm import te, tirx, topi

from tvm_norm_rule import NormRule, explain, standin

LAYER = {"centre": True, "bias": True}
FORMS = {
    "llama": Spec((1, "n", 4096)),
    "decode": Spec((1, 1, 4096), "bfloat16"),
    "ragged": Spec(("n", 2880), "bfloat16", weight="float32", residual=True),
    "per-head": Spec((1, "n", 7, 80), "bfloat16"),
    "gemma": Spec(("n", 2304), weight="float16", plus_one=True, then="add"),
    "statistics": Spec((2, "n", 320), stats=True, **LAYER),
    "no keepdims": Spec(("b", "n", 768), "float32", keepdims=False, stats=True, **LAYER),
    "no weight": Spec(("n", 1600), centre=True, weight=None),
    "divide": Spec(("n", 896), divide=True),
    "power": Spec(("n", 512), power=True),
    "silu": Spec(("n", 1024), then="silu", **LAYER),
    "gelu": Spec(("n", 1024), "bfloat16", then="gelu", **LAYER),
    "fp8": Spec(("n", 4096), "bfloat16", then="float8_e4m3fn"),
    "widened": Spec(("n", 576), then="float32"),
    "lossy input": Spec(("n", 256), "float32", detour="bfloat16"),
    "int8 detour": Spec(("n", 256), "float32", detour="int8"),
    "two axes": Spec(("n", 16, 64), axes=2, **LAYER),
    "rank 1": Spec((4096,), stats=True, **LAYER),
    "int32": Spec(("n", 5, 128), index="int32"),
    "float64": Spec(("n", 512), "float64", **LAYER),
    "width 1": Spec(("n", 1), "float32"),
    "width 7": Spec(("n", 7), **LAYER),
    "width 4095": Spec(("n", 4095), **LAYER),
    "width 4100": Spec(("n", 4100)),
    "width 24576": Spec((1, 24576), residual=True),
    "width 131072": Spec((2, 131072), residual=True, stats=True, **LAYER),
    "width 200003": Spec((1, 200003), "float32"),
}


@pytest.mark.parametrize("spec", FORMS.values(), ids=FORMS)
def test_form(spec):
    spec.check()


# These draw a symbolic width, whose kernels take ten seconds to build.
SLOW_SEEDS = (3, 12, 17, 18, 21, 23)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW_SEEDS)) for n in range(24)]
)
def test_random_shape_type_and_fusion(seed):
    rng = random.Random(seed)
    width = rng.choice([rng.randint(2, 300), 8 * rng.randint(1, 700), 2 * rng.randint(1, 3000)])
    columns = rng.choice([(width,), (width,), ("h",), (3, width // 3 + 1)])
    rows = rng.choice([(), ("n",), (1, "n"), ("n", 1), (2, "n", 3), (37,) if width < 300 else (2,)])
    flags = ("centre", "bias", "plus_one", "residual", "stats", "divide", "power")
    spec = Spec(
        rows + columns,
        rng.choice(["float16", "bfloat16", "float32"]),
        axes=len(columns),
        weight=rng.choice(["late", None, "float16", "bfloat16", "float32"]),
        keepdims=not rows or rng.random() < 0.5,
        then=rng.choice([None, None, "add", "silu", "gelu", "float32", "float8_e5m2"]),
        index=rng.choice(["int32", "int64"]),
        **{flag: rng.random() < 0.5 for flag in flags},
    )
    spec.check(seed=seed, n=rng.randint(1, 3), h=width)


@pytest.mark.slow
def test_symbolic_width_takes_the_widest_safe_access_at_every_width():
    spec = Spec(("n", "h"), residual=True, **LAYER)
    kernel = Kernel(scheduled(spec.func()))
    for width in (2, 3, 12, 1000, 4096, 4098, 9001):
        spec.check(kernel, n=2, h=width)
    assert set(kernel.compile().accesses) >= {2, 4, 8, 16}


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_relax_operator(op):
    spec = Spec(("n", 768), weight="float16") if op == "rms_norm" else Spec(("n", 768), **LAYER)
    spec.check(Kernel(scheduled(relax_norm(op, spec.shape))))


def alternating(*values, width, dtype="float32"):
    return np.resize(np.array(values), (2, width)).astype(numpy_type(dtype))


@pytest.mark.parametrize(
    ("x", "centre", "eps", "want"),
    [
        (
            alternating(80000, 80001, 80002, 80003, width=4),
            True,
            1e-5,
            (-1.3416, -0.4472, 0.4472, 1.3416),
        ),
        (alternating(1234, width=256), True, 1e-5, (0,)),
        (alternating(1234, width=776), True, 1e-12, (0,)),
        *((alternating(1e6 + 1, width=w), True, 1e-12, (0,)) for w in (7, 15)),
        (alternating(1234, width=41), True, 1e-12, (0,)),
        (alternating(10, 11, width=776), True, 1e-5, (-1, 1)),
        (alternating(60000, -60000, width=2048, dtype="float16"), False, 1e-5, (1, -1)),
        (alternating(1e-3, -1e-3, width=64), True, 1e-5, (0.3015, -0.3015)),
        (alternating(1e-3, -1e-3, width=64), True, 1e-12, (1, -1)),
    ],
)
def test_known_values(x, centre, eps, want):
    (y,) = Spec(x.shape, str(x.dtype), centre=centre, eps=eps, weight=None).run({"x": x})
    np.testing.assert_allclose(y, np.resize(want, x.shape), atol=1e-4)


def test_power_of_a_negative_number_is_a_product():
    spec = Spec((2, 64), "float32", power=True, weight=None, eps=0.0)
    kernel = Kernel(scheduled(spec.func()))
    (y,) = spec.run({"x": alternating(-2, width=64)}, kernel)
    np.testing.assert_allclose(y, -1, rtol=1e-6)
    assert "lg2" not in kernel.compile().ptx


def test_rounding_before_the_weight_is_kept():
    """Rounding twice differs from rounding once in about a quarter of the last bits."""
    twice = Spec((4, 1024), "bfloat16")
    inputs = twice.random_inputs()
    (got,) = twice.run(inputs)
    (want,), (once,) = twice.reference(inputs), replace(twice, weight="bfloat16").reference(inputs)
    assert np.mean(got != want) < 0.002 < 0.1 < np.mean(got != once)


def test_a_half_precision_sum_is_rounded_once():
    x = te.placeholder((32, 1024), "float16", "x")
    total = topi.sum(x * x, -1, keepdims=True)
    func = te.create_prim_func([x, x / topi.sqrt(total), total])
    data = np.random.default_rng(0).normal(size=(32, 1024)).astype("float16")
    got = np.empty((32, 1), "float16")
    Kernel(scheduled(func)).run(data, np.empty_like(data), got)
    want = np.sum(data * data, -1, "float64", keepdims=True).astype("float16")
    np.testing.assert_array_equal(got, want)


def test_half_precision_compute_type():
    x = te.placeholder((3, 2048), "float32", "x")
    half = topi.cast(x, "float16")
    mean = topi.sum(half * half, -1, keepdims=True) / tirx.const(2048, "float16")
    y = topi.cast(half / topi.sqrt(mean), "float32")
    data = np.random.default_rng(0).normal(size=(3, 2048)).astype("float32")
    got = np.empty_like(data)
    Kernel(scheduled(te.create_prim_func([x, y]))).run(data, got)
    narrow = rounded(data, "float16")
    assert_close(got, narrow / np.sqrt(np.mean(narrow**2, -1, keepdims=True)), "float16")
    np.testing.assert_array_equal(got, rounded(got, "float16"))


@pytest.mark.standin
@pytest.mark.parametrize(
    "shape",
    [("n", 4096), ("n", 128), (0, 4096), pytest.param(("n", "h"), marks=pytest.mark.slow)],
    ids=str,
)
def test_zero_rows_touch_no_memory(shape):
    spec = Spec(shape, stats=True)
    inputs, kernel = spec.random_inputs(n=0, h=64), Kernel(scheduled(spec.func()))
    kernel.run(*inputs.values(), *spec.empty_outputs(inputs))
    assert set(kernel.traffic) == {(0, 0)}


@pytest.mark.standin
@pytest.mark.parametrize("width", [80, 2880, 16384])
def test_each_byte_moves_once(width):
    spec = Spec(("n", width), residual=True, **LAYER)
    inputs, kernel = spec.random_inputs(), Kernel(scheduled(spec.func()))
    kernel.run(*inputs.values(), *spec.empty_outputs(inputs))
    size = inputs["x"].nbytes
    assert kernel.traffic == [(size, 0)] * 4 + [(0, size)] * 2


@pytest.mark.standin
@pytest.mark.parametrize(
    ("rows", "width", "index"),
    [
        ("n", 4096, "int32"),
        ("n", 128, "int64"),
        pytest.param("n", "h", "int32", marks=pytest.mark.slow),
        (524500, 4095, "int64"),
    ],
)
def test_offsets_beyond_two_to_the_31(rows, width, index):
    spec, columns = Spec((rows, width), weight=None, index=index), 4096 if width == "h" else width
    rows = 2**31 // columns + 17 if rows == "n" else rows
    # Pages that are never touched take no memory.
    x, y = (tvm.runtime.empty((rows, columns), "float16", tvm.cuda()) for _ in range(2))
    last_x, last_y = (
        t._create_view((1, columns), relative_byte_offset=(rows - 1) * columns * 2) for t in (x, y)
    )
    inputs = replace(spec, shape=(1, columns)).random_inputs()
    last_x.copyfrom(inputs["x"])
    standin.driver().standin_run_only_last(1)
    try:
        checked(Kernel(scheduled(spec.func())).function, x, y)
    finally:
        standin.driver().standin_run_only_last(0)
    assert_close(last_y.numpy(), spec.reference(inputs)[0], "float16")


@pytest.mark.parametrize("width", [80, 2880])
def test_a_row_is_bit_identical_in_any_batch(width):
    spec = Spec(("n", width), "float32", **LAYER)
    inputs = spec.random_inputs(n=35)
    (batch,) = spec.run(inputs)
    (alone,) = replace(spec, shape=(1, width)).run(inputs | {"x": inputs["x"][33:34]})
    assert alone.tobytes() == batch[33:34].tobytes()


@pytest.mark.parametrize("width", [128, 2880])
def test_every_tunable_candidate_is_right_and_the_default_is_first(width):
    spec = Spec(("n", width), **LAYER)
    func = spec.func()
    kernels = [Kernel(s.mod["main"]) for s in NormRule().apply(func, TARGET, True)]
    assert len({kernel.source for kernel in kernels}) == len(kernels) >= 4
    assert kernels[0].source == Kernel(scheduled(func)).source
    for kernel in kernels:
        spec.check(kernel)


def test_broadcast_operands_and_a_scalar_epsilon():
    """A scale for each batch, a weight on one of two summed axes, a mask, and eps at run time."""
    n, eps = tirx.Var("n", "int64"), tirx.Var("eps", "float32")
    shapes = {
        "x": (2, n, 6, 40),
        "scale": (2, 1, 6, 40),
        "w": (6, 1),
        "gain": (n, 1, 1),
        "mask": (40,),
    }
    x, scale, w, gain, mask = (
        te.placeholder(shape, "bool" if name == "mask" else "float32", name)
        for name, shape in shapes.items()
    )
    y = x * topi.rsqrt(topi.sum(x * x, [2, 3], keepdims=True) + eps) * scale * w * gain
    y = topi.where(mask, y, x)
    rng = np.random.default_rng(0)
    data = [
        rng.normal(size=[3 if s is n else s for s in shape]).astype("float32")
        for shape in shapes.values()
    ]
    data[4] = data[4] > 0
    got = np.empty_like(data[0])
    Kernel(scheduled(te.create_prim_func([x, scale, w, gain, mask, y, eps]))).run(*data, got, 20.0)
    x, scale, w, gain, mask = data
    want = x / np.sqrt(np.sum(x.astype(float) ** 2, (2, 3), keepdims=True) + 20) * scale * w * gain
    assert_close(got, np.where(mask, want, x), "float32")


def test_a_one_pass_variance_is_summed_about_its_mean():
    x, k = te.placeholder((3, 2048), "float32", "x"), te.reduce_axis((0, 2048), "k")
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (tirx.const(0.0),) * 2
    )
    s1, s2 = te.compute((3,), lambda i: both((x[i, k], x[i, k] * x[i, k]), axis=k))
    y = te.compute(
        x.shape,
        lambda i, j: (
            (x[i, j] - s1[i] / 2048) * te.rsqrt(s2[i] / 2048 - s1[i] / 2048 * (s1[i] / 2048) + 1e-5)
        ),
    )
    func = te.create_prim_func([x, y])
    kernel = Kernel(scheduled(func))
    Spec((3, 2048), "float32", centre=True, weight=None).check(kernel)
    assert explain(func, TARGET).kind == "layer_norm"
    far = np.resize(np.arange(80000, 80004, dtype="float32"), (3, 2048))
    kernel.run(far, y := np.zeros_like(far))
    np.testing.assert_allclose(y, (far - 80001.5) / np.sqrt(1.25), atol=1e-4)
