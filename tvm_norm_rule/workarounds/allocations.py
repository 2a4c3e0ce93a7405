"""Keeps a model with a dynamic size from piling up a buffer for each size that it has seen.

The VM's pool keeps every buffer that is given back, and reuses one only for the very same size.
"""

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import Expr, op_name

# The sizes that are allocated. From the pool's page to 1 GiB they double, so all smaller ones
# together take less than one. From there to 256 GiB, each is at most a quarter above the last.
_SIZES = (
    *(1 << bits for bits in range(12, 31)),
    *(quarters << bits - 2 for bits in range(30, 38) for quarters in (5, 6, 7, 8)),
)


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
    """Return the least of `_SIZES` that holds it, or else the size itself.

    It only compares. Relax cannot have a call such as `log2` in a shape, and TVM 0.26 cannot
    divide by a number of over 32 bits.
    """

    def among(sizes: list[Expr]) -> Expr:
        if len(sizes) == 1:
            return sizes[0]
        smaller, larger = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        return tirx.Select(size <= smaller[-1], among(smaller), among(larger))

    return among([*(tirx.const(each, "int64") for each in _SIZES), size])
