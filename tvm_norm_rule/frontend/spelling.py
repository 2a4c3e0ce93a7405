"""A norm in Relax's small operators, for where TVM's whole operators are wrong or do not build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from .. import compat

Emit = Callable[[relax.Expr], relax.Expr]


@dataclass(frozen=True)
class Standardised:
    """All in float32, or in float64 for that input. The statistics keep their unit axes."""

    y: relax.Expr
    mean: relax.Expr | None
    rstd: relax.Expr


def converted(emit: Emit, value: relax.Expr, dtype: str) -> relax.Expr:
    return value if compat.tensor_dtype(value) == dtype else emit(relax.op.astype(value, dtype))


def as_tensor(emit: Emit, value: relax.Expr | float, dtype: str) -> relax.Expr:
    """Return a number, a dynamic size or a tensor as a tensor of that type."""
    if isinstance(value, (int, float)):
        return relax.const(value, dtype)
    if compat.is_scalar(value):
        value = emit(relax.op.reshape(relax.op.arange(value, value + 1, dtype="int64"), ()))
    return converted(emit, value, dtype)


def widened(emit: Emit, value: relax.Expr) -> relax.Expr:
    return value if compat.tensor_dtype(value) == "float64" else converted(emit, value, "float32")


def standardise(
    emit: Emit, x: relax.Expr, axes: Sequence[int], eps: float, centre: bool = True
) -> Standardised:
    """Compute y = d / sqrt(mean(d * d) + eps), where d is x - mean(x) with `centre`, and else x."""
    d = widened(emit, x)
    op = relax.op
    mean = emit(op.mean(d, list(axes), keepdims=True)) if centre else None
    d = emit(op.subtract(d, mean)) if centre else d
    variance = op.mean(op.multiply(d, d), list(axes), keepdims=True)
    rstd = emit(op.rsqrt(variance + relax.const(eps, compat.tensor_dtype(d))))
    return Standardised(emit(op.multiply(d, rstd)), mean, rstd)


def standardise_groups(
    emit: Emit, x: relax.Expr, groups: int, channel: int, axes: Sequence[int], eps: float
) -> Standardised:
    """Standardise over `axes` and each group of channels. y has the shape of x."""
    shape = list(compat.type_of(x).shape.values)
    split = [*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]]
    summed = sorted([channel + 1, *(axis + (axis > channel) for axis in axes)])
    norm = standardise(emit, emit(relax.op.reshape(x, split)), summed, eps)
    return replace(norm, y=emit(relax.op.reshape(norm.y, shape)))


def per_channel(emit: Emit, weight: relax.Expr, later_axes: int) -> relax.Expr:
    """Reshape a weight to broadcast along a channel axis that has so many axes behind it."""
    ones = list(range(1, later_axes + 1))
    return emit(relax.op.expand_dims(weight, ones)) if ones else weight


def affine(
    emit: Emit, y: relax.Expr, weight: relax.Expr | None, bias: relax.Expr | None
) -> relax.Expr:
    """Compute y * weight + bias in the type of y."""
    for operation, operand in ((relax.op.multiply, weight), (relax.op.add, bias)):
        if operand is not None:
            y = emit(operation(y, converted(emit, operand, compat.tensor_dtype(y))))
    return y
