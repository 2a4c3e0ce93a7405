"""Random arguments on a device, filled piece by piece so that the host holds none of them whole."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import ml_dtypes
import numpy as np
import tvm
from tvm.runtime import Tensor

from ..records import Argument

_POOL = 2**20 + 7  # prime, so that rows of any real width differ from one another
# The sweep's rows repeat after so many. Prime, so that no stride of a kernel lands on an equal row.
PERIOD = 61


def numpy_type(dtype: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def size_in_bytes(arguments: list[Argument]) -> int:
    return sum(argument.size * numpy_type(argument.dtype).itemsize for argument in arguments)


@cache
def _pool(dtype: str, role: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    kind = numpy_type(dtype)
    if role == "index":
        return np.zeros(_POOL, kind)
    if role == "output":  # NaN, so that an element that is never written fails the check
        return np.full(_POOL * kind.itemsize, 255 if kind.kind != "b" else 1, np.uint8).view(kind)
    if kind.kind in "iu":
        return np.frombuffer(rng.bytes(_POOL * kind.itemsize), kind)
    return rng.normal(0.3, 1, _POOL).astype(kind)


@lru_cache(maxsize=8)
def _periodic_pool(dtype: str, seed: int, period: int, width: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    # Rows of different size, so that one that is scaled by another's statistic is wrong.
    rows = rng.normal(0.3, 1, (period, width)) * rng.uniform(0.5, 2, (period, 1))
    return np.tile(rows.astype(numpy_type(dtype)).ravel(), max(_POOL // rows.size, 1))


def fill(tensor: Tensor, argument: Argument, seed: int = 0, periodic: bool = False) -> None:
    if argument.role == "index" and argument.value is not None:
        counted = argument.value + np.arange(argument.shape[-1])
        tensor.copyfrom(np.resize(counted, argument.shape).astype(argument.dtype))
        return
    if periodic and argument.role == "input" and len(argument.shape) > 2:
        width = math.prod(argument.shape[2:])
        period = PERIOD if width < _POOL // PERIOD else min(PERIOD, argument.shape[1])
        pool = _periodic_pool(argument.dtype, seed, period, width)
    else:
        pool = _pool(argument.dtype, argument.role, seed if argument.role == "input" else 0)
    for start in range(0, argument.size, pool.size):
        piece = pool[: argument.size - start]
        tensor._create_view(piece.shape, relative_byte_offset=start * pool.itemsize).copyfrom(piece)


def allocate(arguments: list[Argument], device: tvm.runtime.Device, periodic: bool = False) -> list:
    """Return a tensor for each argument, or a number for a scalar."""
    values: list = []
    for seed, argument in enumerate(arguments):
        if argument.role == "scalar":
            values.append(argument.value)
        else:
            values.append(tvm.runtime.empty(argument.shape, argument.dtype, device))
            fill(values[-1], argument, seed, periodic)
    return values


def row_range(tensor: Tensor, row: Sequence[int], first: int, count: int) -> np.ndarray:
    """Return up to `count` rows of a sweep's tensor, each of that shape."""
    start = first * math.prod(row) * numpy_type(str(tensor.dtype)).itemsize
    shape = (min(count, math.prod(tensor.shape) // math.prod(row) - first), *row)
    return tensor._create_view(shape, relative_byte_offset=start).numpy()
