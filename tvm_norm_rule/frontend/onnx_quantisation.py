"""QuantizeLinear and DequantizeLinear with fp8 or with blocks, which TVM's importer refuses."""

from collections.abc import Callable

import numpy as np
import onnx
from tvm import relax
from tvm.relax import op

from .. import compat
from ..workarounds.narrow_floats import FP8_TYPES, cast_without_saturation
from .limits import Mistranslated
from .onnx_norms import Node
from .spelling import converted

_INTEGERS = ("int8", "uint8", "int16", "uint16")


def _named_type(node: Node, attribute: str) -> str | None:
    number = node.attrs.get(attribute, 0)
    return str(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))) if number else None


def _is_left_to_tvm(node: Node, quantised: str) -> bool:
    return quantised not in FP8_TYPES and not node.attrs.get("block_size", 0)


def _for_each_element(node: Node, parameter: relax.Expr, dtype: str) -> relax.Expr:
    """Return a scale or a zero point in that type, and in a shape that broadcasts to the input."""
    parameter = converted(node.emit, parameter, dtype)
    axis = node.attrs.get("axis", 1) % max(node.rank, 1)
    rank = compat.type_of(parameter).ndim
    block = node.attrs.get("block_size", 0)
    if block:
        length = compat.type_of(node.inputs[0]).shape[axis]
        repeated = node.emit(op.repeat(parameter, block, axis))
        if compat.is_same(compat.type_of(repeated).shape[axis], length):
            return repeated
        return node.emit(op.strided_slice(repeated, [axis], [0], [length], assume_inbound=True))
    later_axes = list(range(1, node.rank - axis))
    return node.emit(op.expand_dims(parameter, later_axes)) if rank and later_axes else parameter


def _quantise(node: Node) -> relax.Expr:
    x, scale, zero_point = (node.inputs[at] for at in range(3))
    of_zero_point = "uint8" if zero_point is None else compat.tensor_dtype(zero_point)
    dtype = _named_type(node, "output_dtype") or of_zero_point
    if _is_left_to_tvm(node, dtype):
        return node.stock(node.inputs)
    if dtype not in (*FP8_TYPES, *_INTEGERS):
        raise Mistranslated(f"TVM has no tensors of {dtype}.")

    precision = _named_type(node, "precision") or compat.tensor_dtype(scale)
    quotient = converted(node.emit, x, precision) / _for_each_element(node, scale, precision)
    y = converted(node.emit, node.emit(quotient), "float32")
    saturates = node.attrs.get("saturate", 1)
    if dtype in _INTEGERS:
        y = node.emit(op.round(y))
    if zero_point is not None:
        y = node.emit(y + _for_each_element(node, zero_point, "float32"))
    if dtype in _INTEGERS:
        return op.astype(op.clip(y, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
    return op.astype(y, dtype) if saturates else cast_without_saturation(node.emit, y, dtype)


def _dequantise(node: Node) -> relax.Expr:
    x, scale, zero_point = (node.inputs[at] for at in range(3))
    if _is_left_to_tvm(node, node.dtype):
        return node.stock(node.inputs)
    if node.dtype not in (*FP8_TYPES, *_INTEGERS, "int32"):
        raise Mistranslated(f"TVM has no tensors of {node.dtype}.")

    y = converted(node.emit, x, "float32")
    if zero_point is not None:
        y = node.emit(y - _for_each_element(node, zero_point, "float32"))
    y = node.emit(y * _for_each_element(node, scale, "float32"))
    return converted(node.emit, y, _named_type(node, "output_dtype") or compat.tensor_dtype(scale))


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
}
