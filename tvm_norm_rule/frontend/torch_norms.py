"""PyTorch's norm operators in Relax, with PyTorch's outputs and its one rounding."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
from tvm import relax

from .. import compat
from ..ir.values import HALF_TYPES
from .spelling import (
    Emit,
    Standardised,
    affine,
    converted,
    per_channel,
    standardise,
    standardise_groups,
    widened,
)
from .whole_norms import emit_whole_norm

# It is given a function that emits an operator, the input, the weight and the bias.
Normalise = Callable[[Emit, relax.Expr, relax.Expr | None, relax.Expr | None], Standardised]


def arguments_of(node: Any) -> dict[str, Any]:
    """Return an ATen call's arguments by name, with the defaults of those that it leaves out."""
    declared = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args)) | node.kwargs


def _native_layer_norm(node: Any, importer: Any) -> tuple[relax.Expr, ...]:
    """Return y, mean and rstd. As in PyTorch on CUDA, 16-bit input gives float32 statistics."""
    normalise = _over_last_axes(arguments_of(node), centre=True)
    if not uses_later_outputs(node):
        return (_whole("layer_norm", normalise, node, importer),)
    norm = normalise(importer.block_builder.emit, *_operands(node, importer))
    return norm.y, norm.mean, norm.rstd


def _layer_norm(node: Any, importer: Any) -> relax.Expr:
    return _whole("layer_norm", _over_last_axes(arguments_of(node), centre=True), node, importer)


def _rms_norm(node: Any, importer: Any) -> relax.Expr:
    args = arguments_of(node)
    if args["eps"] is None:  # PyTorch takes the epsilon of the type that it computes in
        is_double = compat.tensor_dtype(importer.env[args["input"]]) == "float64"
        args["eps"] = float(ml_dtypes.finfo("float64" if is_double else "float32").eps)
    return _whole("rms_norm", _over_last_axes(args, centre=False), node, importer)


def _group_norm(node: Any, importer: Any) -> relax.Expr:
    args = arguments_of(node)
    return _whole("group_norm", _over_groups(args["num_groups"], args["eps"]), node, importer)


def _native_group_norm(node: Any, importer: Any) -> tuple[relax.Expr, ...]:
    """Return y, mean and rstd, the last two with a value for each sample and group."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    normalise = _over_groups(args["group"], args["eps"])
    if not uses_later_outputs(node):
        return (_whole("group_norm", normalise, node, importer),)
    norm = normalise(emit, *_operands(node, importer))
    shape = list(compat.type_of(norm.rstd).shape.values[:2])
    statistics = (emit(relax.op.reshape(value, shape)) for value in (norm.mean, norm.rstd))
    return norm.y, *(converted(emit, value, compat.tensor_dtype(norm.y)) for value in statistics)


def _batch_norm(node: Any, importer: Any) -> tuple[relax.Expr, ...]:
    """Normalise by running statistics. TVM's operator mixes up the types of a 16-bit one."""
    args = arguments_of(node)
    emit = importer.block_builder.emit
    x = importer.env[args["input"]]
    if compat.tensor_dtype(x) not in HALF_TYPES:
        return importer.stock_converters[node.target.__name__](node)
    given = (importer.env.get(args[n]) for n in ("running_mean", "running_var", "weight", "bias"))
    later_axes = node.args[0].meta["val"].ndim - 2
    mean, variance, weight, bias = (
        None if each is None else widened(emit, per_channel(emit, each, later_axes))
        for each in given
    )
    deviation = relax.op.sqrt(relax.op.add(variance, relax.const(args["eps"], "float32")))
    y = emit(relax.op.divide(relax.op.subtract(widened(emit, x), mean), deviation))
    return (converted(emit, affine(emit, y, weight, bias), compat.tensor_dtype(x)),)


def _instance_norm(node: Any, importer: Any) -> tuple[relax.Expr, ...]:
    """Normalise each channel by its own statistics. PyTorch spells an instance norm that way."""
    eps = arguments_of(node)["eps"]

    def normalise(emit: Emit, x: relax.Expr, *weights: Any) -> Standardised:
        rank = compat.type_of(x).ndim
        norm = standardise(emit, x, [0, *range(2, rank)], eps)
        gamma, beta = (None if w is None else per_channel(emit, w, rank - 2) for w in weights)
        y = affine(emit, norm.y, gamma, beta)
        return replace(norm, y=converted(emit, y, compat.tensor_dtype(x)))

    if not uses_later_outputs(node):
        return (_whole("instance_norm", normalise, node, importer),)
    emit = importer.block_builder.emit
    norm = normalise(emit, *_operands(node, importer))
    return norm.y, *(emit(relax.op.reshape(value, [-1])) for value in (norm.mean, norm.rstd))


def _over_last_axes(args: dict[str, Any], centre: bool) -> Normalise:
    axes = range(-len(args["normalized_shape"]), 0)

    def normalise(emit: Emit, x: relax.Expr, weight: Any, bias: Any) -> Standardised:
        norm = standardise(emit, x, axes, args["eps"], centre)
        y = affine(emit, norm.y, weight, bias)
        return replace(norm, y=converted(emit, y, compat.tensor_dtype(x)))

    return normalise


def _over_groups(groups: int, eps: float) -> Normalise:
    def normalise(emit: Emit, x: relax.Expr, *weights: Any) -> Standardised:
        rank = compat.type_of(x).ndim
        norm = standardise_groups(emit, x, groups, 1, range(2, rank), eps)
        gamma, beta = (None if w is None else per_channel(emit, w, rank - 2) for w in weights)
        y = affine(emit, norm.y, gamma, beta)
        return replace(norm, y=converted(emit, y, compat.tensor_dtype(x)))

    return normalise


def _operands(node: Any, importer: Any) -> list[Any]:
    """Return the input, the weight and the bias. The last two may be None."""
    args = arguments_of(node)
    return [importer.env.get(args.get(name)) for name in ("input", "weight", "bias")]


def _whole(name: str, normalise: Normalise, node: Any, importer: Any) -> relax.Expr:
    def spell(*args: Any) -> relax.Expr:
        return normalise(*args).y

    return emit_whole_norm(importer.block_builder, name, spell, _operands(node, importer))


def uses_later_outputs(node: Any) -> bool:
    return any(user.target is not operator.getitem or user.args[1] != 0 for user in node.users)


CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "layer_norm.default": _layer_norm,
    "native_layer_norm.default": _native_layer_norm,
    "rms_norm.default": _rms_norm,
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "group_norm.default": _group_norm,
    "native_group_norm.default": _native_group_norm,
}
