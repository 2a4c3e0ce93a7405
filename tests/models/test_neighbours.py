"""Quantisers, short sums, padding and masks around a norm: PyTorch's result, in one launch."""

import importlib
import re

import numpy as np
import pytest
import torch
from support import neighbours
from support.cuda import TARGET, Kernel, Model, checked, cuda_target, descriptor, on_gpu, scheduled
from support.graphs import launches, lower
from support.norms import numpy_type
from support.programs import ROOT
from tvm import relax

from tvm_norm_rule import FuseNorms, explain, explain_module, from_exported_program, standin
from tvm_norm_rule.compat import op_name
from tvm_norm_rule.schedule.registers import resident_blocks

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]
CASES = (
    neighbours.token_cases(tokens=5, width=768)
    | neighbours.video_cases(channels=24, frames=2, height=6, width=16)
    | neighbours.masked_cases(samples=3, channels=4, frames=200)
)
# A value on the edge between two codes may fall either way, as sums are taken in another order.
MOST_CODES_OFF = 0.005


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return (
        tensor.contiguous()
        .flatten()
        .view(torch.uint8)
        .numpy()
        .view(numpy_type(name))
        .reshape(tensor.shape)
    )


def assert_like(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if got.itemsize == 1 or got.dtype.kind in "iu":
        assert (got != wanted).mean() <= MOST_CODES_OFF
    else:
        tolerance = 2e-2 if got.itemsize == 2 else 1e-4
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance)


def check(case, inputs=None, model=None):
    inputs = inputs or neighbours.random_inputs(case)
    model = model or Model(from_exported_program(neighbours.exported(case, inputs)))
    wanted = case.function(*inputs)
    results = model.run(*map(as_numpy, inputs))
    for got, each in zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        assert_like(got, as_numpy(each))
    assert model.launches in (None, case.launches)


@pytest.mark.parametrize("name", CASES)
def test_it_shares_the_launch_of_the_norm(name):
    check(CASES[name])


@pytest.mark.parametrize("name", ["mx tiled", "mx tiled by assignment", "nvfp4 tiled"])
@pytest.mark.parametrize("tokens", [1, 130])
def test_tiles_are_filled_with_zeros_beyond_the_last_token_and_the_last_scale(name, tokens):
    check(neighbours.token_cases(tokens, width=96)[name])


@pytest.mark.parametrize(
    ("name", "count"),
    [("mx by bits", 1), ("nvfp4 added", 1), ("streams", 1), ("latent pair", 1), ("one scale", 3)],
)
def test_one_build_serves_any_number_of_tokens(name, count):
    case = CASES[name]
    tokens = torch.export.Dim("tokens")
    shapes = tuple({0: tokens} if len(shape) > 1 else None for _, shape in case.inputs)
    program = neighbours.exported(case, neighbours.random_inputs(case), shapes)
    model = Model(from_exported_program(program))
    for rows in (1, 9):
        check(neighbours.token_cases(rows, 768)[name]._replace(launches=count), model=model)


def test_many_rows_are_scaled_in_long_pieces():
    case = neighbours.token_cases(tokens=1100, width=1024)["one scale"]
    x, w = neighbours.random_inputs(case)
    x[-1, 5] = 1e4  # only the last of the maxima has the largest
    check(case, (x, w))


@pytest.mark.parametrize(("name", "frames", "count"), [("reflected", 1, 2), ("repeated", 2, 3)])
def test_a_long_row_is_summed_without_its_border(name, frames, count):
    case = neighbours.video_cases(channels=8, frames=frames, height=250, width=200)[name]
    mod = from_exported_program(neighbours.exported(case, neighbours.random_inputs(case)))
    (plan,) = explain_module(mod, TARGET).values()
    assert [layout.vector for layout in plan.layouts] == [8, 1] and plan.layouts[1].width == 202
    check(case._replace(launches=count), model=Model(mod))


@pytest.mark.standin
@pytest.mark.parametrize(
    ("frames", "before", "behind", "loaded"),
    [(2, 2, 0, 2), (1, 2, 1, 1), (3, 1, 1, 3), (2, 0, 3, 2), (2, 5, 0, 4)],
)
def test_a_frame_is_loaded_once_for_up_to_three_repeats(frames, before, behind, loaded):
    w = (neighbours.F16, (8,))
    video = (neighbours.F16, (1, 8, frames, 240 // frames, 200))
    case = neighbours.Case(
        neighbours.bordered("replicate", (1, 1, 1, 1, before, behind)), [video, w, w]
    )
    inputs = neighbours.random_inputs(case)
    model = Model(from_exported_program(neighbours.exported(case, inputs)))
    x, *weights = (on_gpu(as_numpy(each)) for each in inputs)
    (got,) = checked(model.function, x, *weights)
    assert_like(got.numpy(), as_numpy(case.function(*inputs)))
    reads = standin.driver().standin_bytes(descriptor(x)[0], False) / inputs[0].nbytes
    assert reads == pytest.approx(1 + loaded / frames, rel=0.03)  # the sums read it too


def test_whole_frames_of_zeros_are_filled_in_long_runs():
    case = neighbours.video_cases(channels=6, frames=1, height=100, width=96)["causal pad"]
    mod = from_exported_program(neighbours.exported(case, neighbours.random_inputs(case)))
    (plan,) = explain_module(mod, TARGET).values()
    assert (plan.layout.rows_per_thread, plan.layout.side_by_side) == (1, 32)
    assert 16384 in [layout.width for layout in plan.layouts]
    check(case, model=Model(mod))


REAL = neighbours.token_cases(8192, 7168) | neighbours.video_cases(96, 4, 480, 832)


@pytest.mark.parametrize("name", ["causal pad", "nvfp4 tiled", "int4 in words", "experts"])
def test_at_a_real_size_it_is_one_kernel_without_spills(name):
    case = REAL[name]
    inputs = tuple(torch.empty(shape, dtype=dtype) for dtype, shape in case.inputs)
    lowered = lower(FuseNorms()(from_exported_program(neighbours.exported(case, inputs))))
    (norm,) = [func for func in launches(lowered) if explain(func, TARGET)]
    code = Kernel(scheduled(norm)).compile()
    assert (code.counts.launches, code.counts.spill_bytes) == (1, 0)
    if "pad" not in name:  # the row and the weights come in whole vectors, packed or not
        assert ".u16" not in "".join(re.findall(r"ld\.global\S*", code.ptx))


def test_a_quantiser_with_long_chains_leaves_room_for_three_rows():
    case = REAL["nvfp4 by bits"]
    inputs = tuple(torch.empty(shape, dtype=dtype) for dtype, shape in case.inputs)
    lowered = lower(FuseNorms()(from_exported_program(neighbours.exported(case, inputs))))
    (norm,) = [func for func in launches(lowered) if explain(func, TARGET)]
    counts = Kernel(scheduled(norm)).compile().counts
    assert resident_blocks(explain(norm, TARGET).layout.threads, counts.registers) >= 3
    assert counts.spill_bytes == 0


@pytest.mark.standin
@pytest.mark.parametrize("name", ["nvfp4 tiled", "mx by bits"])
def test_it_quantises_where_fp8_and_bfloat16_are_emulated(name):
    program = neighbours.exported(CASES[name], neighbours.random_inputs(CASES[name]))
    check(CASES[name], model=Model(from_exported_program(program), target=cuda_target("sm_75")))


def test_e8m0_is_converted_as_pytorch_does_it():
    exponents = torch.arange(256, dtype=torch.int32)[:, None] << 23
    fractions = torch.tensor([0, 1, 0x3FFFFF, 0x400000, 0x400001, 0x7FFFFF], dtype=torch.int32)
    numbers = (exponents | fractions).view(torch.float32)
    stored = torch.arange(1, 255, dtype=torch.uint8)

    def convert(numbers, stored):
        return numbers.to(neighbours.E8M0), stored.view(neighbours.E8M0).float()

    case = neighbours.Case(convert, [])
    model = Model(from_exported_program(neighbours.exported(case, (numbers, stored))))
    for got, wanted in zip(model.run(numbers.numpy(), stored.numpy()), convert(numbers, stored)):
        assert got.tobytes() == as_numpy(wanted).tobytes()


def test_arithmetic_on_e8m0_is_refused():
    case = neighbours.Case(lambda x: x.to(neighbours.E8M0).flip(0), [(torch.float32, (4,))])
    with pytest.raises(Exception, match="can only be converted, viewed and returned"):
        from_exported_program(neighbours.exported(case, neighbours.random_inputs(case)))


def test_an_unbiased_variance_over_a_dynamic_length():
    def standard(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()

    case = neighbours.Case(standard, [(torch.float32, (3, 4, 40))])
    shapes = ({2: torch.export.Dim("frames")},)
    program = neighbours.exported(case, neighbours.random_inputs(case), shapes)
    model = Model(from_exported_program(program))
    for frames in (2, 7, 64):
        check(case._replace(inputs=[(torch.float32, (3, 4, frames))]), model=model)


@pytest.mark.parametrize(
    ("name", "sizes", "consumer"),
    [
        ("wan", {"channels": 16, "video": (2, 6, 8)}, "conv3d"),
        ("mxfp8", {"tokens": 5, "width": 128, "heads": 4, "inner": 64}, "mx_linear"),
    ],
)
def test_a_real_block_has_no_launch_between_a_norm_and_its_consumer(
    name, sizes, consumer, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("launches")
    torch.manual_seed(0)
    module, inputs = getattr(example, name)(**sizes)
    inputs = tuple(torch.randn(each.shape) for each in inputs)
    program = torch.export.export(module, inputs)
    mod = from_exported_program(program, custom_convert_map=example.mxfp8_layer.CONVERTERS)
    (got,) = Model(mod).run(*map(as_numpy, inputs))
    np.testing.assert_allclose(got, module(*inputs).detach(), atol=1e-3, equal_nan=False)

    verdicts = explain_module(mod, TARGET)
    assert verdicts and all(verdicts.values())
    lowered = lower(FuseNorms()(mod))
    readers = readers_of_norms(lowered)
    assert readers and all(consumer in reader for reader in readers)


def readers_of_norms(lowered):
    """The kernels that read a norm's result. A reshape is free."""
    results, readers = set(), []
    for binding in (each for block in lowered["main"].body.blocks for each in block.bindings):
        value = binding.value
        name = value.args[0].name_hint if op_name(value) == "call_tir" else ""
        reads = not results.isdisjoint(relax.analysis.free_vars(value))
        if "rms_norm" in name or (
            reads and (not name or name.removeprefix("fused_").startswith("reshape"))
        ):
            results.add(binding.var)
        elif reads:
            readers.append(name)
    return readers
