"""Converters for the ONNX operators for which TVM's own give wrong values.

These are the faults that show neither in a result's shape and type, nor as an ignored attribute.
What published models do not use is refused.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax import op

from .. import compat
from ..frontend.limits import Mistranslated
from ..frontend.onnx_norms import Node
from ..frontend.spelling import converted, widened
from ..ir.values import HALF_TYPES
from .narrow_floats import FP8_TYPES, cast_without_saturation


def _constant(node: Node, at: int) -> np.ndarray | None:
    """Return the operand's value, if the model has it."""
    return None if node.inputs[at] is None else node.value_of(node.inputs[at])


def _cast(node: Node) -> relax.Expr:
    """Saturate to fp8 only as the node says. TVM always does, but never for a constant."""
    if node.name == "Cast":
        dtype = str(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"])))
    else:
        like = compat.type_of(node.inputs[1])
        dtype = compat.tensor_dtype(node.inputs[1]) if isinstance(like, compat.TensorType) else ""
    saturates = node.attrs.get("saturate", 1)
    if dtype not in FP8_TYPES:
        return node.stock(node.inputs)
    x = node.inputs[0]
    if (data := compat.constant_data(x)) is not None:
        limit = float(ml_dtypes.finfo(dtype).max) if saturates else np.inf
        return relax.const(data.numpy().astype("float64").clip(-limit, limit).astype(dtype), dtype)
    return op.astype(x, dtype) if saturates else cast_without_saturation(node.emit, x, dtype)


def _dropout(node: Node) -> relax.Expr:
    """Give the input and a mask of ones, which is right unless it is for training."""
    is_training = node.inputs[2] is not None and _constant(node, 2) != 0
    if is_training and _constant(node, 1) != 0:
        raise Mistranslated("It draws random numbers if its training_mode is true.")
    x = node.inputs[0]
    if node.attrs["tvm_custom"]["num_outputs"] == 1:
        return x
    return relax.Tuple([x, op.ones_like(x, "bool" if node.opset >= 10 else node.dtype)])


def _dynamic_quantize(node: Node) -> relax.Expr:
    """Take the scale 1 for a tensor of zeros, which TVM would divide by 0."""
    x = node.inputs[0]
    zero, one, top = (relax.const(number, node.dtype) for number in (0, 1, 255))
    low = node.emit(op.minimum(zero, op.min(x)))
    span = node.emit(op.maximum(zero, op.max(x)) - low)
    scale = node.emit(op.where(op.equal(span, zero), one, span / top))
    zero_point = node.emit(op.astype(op.round(op.clip(zero - low / scale, 0, 255)), "uint8"))
    return relax.Tuple([op.quantize(x, scale, zero_point, 0, "uint8"), scale, zero_point])


def _expand(node: Node) -> relax.Expr:
    """Keep an axis for which a shape that comes at run time has 1. TVM cuts it to one element."""
    result = node.emit(node.stock(node.inputs))
    x, shape = node.inputs[0], node.inputs[1]
    is_tensor = isinstance(compat.type_of(shape), compat.TensorType)
    if not is_tensor or compat.constant_data(shape) is not None:
        return result
    own = list(compat.type_of(x).shape.values)
    asked = list(compat.type_of(result).shape.values)
    own = [tirx.const(1, "int64")] * (len(asked) - len(own)) + own

    def size(given: compat.Expr, wanted: compat.Expr) -> compat.Expr:
        if isinstance(given, tirx.IntImm):
            return wanted if given.value == 1 else given
        return tirx.max(given, wanted)

    return op.broadcast_to(x, list(map(size, own, asked)))


def _bit_shift(node: Node) -> relax.Expr:
    """Shift every bit out for an amount that is negative or too large. C leaves that open."""
    x, amount = node.inputs
    bits = np.dtype(node.dtype).itemsize * 8
    zero, last = (relax.const(number, node.dtype) for number in (0, bits - 1))
    is_within = op.logical_and(op.greater_equal(amount, zero), op.less_equal(amount, last))
    amount = node.emit(op.where(is_within, amount, last))
    if node.attrs["direction"] == b"LEFT":
        return op.where(is_within, op.left_shift(x, amount), zero)
    shifted = op.right_shift(x, amount)
    return op.where(is_within, shifted, zero) if node.dtype.startswith("u") else shifted


def _extreme(pairwise: Callable[..., relax.Expr], node: Node) -> relax.Expr:
    """Compare them in pairs. TVM stacks them and reduces that, in kernels that join no norm."""
    operands = list(node.inputs)
    are_tensors = all(isinstance(compat.type_of(each), compat.TensorType) for each in operands)
    if not are_tensors or all(compat.constant_data(each) is not None for each in operands):
        return node.stock(node.inputs)
    return reduce(lambda a, b: node.emit(pairwise(a, b)), operands)


def _in_float32(node: Node) -> relax.Expr:
    """Round a logarithm of a 16-bit sum only at the end, as the sum may overflow."""
    if node.dtype not in HALF_TYPES:
        return node.stock(node.inputs)
    wide = node.stock(type(node.inputs)([widened(node.emit, node.inputs[0]), *node.inputs[1:]]))
    return converted(node.emit, node.emit(wide), node.dtype)


def _suppression(node: Node) -> relax.Expr:
    """Keep a box whose overlap equals the threshold. TVM drops it, and guesses unknown limits."""
    if any(node.inputs[at] is not None and _constant(node, at) is None for at in (2, 3, 4)):
        raise Mistranslated("Its converter takes the limits only as constants.")
    operands = list(node.inputs)
    if (threshold := _constant(node, 3)) is not None:
        operands[3] = relax.const(np.nextafter(threshold, np.float32(np.inf)))
    return node.stock(type(node.inputs)(operands))


def _refusing(fault: str, applies: Callable[[Node], Any]) -> Callable[[Node], relax.Expr]:
    def convert(node: Node) -> relax.Expr:
        if applies(node):
            raise Mistranslated(f"Its converter {fault}.")
        return node.stock(node.inputs)

    return convert


def _counts_dilated_overhang(node: Node) -> bool:
    attrs = dict(node.attrs)
    is_dilated = max(attrs.get("dilations") or [1]) > 1
    return bool(is_dilated and attrs.get("ceil_mode") and attrs.get("count_include_pad"))


def _crops(node: Node) -> bool:
    pads = _constant(node, 1)
    is_plain = dict(node.attrs).get("mode", b"constant") == b"constant"
    return pads is not None and bool((pads < 0).any()) and not is_plain


def _has_ragged_scale(node: Node) -> bool:
    """Return whether a scale is not the ratio of the sizes, by which alone TVM places pixels."""
    scales = _constant(node, 2 if node.opset >= 11 else 1)
    shape = compat.type_of(node.inputs[0]).shape
    if scales is None or not isinstance(shape, relax.ShapeExpr):
        return False
    sizes = [shape.values[axis] for axis in dict(node.attrs).get("axes") or range(node.rank)]
    lengths = (np.float32(getattr(size, "value", 1)) * scale for size, scale in zip(sizes, scales))
    return any(length % 1 for length in lengths)


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "AveragePool": _refusing("miscounts a dilated window at the end", _counts_dilated_overhang),
    "BitShift": _bit_shift,
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Expand": _expand,
    "Max": partial(_extreme, op.maximum),
    "Min": partial(_extreme, op.minimum),
    "Mod": _refusing(
        "rounds the quotient of floats with fmod=0",
        lambda node: not node.attrs.get("fmod") and "float" in node.dtype,
    ),
    "NonMaxSuppression": _suppression,
    "Pad": _refusing("takes a negative pad only in the constant mode", _crops),
    "ReduceLogSum": _in_float32,
    "ReduceLogSumExp": _in_float32,
    "Resize": _refusing("needs a scale that gives a whole size", _has_ragged_scale),
    "RoiAlign": _refusing("has another maximum", lambda node: node.attrs.get("mode") == b"max"),
}
