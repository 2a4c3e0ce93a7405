"""Random arguments on a device, filled piece by piece so that the host holds none of them whole."""

from functools import cache

import ml_dtypes
import numpy as np
import tvm
from tvm.runtime import Tensor

from .records import Argument

_POOL = 2**20 + 7  # prime, so that rows of any real width differ from one another


def numpy_type(dtype: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def size_in_bytes(arguments: list[Argument]) -> int:
    return sum(argument.size * numpy_type(argument.dtype).itemsize for argument in arguments)


@cache
def _pool(dtype: str, role: str, seed: int) -> np.ndarray:
    rng, kind = np.random.default_rng(seed), numpy_type(dtype)
    if role == "index":
        return np.zeros(_POOL, kind)
    if role == "output":  # NaN, so that an element that is never written fails the check
        return np.full(_POOL * kind.itemsize, 255 if kind.kind != "b" else 1, np.uint8).view(kind)
    if kind.kind in "iu":
        return np.frombuffer(rng.bytes(_POOL * kind.itemsize), kind)
    return rng.normal(0.3, 1, _POOL).astype(kind)


def fill(tensor: Tensor, argument: Argument, seed: int = 0) -> None:
    pool = _pool(argument.dtype, argument.role, seed if argument.role == "input" else 0)
    for start in range(0, argument.size, _POOL):
        piece = pool[: argument.size - start]
        tensor._create_view(piece.shape, relative_byte_offset=start * pool.itemsize).copyfrom(piece)


def allocate(arguments: list[Argument], device: tvm.runtime.Device) -> list:
    """A tensor for each argument, or a number for a scalar."""
    values: list = []
    for seed, argument in enumerate(arguments):
        if argument.role == "scalar":
            values.append(argument.value)
        else:
            values.append(tvm.runtime.empty(argument.shape, argument.dtype, device))
            fill(values[-1], argument, seed)
    return values


def end_rows(tensor: Tensor, count: int) -> np.ndarray:
    """The first and last `count` rows of a sweep's tensor, or all of a weight."""
    if len(tensor.shape) < 2:
        return tensor.numpy()
    rows, width = tensor.shape[-2:]
    count, row_bytes = min(count, rows), width * numpy_type(str(tensor.dtype)).itemsize
    views = (
        tensor._create_view((1, count, width), relative_byte_offset=first * row_bytes)
        for first in (0, rows - count)
    )
    return np.concatenate([view.numpy() for view in views], axis=1)
