"""A norm that starts early must touch nothing but constants until it has waited."""

import random
import re
from functools import partial

import numpy as np
import pytest
import tvm
from support.cuda import (
    TARGET,
    Kernel,
    KernelFault,
    Model,
    cuda_target,
    descriptor,
    on_gpu,
    scheduled,
)
from support.graphs import launches, lower
from support.norms import Spec, relax_module
from support.views import Graph, concat, random_block
from tvm import relax
from tvm.relax import op

from on_cuda.test_round_trips import looked_up
from on_cuda.test_views import packed_with_rope
from tvm_norm_rule import compat, explain, get_pipeline, standin
from tvm_norm_rule.cuda import sass
from tvm_norm_rule.fuse.mark_constants import MarkConstants
from tvm_norm_rule.ir.norm import CONSTANTS_ATTRIBUTE
from tvm_norm_rule.rule import dependent_launch_lack

H100 = cuda_target("sm_90")
LAYER = {"centre": True, "bias": True}
pipeline = partial(get_pipeline, dependent_launch=True)
needs_it = pytest.mark.skipif(
    bool(lack := dependent_launch_lack(TARGET)), reason=f"this GPU will not do: {lack}"
)


def dependent(spec, constants="wb", target=TARGET, **options):
    positions = [at for at, name in enumerate(spec.inputs) if name in constants]
    func = spec.func().with_attr(CONSTANTS_ATTRIBUTE, positions)
    return scheduled(func, target, dependent_launch=True, **options)


def count():
    return standin.driver().standin_dependent_launches()


@needs_it
@pytest.mark.standin
@pytest.mark.parametrize(
    ("spec", "constants", "early", "kernels"),
    [
        (Spec(("n", 4096)), "w", "w", 1),
        (Spec(("n", 80), residual=True, stats=True, **LAYER), "b", "b", 1),
        (Spec(("n", 2880), residual=True), "", "", 1),
        (Spec((2, 140000), **LAYER), "wb", "wb", 2),
        (Spec(("n", 32768)), "w", "", 1),
    ],
    ids=["rms", "some constant", "none known", "sliced", "read again"],
)
def test_the_same_bits_with_only_constants_read_early(spec, constants, early, kernels):
    inputs, kernel, before = spec.random_inputs(), Kernel(dependent(spec, constants)), count()
    got, was_read = spec.run(inputs, kernel), kernel.read_early
    assert count() - before == kernels
    assert was_read == [name in early for name in inputs] + [False] * len(got)
    assert [a.tobytes() for a in got] == [a.tobytes() for a in spec.run(inputs)]
    assert count() - before == kernels  # it is off by default


@needs_it
@pytest.mark.standin
@pytest.mark.parametrize(("rows", "kernels"), [("n", 0), (0, 1)])
def test_without_rows_it_waits_or_is_not_launched(rows, kernels):
    spec, before = Spec((rows, 128)), count()
    spec.run(spec.random_inputs(n=0), Kernel(dependent(spec)))
    assert count() - before == kernels


def around_the_wait(code):
    """The instructions that can run before the wait, and all others."""
    before, waiting = set(), [0]
    while waiting:
        if (at := waiting.pop()) not in before and code[at].name != "ACQBULK":
            before.add(at)
            waiting += code[at].successors
    return ([i for at, i in enumerate(code) if (at in before) == side] for side in (True, False))


@needs_it
@pytest.mark.parametrize(
    ("spec", "constants", "early", "late"),
    [
        (Spec(("n", 128), weight="float16"), "w", 2, 2),
        (Spec(("n", 4096), weight="float16"), "w", 4, 4),
        (Spec(("n", 4096), "bfloat16", residual=True), "", 0, 12),
        (Spec(("n", 4608), **LAYER), "wb", 6, 3),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_the_order_in_the_machine_code(spec, constants, early, late):
    (code,) = Kernel(dependent(spec, constants, H100), H100).compile().kernels
    before, after = around_the_wait(code)
    assert [sum(i.loads_global for i in side) for side in (before, after)] == [early, late]
    assert not {"STG", "PREEXIT"} & {i.name for i in before}
    assert "PREEXIT" in {i.name for i in after} and sass.round_trips(code) == 1
    # The read-only path is for data that nothing writes during the kernel's life.
    assert not any("CONSTANT" in i.opcode for i in after if i.loads_global)


@needs_it
@pytest.mark.standin
@pytest.mark.parametrize(
    ("constants", "without", "fault"),
    [
        ("w", "griddepcontrol.wait;", "load of a kernel's result before the wait"),
        ("xw", "", "load of a kernel's result before the wait"),
        ("w", "griddepcontrol.wait;", "store before the wait"),
    ],
)
def test_the_stand_in_catches_a_missing_wait(constants, without, fault):
    spec = Spec(("n", 128))
    x, w = map(on_gpu, spec.random_inputs().values())
    y = on_gpu(x.numpy())
    if "result" in fault:
        Kernel(scheduled(spec.func())).run(y, w, x)
    kernel = Kernel(dependent(spec, constants), edit=lambda source: source.replace(without, ""))
    with pytest.raises(KernelFault, match=fault):
        kernel.run(x, w, y)


@needs_it
@pytest.mark.standin
def test_the_stand_in_catches_a_kernel_that_ends_without_a_wait():
    spec = Spec((0, 128))
    kernel = Kernel(dependent(spec), edit=lambda source: source.replace("griddepcontrol.wait;", ""))
    with pytest.raises(KernelFault, match="ends without a wait"):
        spec.run(spec.random_inputs(), kernel)


def test_where_there_is_none_the_user_is_told_and_the_norm_still_builds():
    spec, older = Spec(("n", 128)), cuda_target("sm_80")
    with pytest.warns(UserWarning, match="needs sm_90 or later, not sm_80"):
        func = dependent(spec, target=older)
    assert not explain(func, older).dependent_launch
    assert "griddepcontrol" not in Kernel(func, older).source


@pytest.mark.standin
def test_the_plan_names_it_and_the_driver_is_asked_for_it():
    spec, before = Spec(("n", 128)), count()
    spec.check(Kernel(func := dependent(spec)))
    assert "dependent launch" in str(explain(func, TARGET)) and count() == before + 1


@needs_it
def test_a_constant_that_is_no_tensor_is_refused():
    with pytest.raises(ValueError, match=r"constants is \[7\], but the tensors are at \[0, 1, 2\]"):
        scheduled(Spec(("n", 8)).func().with_attr(CONSTANTS_ATTRIBUTE, [7]), dependent_launch=True)


def norm(x, w):
    return op.nn.rms_norm(x, w, [-1])


def behind_a_kernel(x):
    return relax.BlockBuilder.current().emit(op.nn.softmax(x))


def written(x, w, v):
    return norm(x, w), relax.call_dps_packed("may_write", (w,), compat.type_of(w))


@pytest.mark.parametrize(
    ("build", "num_input", "constants"),
    [
        (lambda x, w, v: norm(x, w), 1, [1]),
        (lambda x, w, v: norm(x, w), None, []),
        (lambda x, w, v: norm(x, w), 2, []),
        (lambda x, w, v: norm(x, relax.const(np.ones(8, "float32"))), None, [1]),
        (lambda x, w, v: (norm(x, w), norm(x, v)), 1, [1]),
        (lambda x, w, v: (norm(x, w), norm(x, v)), 2, []),
        (lambda x, w, v: norm(x, op.nn.softmax(w)), 1, []),
        (written, 1, []),
    ],
    ids=["weight", "unknown", "input", "const", "both", "one of two", "computed", "passed on"],
)
def test_which_arguments_count_as_constant(build, num_input, constants):
    kinds = {"x": ((2, 8), "float32"), "w": ((8,), "float32"), "v": ((8,), "float32")}
    mod = relax_module(lambda x, w, v: build(behind_a_kernel(x), w, v), **kinds)
    if num_input:
        mod["main"] = mod["main"].with_attr("num_input", num_input)
    norms = [func for func in launches(MarkConstants()(lower(mod))) if explain(func, H100)]
    assert norms and all(list(f.attrs.get(CONSTANTS_ATTRIBUTE, ())) == constants for f in norms)


def test_a_functions_first_kernel_waits_for_its_weights_as_the_caller_may_have_just_written_them():
    mod = relax_module(
        lambda x, w: norm(behind_a_kernel(norm(op.reshape(x, (2, 8)), w)), w),
        x=((16,), "float32"),
        w=((8,), "float32"),
    )
    mod["main"] = mod["main"].with_attr("num_input", 1)
    with tvm.transform.PassContext(disabled_pass=["FuseOps"]):
        kernels = launches(MarkConstants()(lower(mod)))
    norms = [func for func in kernels if explain(func, H100)]
    assert [list(func.attrs.get(CONSTANTS_ATTRIBUTE, ())) for func in norms] == [[], [1]]


def list_as_constants(graph, first):
    main = graph.mod["main"]
    graph.mod["main"] = main.with_attr(CONSTANTS_ATTRIBUTE, list(range(first, len(main.params))))


def test_weights_packed_in_a_tuple_count_too():
    class Layer(relax.frontend.nn.Module):
        def __init__(self):
            self.norm = relax.frontend.nn.RMSNorm(8, -1, bias=False)

        def forward(self, x):
            return self.norm(relax.frontend.nn.softmax(x))

    x, packed = relax.frontend.nn.spec.Tensor((2, 8), "float32"), {"param_mode": "packed"}
    mod, _ = Layer().export_tvm({"forward": {"x": x, "$": packed}})
    marked = MarkConstants()(lower(mod)).functions.values()
    assert [list(f.attrs[CONSTANTS_ATTRIBUTE]) for f in marked if explain(f, H100)] == [[1]]


@needs_it
@pytest.mark.standin
@pytest.mark.parametrize(
    ("build", "early"), [(packed_with_rope, [0, 1, 2, 3, 4]), (looked_up, [1, 2])]
)
def test_get_pipeline_reads_weights_early_unless_they_are_looked_up(build, early):
    graph, before = Graph(build), count()
    list_as_constants(graph, 0)
    graph.arguments = list(map(on_gpu, graph.arguments))
    assert graph.check(Model(graph.mod, pipeline)).launches == count() - before == 1
    read = [standin.driver().standin_bytes_read_early(descriptor(t)[0]) for t in graph.arguments]
    assert list(np.flatnonzero(read)) == early


@needs_it
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))]
)
def test_random_graphs(seed):
    graph = Graph(lambda g: random_block(g, random.Random(seed)), "float32", seed)
    graph.mod["main"] = graph.mod["main"].with_attr("num_input", 1)
    model = graph.check(Model(graph.mod, pipeline))
    assert re.search(r"griddepcontrol\.wait", model.source)


@needs_it
def test_late_weights_are_one_further_trip_and_not_one_for_each_vector():
    spec = Spec(("n", 16384))
    assert Kernel(dependent(spec, target=H100), H100).compile().round_trips == 2
    spec.check(Kernel(dependent(spec)))


def marked(mod):
    norms = (func for func in MarkConstants()(mod).functions.values() if explain(func, H100))
    return [list(func.attrs.get(CONSTANTS_ATTRIBUTE, ())) for func in norms]


def layer_with_a_weight():
    mod = relax_module(
        lambda x, w: norm(behind_a_kernel(x), w), x=((2, 8), "float32"), w=((8,), "float32")
    )
    mod["main"] = mod["main"].with_attr("num_input", 1)
    return lower(mod)


def test_a_public_kernel_has_no_constants_as_anyone_may_call_it():
    mod = layer_with_a_weight()
    assert marked(mod) == [[1]]
    mod["rms_norm"] = mod["rms_norm"].with_attr("global_symbol", "rms_norm")
    assert marked(mod) == [[]]


def test_a_function_that_another_calls_has_no_weights():
    builder = relax.BlockBuilder(mod := layer_with_a_weight())
    x, w = (relax.Var("given", compat.type_of(param)) for param in mod["main"].params)
    with builder.function("outer", [x, w]):
        builder.emit_func_output(mod.get_global_var("main")(x, op.exp(w)))
    assert marked(builder.get()) == [[]]


@needs_it
@pytest.mark.standin
def test_a_weight_that_a_lookup_may_choose_is_loaded_behind_the_wait():
    """Its address needs no lookup, but its guard does."""

    def build(g):
        index, rows, first = g.input(g.n, below=3), g.input(2, 64), g.input(1, 64)
        return concat([first, rows], 0).take(index, 0).norm()

    graph = Graph(build, n=12)
    list_as_constants(graph, 2)
    graph.arguments = list(map(on_gpu, graph.arguments))
    assert graph.check(Model(graph.mod, pipeline)).launches == 1
    read = [standin.driver().standin_bytes_read_early(descriptor(t)[0]) for t in graph.arguments]
    assert list(np.flatnonzero(read)) == [3]
