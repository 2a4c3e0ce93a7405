"""ONNX's normalisation operators in Relax, as ONNX and ONNX Runtime specify them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from .. import compat
from ..ir.values import HALF_TYPES
from .spelling import Emit, affine, converted, standardise, widened

_STASH_TYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}


@dataclass(frozen=True)
class Node:
    name: str
    inputs: Any  # None beyond the last
    attrs: dict
    opset: int
    emit: Emit
    stock: Callable[[list], relax.Expr]  # TVM's converter
    value_of: Callable[[relax.Expr], Any]  # an array for a constant or a weight, and else None

    @property
    def dtype(self) -> str:
        return compat.tensor_dtype(self.inputs[0])

    @property
    def rank(self) -> int:
        if (rank := compat.type_of(self.inputs[0]).ndim) < 0:
            raise ValueError(f"{self.name} needs an input of known rank; give it in shape_dict")
        return int(rank)

    @property
    def axis(self) -> int:
        if not -self.rank <= (axis := self.attrs.get("axis", -1)) < self.rank:
            raise ValueError(f"{self.name} has axis {axis}, and its input has rank {self.rank}")
        return int(axis % self.rank)

    def eps(self, default: float = 1e-5) -> float:
        return float(self.attrs.get("epsilon", default))

    def per_channel(self, vector: relax.Expr, rank: int) -> relax.Expr:
        return self.emit(op.expand_dims(vector, list(range(1, rank - 1)))) if rank > 2 else vector

    def stashed(self, statistic: relax.Expr) -> relax.Expr:
        return converted(self.emit, statistic, _STASH_TYPES[self.attrs.get("stash_type", 1)])


def _layer_norm(node: Node) -> relax.Expr:
    norm = standardise(node.emit, node.inputs[0], range(node.axis, node.rank), node.eps())
    # ONNX Runtime's operator, before opset 17, may have a scale of another type, and gives that.
    dtype = compat.tensor_dtype(node.inputs[1])
    y = affine(node.emit, converted(node.emit, norm.y, dtype), node.inputs[1], node.inputs[2])
    return relax.Tuple([y, node.stashed(norm.mean), node.stashed(norm.rstd)])


def _rms_norm(node: Node) -> relax.Expr:
    x = node.inputs[0]
    scale = node.inputs[1]
    norm = standardise(node.emit, x, range(node.axis, node.rank), node.eps(), centre=False)
    y = converted(node.emit, converted(node.emit, norm.y, node.dtype), compat.tensor_dtype(scale))
    return relax.Tuple([affine(node.emit, y, scale, None), node.stashed(norm.rstd)])


def _skip_norm(centre: bool, node: Node) -> relax.Expr:
    """Return y, the mean, rstd and the sum, as ONNX Runtime does.

    Without `centre` there is no beta.
    """
    total = node.emit(op.add(node.inputs[0], node.inputs[1]))
    total = affine(node.emit, total, None, node.inputs[4 if centre else 3])
    norm = standardise(node.emit, total, [-1], node.eps(1e-12), centre)
    y = affine(node.emit, norm.y, node.inputs[2], node.inputs[3] if centre else None)
    mean = norm.mean if centre else op.zeros_like(norm.rstd)
    return relax.Tuple([converted(node.emit, y, node.dtype), mean, norm.rstd, total])


def _instance_norm(node: Node) -> relax.Expr:
    y = standardise(node.emit, node.inputs[0], range(2, node.rank), node.eps()).y
    scale, bias = (node.per_channel(node.inputs[i], node.rank) for i in (1, 2))
    return converted(node.emit, affine(node.emit, y, scale, bias), node.dtype)


def _batch_norm(node: Node) -> relax.Expr:
    """Spell out training, where TVM weights the running statistics wrongly."""
    if not node.attrs.get("training_mode", 0):
        has_stored_statistics = all(node.value_of(node.inputs[at]) is not None for at in (3, 4))
        is_inference = node.attrs["tvm_custom"]["num_outputs"] == 1 and node.opset >= 9
        if has_stored_statistics or not is_inference:
            return node.stock(node.inputs)
        return _with_given_statistics(node)
    x = widened(node.emit, node.inputs[0])
    axes = [0, *range(2, node.rank)]
    scale, bias = (node.per_channel(node.inputs[i], node.rank) for i in (1, 2))
    y = affine(node.emit, standardise(node.emit, x, axes, node.eps()).y, scale, bias)
    momentum = node.attrs.get("momentum", 0.9)
    wide = compat.tensor_dtype(x)

    def running(old: relax.Expr, current: relax.Expr) -> relax.Expr:
        kept = op.multiply(converted(node.emit, old, wide), relax.const(momentum, wide))
        new = node.emit(kept + op.multiply(current, relax.const(1 - momentum, wide)))
        return converted(node.emit, new, compat.tensor_dtype(old))

    mean = running(node.inputs[3], op.mean(x, axes))
    variance = running(node.inputs[4], op.variance(x, axes))
    return relax.Tuple([converted(node.emit, y, node.dtype), mean, variance])


def _with_given_statistics(node: Node) -> relax.Expr:
    """Spell it out, as it may be the end of a layer norm. tf2onnx writes Keras's that way."""
    x = widened(node.emit, node.inputs[0])
    wide = compat.tensor_dtype(x)
    scale, bias, mean, variance = (
        node.per_channel(converted(node.emit, node.inputs[at], wide), node.rank)
        for at in range(1, 5)
    )
    y = node.emit((x - mean) * op.rsqrt(variance + relax.const(node.eps(), wide)))
    return converted(node.emit, affine(node.emit, y, scale, bias), node.dtype)


def _group_norm(node: Node) -> relax.Expr:
    """Scale and bias are for each group in opset 18, and for each channel from 21."""
    x = node.inputs[0]
    groups = node.attrs["num_groups"]
    rank = node.rank
    if not isinstance(shape := compat.type_of(x).shape, relax.ShapeExpr):
        raise ValueError("GroupNormalization needs an input of known shape; give it in shape_dict")
    batch, channels, *rest = shape.values
    if groups < 1 or (isinstance(channels, tvm.tirx.IntImm) and channels.value % groups):
        count = getattr(channels, "value", channels)
        raise ValueError(f"GroupNormalization cannot make {groups} groups of {count} channels")
    grouped = node.emit(op.reshape(x, [batch, groups, channels // groups, *rest]))
    y = standardise(node.emit, grouped, range(2, rank + 1), node.eps()).y
    sizes = [groups, channels // groups if node.opset >= 21 else 1, *[1] * len(rest)]
    scale, bias = (node.emit(op.reshape(node.inputs[i], sizes)) for i in (1, 2))
    return op.reshape(affine(node.emit, converted(node.emit, y, node.dtype), scale, bias), shape)


def _lp_norm(node: Node) -> relax.Expr:
    if (p := node.attrs.get("p", 2)) not in (1, 2):
        raise ValueError(f"LpNormalization takes p = 1 or 2, not {p}")
    x = widened(node.emit, node.inputs[0])
    total = op.sum(op.abs(x) if p == 1 else op.multiply(x, x), [node.axis], keepdims=True)
    length = node.emit(total if p == 1 else op.sqrt(total))
    # A vector of zeros stays zero.
    zero, one = (relax.const(value, compat.tensor_dtype(x)) for value in (0, 1))
    y = node.emit(op.divide(x, op.where(op.equal(length, zero), one, length)))
    return converted(node.emit, y, node.dtype)


def _mean_variance_norm(node: Node) -> relax.Expr:
    """Convert MeanVarianceNormalization, which before opset 9 has two switches for its axes."""
    axes = list(node.attrs.get("axes", (0, 2, 3))) or None
    if node.attrs.get("across_channels", 0):
        axes = None
    x = widened(node.emit, node.inputs[0])
    y = node.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    if node.attrs.get("normalize_variance", 1):
        deviation = op.sqrt(op.mean(op.multiply(y, y), axes, keepdims=True))
        y = node.emit(op.divide(y, deviation + relax.const(node.eps(1e-9), compat.tensor_dtype(x))))
    return converted(node.emit, y, node.dtype)


def _reduce_l2(node: Node) -> relax.Expr:
    """Convert ReduceL2.

    With `noop_with_empty_axes` only the sum is left out, so the result is the magnitude.
    """
    axes = node.inputs[1]
    is_empty = axes is None or shape_list(axes) == [0]
    if node.attrs.get("noop_with_empty_axes", 0) and is_empty:
        return op.abs(node.inputs[0])
    return _in_float32(node)


def shape_list(tensor: relax.Expr) -> list | None:
    """Return the tensor's extents with the static ones as ints, or None if they are unknown."""
    shape = getattr(compat.type_of(tensor), "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        return None
    return [int(size) if isinstance(size, tvm.tirx.IntImm) else size for size in shape.values]


def _in_float32(node: Node) -> relax.Expr:
    """Run TVM's converter in float32, as a 16-bit sum of squares overflows before the result."""
    if node.dtype not in HALF_TYPES:
        return node.stock(node.inputs)
    wide = type(node.inputs)([widened(node.emit, node.inputs[0]), *list(node.inputs)[1:]])
    return converted(node.emit, node.emit(node.stock(wide)), node.dtype)


def _local_response_norm(node: Node) -> relax.Expr:
    if node.attrs["size"] % 2 == 0:  # TVM pads both sides alike, and so gains a channel
        raise ValueError(f"LRN is supported for an odd size, not {node.attrs['size']}")
    return _in_float32(node)


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "BatchNormalization": _batch_norm,
    "LRN": _local_response_norm,
    "ReduceL2": _reduce_l2,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": partial(_skip_norm, True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
}
