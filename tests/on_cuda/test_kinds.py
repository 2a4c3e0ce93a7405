"""Norms beyond a row of text: groups, channels first, dynamic scales, long and symbolic rows."""

import numpy as np
import pytest
from support.cuda import TARGET, Kernel, Model, cuda_target, scheduled
from support.graphs import launches, lower
from support.norms import Spec, assert_close, numpy_type
from support.views import Graph, concat
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import FuseNorms, explain, explain_module


def only_function(graph):
    (func,) = launches(lower(FuseNorms()(graph.mod)))
    return func


def group_norm(x, groups, channel=1, name="group_norm"):
    size, rank = x.dims[channel], x.data.ndim
    w, b = (x.graph.input(size, dtype=x.dtype) for _ in range(2))
    first = np.moveaxis(x.data, channel, 1)
    rows = first.reshape(len(first), groups, -1)
    standard = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    last = np.moveaxis(standard.reshape(first.shape), 1, -1) * w.data + b.data
    axes = [at for at in range(1, rank) if at != channel]
    counts = [groups] if name == "group_norm" else []
    call = getattr(op.nn, name)(x.expr, w.expr, b.expr, *counts, channel, axes)
    return x.then(call, np.moveaxis(last, -1, channel))


def silu(x):
    return x.then(op.nn.silu(x.expr), x.data / (1 + np.exp(-x.data)))


GROUPS = {
    "time embedding and SiLU": lambda g: silu(
        group_norm(g.input(g.n, 20, 8, 8) + g.input(g.n, 20, 1, 1), 2)
    ),
    "behind a skip connection": lambda g: group_norm(
        concat([g.input(1, 16, 4, 4), g.input(1, 8, 4, 4)], 1), 4
    ),
    "to tokens": lambda g: group_norm(g.input(2, 32, 8, 8), 2).reshape(2, 32, 64).permute(0, 2, 1),
    "odd picture": lambda g: group_norm(g.input(2, 12, 7, 5), 3),
    "channels last": lambda g: group_norm(g.input(2, 6, 6, 40), 4, channel=3),
    "symbolic picture": lambda g: group_norm(g.input(1, 8, g.n, g.m), 2),
    "instances": lambda g: group_norm(g.input(2, 4, 8, 8), 4, name="instance_norm"),
}
CHANNELS_FIRST = {
    "directly": lambda g: g.input(g.n, 96, 4, 8).standard([1], centre=True) * g.input(96, 1, 1),
    "permuted in front": lambda g: g.input(2, 192, 4, 4).permute(0, 2, 3, 1).norm(True),
    "permuted behind": lambda g: g.input(2, 4, 4, 64).norm().permute(0, 3, 1, 2),
    "permuted twice": lambda g: g.input(3, 1536, 8).permute(0, 2, 1).rms_norm().permute(0, 2, 1),
    "odd picture": lambda g: g.input(2, 24, 7, 7).standard([1], centre=True),
    "symbolic picture": lambda g: g.input(2, 24, g.n, g.m).standard([1]),
    "symbolic channels": lambda g: g.input(2, g.n, 16).standard([1]),
    "two axes with one between": lambda g: g.input(2, 6, 4, 16).standard([1, 3]),
}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(build, id=name, marks=[pytest.mark.slow] * ("symbolic" in name))
        for name, build in (*GROUPS.items(), *CHANNELS_FIRST.items())
    ],
)
def test_one_launch_gives_the_right_result(build):
    assert Graph(build, n=3, m=8).check().launches in (1, None)


@pytest.mark.parametrize("build", [*list(GROUPS.values())[:3], *list(CHANNELS_FIRST.values())[:4]])
def test_stores_are_wide_and_nothing_spills(build):
    code = Kernel(scheduled(only_function(Graph(build)))).compile()
    assert code.ptx.count("st.global") == code.ptx.count("st.global.v4") > 0
    assert (code.counts.access_bytes, code.counts.spill_bytes) == (16, 0)


@pytest.mark.parametrize("picture", [(4, 4), (300, 300)], ids=["one block", "many blocks"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_variance_of_a_group_is_stable(picture, dtype):
    values = [80000, 80001, 80002, 80003] if dtype == "float32" else [2000, 2001, 2002, 2003]
    data = np.resize(values, (1, 4, *picture))
    graph = Graph(lambda g: group_norm(g.input(1, 4, *picture, data=data), 2), dtype)
    (got,) = Model(graph.mod).run(*graph.arguments)
    np.testing.assert_allclose(got.astype(float), graph.outputs[0].data, atol=0.03)


def quantised(y, group=None, dtype="int8"):
    """(levels, scales), by the absolute maximum."""
    top, wide = 127.0 if dtype == "int8" else 448.0, y.to("float32")
    if group:
        wide = wide.reshape(*y.dims[:-1], y.dims[-1] // group, group)
    largest = op.max(op.abs(wide.expr), [-1], keepdims=True)
    scale = wide.then(largest / relax.const(top), abs(wide.data).max(-1, keepdims=True) / top)
    levels = wide.then(wide.expr / scale.expr, wide.data / scale.data)
    levels = (
        levels.then(op.round(levels.expr), np.round(levels.data)) if dtype == "int8" else levels
    )
    return levels.to(dtype).reshape(*y.dims), scale


@pytest.mark.parametrize(
    ("width", "group", "dtype"),
    [
        (4096, None, "int8"),
        (128, None, "float8_e4m3fn"),
        (7168, 128, "float8_e4m3fn"),
        (2880, 32, "int8"),
        (192, 64, "int8"),
        (40960, 128, "int8"),
    ],
)
def test_dynamic_quantisation(width, group, dtype):
    graph = Graph(lambda g: quantised(g.input(g.n, width).norm(), group, dtype))
    model = Model(graph.mod)
    (levels, scales), (want, want_scales) = model.run(*graph.arguments), graph.outputs
    assert model.launches in (1, None)
    assert_close(scales, want_scales.data, "float16")
    step = 1 if dtype == "int8" else abs(want.data) / 8 + 2**-9
    assert (abs(levels.astype(float) - want.data) <= step).all()
    assert np.mean(levels.astype(float) != want.data) < 0.02


@pytest.mark.parametrize("group", [None, 32])
def test_nan_goes_through_the_maximum(group):
    graph = Graph(lambda g: quantised(g.input(3, 2048).norm() + g.input(3, 2048), group), "float32")
    graph.arguments[0][0, 5] = graph.arguments[2][1, 40] = np.nan
    _, scales = Model(graph.mod).run(*graph.arguments)
    want = np.zeros((3, 2048 // (group or 2048)), bool)
    want[0] = want[1, 40 // (group or 2048)] = True
    np.testing.assert_array_equal(np.isnan(scales).reshape(want.shape), want)


def test_groups_that_no_warp_can_hold_are_quantised_outside_the_norm():
    graph = Graph(lambda g: quantised(g.input(2, 192).norm(), 96))
    assert all(explain_module(graph.mod, TARGET).values())
    assert_close(Model(graph.mod).run(*graph.arguments)[1], graph.outputs[1].data, "float16")


@pytest.mark.parametrize("width", [2**17 + 8, 2**18])
def test_a_long_row_is_spread_over_blocks_with_the_same_bits_in_any_batch(width):
    spec = Spec(("n", width), "float32", centre=True, stats=True, residual=True)
    assert explain(spec.func(), TARGET).blocks_per_row == -(-width // 8192)
    kernel, inputs = Kernel(scheduled(spec.func())), spec.random_inputs(n=2)
    spec.check(kernel, n=2)
    assert kernel.compile().counts.launches == 2 and "atom" not in kernel.compile().ptx
    alone = spec.run({k: v[1:] if v.ndim > 1 else v for k, v in inputs.items()}, kernel)
    for got, want in zip(alone, spec.run(inputs, kernel)):
        assert got.tobytes() == want[1:].tobytes()
    spec.check(kernel, n=0)


def test_a_long_constant_row_is_zero():
    x = np.full((1, 200000), 1234, numpy_type("float32"))
    (y,) = Spec(x.shape, "float32", centre=True, eps=1e-12, weight=None).run({"x": x})
    assert np.isfinite(y).all()
    (y,) = Spec(x.shape, "float32", centre=True, weight=None).run({"x": x})
    np.testing.assert_allclose(y, 0, atol=0.05)


def test_a_long_group_compiles_from_sm_75_on():
    func, target = (
        only_function(Graph(lambda g: silu(group_norm(g.input(1, 8, 256, 256), 2)))),
        cuda_target("sm_75"),
    )
    counts = Kernel(scheduled(func, target), target).compile().counts
    assert (counts.launches, counts.spill_bytes, counts.access_bytes) == (2, 0, 16)


@pytest.mark.standin
def test_a_symbolic_width_is_read_once_while_it_fits():
    spec = Spec(("n", "h"), centre=True, weight=None)
    assert explain(spec.func(), TARGET).kept_up_to == 16384
    kernel = Kernel(scheduled(spec.func()))
    kept = (8, 128, 136, 1024, 1032, 4104, 16384, 7, 1001, 4097, 8191, 1028)
    for width, reads in (dict.fromkeys(kept, 1) | dict.fromkeys((16392, 8193, 140000), 2)).items():
        inputs = spec.random_inputs(n=2, h=width)
        (y,) = spec.run(inputs, kernel)
        assert_close(y, spec.reference(inputs)[0], "float16")
        assert kernel.traffic == [(reads * y.nbytes, 0), (0, y.nbytes)], width
