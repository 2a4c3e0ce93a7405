"""Keeps a model with a dynamic size from piling up a buffer for each size that it has seen.

The VM's pool keeps every buffer that is given back, and reuses one only for the very same size.
"""

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import Expr, op_name

# Up to here a size is rounded to a power of two, so all smaller sizes together take no more than it.
_LARGEST_DOUBLED_BYTES = 1 << 30
# Beyond, it is rounded to an eighth of one, which wastes a quarter at most.
_FINER_BITS = 3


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
    one = tirx.const(1, "int64")
    bits = tirx.ceil(tirx.log2(tirx.max(size, one).astype("float64"))).astype("int64")
    step = one << tirx.Select(size <= _LARGEST_DOUBLED_BYTES, bits, bits - _FINER_BITS)
    return (size + step - 1) // step * step
