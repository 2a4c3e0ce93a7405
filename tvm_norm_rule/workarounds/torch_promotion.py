"""Gives the operands of an element-wise operator the type that PyTorch computes it in.

TVM keeps the tensor's own type, so it takes `positions * 0.5` for `positions * 0`, and rounds the
scalar of `half * 1e5` to infinity.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from ..frontend.spelling import as_tensor, converted

_HALF_TYPES = (torch.float16, torch.bfloat16)
_LARGE_SIZE = (1 << 24) - 1  # no 16-bit type has it
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# They take each operand in its own type.
_UNPROMOTED = {"clone", "isinf", "isnan", *(f"logical_{op}" for op in ("and", "or", "xor", "not"))}
# In 16 bits, PyTorch keeps a scalar operand of these in float32.
_ARITHMETIC = {"add", "sub", "mul", "div", "pow"}
# TVM's 16-bit forms of these are within a rounding or two. All others are computed in float32.
_RIGHT_IN_HALF = {
    *_COMPARISONS,
    *_ARITHMETIC,
    *("abs", "neg", "sign", "clamp", "relu", "maximum", "minimum", "where"),
    *("sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "tanh", "sigmoid", "silu", "gelu"),
}
_ON_TRUTH_VALUES = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "where"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_promotion(convert: Callable[[Any, Any], Any], node: Any, importer: Any) -> Any:
    """Convert the node with its operands promoted, and round the result once."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    name = node.target.__name__.partition(".")[0]
    result = node.meta.get("val")
    if not is_pointwise or name in _UNPROMOTED or not isinstance(result, torch.Tensor):
        return convert(node, importer)

    operands = node.args[1:] if name == "where" else node.args
    values = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in operands]
    dtype = dtype_name(_computed_in(name, values, result.dtype))
    emit = importer.block_builder.emit
    given = {each: importer.env[each] for each in operands if isinstance(each, torch.fx.Node)}
    for operand, value in given.items():
        # TVM takes such a size as it is, but gives the result one axis at least.
        if not (compat.is_scalar(value) and dtype == "int64" and result.ndim):
            importer.env[operand] = as_tensor(emit, value, dtype)
    try:
        value = convert(node, importer)
    finally:
        importer.env.update(given)
    return value if name in _COMPARISONS else converted(emit, value, dtype_name(result.dtype))


def _computed_in(name: str, operands: list[Any], result: torch.dtype) -> torch.dtype:
    # A dynamic size promotes as any integer does.
    operands = [_LARGE_SIZE if isinstance(each, torch.SymInt) else each for each in operands]
    dtype = torch.result_type(*operands[:2]) if name in _COMPARISONS else result
    if dtype == torch.bool:  # TVM would take True + True for False, and True for -1
        return dtype if name in _ON_TRUTH_VALUES else torch.int8
    if dtype not in _HALF_TYPES:
        return dtype
    loses_a_scalar = name in _ARITHMETIC and not all(_fits(each, dtype) for each in operands)
    return torch.float32 if loses_a_scalar or name not in _RIGHT_IN_HALF else dtype


def _fits(operand: Any, dtype: torch.dtype) -> bool:
    """Return whether PyTorch would round the operand to this type, or it need not be rounded."""
    if isinstance(operand, torch.Tensor):
        return operand.ndim > 0 or operand.dtype == dtype
    return bool(torch.tensor(operand, dtype=torch.float64).to(dtype).item() == operand)
