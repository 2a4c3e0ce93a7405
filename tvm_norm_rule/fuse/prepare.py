"""Rewrites that come before the search for norms."""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax

from .. import compat
from .stock import op_name


def expand_bfloat16(mod: tvm.IRModule) -> tvm.IRModule:
    """Spells out the operators that topi refuses in bfloat16, with the roundings of float16's."""
    return _map_calls(mod, lambda call, m: _expand_power(_expand_layer_norm(call, m), m))


def simplify(mod: tvm.IRModule) -> tvm.IRModule:
    """Drops aliases and dead code, and writes each constant exponent as a plain scalar."""
    mod = relax.transform.CanonicalizeBindings()(_map_calls(mod, _plain_exponent))
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = relax.analysis.remove_all_unused(func)
    return mod


def _map_calls(
    mod: tvm.IRModule, rewrite: Callable[[relax.Call, relax.PyExprMutator], relax.Expr]
) -> tvm.IRModule:
    @relax.expr_functor.mutator
    class Mapper(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            return rewrite(self.visit_expr_post_order(call), self)

    mapper, mod = Mapper(), mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and "Codegen" not in func.attrs:
            mod[name] = mapper.visit_expr(func)
    return mod


def _expand_layer_norm(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    if op_name(call) != "nn.layer_norm":
        return call
    x, gamma, beta = call.args
    rank = compat.type_of(x).ndim
    if compat.tensor_dtype(x) != "bfloat16" or rank < 0:
        return call
    op, emit = relax.op, mutator.builder_.emit
    axes = [int(axis) % rank for axis in call.attrs.axes]

    def along_axes(weight: relax.Expr) -> relax.Expr:
        if axes != sorted(axes):
            weight = op.permute_dims(weight, [axes.index(axis) for axis in sorted(axes)])
        gaps = [axis - min(axes) for axis in range(min(axes), rank) if axis not in axes]
        return op.expand_dims(weight, gaps) if gaps else weight

    wide = emit(op.astype(x, "float32"))
    centred = emit(wide - op.mean(wide, axes, keepdims=True))
    variance = op.mean(centred * centred, axes, keepdims=True)
    y = op.astype(
        centred * op.rsqrt(variance + relax.const(call.attrs.epsilon, "float32")), "bfloat16"
    )
    y = y * along_axes(gamma) if call.attrs.scale else y
    return y + along_axes(beta) if call.attrs.center else y


def _expand_power(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    if op_name(call) != "power" or compat.tensor_dtype(call.args[0]) != "bfloat16":
        return call
    wide = (mutator.builder_.emit(relax.op.astype(arg, "float32")) for arg in call.args)
    return relax.op.astype(relax.op.power(*wide), "bfloat16")


def _plain_exponent(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """ONNX files give the 2 of a square as a one-element tensor, or behind a cast."""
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
