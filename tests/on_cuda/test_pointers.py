"""Tensors that are misaligned, or that are given as both an input and an output."""

import itertools

import numpy as np
import pytest
import tvm
from support.cuda import ARCH, TARGET, Kernel, Model, checked, descriptor, on_gpu, scheduled
from support.graphs import launches, lower
from support.norms import Spec, assert_close, relax_module
from support.programs import WITHOUT_OUR_PACKAGE, run_program
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.s_tir.pipeline import default_s_tir_pipeline
from tvm.script import tirx as T
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

from tvm_norm_rule import FuseNorms, explain
from tvm_norm_rule.cuda import nvrtc


def part_of(room, shape, start):
    """As a PyTorch slice arrives through DLPack: the offset is in the address itself."""
    view = room._create_view(shape, relative_byte_offset=start * room.numpy().itemsize)
    fields = descriptor(view)
    fields[0], fields[5] = fields[0] + fields[5], 0
    return view


def shifted(array, elements):
    room = on_gpu(np.concatenate([np.zeros(elements, array.dtype), array.ravel()]))
    return part_of(room, array.shape, elements)


@pytest.mark.parametrize(
    ("spec", "needs"),
    [
        (Spec(("n", 4096), residual=True), [16, 16, 16, 16, 16]),
        pytest.param(
            Spec(("n", "h"), "bfloat16", stats=True), [16, 16, 16, 4], marks=pytest.mark.slow
        ),
        (Spec(("n", 4100), "float32", weight="float16", then="float8_e4m3fn"), [16, 8, 4]),
        (Spec(("n", 7)), [2, 2, 2]),
    ],
    ids=["residual", "symbolic", "mixed types", "scalar accesses"],
)
def test_each_misaligned_tensor_is_refused_before_the_launch_or_is_right(spec, needs):
    func, inputs = spec.func(), spec.random_inputs(h=64)
    kernel, arrays = Kernel(scheduled(func)), [*inputs.values(), *spec.empty_outputs(inputs)]
    (want, *_) = spec.run(inputs, kernel)
    for at, need in enumerate(needs):
        for offset in (n for n in (1, 2, 4, 8, 16) if n >= arrays[at].itemsize):
            tensors = list(map(on_gpu, arrays))
            tensors[at] = shifted(arrays[at], offset // arrays[at].itemsize)
            if offset < need:
                with pytest.raises(ValueError, match=f"Misaligned tensor #{at} .* {need} bytes"):
                    checked(kernel.function, *tensors)
            else:
                checked(kernel.function, *tensors)
                assert tensors[len(inputs)].numpy().tobytes() == want.tobytes()
    assert "Misaligned" not in kernel.source and "reinterpret_cast<uint64_t>" not in kernel.source


@pytest.mark.parametrize("name", ["s_tir", "of my own"])
def test_the_check_survives_a_pipeline_that_is_registered_later(name, monkeypatch):
    func = scheduled(Spec((2, 64), weight=None).func()).with_attr("global_symbol", "main")
    monkeypatch.setitem(PIPELINE_MAP, name, None)  # so that it is put back
    tvm.tirx.register_tir_pipeline(name, default_s_tir_pipeline)
    with nvrtc.compiling_for(ARCH):
        main = tvm.tirx.build(func, TARGET, pipeline=name)["main"]
    x = np.ones((2, 64), "float16")
    with pytest.raises(ValueError, match="Misaligned tensor #0"):
        checked(main, shifted(x, 1), on_gpu(x))


@pytest.mark.slow
def test_tvm_is_left_as_it_is_until_a_rule_is_made(tmp_path):
    program = """
import tvm
stock = tvm.tirx.get_tir_pipeline
from tvm_norm_rule import FuseNorms, NormRule, explain, explain_module
print(tvm.tirx.get_tir_pipeline is stock)
NormRule()
print(tvm.tirx.get_tir_pipeline is stock)
"""
    assert run_program(program, tmp_path, gpu=False).split() == ["True", "False"]


def test_a_model_names_the_misaligned_tensor():
    kinds = {"x": ((2, 64), "float16"), "w": ((64,), "float16")}
    model = Model(relax_module(lambda x, w: relax.op.nn.rms_norm(x, w, [-1]), **kinds))
    with pytest.raises(ValueError, match=r"Misaligned tensor #1 when calling `rms_norm`"):
        model.run(np.ones((2, 64), "float16"), shifted(np.ones(64, "float16"), 1))


@pytest.mark.parametrize(
    "width",
    [
        80,
        4096,
        8192,
        40000,
        1001,
        pytest.param(70000, marks=pytest.mark.slow),
        pytest.param("h", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "more", [{}, {"centre": True, "then": "add"}], ids=["rms", "layer and add"]
)
def test_an_output_may_be_any_input_that_it_is_computed_from(width, more):
    spec = Spec(("n", width), residual=True, **more)
    kernel, inputs = Kernel(scheduled(spec.func())), spec.random_inputs(n=2, h=5000)
    wanted = spec.reference(inputs)
    for names in itertools.permutations(sorted(set(inputs) - {"w"}), 2):
        given = {name: array.copy() for name, array in inputs.items()}
        # What is added behind the norm is no part of the sum, so its load could come too late.
        if list(inputs).index(names[1]) == 3:
            with pytest.raises(ValueError, match="Tensors #3 and #5 are the same"):
                kernel.run(*given.values(), *(given[name] for name in names))
            continue
        kernel.run(*given.values(), *(given[name] for name in names))
        for name, want in zip(names, wanted):
            assert_close(given[name], want, "float16")


def rstd(x, axis):
    return op.rsqrt(op.mean(x * x, [axis], True) + relax.const(1e-2))


def fused(build, **inputs):
    return launches(lower(FuseNorms()(relax_module(build, **inputs))))


def test_norms_over_two_axes_stay_apart_as_either_may_be_written_over_the_input():
    kernels = fused(lambda x: (x * rstd(x, 1), x * rstd(x, 0)), x=((64, 256), "float32"))
    assert len(kernels) == 2 and all(explain(func, TARGET) for func in kernels)


@pytest.mark.parametrize("width", [64, 4096, 131080])
def test_a_running_scale_may_be_written_over_its_old_value(width):
    def running(x, old):
        emit = relax.BlockBuilder.current().emit
        now = emit(rstd(x, 1))
        new = emit(old * relax.const(0.9) + now * relax.const(0.1))
        return new, x * now * new

    (func,) = fused(running, x=((2, width), "float32"), old=((2, 1), "float32"))
    x = np.random.default_rng(0).normal(1, 2, (2, width)).astype("float32")
    old, y, kernel = np.full((2, 1), 3, "float32"), np.zeros_like(x), Kernel(scheduled(func))
    now = 1 / np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True) + 1e-2)
    new = 0.9 * old + 0.1 * now
    kernel.run(x, old, old, y)
    assert_close(old, new, "float32", steps=8)
    assert_close(y, x * now * new, "float32", steps=8)
    # One for the sum, and one that keeps every warp's load in front of the store.
    assert kernel.compile().counts.barriers == (2 if width > 64 else 0)


@pytest.mark.parametrize(
    "view", [op.permute_dims, lambda y: op.flip(y, 0)], ids=["transposed", "flipped"]
)
def test_an_output_behind_a_view_is_refused_as_its_own_input(view):
    (func,) = fused(lambda x: view(x * rstd(x, 1)), x=((64, 64), "float32"))
    kernel, x = Kernel(scheduled(func)), np.ones((64, 64), "float32")
    with pytest.raises(ValueError, match="Tensors #0 and #1 are the same"):
        kernel.run(x, x)
    kernel.run(x, y := np.zeros_like(x))
    assert_close(y, x / np.sqrt(1.01), "float32")


def test_two_empty_tensors_are_not_taken_for_one():
    (func,) = fused(lambda x: op.flip(x * rstd(x, 1), 1), x=(("n", 64), "float32"))
    kernel, x = Kernel(scheduled(func)), np.ones((1, 64), "float32")
    kernel.run(x[:0], x[:0].copy())
    with pytest.raises(ValueError, match="are the same"):
        kernel.run(x, x)


@pytest.mark.parametrize(("start", "overlaps"), [(8, True), (120, True), (128, False)])
@pytest.mark.parametrize("order", [1, -1], ids=["output behind", "output in front"])
def test_tensors_that_overlap_in_part_are_refused(start, overlaps, order):
    kernel = Kernel(scheduled(Spec((2, 64), weight=None).func()))
    room = on_gpu(np.full(256, 3, "float16"))
    x, y = (part_of(room, (2, 64), at) for at in (0, start)[::order])
    if overlaps:
        with pytest.raises(ValueError, match="Tensors #0 and #1 are the same or overlap"):
            checked(kernel.function, x, y)
    else:
        checked(kernel.function, x, y)
    assert (room.numpy() == 1).sum() == (0 if overlaps else 128)


BUILD_AND_RUN_IN_PLACE = """
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("cudart")
import pathlib, numpy as np, tvm
cubin = bytearray(pathlib.Path("kernel.cubin").read_bytes())
tvm.register_global_func("tvm_callback_cuda_compile", lambda _: cubin, override=True)
mod = tvm.ir.load_json(pathlib.Path("kernel.json").read_text())
main = tvm.tirx.build(mod, tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, "llvm"))["main"]
x, y = (tvm.runtime.tensor(np.full((64, 64), 3, "float32"), tvm.cuda()) for _ in "xy")
main(x, y)
print(y.numpy().max().round())
try:
    main(x, x)
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_saved_function_keeps_its_checks_in_a_process_without_this_package(tmp_path):
    (func,) = fused(lambda x: op.permute_dims(x * rstd(x, 1)), x=((64, 64), "float32"))
    func = scheduled(func).with_attr("global_symbol", "main")
    (tmp_path / "kernel.json").write_text(tvm.ir.save_json(tvm.IRModule({"main": func})))
    (tmp_path / "kernel.cubin").write_bytes(Kernel(func).compile().cubin)
    said = run_program(WITHOUT_OUR_PACKAGE + BUILD_AND_RUN_IN_PLACE, tmp_path)
    assert said.startswith("1.0\nTensors #0 and #1 are the same")


def row_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], k))


def test_an_output_is_not_an_input_of_which_a_thread_loads_more_than_it_stores():
    """The first block sums all of a row of x, while the second stores that row's right half."""
    x, other = te.placeholder((4, 64), name="x"), te.placeholder((4, 64), name="other")
    of_x, of_other = row_sums(x), row_sums(other)

    def element(i, j):
        return x[i, j] * tirx.if_then_else(
            j < 32, te.rsqrt(of_x[i]), other[i, j] * te.rsqrt(of_other[i])
        )

    func = te.create_prim_func([x, other, te.compute((4, 64), element, "y")])
    assert "`y` could not be written over `x`" in str(explain(func, TARGET))


@T.prim_func(s_tir=True)
def swapped_halves(rows: T.Buffer((4, 32)), x: T.Buffer((4, 64)), y: T.Buffer((4, 64))):
    sums = T.sblock_alloc_buffer((4,))
    for i, k in T.grid(4, 32):
        with T.sblock("sums"):
            row, column = T.axis.remap("SR", [i, k])
            with T.init():
                sums[row] = 0.0
            sums[row] += rows[row, column] * rows[row, column]
    for i, j in T.grid(4, 32):
        with T.sblock("left"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column] = x[row, column + 32] * rows[row, column] * T.rsqrt(sums[row])
    for i, j in T.grid(4, 32):
        with T.sblock("right"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column + 32] = x[row, column] * rows[row, column] * T.rsqrt(sums[row])


def test_an_output_is_not_an_input_if_a_store_does_not_need_the_load_from_its_place():
    """CUDA could store the left half of y before it has loaded the left half of x."""
    kernel = Kernel(scheduled(swapped_halves))
    rows, x = np.ones((4, 32), "float32"), np.ones((4, 64), "float32")
    with pytest.raises(ValueError, match="Tensors #1 and #2 are the same"):
        kernel.run(rows, x, x)
