"""Quantisers, short sums, padding and masks around a norm: PyTorch's result, in one launch."""

import numpy as np
import pytest
import torch
from support import neighbours
from support.cuda import Model
from support.norms import numpy_type

from tvm_norm_rule import from_exported_program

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
