"""Converters for the operators around a norm, where TVM's own are missing or wrong.

docs/tvm-faults.md describes each fault. Its test fails once TVM no longer has it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm_ffi
from tvm import relax, te, tirx

from .. import compat
from ..frontend.limits import Mistranslated
from ..frontend.spelling import affine, as_tensor, converted, per_channel, widened
from ..frontend.torch_bits import E8M0, from_e8m0, is_e8m0, to_e8m0
from ..frontend.torch_norms import arguments_of, uses_later_outputs
from ..ir.values import HALF_TYPES
from .narrow_floats import FP8_TYPES, cast_without_saturation
from .torch_arguments import by_tvm

_PRODUCTS = ("matmul.default", "mm.default", "bmm.default", "addmm.default", "linear.default")
# Each with TVM's name for its mode.
BORDERS = {
    f"{name}_pad{rank}d": mode
    for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for rank in (1, 2, 3)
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


def _product(node: Any, importer: Any) -> relax.Expr:
    """Sum in the result's type or in float32, add the bias, and round once, as PyTorch does.

    TVM's converters always give float32, also for float64 and integers.
    """
    args = arguments_of(node)
    emit = importer.block_builder.emit
    dtype = _dtype_in_torch(node)
    wide = "float32" if dtype in HALF_TYPES else dtype
    tensors = [importer.env.get(each) for each in node.args]
    if "beta" in args:
        bias, a, b = tensors
    else:
        a, b, bias = (*tensors, None)[:3]
    if "weight" in args:
        b = emit(relax.op.permute_dims(b))

    def scaled(value: relax.Expr, name: str) -> relax.Expr:
        factor = args.get(name, 1)
        return value if factor == 1 else emit(value * relax.const(factor, wide))

    result = scaled(emit(relax.op.matmul(a, b, out_dtype=wide)), "alpha")
    if bias is not None and args.get("beta") != 0:
        bias = scaled(converted(emit, bias, wide), "beta")
        result = emit(bias + result if "beta" in args else result + bias)
    return converted(emit, result, dtype)


def _convolution(node: Any, importer: Any) -> relax.Expr:
    """Round once, as for a product.

    The bias is converted after its reshape. The other way round, TVM fuses the two into a kernel
    of their own, which copies the bias in every step.
    """
    dtype = _dtype_in_torch(node)
    bias = arguments_of(node)["bias"]
    emit = importer.block_builder.emit
    if dtype not in HALF_TYPES:
        return by_tvm(node, importer)
    if bias is None:
        return converted(emit, by_tvm(node, importer), dtype)
    narrow = importer.env[bias]
    importer.env[bias] = None
    try:
        y = by_tvm(node, importer)
    finally:
        importer.env[bias] = narrow
    y = affine(
        emit, y, None, per_channel(emit, narrow, arguments_of(node)["weight"].meta["val"].ndim - 2)
    )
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
    x = importer.env[args["self"]]
    mean = relax.op.mean(x, list(args["dim"] or ()) or None, args["keepdim"])
    return _variance(node, importer), importer.block_builder.emit(mean)


def _variance(node: Any, importer: Any) -> relax.Expr:
    """Apply Bessel's correction in float32. In 16 bits TVM rounds it away, or to twice itself."""
    args = arguments_of(node)
    shape = args["self"].meta["val"].shape
    axes = list(args["dim"] or range(len(shape)))
    correction = 1 if args["correction"] is None else args["correction"]
    if not correction or not shape or all(isinstance(shape[axis], int) for axis in axes):
        return _in_float32(importer.stock_converters["var.correction"], node, importer)

    # TVM takes only static sizes.
    emit = importer.block_builder.emit
    narrow = importer.env[args["self"]]
    x = widened(emit, narrow)
    dtype = compat.tensor_dtype(x)
    count = as_tensor(emit, math.prod(importer.shape_of(x)[axis] for axis in axes), dtype)
    freedom = relax.op.maximum(count - relax.const(correction, dtype), relax.const(0, dtype))
    variance = emit(relax.op.variance(x, axes, args["keepdim"]) * (count / freedom))
    return converted(emit, variance, compat.tensor_dtype(narrow))


def _border(mode: str, node: Any, importer: Any) -> relax.Expr:
    """Reflect or repeat the edge in one operator. PyTorch spells it as a lookup for each axis."""
    x, widths = importer.retrieve_args(node)
    if not all(isinstance(width, int) and width >= 0 for width in widths):
        raise Mistranslated("Its converter takes only fixed widths that add to the tensor.")
    pairs = [widths[at : at + 2] for at in reversed(range(0, len(widths), 2))]
    unpadded = [0, 0] * (node.meta["val"].ndim - len(pairs))
    all_widths = unpadded + [width for pair in pairs for width in pair]
    return importer.block_builder.emit(relax.op.nn.pad(x, all_widths, mode))


def _vector_norm(node: Any, importer: Any) -> relax.Expr:
    """Round only the root, as a 16-bit sum of squares overflows long before that."""
    return _in_float32(partial(by_tvm, importer=importer), node, importer)


def _in_float32(convert: Callable[[Any], relax.Expr], node: Any, importer: Any) -> relax.Expr:
    emit = importer.block_builder.emit
    x = node.args[0]
    narrow = importer.env[x]
    importer.env[x] = widened(emit, narrow)
    try:
        result = convert(node)
    finally:
        importer.env[x] = narrow
    return converted(emit, result, compat.tensor_dtype(narrow))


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
    emit = importer.block_builder.emit
    x = importer.env[node.args[0]]
    dtype = _dtype_in_torch(node)
    if is_e8m0(node.args[0].meta["val"]):
        return x if dtype == E8M0 else from_e8m0(importer.block_builder, x, dtype)
    if dtype == E8M0:
        return to_e8m0(importer.block_builder, x)
    if dtype == "float8_e5m2":  # PyTorch saturates only to e4m3fn
        return cast_without_saturation(emit, x, dtype)
    return converted(emit, x, dtype) if dtype in FP8_TYPES else by_tvm(node, importer)


def _copy(node: Any, importer: Any) -> relax.Expr:
    """Return a new tensor. TVM also puts it in place of the old one for later users."""
    old, new = (importer.env[operand] for operand in node.args[:2])
    emit = importer.block_builder.emit
    shape = compat.type_of(old).shape
    new = converted(emit, new, compat.tensor_dtype(old))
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
    """Apply the upper bound last, as PyTorch does, so that it wins if the two bounds cross."""
    args = arguments_of(node)
    low, high = (importer.env.get(args[name], args[name]) for name in ("min", "max"))
    x = importer.env[args["self"]]
    dtype = compat.tensor_dtype(x)
    numbers = [bound for bound in (low, high) if isinstance(bound, (int, float))]
    is_plain = len(numbers) == 2 - (low is None) - (high is None) and numbers == sorted(numbers)
    if is_plain and "float" in dtype:
        return by_tvm(node, importer)
    for operator, bound in ((relax.op.maximum, low), (relax.op.minimum, high)):
        if bound is not None:
            x = importer.block_builder.emit(
                operator(x, as_tensor(importer.block_builder.emit, bound, dtype))
            )
    return x


def _rounded_division(node: Any, importer: Any) -> relax.Expr:
    """Give the divisor the dividend's type. TVM takes a number for int32 or float32."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    top, bottom = (importer.env.get(args[name], args[name]) for name in ("self", "other"))
    dtype = compat.tensor_dtype(top)
    bottom = as_tensor(emit, bottom, dtype)
    if args["rounding_mode"] == "floor":
        return emit(relax.op.floor_divide(top, bottom))
    quotient = emit(relax.op.divide(top, bottom))
    is_cut = args["rounding_mode"] == "trunc" and "float" in dtype
    return emit(relax.op.trunc(quotient)) if is_cut else quotient


def _index(node: Any, importer: Any) -> relax.Expr:
    """Count a negative index from the end, and pair several indices up as NumPy does."""
    x = importer.env[node.args[0]]
    given = {axis: each for axis, each in enumerate(node.args[1]) if each is not None}
    indices = {axis: importer.env[each] for axis, each in given.items()}
    if any(compat.tensor_dtype(index) in ("bool", "uint8") for index in indices.values()):
        raise Mistranslated("Its converter takes a mask for the places 0 and 1.")
    emit = importer.block_builder.emit
    if len(indices) == 1:
        ((axis, index),) = indices.items()
        return emit(relax.op.take(x, index, axis, mode="wrap"))
    if _span_a_grid({axis: each.meta["val"].shape for axis, each in given.items()}):
        for axis, index in indices.items():  # each of these can join a norm
            x = emit(relax.op.take(x, emit(relax.op.flatten(index)), axis, mode="wrap"))
        return x
    return importer.block_builder.emit_te(
        partial(_looked_up, list(indices)), x, *indices.values(), primfunc_name_hint="index_tensor"
    )


def _span_a_grid(shapes: dict[int, Any]) -> bool:
    """Return whether neighbouring indices each vary along their own axis alone, as in a resize."""
    rank = len(shapes)
    if max(shapes) - min(shapes) >= rank or max(map(len, shapes.values())) != rank:
        return False
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in shapes.values())
    return all(
        _is_one(size)
        for own, shape in enumerate(padded)
        for axis, size in enumerate(shape)
        if axis != own
    )


def _looked_up(axes: list[int], x: te.Tensor, *indices: te.Tensor) -> te.Tensor:
    rank = max(len(index.shape) for index in indices)
    shapes = [[1] * (rank - len(index.shape)) + list(index.shape) for index in indices]
    paired = [next((size for size in sizes if not _is_one(size)), 1) for sizes in zip(*shapes)]
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    # The indices' axes take the place of neighbouring ones, and otherwise come first.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0

    def element(*point: compat.Expr) -> compat.Expr:
        place = [*point[:start], *point[start + rank :]]
        for axis, index in zip(axes, indices):
            own = point[start + rank - len(index.shape) : start + rank]
            value = index(*(0 if _is_one(n) else at for n, at in zip(index.shape, own)))
            value = value.astype("int64")
            place.insert(axis, tirx.Select(value < 0, value + x.shape[axis], value))
        return x(*place)

    return te.compute([*kept[:start], *paired, *kept[start:]], element, "advanced_index")


def _is_one(size: Any) -> bool:
    return isinstance(size, (int, tirx.IntImm)) and int(size) == 1


def _range(node: Any, importer: Any) -> relax.Expr:
    """Count in float32. In 16 bits TVM rounds each position before it multiplies."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    dtype = _dtype_in_torch(node)
    if dtype not in HALF_TYPES:
        return by_tvm(node, importer)
    limits = (importer.env.get(args[name], args[name]) for name in ("start", "end", "step"))
    return converted(emit, emit(relax.op.arange(*limits, dtype="float32")), dtype)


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


CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "amax.default": partial(_extreme, relax.op.max),
    "amin.default": partial(_extreme, relax.op.min),
    "any.default": _any,
    "cat.default": _cat,
    "arange.start_step": _range,
    "clamp.default": _clamp,
    "clamp.Tensor": _clamp,
    "copy.default": _copy,
    "cumsum.default": _cumsum,
    "div.Tensor_mode": _rounded_division,
    "index.Tensor": _index,
    "empty.memory_format": _empty,
    "empty_permuted.default": _empty,
    "linalg_vector_norm.default": _vector_norm,
    "max.dim": partial(_extreme_and_place, relax.op.max, relax.op.argmax),
    "min.dim": partial(_extreme_and_place, relax.op.min, relax.op.argmin),
    "topk.default": _topk,
    "var.correction": _variance,
    "var_mean.correction": _var_mean,
    "_to_copy.default": _to_copy,
    "select.int": _select,
    **{f"{name}.default": partial(_border, mode) for name, mode in BORDERS.items()},
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys(_PRODUCTS, _product),
}
