"""A decode norm's time is its waits for memory. They are counted from the machine code."""

import numpy as np
import pytest
from support.cuda import Kernel, Model, cuda_target, scheduled
from support.graphs import launches, lower
from support.norms import Spec, assert_close
from support.views import Graph

from on_cuda.test_views import packed_with_rope, rope
from tvm_norm_rule import FuseNorms, explain
from tvm_norm_rule.benchmark.cases import REAL_SIZES
from tvm_norm_rule.benchmark.graphs import real_size_graph
from tvm_norm_rule.cuda import nvrtc, sass
from tvm_norm_rule.schedule.registers import resident_blocks

H100 = cuda_target("sm_90")
FORMS = {
    "rms_norm": {"weight": "float16"},
    "layer_norm": {"weight": "float16", "centre": True, "bias": True},
    "add_rms_norm": {"dtype": "bfloat16", "residual": True},
}
QUICK = (128, 2880, 4096, 4608, 8192)
WIDTHS = [
    width if width in QUICK else pytest.param(width, marks=pytest.mark.slow)
    for width in (*QUICK, 768, 1024, 2048, 3584, 4224, 5120, 5376, 6656, 7168, 7680, 8064)
]


@pytest.mark.parametrize(
    ("body", "trips"),
    [
        ("y[i] = i;", 0),
        ("y[i] = x[i] + x[i + 999];", 1),
        ("y[i] = x[x[i]];", 2),
        ("y[i] = x[x[x[i]]] + x[i + 999];", 3),
        (
            "if (blockIdx.x) { y[i] = x[x[i]]; __syncthreads(); } else y[7] = 3 * x[x[i + 5]];",
            2,
        ),
        ("for (int left = y[0]; left; --left) i = x[i]; y[0] = i;", None),
        (
            '__shared__ int4 s[64]; asm volatile("cp.async.cg.shared.global [%0], [%1], 16; '
            'cp.async.wait_all;" :: "r"((int)__cvta_generic_to_shared(s + i)), "l"(x + 4 * i) : '
            '"memory"); y[i] = x[s[i].x];',
            2,
        ),
    ],
)
def test_the_count_on_kernels_whose_loads_need_one_another(body, trips):
    source = f"__global__ void k(const int* x, int* y) {{ int i = threadIdx.x; {body} }}"
    assert nvrtc.compile_cuda(source, "sm_90").round_trips == trips


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("form", FORMS)
def test_one_trip_with_no_spill_and_enough_rows_in_flight(form, width):
    spec = Spec(("n", width), **FORMS[form])
    func = scheduled(spec.func(), H100)
    code, plan = Kernel(func, H100).compile(), explain(func, H100)
    layout = plan.layout
    rows = resident_blocks(layout.threads, code.counts.registers) * layout.rows_per_block
    assert (code.round_trips, code.counts.spill_bytes) == (1, 0)
    is_ragged = layout.columns_per_slot * layout.vectors_per_thread > width
    assert rows * width * 2 * (1 + spec.residual) >= (32 if is_ragged else 40) << 10


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_multiple_of_128_loads_its_weights_with_the_row(form):
    plans = [explain(Spec(("n", w), **FORMS[form]).func(), H100) for w in range(128, 8193, 128)]
    assert [plan.width for plan in plans if "early" not in plan.label] == []


@pytest.mark.parametrize("width", [1001, pytest.param(4095, marks=pytest.mark.slow)])
def test_an_odd_width_gets_its_weights_in_whole_vectors(width):
    spec = Spec(("n", width), **FORMS["layer_norm"])
    code = Kernel(scheduled(spec.func(), H100), H100).compile()
    assert code.round_trips <= 2 and code.counts.access_bytes == 16


def norm_add_norm(g):
    h = g.input(g.n, 2304) + g.input(g.n, 2304).rms_norm()
    return h, h.rms_norm()


def looked_up(g):
    return g.input(50, 768).take(g.input(g.n, below=50), 0).norm()


def scaled_for_each_row(g):
    return g.input(g.n, 1024).standard(centre=True) * g.input(g.n, 1) + g.input(g.n, 1)


@pytest.mark.parametrize(
    ("build", "trips"),
    [
        (rope, 1),
        (packed_with_rope, 1),
        (norm_add_norm, 1),
        (scaled_for_each_row, 1),
        (looked_up, 2),
    ],
)
def test_fused_work_adds_no_trip_but_for_an_index(build, trips):
    (kernel,) = nvrtc.compile_cuda(Model(Graph(build).mod).source, "sm_90").kernels
    assert sass.round_trips(kernel) == trips


@pytest.mark.parametrize(
    "spec",
    [
        Spec((2, 2880), weight="float16", centre=True, bias=True),
        Spec((2, 128), "bfloat16", weight="float32"),
        Spec((2, 96), "float64", weight="float64"),
    ],
    ids=lambda spec: spec.dtype,
)
def test_a_weight_that_is_no_number_spoils_only_its_own_column(spec):
    """The first element of each vector of weights goes into the sum, to no effect."""
    inputs, kernel = spec.random_inputs(), Kernel(scheduled(spec.func()))
    (clean,) = spec.run(inputs, kernel)
    odd = np.resize([np.nan, np.inf, -np.inf, -0.0], inputs["w"][::8].shape)
    inputs["w"][::8] = odd
    with np.errstate(all="ignore"):
        (got,), (want,) = spec.run(inputs, kernel), spec.reference(inputs)
    others, is_finite = np.arange(got.shape[1]) % 8 > 0, np.isfinite(want)
    assert got[:, others].tobytes() == clean[:, others].tobytes()
    np.testing.assert_array_equal(got.astype(float)[~is_finite], want[~is_finite])
    assert_close(got[is_finite], want[is_finite], spec.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["group_norm_nchw", "group_norm_nhwc"])
def test_stable_diffusions_group_norm_waits_seldom_and_spills_nothing(operator):
    case = next(each for each in REAL_SIZES if each.op == operator)
    (func,) = launches(lower(FuseNorms()(real_size_graph(case, "float16"))))
    code = Kernel(scheduled(func, H100), H100).compile()
    assert code.round_trips <= 3 and code.counts.spill_bytes == 0
