"""Rewrites the 16-bit operators around a norm that TVM refuses to build, or lets overflow."""

import math

from tvm import relax

from .. import compat
from ..compat import op_name
from ..frontend.spelling import widened
from ..ir.values import HALF_TYPES


def widen_vector_norm(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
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


def open_clip(call: relax.Call, _: relax.PyExprMutator) -> relax.Expr:
    """Write a one-sided clamp as a maximum or minimum, as TVM's CUDA has no infinite bfloat16."""
    if op_name(call) != "clip" or compat.tensor_dtype(call.args[0]) != "bfloat16":
        return call
    low, high = (getattr(compat.unwrapped(bound), "value", None) for bound in call.args[1:])
    if high == math.inf and low is not None:
        return relax.op.maximum(call.args[0], relax.const(low, "bfloat16"))
    if low == -math.inf and high is not None:
        return relax.op.minimum(call.args[0], relax.const(high, "bfloat16"))
    return call


def widen_power(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Compute a bfloat16 power in float32, as TIR has none."""
    is_refused = op_name(call) == "power" and compat.tensor_dtype(call.args[0]) == "bfloat16"
    return _in_float32(call, mutator) if is_refused else call


def widen_mean(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Compute a 16-bit mean in float32. TVM rounds the sum and the count, which can overflow."""
    is_mean = op_name(call) in ("mean", "variance", "std")
    is_narrow = is_mean and compat.tensor_dtype(call.args[0]) in HALF_TYPES
    return _in_float32(call, mutator) if is_narrow else call


def _in_float32(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    wide = compat.with_args(call, [widened(mutator.builder_.emit, arg) for arg in call.args])
    return relax.op.astype(wide, compat.tensor_dtype(call.args[0]))
