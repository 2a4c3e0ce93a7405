"""Compares a norm's results with those of the unscheduled function on the CPU."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import tvm
from tvm.runtime import Tensor

from .records import Kernel
from .tensors import end_rows, numpy_type

# Of each end of a sweep's tensor. The CPU would take minutes over all of the largest.
_ROWS = 8
# Two orders of summation, and peers that round in other places, differ by a few last bits.
_STEPS = 4
_FINEST = 1e-3  # the CPU adds a long row serially in float32


class WrongResult(Exception):
    pass


def checker(kernel: Kernel, reference: Callable, values: list) -> Callable[[list[Tensor]], None]:
    """A function that raises WrongResult unless it is given the kernel's outputs for `values`."""

    def read(tensor: Tensor) -> np.ndarray:
        return end_rows(tensor, _ROWS) if kernel.case else tensor.numpy()

    on_host = [tvm.runtime.tensor(read(v)) if isinstance(v, Tensor) else v for v in values]
    reference(*on_host)
    outputs = [v for v, argument in zip(on_host, kernel.arguments) if argument.role == "output"]
    wide_floats = [
        a.dtype for a in kernel.arguments if "float" in a.dtype and "float8" not in a.dtype
    ]

    def check(results: list[Tensor]) -> None:
        for result, output in zip(results, outputs, strict=True):
            got, want = read(result).astype(np.float32), output.numpy().astype(np.float32)
            step = max(
                _FINEST, *(_STEPS * _epsilon(t) for t in wide_floats), _epsilon(str(output.dtype))
            )
            finite = np.isfinite(want)
            scale = np.sqrt(np.mean(want[finite] ** 2)) if finite.any() else 0
            slack = max(step * scale, 1 if "int" in str(output.dtype) else 0)
            wrong = ~np.isclose(got, want, rtol=step, atol=slack, equal_nan=True)
            if wrong.any():
                raise WrongResult(
                    f"{wrong.sum()} of {wrong.size} checked values differ from the reference"
                )

    return check


def _epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(numpy_type(dtype)).eps) if "float" in dtype else 0
