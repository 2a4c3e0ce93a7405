"""Keeps a model with a dynamic size from piling up a buffer for each size that it has seen.

The VM's pool keeps every buffer that is given back, and reuses one only for the very same size.
"""

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import Expr, op_name

# From the pool's page to 1 GiB, a size becomes one of these. All below it together are smaller.
_POWERS_OF_TWO = [1 << bits for bits in range(12, 31)]
# Beyond, it becomes a multiple of an eighth of one of these, which adds a quarter at most.
_LARGE_POWERS_OF_TWO = [1 << bits for bits in range(31, 39)]
_STEPS_IN_A_LARGE_POWER = 8


@tvm.transform.module_pass(opt_level=0, name="RoundDynamicAllocations")
class RoundDynamicAllocations:
    """Rounds up each size that is known only at run time. Run it behind LowerAllocTensor."""

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function):
                mod[name] = _Rounder().visit_expr(func)
        return mod


@relax.expr_functor.mutator
class _Rounder(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "memory.alloc_storage":
            return call
        size, *others = call.args
        is_bytes = isinstance(size, relax.ShapeExpr) and len(size) == 1
        if not is_bytes or isinstance(size[0], tirx.IntImm):
            return call
        return compat.with_args(call, [relax.ShapeExpr([_rounded(size[0])]), *others])


def _rounded(size: Expr) -> Expr:
    """Choose by comparisons, as Relax cannot have a call such as `log2` in a shape."""
    rounded = size
    for power in reversed(_POWERS_OF_TWO + _LARGE_POWERS_OF_TWO):
        limit = tirx.const(power, "int64")
        step = limit // _STEPS_IN_A_LARGE_POWER
        within = limit if power in _POWERS_OF_TWO else (size + step - 1) // step * step
        rounded = tirx.Select(size <= limit, within, rounded)
    return rounded
