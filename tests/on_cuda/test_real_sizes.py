"""Long rows, interleaved rows and odd widths: each way of filling the GPU, and its promises."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
from support.cuda import TARGET, Kernel, Model, checked, cuda_target, descriptor, on_gpu, scheduled
from support.graphs import launches, lower
from support.norms import Spec, assert_close
from support.views import Graph, concat
from tvm import te, tirx

from on_cuda.test_kinds import group_norm, only_function, quantised, silu
from tvm_norm_rule import FuseNorms, explain, get_pipeline
from tvm_norm_rule.rule import candidate_plans
from tvm_norm_rule.schedule import device, long_rows


def last(g, *shape, groups):
    return group_norm(g.input(*shape), groups, channel=len(shape) - 1)


def sandwich(g):
    h = g.input(2, 50000) + g.input(2, 50000).norm()
    return h, h.norm(centre=True)


def slow(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.slow)


def quick(*values, name):
    return pytest.param(*values, id=name)


# The graph, its launches, and what its plan has to say.
WAYS = [
    quick(
        lambda g: silu(group_norm(g.input(1, 20, 64, 64), 2)), 1, "as it was loaded", name="packed"
    ),
    quick(lambda g: g.input(3, 100008).norm(True), 2, "on 13 blocks", name="split"),
    quick(lambda g: g.input(1, 1100000).norm(True), 3, "in 3 launches", name="merged apart"),
    quick(lambda g: last(g, g.n, 6, 5, 40, groups=4), 1, "10 to a row", name="groups"),
    quick(lambda g: last(g, 1, 40, 41, 160, groups=16), 2, "10 to a row", name="long groups"),
    quick(lambda g: last(g, 1, 9, 9, 21, groups=7), 1, "3 to a row", name="odd groups"),
    quick(lambda g: last(g, 2, 50, 50, 40, groups=40), 2, "neighbouring rows", name="instances"),
    quick(
        lambda g: g.input(g.n, 768, 7, 7).standard([1], True) * g.input(768, 1, 1),
        1,
        "8 to a row",
        name="feature map",
    ),
    quick(lambda g: g.input(g.n, 1001).norm(True), 1, "through shared memory", name="odd"),
    slow(lambda g: g.input(2, 6, 6, 96).standard([1, 2], True), 1, "rows", name="short instances"),
    slow(lambda g: g.input(2, 72, 50).standard([1]) * g.input(72, 1), 1, "4 to a row", name="even"),
    slow(lambda g: g.input(1, 5000, 7).standard([1], True), 2, "slices", name="odd instances"),
    slow(lambda g: last(g, 1, 300, 300, 32, groups=8), 3, "3 launches", name="many groups"),
    slow(lambda g: last(g, 1, g.n, g.m, 64, groups=16), 1, "4 to a row", name="symbolic groups"),
    slow(lambda g: last(g, 1, 999, g.n, 64, groups=16), 2, "4 to a row", name="symbolic, long"),
    slow(lambda g: group_norm(g.input(1, 8, 333, g.n, g.m), 1), 2, "slices", name="pixels"),
    slow(
        lambda g: group_norm(g.input(1, 80, 40, 40), 8).reshape(1, 80, 1600).permute(0, 2, 1),
        2,
        "10 to a row",
        name="to tokens",
    ),
    slow(sandwich, 3, "3 launches", name="two norms"),
    slow(
        lambda g: concat([g.input(2, 70000).norm(), g.input(1, 70000).norm(True)], 0),
        4,
        "2 kinds of row",
        name="two kinds",
    ),
    slow(lambda g: g.input(2, 70001).norm(True), 2, "on 9 blocks", name="odd and long"),
    slow(lambda g: g.input(37, 7).norm(), 1, "through shared memory", name="odd and tiny"),
    slow(lambda g: g.input(5, 4200).slice(1, 3, 4098).norm(), 1, "shared", name="odd slice"),
]


@pytest.mark.parametrize(("build", "count", "words"), WAYS)
def test_each_way_gives_the_right_result(build, count, words):
    graph = Graph(build, n=5, m=8)
    assert words in str(explain(only_function(graph), TARGET))
    assert graph.check().launches in (count, None)


@pytest.mark.parametrize("way", [1, 4, 6])
def test_a_slice_is_stored_in_whole_vectors(way):
    ptx = Kernel(scheduled(only_function(Graph(WAYS[way].values[0])))).compile().ptx
    (finish,) = [entry for entry in ptx.split(".entry") if "st.global.v4" in entry]
    assert finish.count("st.global") == finish.count("st.global.v4")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_100"])
@pytest.mark.parametrize(("build", "count", "words"), WAYS[:9])
def test_each_way_compiles_elsewhere_without_spills(build, count, words, arch):
    target = cuda_target(arch)
    code = Kernel(scheduled(only_function(Graph(build)), target), target).compile()
    assert code.counts.spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 100008), [1]),
        ((1, 1700, 16, 10), [1, 3]),
        ((2, 2500, 40), [1]),
        ((3, 768, 49), [1]),
        ((5, 1001), [1]),
    ],
    ids=["split", "groups", "instances", "feature map", "odd"],
)
def test_each_way_in_other_types(shape, axes, dtype):
    graph = Graph(lambda g: g.input(*shape).standard(axes, centre=True), dtype)
    (got,) = Model(graph.mod).run(*graph.arguments)
    assert_close(got, graph.outputs[0].data, "float32" if dtype == "float64" else dtype, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("way", [0, 1, 3, 6, 7, 8])
def test_every_candidate_is_right_too(way):
    graph = Graph(WAYS[way].values[0])
    func = only_function(graph)
    default, *others = candidate_plans(func, TARGET)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the last may not fit, and then says so
        for plan in (*others, default.tuned("16x32 late")):
            graph.check(Model(graph.mod, partial(get_pipeline, plan=plan)))


def test_a_choice_within_runs_of_ten_columns():
    """TVM 0.25 misjudges the remainder that each element of a vector tests."""

    def build(g):
        runs = concat([g.input(2, 16, 2), -g.input(2, 16, 8)], 2)
        return runs.reshape(2, 160).norm()

    Graph(build).check()


@pytest.fixture
def small_card(monkeypatch):
    """One that 4 blocks fill, so that few rows are enough to be walked."""
    monkeypatch.setattr(device, "_MULTIPROCESSORS", {0: 4 // long_rows.BLOCKS_TO_FILL})


@pytest.mark.standin
def test_few_long_rows_get_a_block_for_each_slice_and_many_one_launch(small_card):
    spec = Spec(("n", 65536), centre=True, weight=None)
    model = Model(Graph(lambda g: g.input(g.n, 65536).standard(centre=True)).mod)
    kernel = Kernel(scheduled(spec.func()))
    for rows, count in {3: 2, 4: 1}.items():
        x = spec.random_inputs(n=rows)["x"]
        assert_close(model.run(x)[0], spec.reference({"x": x})[0], "float16")
        assert model.launches == count
        spec.run({"x": x}, kernel)
        assert kernel.traffic == [(2 * x.nbytes, 0), (0, x.nbytes)]


@pytest.mark.parametrize("outlier", [0, 3e4], ids=["large mean", "the first is far off"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 100000), [1]), ((1, 5000, 8), [1]), ((1, 6000, 4, 4), [1, 3])],
    ids=["contiguous", "strided", "interleaved"],
)
def test_two_reads_are_as_accurate_as_three(shape, axes, outlier):
    data = np.random.default_rng(0).normal(5000, 1, shape)
    data[:, 0] += outlier
    graph = Graph(lambda g: g.input(*shape, data=data).standard(axes, centre=True), "float32")
    assert explain(only_function(graph), TARGET).is_sliced
    (got,) = Model(graph.mod).run(*graph.arguments)
    # A float32 mean of 5000 is only known to 5e-4, which shifts the row. Its spread must be exact.
    want = graph.outputs[0].data
    np.testing.assert_allclose(got.std(tuple(axes), dtype=float), want.std(tuple(axes)), rtol=2e-6)
    np.testing.assert_allclose(got, want, atol=2e-3)


def test_a_long_row_is_quantised_by_its_whole_maximum():
    graph = Graph(lambda g: quantised(g.input(2, 70000).norm()))
    graph.arguments[0][1, -1] = np.nan
    model = Model(graph.mod)
    levels, scales = model.run(*graph.arguments)
    assert_close(scales[0], graph.outputs[1].data[0], "float16")
    assert abs(levels[0] - graph.outputs[0].data[0]).max() <= 1 and np.isnan(scales[1])
    assert "max.NaN.f32" in model.source


@pytest.mark.parametrize("skipped", [1, 5])
def test_an_odd_row_needs_no_aligned_tensor_and_leaves_its_neighbours(skipped):
    spec = Spec((9, 1001), weight=None)
    x = spec.random_inputs()["x"]
    padded = np.concatenate([np.full(skipped, 7, x.dtype), x.ravel(), np.full(9, 7, x.dtype)])
    whole = on_gpu(padded)
    view = whole._create_view(x.shape)
    descriptor(view)[0] += skipped * x.itemsize
    checked(Kernel(scheduled(spec.func())).function, view, view)
    descriptor(view)[0] -= skipped * x.itemsize
    got = whole.numpy()
    assert_close(got[skipped:-9].reshape(x.shape), spec.reference({"x": x})[0], "float16")
    assert (got[:skipped] == 7).all() and (got[-9:] == 7).all()


@pytest.mark.parametrize(
    ("terms", "width", "kernels"), [(3, 2**17, 1), (5, 2**17, 2), (5, 4096, 1)]
)
def test_work_in_front_of_a_long_row_is_fused_only_if_that_moves_no_more(terms, width, kernels):
    def build(g):
        first, *others = (g.input(2**21 // width, width) for _ in range(terms))
        return sum(others, first).rms_norm()

    assert len(launches(lower(FuseNorms()(Graph(build).mod)))) == kernels


def random_kind(rng):
    """A norm as a function of its input, that input's shape, and the axis that is its batch."""
    centre = rng.random() < 0.7

    def over(*axes):
        return lambda x: x.standard(axes, centre)

    def weighted(x):
        return x.standard([1, 2, 3], centre) * x.graph.input(12, data=np.linspace(1, 2, 12)).to(
            "float32"
        )

    return [
        (over(-1), [None, rng.choice([24, 1001, 4096, 32768])], 0),
        (over(-1), [None, rng.choice([50000, 65536, 99999])], 0),
        (weighted, [None, 8, 8, 12], 0),
        (over(1), [2, rng.choice([40, 256, 768]), None], 2),
        (over(1), [1, rng.choice([2560, 5000]), None], 2),
        (lambda x: over(-1)(x.permute(0, 2, 1)).permute(0, 2, 1), [1, 96, None], 2),
        (lambda x: x.permute(0, 2, 1).standard([-1], centre), [2, rng.choice([256, 640]), None], 2),
        (over(1, 3), [None, rng.choice([30, 1500]), 8, rng.choice([4, 10])], 0),
    ]


KINDS = len(random_kind(random.Random(0)))


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.slow] * (n >= KINDS)) for n in range(3 * KINDS)],
)
def test_a_rows_bits_do_not_depend_on_its_batch(seed, small_card):
    rng = random.Random(seed)
    norm, shape, axis = random_kind(rng)[seed % KINDS]
    sizes = (1, 6) if axis == 0 else (rng.choice([2, 3, 12]), rng.choice([25, 49]), 136)
    dtype = rng.choice(["float16", "float16", "float32"])
    whole = [sizes[-1] if extent is None else extent for extent in shape]
    numbers = np.random.default_rng(seed)
    data = numbers.normal(0.3, 1, whole) * 10 ** numbers.uniform(-2, 1, whole)

    def bits(size):
        own = data.take(range(size), axis)
        graph = Graph(lambda g: norm(g.input(*own.shape, data=own).to("float32")), dtype)
        (result,) = Model(graph.mod).run(*graph.arguments)
        assert_close(result, graph.outputs[0].data, "float16")
        return result.take(range(sizes[0]), axis if result.shape == own.shape else 1).tobytes()

    assert len(set(map(bits, sizes))) == 1


def test_a_long_row_is_not_sliced_if_its_statistic_reads_what_only_some_rows_have():
    """A merge computes the statistics of every row, and would read a third gain."""
    x, gains = te.placeholder((3, 50000)), te.placeholder((2,))
    k = te.reduce_axis((0, 50000))
    squares = te.compute((3,), lambda i: te.sum(x[i, k] * x[i, k], k))

    def element(i, j):
        rstd = te.rsqrt(squares[i])
        return tirx.if_then_else(i * i < 4, x[i, j] * (rstd * gains[i]), x[i, j] * rstd)

    func = te.create_prim_func([x, gains, te.compute(x.shape, element)])
    rows = np.random.default_rng(0).normal(size=(3, 50000)).astype("float32")
    y = np.zeros_like(rows)
    Kernel(scheduled(func)).run(rows, np.array([2, 3], "float32"), y)
    assert_close(
        y, rows / np.linalg.norm(rows, axis=1, keepdims=True) * [[2], [3], [1]], "float32", steps=8
    )


def test_an_odd_row_that_is_joined_from_two_tensors_is_not_staged():
    """The copy to shared memory has no guard, and would read past the end of each."""
    Graph(lambda g: concat([g.input(3, 1001), g.input(3, 1000)], 1).norm()).check()
