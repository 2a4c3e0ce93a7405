"""Converters for the operators around a norm, where TVM's own are missing or wrong.

docs/tvm-faults.md describes each fault. Its test fails once TVM no longer has it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm_ffi
from tvm import relax, tirx

from .. import compat
from ..ir.values import HALF_TYPES
from .spelling import affine, converted, per_channel
from .torch_norms import arguments_of, uses_later_outputs

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
# TVM's converters for these always give float32. Each with the position of its bias, if it has one.
_PRODUCTS = {
    **dict.fromkeys(("matmul.default", "mm.default", "bmm.default")),
    "addmm.default": 0,
    "linear.default": 2,
}
_CONVOLUTIONS = (
    "convolution.default",
    "conv1d.default",
    "conv2d.default",
    "conv3d.default",
    "conv_transpose1d.default",
    "conv_transpose2d.input",
)


def _dtype_in_torch(node: Any) -> str:
    return str(node.meta["val"].dtype).removeprefix("torch.")


def by_tvm(node: Any, importer: Any) -> Any:
    """Convert the node with TVM's own converter."""
    return importer.create_convert_map()[node.target.__name__](node)


def _product(bias_at: int | None, node: Any, importer: Any) -> relax.Expr:
    """Add a 16-bit product's bias in float32 and then round once, as PyTorch does."""
    if (dtype := _dtype_in_torch(node)) not in HALF_TYPES:
        return by_tvm(node, importer)
    emit = importer.block_builder.emit
    narrow = {
        arg: importer.env[arg]
        for at, arg in enumerate(node.args)
        if at == bias_at and arg is not None
    }
    importer.env.update({arg: converted(emit, value, "float32") for arg, value in narrow.items()})
    result = by_tvm(node, importer)
    importer.env.update(narrow)
    return converted(emit, result, dtype)


def _convolution(node: Any, importer: Any) -> relax.Expr:
    """Round once, as for a product.

    The bias is converted after its reshape. The other way round, TVM fuses the two into a kernel
    of their own, which copies the bias in every step.
    """
    dtype = _dtype_in_torch(node)
    bias = arguments_of(node)["bias"]
    if dtype not in HALF_TYPES or bias is None:
        return _product(None, node, importer)
    emit = importer.block_builder.emit
    narrow = importer.env[bias]
    importer.env[bias] = None
    y = by_tvm(node, importer)
    importer.env[bias] = narrow
    y = affine(emit, y, None, per_channel(emit, narrow, node.meta["val"].ndim - 2))
    return converted(emit, y, dtype)


def _extreme(operator: Callable[..., relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """Convert `amax` or `amin`, which dynamic quantisation uses and TVM's importer lacks."""
    args = arguments_of(node)
    axes = list(args["dim"] or ()) or None
    return importer.block_builder.emit(operator(importer.env[args["self"]], axes, args["keepdim"]))


def _extreme_and_place(
    extreme: Callable[..., relax.Expr], place: Callable[..., relax.Expr], node: Any, importer: Any
) -> tuple[relax.Expr, ...]:
    """Convert `x.max(dim)` without TVM's sort. The place is found only if it is used."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    x = importer.env[args["self"]]
    axis = args["dim"]
    keeps = args["keepdim"]
    values = emit(extreme(x, [axis], keeps))
    return (values, emit(place(x, axis, keeps))) if uses_later_outputs(node) else (values,)


def _var_mean(node: Any, importer: Any) -> tuple[relax.Expr, relax.Expr]:
    args = arguments_of(node)
    emit = importer.block_builder.emit
    x = importer.env[args["self"]]
    axes = list(args["dim"] or ()) or None
    variance = importer.create_convert_map()["var.correction"](node)
    return variance, emit(relax.op.mean(x, axes, args["keepdim"]))


def _empty(node: Any, importer: Any) -> relax.Expr:
    """Return zeros, also of a dynamic size, which TVM's converter does not take."""
    shape = importer.retrieve_args(node)[0]
    return importer.block_builder.emit(relax.op.zeros(shape, _dtype_in_torch(node)))


def _topk(node: Any, importer: Any) -> relax.Expr:
    """Return the sorted order also for `sorted=False`, which TVM refuses.

    Any order will do there.
    """
    args = arguments_of(node)
    x = importer.env[args["self"]]
    count = args["k"]
    found = relax.op.topk(x, count, args["dim"], "both", args["largest"], "int64")
    return importer.block_builder.emit(found)


def _to_copy(node: Any, importer: Any) -> relax.Expr:
    """Convert to fp8 too, which TVM's importer does not know."""
    x = importer.env[node.args[0]]
    if (dtype := _dtype_in_torch(node)) not in FP8_TYPES:
        return by_tvm(node, importer)
    return converted(importer.block_builder.emit, x, dtype)


def _copy(node: Any, importer: Any) -> relax.Expr:
    """Return a new tensor. TVM also puts it in place of the old one for later users."""
    old, new = (importer.env[operand] for operand in node.args[:2])
    emit = importer.block_builder.emit
    shape = compat.type_of(old).shape
    new = converted(emit, new, _dtype_in_torch(node))
    is_whole = tvm_ffi.structural_equal(compat.type_of(new).shape, shape)
    return new if is_whole else emit(relax.op.broadcast_to(new, shape))


def _cumsum(node: Any, importer: Any) -> relax.Expr:
    """Sum booleans and narrow integers in int64, as PyTorch does. TVM keeps the input's type."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    x = converted(emit, importer.env[args["self"]], _dtype_in_torch(node))
    return emit(relax.op.cumsum(x, args["dim"]))


def _any(node: Any, importer: Any) -> relax.Expr:
    """Convert `any` of a whole tensor, which T5 has in front of each float16 norm."""
    emit = importer.block_builder.emit
    flags = converted(emit, importer.env[node.args[0]], "bool")
    found = emit(relax.op.max(converted(emit, flags, "int32")))
    return converted(emit, found, _dtype_in_torch(node))


def _cat(node: Any, importer: Any) -> relax.Expr:
    """Skip an empty operand of any rank, as PyTorch does. A KV cache begins with one."""
    args = arguments_of(node)
    emit = importer.block_builder.emit

    def is_empty(operand: Any) -> bool:
        return any(isinstance(size, int) and size == 0 for size in operand.meta["val"].shape)

    operands = [operand for operand in args["tensors"] if not is_empty(operand)]
    if not operands:
        return by_tvm(node, importer)
    parts = [converted(emit, importer.env[operand], _dtype_in_torch(node)) for operand in operands]
    return parts[0] if len(parts) == 1 else emit(relax.op.concat(parts, args["dim"]))


def _clamp(node: Any, importer: Any) -> relax.Expr:
    """Convert the bounds to the result's type. T5 clamps float16 values to float32 bounds."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    dtype = _dtype_in_torch(node)
    x = converted(emit, importer.env[args["self"]], dtype)
    for operator, bound in ((relax.op.maximum, args["min"]), (relax.op.minimum, args["max"])):
        if bound is not None:
            x = emit(operator(x, converted(emit, importer.env[bound], dtype)))
    return x


def _slice(node: Any, importer: Any) -> relax.Expr:
    """Pass on PyTorch's proof that a slice of dynamic length lies within its tensor.

    Without it TVM gives BERT's `positions[:, :n]` the length min(n, 512), which matches no other.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    args = arguments_of(node)
    x = importer.env[args["self"]]
    axis = args["dim"] % node.meta["val"].ndim
    if args["dim"] < 0:  # as from `narrow`; TVM cannot lower that with a dynamic size
        node.update_arg(1, axis)
    extent, length = (each.meta["val"].shape[axis] for each in (args["self"], node))
    start, end = (_in_torch(args[name]) for name in ("start", "end"))
    is_static = all(isinstance(value, (int, type(None))) for value in (extent, start, end))
    if is_static or args["step"] != 1 or not isinstance(compat.type_of(x).shape, relax.ShapeExpr):
        return by_tvm(node, importer)

    first, last = _bounds(start, end, extent)
    if not statically_known_true(length == last - first):
        return by_tvm(node, importer)
    if statically_known_true(length == extent):
        return x
    start, end = (importer.env.get(args[name], args[name]) for name in ("start", "end"))
    first, last = _bounds(start, end, compat.type_of(x).shape.values[axis])
    sliced = relax.op.strided_slice(x, [axis], [first], [last], assume_inbound=True)
    return importer.block_builder.emit(sliced)


def _divide(node: Any, importer: Any) -> relax.Expr:
    """Divide in the type of the result. TVM divides integers as integers, also for `/`."""
    args = arguments_of(node)
    mode = args.get("rounding_mode")
    dividend = _in_torch(args["self"])
    if mode is None and (not hasattr(dividend, "dtype") or dividend.is_floating_point()):
        return by_tvm(node, importer)
    emit = importer.block_builder.emit
    dtype = _dtype_in_torch(node)

    def operand(value: Any) -> relax.Expr:
        value = importer.env.get(value, value)
        if isinstance(value, (int, float)):
            return relax.const(value, dtype)
        if compat.is_scalar(value):  # a dynamic size
            value = emit(relax.op.reshape(relax.op.arange(value, value + 1, dtype="int64"), ()))
        return converted(emit, value, dtype)

    top, bottom = operand(args["self"]), operand(args["other"])
    if mode == "floor":
        return emit(relax.op.floor_divide(top, bottom))
    quotient = emit(relax.op.divide(top, bottom))
    return emit(relax.op.trunc(quotient)) if mode == "trunc" and "float" in dtype else quotient


def _select(node: Any, importer: Any) -> relax.Expr:
    """Count a negative index from the end. For `x[:, -1]` TVM reads in front of the row."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    x = importer.env[args["self"]]
    axis = args["dim"]
    index = args["index"]
    if not isinstance(index, int) or index >= 0:
        return by_tvm(node, importer)
    place = importer.shape_of(x)[axis] + index
    if isinstance(place, tirx.IntImm):
        return emit(relax.op.take(x, relax.const(place.value, "int64"), axis))
    sliced = relax.op.strided_slice(x, [axis], [place], [place + 1], assume_inbound=True)
    return emit(relax.op.squeeze(emit(sliced), axis))


def _in_torch(argument: Any) -> Any:
    """Return a number as it is, and the symbolic value of a node."""
    return argument.meta["val"] if hasattr(argument, "meta") else argument


def _bounds(start: Any, end: Any, extent: Any) -> tuple[Any, Any]:
    """Return where a slice starts and ends, counted from the front and not clamped."""

    def place(index: Any, default: Any) -> Any:
        if not isinstance(index, (int, type(None))):
            return index
        if index is None or index == sys.maxsize:
            return default
        return extent + index if index < 0 else index

    return place(start, 0), place(end, extent)


CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "amax.default": partial(_extreme, relax.op.max),
    "amin.default": partial(_extreme, relax.op.min),
    "any.default": _any,
    "cat.default": _cat,
    "clamp.Tensor": _clamp,
    "copy.default": _copy,
    "cumsum.default": _cumsum,
    "div.Tensor": _divide,
    "div.Tensor_mode": _divide,
    "empty.memory_format": _empty,
    "empty_permuted.default": _empty,
    "max.dim": partial(_extreme_and_place, relax.op.max, relax.op.argmax),
    "min.dim": partial(_extreme_and_place, relax.op.min, relax.op.argmin),
    "topk.default": _topk,
    "var_mean.correction": _var_mean,
    "_to_copy.default": _to_copy,
    "select.int": _select,
    "slice.Tensor": _slice,
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **{name: partial(_product, bias_at) for name, bias_at in _PRODUCTS.items()},
}
