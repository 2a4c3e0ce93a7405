"""Memory that a model holds: workspaces that outlive a graph, and no buffer for each size."""

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Kernel, checked, on_gpu, scheduled
from support.graphs import HOST
from support.norms import Spec, assert_close, relax_module
from tvm import relax
from tvm.relax import op
from tvm.s_tir import dlight as dl

import tvm_norm_rule
from tvm_norm_rule import NormRule, compat, get_pipeline, standin
from tvm_norm_rule.cuda import nvrtc

POOL = "TVMBackendAllocWorkspace"
# The second needs the larger workspace, so a pool would free the first one's.
LONG_ROWS = {"small": (1, 65536), "large": (4, 131072)}


def long_norms():
    builder = relax.BlockBuilder()
    for name, shape in LONG_ROWS.items():
        x = relax.Var("x", compat.TensorType(shape, "float32"))
        weight = relax.const(np.ones(shape[1], "float32"))
        # Relax captures what takes only weights, and is not the result.
        with builder.function(name, [x], attrs={compat.NUM_INPUT: 0}):
            with builder.dataflow():
                y = op.nn.rms_norm(x, weight, [1])
                result = builder.emit_output(op.sum(op.abs(y), [1]))
            builder.emit_func_output(result)
    return builder.get()


def with_only_the_rule(target):
    stock = relax.backend.cuda.pipeline
    rules = dl.ApplyDefaultSchedule(NormRule(), dl.gpu.Reduction(), dl.gpu.Fallback())
    lowering = [*stock.dataflow_lower_passes(target), *stock.finalize_passes(target)]
    return tvm.transform.Sequential([relax.get_pipeline("zero"), rules, *lowering])


@pytest.mark.parametrize("pipeline", [get_pipeline, with_only_the_rule])
def test_a_graph_replays_a_long_row_after_a_larger_one_has_run(pipeline):
    graphs = tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True})
    with graphs, TARGET, nvrtc.compiling_for(str(TARGET.attrs["arch"])):
        built = tvm.compile(long_norms(), TARGET, relax_pipeline=pipeline(TARGET))
    host = built.mod.imports[0]
    assert "run_or_capture" in built.as_text()
    assert "_kernel_1" in host.imports[0].inspect_source("cuda")  # the row is spread
    assert f"@__{POOL}" not in host.inspect_source("ll")

    machine = relax.VirtualMachine(built, tvm.cuda())
    rng = np.random.default_rng(0)
    tensors = {name: on_gpu(np.empty(shape, "float32")) for name, shape in LONG_ROWS.items()}
    for name in ("small", "small", "large", "small"):
        x = rng.normal(size=LONG_ROWS[name]).astype("float32")
        got = checked(machine[name], tensors[name].copyfrom(x)).numpy()
        want = np.abs(x / np.sqrt(np.mean(x * x, 1, float, keepdims=True) + 1e-5)).sum(1)
        assert_close(got, want, "float32", steps=50)


@pytest.mark.standin
@pytest.mark.parametrize(
    "spec",
    [Spec((2, 140000), centre=True, stats=True), Spec(("n", 70001), residual=True), Spec((2, "w"))],
    ids=["fixed", "any rows", "any width"],
)
def test_called_by_itself_a_long_norm_allocates_nothing(spec):
    """So two streams share no memory either."""
    func = scheduled(spec.func(), split=False)
    kernel = Kernel(func)
    before = standin.driver().standin_allocations()
    spec.check(kernel, n=1, w=70000)
    tensors = len(compat.buffer_params(func))
    assert standin.driver().standin_allocations() - before == tensors
    assert f"@__{POOL}" not in kernel.library.inspect_source("ll")


def growing():
    def build(x, weight):
        y = op.nn.rms_norm(x, weight, [-1])
        return op.sum(op.sum(y, [1], keepdims=True) * y, [0])

    return relax_module(build, x=(("n", 256), "float32"), weight=((256,), "float32"))


@pytest.mark.standin
@pytest.mark.parametrize("pipeline", [None, "default"])
def test_sizes_that_grow_by_one_share_a_few_buffers_where_tvm_piles_them_up(pipeline):
    built = tvm_norm_rule.compile(growing(), TARGET, relax_pipeline=pipeline)
    main = relax.VirtualMachine(built, tvm.cuda())["main"]
    weight = on_gpu(np.ones(256, "float32"))
    held = standin.driver().standin_bytes_held()
    for rows in range(1, 129):
        got = main(on_gpu(np.full((rows, 256), 2, "float32")), weight).numpy()
        assert_close(got, np.full(256, 256.0 * rows), "float32", steps=50)
    is_bounded = standin.driver().standin_bytes_held() - held <= 3 * 128 * 256 * 4
    assert is_bounded == (pipeline is None)


@pytest.mark.parametrize(
    ("rows", "allocated"),
    [(0, 4096), (5, 8192), (8, 8192), (2**20, 2**30), (2**20 + 1, 2**30 + 2**28), (2**29, 2**39)],
)
def test_what_a_size_is_rounded_to_also_on_the_cpu(rows, allocated, rounding):
    assert rounding(rows) == allocated


@pytest.fixture(scope="module")
def rounding():
    """The bytes that the built model would ask for, as a function of its rows."""
    found = []

    @tvm.ir.instrument.pass_instrument
    class Sizes:
        def run_after_pass(self, mod, info):
            if info.name == "RoundDynamicAllocations":
                values = [b.value for block in mod["main"].body.blocks for b in block.bindings]
                found.extend(v.args[0][0] for v in values if "alloc_storage" in compat.op_name(v))

    mod = relax_module(lambda x: x + x, x=(("n", 256), "float32"))
    with tvm.transform.PassContext(instruments=[Sizes()]):
        main = relax.VirtualMachine(tvm_norm_rule.compile(mod, HOST), tvm.cpu())["main"]
    assert (main(tvm.runtime.tensor(np.ones((5, 256), "float32"))).numpy() == 2).all()

    def at(rows):
        number = tvm.tirx.const(rows, "int64")
        size = compat.map_nodes(tvm.tirx.Evaluate(found[0]), (tvm.tirx.Var,), lambda _: number)
        return int(compat.Analyzer().simplify(size.value))

    return at
