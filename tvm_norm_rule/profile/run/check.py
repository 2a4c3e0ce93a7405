"""Compares a norm's results, in every row, with those of the unscheduled function on the CPU."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
import tvm
from tvm.runtime import Tensor

from ..records import Kernel, SweepKernel
from .tensors import PERIOD, numpy_type, row_range

# Two orders of summation, and peers that round in other places, differ by a few last bits.
_STEPS = 4
_FINEST = 1e-3  # the CPU adds a long row serially in float32
_PIECE = 2**23  # elements that the host holds at one time


class WrongResult(Exception):
    pass


def checker(kernel: Kernel, reference: Callable, values: list) -> Callable[[list[Tensor]], None]:
    """Return a function that raises WrongResult unless it gets the right outputs for `values`."""

    def read(tensor: Tensor) -> np.ndarray:
        # The sweep's rows repeat, so the CPU computes one period and not gigabytes.
        repeats = isinstance(kernel, SweepKernel) and len(tensor.shape) > 2
        return row_range(tensor, tensor.shape[2:], 0, PERIOD)[None] if repeats else tensor.numpy()

    own = [v for v, argument in zip(values, kernel.arguments) if argument.role != "scratch"]
    on_host = [tvm.runtime.tensor(read(v)) if isinstance(v, Tensor) else v for v in own]
    reference(*on_host)
    outputs = [v.numpy() for v, a in zip(on_host, kernel.arguments) if a.is_result]
    wide_floats = [a.dtype for a in kernel.arguments if "float8" not in a.dtype]
    step = max(_FINEST, *(_STEPS * _epsilon(dtype) for dtype in wide_floats))

    def check(results: list[Tensor]) -> None:
        for result, want in zip(results, outputs, strict=True):
            if isinstance(kernel, SweepKernel):
                _check_rows(result, want[0], step)
            elif (wrong := _differs(result.numpy(), want, step)).any():
                raise WrongResult(f"{wrong.sum()} of {wrong.size} values differ from the reference")

    return check


def _check_rows(result: Tensor, want: np.ndarray, step: float) -> None:
    rows = math.prod(result.shape) // want[0].size
    count = PERIOD * max(_PIECE // want.size, 1)
    right = b""  # a period that has passed; comparing bytes is far quicker than comparing numbers
    for start in range(0, rows, count):
        piece = row_range(result, want.shape[1:], start, count)
        for first in range(0, len(piece), PERIOD):
            got = piece[first : first + PERIOD]
            if got.tobytes() == right:
                continue
            differing = _differs(_unpacked(got), _unpacked(want[: len(got)]), step)
            if (wrong := differing.reshape(len(got), -1).any(-1)).any():
                row = start + first + wrong.argmax()
                raise WrongResult(f"row {row} of {rows} differs from the reference")
            right = got.tobytes()


def _unpacked(rows: np.ndarray) -> np.ndarray:
    """Return a sweep's bytes as two signed steps of e2m1 each. Either may round the other way."""
    if rows.dtype != np.uint8:
        return rows
    codes = np.stack([rows & 15, rows >> 4], -1).astype(np.int8)
    return np.where(codes & 8, -(codes & 7), codes)


def _differs(got: np.ndarray, want: np.ndarray, step: float) -> np.ndarray:
    dtype = str(want.dtype)
    got = got.astype(np.float32)
    want = want.astype(np.float32)
    step = max(step, _epsilon(dtype))
    finite = np.isfinite(want)
    scale = np.sqrt(np.mean(want[finite] ** 2)) if finite.any() else 0
    slack = max(step * scale, 1 if "int" in dtype else 0)
    return ~np.isclose(got, want, rtol=step, atol=slack, equal_nan=True)


def _epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(numpy_type(dtype)).eps) if "float" in dtype else 0
