"""Quantisers, short sums, padding and masks around a norm: PyTorch's result, in one launch."""

import importlib

import numpy as np
import pytest
import torch
from support import neighbours
from support.cuda import TARGET, Model
from support.graphs import lower
from support.norms import numpy_type
from support.programs import ROOT
from tvm import relax

from tvm_norm_rule import FuseNorms, explain_module, from_exported_program
from tvm_norm_rule.compat import op_name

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
