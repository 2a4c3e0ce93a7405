"""Draws the borders of dataflow blocks, within which TVM and FuseNorms reorder freely."""

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import IN_PLACE, TIR_CALLS, op_name
from ..writes.bindings import operands, outermost_bindings, uses_in
from ..writes.kernels import is_assignment
from ..writes.order import isolated, own_memory, written_by
from .seeds import may_hold_norms
from .stock import ops_in

_WRITES = {IN_PLACE, "call_inplace_packed"}


def arrange_blocks(mod: tvm.IRModule) -> tvm.IRModule:
    """Bring norms into dataflow blocks, with the writes that may join them, and take others out.

    The result is fit only for FuseNorms, until `isolate_writes` has run on it.
    """
    mod = mod.clone()
    functions = {name: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}
    if loose := [name for name, func in functions.items() if _has_loose_norms(func)]:
        converted = relax.transform.ConvertToDataflow()(mod)
        for name in loose:
            mod[name] = converted[name]
    for name, func in _functions_among_writes(mod):
        assignments = _movable_assignments(func, mod)
        for callee in (call.args[0] for call in assignments.values()):
            mod[callee] = mod[callee].with_attr(compat.OP_PATTERN, compat.OPAQUE)
        mod[name] = isolated(func, mod, but=assignments)
    return mod


def isolate_writes(mod: tvm.IRModule) -> tvm.IRModule:
    """Take out the writes across which TVM's FuseOps could move a read."""
    mod = mod.clone()
    for name, func in _functions_among_writes(mod):
        mod[name] = isolated(func, mod)
    return mod


def _functions_among_writes(mod: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """Return the ordinary functions, unless nothing in the module writes in place."""
    functions = [(name, f) for name, f in mod.functions_items() if isinstance(f, relax.Function)]
    if not any(_WRITES & ops_in(func) for _, func in functions):
        return []
    return [(name, func) for name, func in functions if compat.is_ordinary_function(func)]


def _has_loose_norms(func: relax.Function) -> bool:
    """Return whether a sum is outside all dataflow blocks, as in a model with a branch."""
    found: list[relax.Expr] = []

    def visit(expr: relax.Expr) -> None:
        for block in expr.blocks if isinstance(expr, relax.SeqExpr) else ():
            if not isinstance(block, relax.DataflowBlock):
                found.extend(binding.value for binding in block.bindings)

    if may_hold_norms(func):
        relax.analysis.post_order_visit(func, visit)
    return any(op_name(value) in ("mean", "sum", "variance", "std") for value in found)


def _movable_assignments(func: relax.Function, mod: tvm.IRModule) -> dict[relax.Var, relax.Call]:
    """Return the assignments in place that only have to stay behind the readers of their tensor.

    That tensor has no other name, and is not used again but through the assignment's result.
    """
    uses_left = uses_in(func)
    unaliased = own_memory(func)
    found = {}
    for binding in outermost_bindings(func):
        call = binding.value
        uses_left.subtract(operands(call))
        if _assigns(call, mod):
            (tensor,) = written_by(call)
            if tensor in unaliased and not uses_left[tensor] and operands(call).count(tensor) == 1:
                found[binding.var] = call
                unaliased.add(binding.var)
        elif not _makes_new_tensors(call):
            unaliased.difference_update(operands(call))
    return found


def _assigns(call: relax.Expr, mod: tvm.IRModule) -> bool:
    if op_name(call) != IN_PLACE or len(call.attrs.inplace_indices) != 1:
        return False
    callee = mod[call.args[0]]
    return isinstance(callee, tirx.PrimFunc) and is_assignment(callee)


def _makes_new_tensors(value: relax.Expr) -> bool:
    name = op_name(value)
    may_alias = name.startswith(("call_", "memory.", "invoke_", "make_", "to_vdevice"))
    return name in TIR_CALLS or (bool(name) and not may_alias)
