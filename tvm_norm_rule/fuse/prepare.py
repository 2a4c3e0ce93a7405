"""Rewrites that come before the search for norms."""

import math

import numpy as np
import tvm
from tvm import relax

from .. import compat
from ..compat import WHOLE_NORMS, op_name
from ..frontend.whole_norms import is_whole_norm
from ..modules import with_modules_of_aliases
from ..workarounds.half_operators import open_clip, widen_mean, widen_power, widen_vector_norm
from ..workarounds.norm_operators import expand_groups, expand_whole_norm
from ..workarounds.rewriting import map_calls
from ..workarounds.slice_scatter import expand_slice_scatter
from .seeds import may_hold_norms
from .stock import ops_in
from .tensor_scales import by_rows

_NORM_OPERATORS = (*WHOLE_NORMS, "nn.group_norm", "nn.instance_norm")


def fix_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """Spell out the operators that TVM refuses to build, or builds with a wrong result."""
    mod = map_calls(fix_other_operators(mod), expand_whole_norm, expand_groups)
    return map_calls(mod, widen_mean, by_rows, where=may_hold_norms)


def fix_other_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """Do the part of `fix_operators` that a function without a norm may need too."""
    mod = map_calls(mod, widen_vector_norm, open_clip, expand_slice_scatter)
    return map_calls(mod, widen_power)


def has_whole_norm(func: tvm.ir.BaseFunc, mod: tvm.IRModule) -> bool:
    """Return whether it has one of Relax's norm operators, or one of the importers'."""
    if not isinstance(func, relax.Function):
        return False
    callees = (mod[name] for name in relax.analysis.all_global_vars(func))
    return not ops_in(func).isdisjoint(_NORM_OPERATORS) or any(map(is_whole_norm, callees))


def simplify(mod: tvm.IRModule) -> tvm.IRModule:
    """Drop aliases and dead code, and write each constant exponent as a plain scalar."""
    mod = map_calls(mod, _plain_exponent).clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = with_modules_of_aliases(func)
    mod = relax.transform.CanonicalizeBindings()(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = relax.analysis.remove_all_unused(func)
    return mod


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
