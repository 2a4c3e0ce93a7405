"""Spells out the norm operators that TVM refuses to build, or builds with a wrong result."""

from tvm import relax

from .. import compat
from ..compat import WHOLE_NORMS, op_name
from ..frontend.spelling import affine, converted, per_channel, standardise, standardise_groups
from ..ir.shapes import shape_of


def expand_whole_norm(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Spell out layer_norm in bfloat16 or float64, and rms_norm over any but its last few axes.

    topi refuses those. The roundings are those of the cases that it takes.
    """
    name = op_name(call)
    if name not in WHOLE_NORMS or compat.type_of(call.args[0]).ndim < 1:
        return call
    x, *weights = call.args
    emit = mutator.builder_.emit
    rank = compat.type_of(x).ndim
    dtype = compat.tensor_dtype(x)
    is_layer = name == "nn.layer_norm"
    axes = [int(axis) % rank for axis in call.attrs.axes]
    if is_layer:
        is_refused = dtype in ("bfloat16", "float64")
    else:
        is_refused = len(axes) == rank or min(axes) != rank - len(axes)
    if not is_refused:
        return call

    def along_axes(weight: relax.Expr) -> relax.Expr:
        if axes != sorted(axes):
            weight = emit(relax.op.permute_dims(weight, [axes.index(a) for a in sorted(axes)]))
        gaps = [axis - min(axes) for axis in range(min(axes), rank) if axis not in axes]
        return emit(relax.op.expand_dims(weight, gaps)) if gaps else weight

    y = standardise(emit, x, axes, call.attrs.epsilon, centre=is_layer).y
    if not is_layer:
        return converted(emit, affine(emit, y, along_axes(weights[0]), None), dtype)
    used = (call.attrs.scale, call.attrs.center)
    gamma, beta = (along_axes(weight) if on else None for weight, on in zip(weights, used))
    return affine(emit, converted(emit, y, dtype), gamma, beta)


def expand_groups(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Spell out a group or instance norm. topi's mean(x * x) - mean(x)^2 is NaN near 80000."""
    name = op_name(call)
    if name not in ("nn.group_norm", "nn.instance_norm") or shape_of(call.args[0]) is None:
        return call
    x, *weights = call.args
    attrs = call.attrs
    emit = mutator.builder_.emit
    rank = compat.type_of(x).ndim
    channel = attrs.channel_axis % rank
    axes = [int(axis) % rank for axis in attrs.axes]
    if name == "nn.group_norm":
        y = standardise_groups(emit, x, attrs.num_groups, channel, axes, attrs.epsilon).y
    else:
        y = standardise(emit, x, axes, attrs.epsilon).y
    used = (attrs.scale, attrs.center)
    gamma, beta = (
        per_channel(emit, w, rank - 1 - channel) if on else None for w, on in zip(weights, used)
    )
    return affine(emit, converted(emit, y, compat.tensor_dtype(x)), gamma, beta)
