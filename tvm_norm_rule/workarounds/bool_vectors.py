"""Loads and stores truth values one by one.

TVM's CUDA for a vector of them takes two bytes for each, so it reads other elements, and past the
tensor. dlight makes such vectors of a mask behind a matmul or in a sum.
"""

from tvm import tirx

from .. import compat
from ..codegen.tir import with_unrolled_vectors


def without_bool_vectors(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Unroll each vectorized loop that touches a tensor of truth values."""

    def touches_bools(loop: tirx.For) -> bool:
        loaded = map(compat.loaded_buffer, compat.nodes_in(loop.body, compat.Load))
        stored = (store.buffer for store in compat.nodes_in(loop.body, tirx.BufferStore))
        return any(str(buffer.dtype) == "bool" for buffer in (*loaded, *stored))

    return with_unrolled_vectors(func, touches_bools)
