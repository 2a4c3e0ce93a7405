"""Rewrites that come before the search for norms."""

import math

import numpy as np
import tvm
from tvm import relax

from .. import compat
from ..compat import op_name
from ..frontend.spelling import (
    affine,
    converted,
    per_channel,
    standardise,
    standardise_groups,
    widened,
)
from ..frontend.whole_norms import is_whole_norm
from ..ir.values import HALF_TYPES
from ..workarounds.rewriting import map_calls
from ..workarounds.slice_scatter import expand_slice_scatter
from .graph import shape_of
from .seeds import WHOLE_NORMS, may_hold_norms
from .stock import ops_in

_NORM_OPERATORS = (*WHOLE_NORMS, "nn.group_norm", "nn.instance_norm")


def fix_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """Spell out the operators that TVM refuses to build, or builds with a wrong result."""
    mod = map_calls(fix_other_operators(mod), _expand_whole_norm, _expand_groups)
    return map_calls(mod, _widen_mean, where=may_hold_norms)


def fix_other_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """Do the part of `fix_operators` that a function without a norm may need too."""
    mod = map_calls(mod, _widen_vector_norm, _open_clip, expand_slice_scatter)
    return map_calls(mod, _widen_power)


def has_whole_norm(func: tvm.ir.BaseFunc, mod: tvm.IRModule) -> bool:
    """Return whether it has one of Relax's norm operators, or one of the importers'."""
    if not isinstance(func, relax.Function):
        return False
    callees = (mod[name] for name in relax.analysis.all_global_vars(func))
    return not ops_in(func).isdisjoint(_NORM_OPERATORS) or any(map(is_whole_norm, callees))


def simplify(mod: tvm.IRModule) -> tvm.IRModule:
    """Drop aliases and dead code, and write each constant exponent as a plain scalar."""
    mod = relax.transform.CanonicalizeBindings()(map_calls(mod, _plain_exponent))
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = relax.analysis.remove_all_unused(func)
    return mod


def _expand_whole_norm(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Spell out layer_norm in bfloat16 or float64, and rms_norm over all axes, which topi refuses.

    The roundings are those of the cases that it takes.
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
    if not (dtype in ("bfloat16", "float64") if is_layer else len(axes) == rank):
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


def _expand_groups(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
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


def _widen_vector_norm(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Compute a 16-bit `power(sum(power(abs(x), p)), 1 / p)` in float32, as PyTorch does.

    That is how the torch importer spells a vector norm. Its sum overflows long before its root.
    """
    if op_name(call) != "power" or compat.tensor_dtype(call.args[0]) not in HALF_TYPES:
        return call
    steps = [call]
    for name in ("sum", "power", "abs"):
        operand = steps[-1].args[0]
        step = mutator.lookup_binding(operand) if isinstance(operand, relax.Var) else None
        if op_name(step) != name:
            return call
        steps.append(step)
    emit = mutator.builder_.emit
    value = widened(emit, steps[-1].args[0])
    for step in reversed(steps):
        value = emit(compat.with_args(step, [value, *(widened(emit, a) for a in step.args[1:])]))
    return relax.op.astype(value, compat.tensor_dtype(call.args[0]))


def _open_clip(call: relax.Call, _: relax.PyExprMutator) -> relax.Expr:
    """Write a one-sided clamp as a maximum or minimum, as TVM's CUDA has no infinite bfloat16."""
    if op_name(call) != "clip" or compat.tensor_dtype(call.args[0]) != "bfloat16":
        return call
    low, high = (getattr(compat.unwrapped(bound), "value", None) for bound in call.args[1:])
    if high == math.inf and low is not None:
        return relax.op.maximum(call.args[0], relax.const(low, "bfloat16"))
    if low == -math.inf and high is not None:
        return relax.op.minimum(call.args[0], relax.const(high, "bfloat16"))
    return call


def _widen_power(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Compute a bfloat16 power in float32, as TIR has none."""
    is_refused = op_name(call) == "power" and compat.tensor_dtype(call.args[0]) == "bfloat16"
    return _in_float32(call, mutator) if is_refused else call


def _widen_mean(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Compute a 16-bit mean in float32. TVM rounds the sum and the count, which can overflow."""
    is_mean = op_name(call) in ("mean", "variance", "std")
    is_narrow = is_mean and compat.tensor_dtype(call.args[0]) in HALF_TYPES
    return _in_float32(call, mutator) if is_narrow else call


def _in_float32(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    wide = compat.with_args(call, [widened(mutator.builder_.emit, arg) for arg in call.args])
    return relax.op.astype(wide, compat.tensor_dtype(call.args[0]))


def _plain_exponent(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Write an exponent as a scalar. ONNX files have a one-element tensor, or a cast of one."""
    if op_name(call) != "power":
        return call
    base, exponent = call.args

    def known(expr: relax.Expr) -> np.ndarray | None:
        if isinstance(expr, relax.Var):
            return known(value) if (value := mutator.lookup_binding(expr)) is not None else None
        if op_name(expr) == "astype" and (source := known(expr.args[0])) is not None:
            return source.astype(compat.tensor_dtype(expr))
        data = compat.constant_data(expr)
        return data.numpy() if data is not None and math.prod(data.shape) == 1 else None

    number = known(exponent)
    if number is None or number.ndim > compat.type_of(base).ndim:
        return call
    return relax.op.power(base, relax.const(number.reshape(()), str(number.dtype)))
