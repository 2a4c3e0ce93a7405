"""Norms with views around them, and several norms together, through get_pipeline's CUDA."""

import ctypes
import random

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Kernel, Model, checked, descriptor, on_gpu, scheduled
from support.norms import assert_close
from support.views import Graph, concat, random_block
from tvm import relax
from tvm.script import tirx as T

from tvm_norm_rule import FuseNorms, compat, explain, explain_module, standin
from tvm_norm_rule.compat import op_name


def rotated(y, cos, sin):
    size = y.dims[-1]
    return y * cos + concat([-y.slice(-1, size // 2, size), y.slice(-1, 0, size // 2)], -1) * sin


def rope(g, size=128):
    q = g.input(g.n, 4 * size).reshape(g.n, 4, size).norm().permute(1, 0, 2)
    return rotated(q, g.input(g.n, size), g.input(g.n, size))


def paired_rope(g):
    y = g.input(g.n, 4, 128).norm()
    even, odd = y.reshape(g.n, 4, 64, 2).split([1], 3)
    turned = concat([-odd, even], -1).reshape(g.n, 4, 128)
    return y * g.input(g.n, 1, 128) + turned * g.input(g.n, 1, 128)


def partial_rope(g):
    turning, rest = g.input(g.n, 4, 128).norm().split([32], 2)
    return concat([rotated(turning, g.input(g.n, 1, 32), g.input(g.n, 1, 32)), rest], -1)


def modulated(g):
    gate, shift, scale = (t.reshape(2, 1, 256) for t in g.input(2, 768).split([256, 512], 1))
    h = g.input(2, g.n, 256) + gate * g.input(2, g.n, 256)
    return h, h.standard(centre=True) * scale + shift


def windows(y):
    return y.reshape(2, 7, 2, 7, 96).permute(0, 2, 1, 3, 4).reshape(4, 49, 96)


def merged_patches(g):
    x = g.input(g.n, 4, 4, 96)
    corners = [x.slice(1, i, 4, 2).slice(2, j, 4, 2) for j in (0, 1) for i in (0, 1)]
    return concat(corners, -1).norm(centre=True)


def packed(g, size=128):
    q, k, v = g.input(g.n, 8 * size).reshape(g.n, 8, size).split([4, 6], 1)
    return concat([q.rms_norm(), k.rms_norm(), v], 1)


def packed_with_rope(g):
    cos, sin = g.input(g.n, 128), g.input(g.n, 128)
    q, k, v = (
        t.reshape(g.n, t.dims[1] // 128, 128).permute(1, 0, 2)
        for t in g.input(g.n, 1024).split([512, 768], 1)
    )
    return rotated(q.norm(), cos, sin), rotated(k.norm(), cos, sin), v


def of_two_widths(g):
    x = g.input(g.n, 2112)
    return x.slice(1, 0, 1536).norm(), x.slice(1, 1536, 2048).norm(), x.slice(1, 2048, 2112)


def one_after_another(g):
    h = g.input(g.n, 2304).rms_norm() + g.input(g.n, 2304)
    return h, h.rms_norm()


def embedded(g):
    h = g.input(50, 768).take(g.input(g.n, below=50), 0) + g.input(g.n, 768)
    return h, h.norm(centre=True)


# Each moves its large tensors once, 16 bytes at a time.
WIDE = {
    "slice of a packed tensor": lambda g: (
        g.input(g.n, 1536).slice(1, 512, 768).reshape(g.n, 2, 128).norm()
    ),
    "last token": lambda g: g.input(2, 6, 512).norm().take(5, 1),
    "embedding": embedded,
    "modulation": modulated,
    "groups of a row": lambda g: g.input(g.n, 4, 512).standard().reshape(g.n, 2048) * g.input(2048),
    "windows": lambda g: (h := g.input(196, 96) + g.input(196, 96), windows(h.norm(True))),
    "shifted windows": lambda g: windows(g.input(14, 14, 96).norm(True).roll(3, 0).roll(3, 1)),
    "merged patches": merged_patches,
    "class token": lambda g: concat([g.input(2, 1, 256), g.input(2, g.n, 256)], 1).norm(True),
    "joined columns": lambda g: concat([g.input(g.n, 512), g.input(g.n, 256)], 1).norm(),
    "halves as outputs": lambda g: g.input(g.n, 512).norm().split([256], 1),
    "reversed": lambda g: g.input(g.n, 256).norm().flip(1),
    "appended to a cache": lambda g: concat(
        [g.input(2, g.m, 128), g.input(g.n, 2, 128).norm().permute(1, 0, 2)], 1
    ),
    "rotation of pairs": paired_rope,
    "packed q, k, v": packed,
    "joined q, k, v": lambda g: concat(
        [g.input(g.n, 4, 256).norm(), g.input(g.n, 1, 256).norm(), g.input(g.n, 1, 256)], 1
    ),
    "norms of two widths": of_two_widths,
    "norm, add, norm": one_after_another,
}
RIGHT = {
    "rotation of halves": rope,
    "rotation, 80 wide": lambda g: rope(g, 80),
    "partial rotation": partial_rope,
    "q and k with rotation": packed_with_rope,
    "packed, 7 wide": lambda g: packed(g, 7),
    "misaligned slice": lambda g: g.input(g.n, 300).slice(1, 3, 259).norm(),
    # The vector of the last even elements would end one element behind the tensor.
    "every second, to the very end": lambda g: g.input(255).slice(0, 0, 255, 2).standard(),
    "repeated heads": lambda g: g.input(g.n, 2, 128).norm().repeat(4, 1),
    "rows picked behind": lambda g: concat([g.input(2, 64), g.input(5, 64).norm()], 0).take(
        g.input(9, below=7), 0
    ),
    "roll of a lookup": lambda g: g.input(9, 64).take(g.input(3, below=9), 0).roll(1, 0).norm(),
    "one element a row": lambda g: g.input(g.n, 5, 1).norm(),
    "all but the first row": lambda g: g.input(2, g.n, 64).slice(1, 1, 2**62).norm(),
    "symbolic width": lambda g: g.input(g.n, 2, g.m).slice(1, 1, 2).permute(1, 0, 2).standard(),
}


@pytest.mark.parametrize("build", [*WIDE.values(), *RIGHT.values()], ids=[*WIDE, *RIGHT])
def test_one_launch_gives_the_right_result(build):
    assert Graph(build).check().launches in (1, None)


def only_kernel(graph):
    """The fused function, its inputs in its own order, and room for its outputs."""
    mod = FuseNorms()(graph.mod)
    main = mod["main"]
    (call,) = (b.value for b in main.body.blocks[0].bindings if op_name(b.value) == "call_tir")
    func = mod[call.args[0]]
    given, kind = dict(zip(main.params, graph.arguments)), compat.type_of(call)
    shapes = [graph.sized(each.shape.values) for each in getattr(kind, "fields", [kind])]
    return (
        func,
        [given[arg] for arg in call.args[1].fields],
        [np.empty(s, "float16") for s in shapes],
    )


@pytest.mark.standin
@pytest.mark.parametrize("name", WIDE)
def test_accesses_are_wide_and_nothing_is_read_twice(name):
    func, inputs, outputs = only_kernel(Graph(WIDE[name], n=5))
    kernel = Kernel(scheduled(func))
    kernel.run(*inputs, *outputs)
    assert set(kernel.compile().accesses) - {4} == {16}  # 4 for an index
    traffic = kernel.traffic
    assert traffic[len(inputs) :] == [(0, output.nbytes) for output in outputs]
    largest = max(array.nbytes for array in inputs)
    assert all(read <= a.nbytes for a, (read, _) in zip(inputs, traffic) if a.nbytes == largest)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 80))]
)
def test_random_views(seed):
    rng = random.Random(seed)
    graph = Graph(
        lambda g: random_block(g, rng), rng.choice(["float16", "float32", "bfloat16"]), seed
    )
    graph.check()
    assert all(explain_module(graph.mod, TARGET).values())


@pytest.mark.parametrize("build", [packed_with_rope, one_after_another, modulated])
def test_no_rows_and_a_row_in_any_batch(build):
    batch = Graph(build, "float32", n=19)
    model = batch.check()
    for rows in (1, 0):

        def first(array, rows=rows):
            return np.ascontiguousarray(
                array[tuple(slice(rows if s == 19 else s) for s in array.shape)]
            )

        for got, want in zip(model.run(*map(first, batch.arguments)), batch.results):
            assert got.shape == first(want).shape and got.tobytes() == first(want).tobytes()


def test_the_models_own_roundings_are_kept_through_a_rotation():
    graph = Graph(rope, "bfloat16")
    graph.check()
    assert np.mean(graph.results[0] != graph.outputs[0].data) < 0.01


@pytest.mark.standin
def test_offsets_beyond_two_to_the_31_through_views():
    rows, kinds = 2**31 // 1024 + 5, Graph(lambda g: packed(g).permute(1, 0, 2), n=1)
    func, (x, *weights), _ = only_kernel(kinds)
    source, result = (
        tvm.runtime.empty(s, "float16", tvm.cuda()) for s in ((rows, 1024), (8, rows, 128))
    )
    source._create_view((1, 1024), relative_byte_offset=(rows - 1) * 2048).copyfrom(x)
    standin.driver().standin_run_only_last(1)
    try:
        checked(Kernel(scheduled(func)).function, source, *map(on_gpu, weights), result)
    finally:
        standin.driver().standin_run_only_last(0)
    last = result._create_view((128,), relative_byte_offset=(8 * rows - 1) * 256)
    assert_close(last.numpy(), kinds.outputs[0].data[7, 0], "float16")


@pytest.mark.parametrize("mode", ["clip", "wrap", "nan"])
def test_a_lookup_keeps_its_own_handling_of_an_index_outside_the_table(mode):
    def build(g):
        table, ids = g.input(5, 64), g.input(4, below=5, data=[-2, 1, 7, 400000])
        rows = np.take(table.data, ids.data, 0, mode="wrap" if mode == "wrap" else "clip")
        rows[[0, 2, 3]] *= np.nan if mode == "nan" else 1
        return table.then(relax.op.take(table.expr, ids.expr, 0, mode), rows).norm()

    graph = Graph(build, "float32")
    model = Model(graph.mod)
    np.testing.assert_allclose(model.run(*graph.arguments)[0], graph.outputs[0].data, atol=1e-5)
    assert model.launches in (1, None)


def test_views_that_never_cancel_are_left_outside_the_norm():
    def build(g):
        x = g.input(6, 10, 14, 64)
        for _ in range(12):
            x = x.permute(2, 0, 1, 3).reshape(6, 10, 14, 64)
        return x.norm()

    graph = Graph(build)
    assert [bool(verdict) for verdict in explain_module(graph.mod, TARGET).values()] == [True]


def test_a_norm_is_taken_out_of_a_kernel_that_the_rule_would_decline():
    def behind(g):
        return g.input(g.n, 64).rms_norm().take(g.input(64, below=64), 1).reshape(
            g.n, 64
        ) + g.input(64)

    def in_front(g):
        return g.input(g.n, 64).take(g.input(32, below=64), 1).rms_norm()

    for graph in map(Graph, (behind, in_front)):
        graph.check()
        assert [bool(verdict) for verdict in explain_module(graph.mod, TARGET).values()] == [True]


STRIDED = """
@T.prim_func(s_tir=True)
def main(a: T.handle, b: T.handle):
    pitch, step = T.int32(), T.int32()
    x = T.match_buffer(a, (4, 256), "float32", {options})
    y = T.match_buffer(b, (4, 256), "float32", {options})
    s = T.sblock_alloc_buffer((4,))
    for i, k in T.grid(4, 256):
        with T.sblock("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                s[vi] = T.float32(0)
            s[vi] = s[vi] + x[vi, vk] * x[vi, vk]
    for i, j in T.grid(4, 256):
        with T.sblock("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = x[vi, vj] * T.rsqrt(s[vi])
"""


def strided_function(options):
    return tvm.script.from_source(STRIDED.format(options=options), {"T": T})


@pytest.mark.parametrize(
    ("options", "layouts", "widths"),
    [
        ("strides=(320, 1)", [(320, 1, 0)], {16}),
        ("strides=(1, 4)", [(1, 4, 0)], {16}),
        ("elem_offset=64", [(256, 1, 64)], {16}),
        ("offset_factor=1", [(256, 1, 0), (256, 1, 12), (256, 1, 3)], {4, 16}),
        (
            "strides=(pitch, step), offset_factor=1",
            [(260, 1, 4), (257, 1, 0), (600, 2, 1)],
            {4, 16},
        ),
    ],
)
def test_strides_and_an_offset(options, layouts, widths):
    kernel = Kernel(scheduled(strided_function(options)))
    assert set(kernel.compile().accesses) == widths
    for pitch, step, offset in layouts:
        data = np.random.default_rng(0).normal(size=2500).astype("float32")
        rooms = on_gpu(data), on_gpu(np.full_like(data, 7))
        views = [room._create_view((4, 256), relative_byte_offset=4 * offset) for room in rooms]
        for view in views:
            (ctypes.c_int64 * 2).from_address(descriptor(view)[4])[:] = pitch, step
        checked(kernel.function, *views)
        at, want = (
            offset + pitch * np.arange(4)[:, None] + step * np.arange(256),
            np.full(2500, 7.0),
        )
        want[at] = data[at] / np.linalg.norm(data[at].astype(float), axis=-1, keepdims=True)
        assert_close(rooms[1].numpy(), want, "float32")


def test_an_output_whose_strides_overlap_is_declined():
    assert "overlap" in str(explain(strided_function("strides=(128, 1)"), TARGET))


@pytest.mark.parametrize("strides", [(128, 1), (0, 1), (1, 2)], ids=str)
def test_strides_that_overlap_only_at_run_time_are_refused(strides):
    kernel = Kernel(scheduled(strided_function("strides=(pitch, step)")))
    tensors = [on_gpu(np.ones((4, 256), "float32")) for _ in "xy"]
    for tensor in tensors:
        (ctypes.c_int64 * 2).from_address(descriptor(tensor)[4])[:] = strides
    with pytest.raises(ValueError, match="strides of tensor #1 let its elements overlap"):
        checked(kernel.function, *tensors)
