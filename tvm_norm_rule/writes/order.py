"""Keeps a write in place from being dropped, and the reads of its tensor on their side of it.

Relax takes `call_tir_inplace` for a pure call. It removes one whose result is not used, and within
a dataflow block its fusion moves reads across it. A binding outside such blocks stays where it is.
"""

from collections.abc import Container, Mapping
from typing import Any

import tvm
from tvm import relax

from .. import compat
from ..compat import IN_PLACE, op_name
from .bindings import (
    Run,
    blocks_of,
    operands,
    outermost_bindings,
    rebound,
    regrouped,
    renamed,
    runs_of,
    uses_in,
)
from .kernels import copy_of
from .state import held_buffers

# It only returns its argument, but Relax takes any call of the runtime for impure.
KEEP_ALIVE = "vm.builtin.copy"
_KEPT = "kept_alive"

Values = Mapping[relax.Var, relax.Expr]


def written_by(value: relax.Expr) -> list[relax.Expr]:
    """Return the tensors that a binding's value writes in place, if it is a call of TIR."""
    if op_name(value) != IN_PLACE:
        return []
    return [value.args[1].fields[int(at)] for at in value.attrs.inplace_indices if at >= 0]


def keep_writes(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    """Make that function's writes safe in any pipeline.

    As it is given, a write's tensor stands for the old values throughout, and its result for the
    new ones. That stays the meaning.
    """
    builder = relax.BlockBuilder(relax.transform.CanonicalizeBindings()(mod))
    func = relax.analysis.remove_all_unused(_with_keep_alives(builder.get()[name]))
    func = _with_old_values_copied(func, builder)
    builder.update_func(mod.get_global_var(name), isolated(func, builder.get()))
    return builder.get()


def isolated(
    func: relax.Function, mod: tvm.IRModule, but: Container[relax.Var] = ()
) -> relax.Function:
    """Take each call that may write a tensor out of its dataflow block, unless nothing can tell.

    Nothing can if the call is fused with no other, and is alone in using the tensors that it
    writes. Those whose results are in `but` go into a dataflow block instead.
    """
    uses = uses_in(func)
    values = relax.analysis.get_var2val(func)
    first_versions = own_memory(func)

    def is_unshared(tensor: relax.Expr) -> bool:
        while uses[tensor] == 1:
            if tensor in first_versions:
                return True
            tensor = _earlier_version(tensor, values)
        return False

    def is_dataflow(binding: relax.Binding, is_in_dataflow: bool) -> bool:
        call = binding.value
        if binding.var in but:
            return True
        if not is_in_dataflow or not _may_write(call, mod):
            return is_in_dataflow
        if op_name(call) != IN_PLACE:
            return False
        is_opaque = mod[call.args[0]].attrs.get(compat.OP_PATTERN) == compat.OPAQUE
        return is_opaque and all(map(is_unshared, written_by(call)))

    return regrouped(func, is_dataflow)


def own_memory(func: relax.Function) -> set[relax.Var]:
    """Return its parameters and its views of constants, which are no other name's alias."""
    return {*func.params, *held_buffers(func)}


@tvm.transform.module_pass(opt_level=0, name="DropKeepAlives")
class DropKeepAlives:
    """Removes the calls that only keep a write alive. No dead code may be removed behind it."""

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function) and any(
                map(_is_keep_alive, outermost_bindings(func))
            ):
                runs = [
                    Run(kind, [binding for binding in bindings if not _is_keep_alive(binding)])
                    for kind, bindings in runs_of(func)
                ]
                mod[name] = _impure(func, blocks_of(runs, func.body.body))
        return mod


def _may_write(value: relax.Expr, mod: tvm.IRModule) -> bool:
    """Return whether it writes in place, or calls a function that may."""
    if not isinstance(value, relax.Call) or op_name(value):
        return op_name(value) in (IN_PLACE, "call_inplace_packed", "invoke_pure_closure")
    callee = mod[value.op] if isinstance(value.op, tvm.ir.GlobalVar) else None
    if isinstance(callee, relax.Function) and callee.attrs.get(compat.PRIMITIVE):
        return any(_may_write(binding.value, mod) for binding in outermost_bindings(callee))
    return True


def _earlier_version(tensor: relax.Expr, values: Values) -> relax.Expr | None:
    """Return the tensor that was written to give this one, if it is the result of a write."""
    value: Any = values.get(tensor)
    at = 0
    if isinstance(value, relax.TupleGetItem):
        value, at = values.get(value.tuple_value), value.index
    if op_name(value) != IN_PLACE or value.attrs.inplace_indices[at] < 0:
        return None
    return value.args[1].fields[int(value.attrs.inplace_indices[at])]


def _is_keep_alive(binding: relax.Binding) -> bool:
    callee = getattr(binding.value, "op", None)
    is_copy = isinstance(callee, relax.ExternFunc) and callee.global_symbol == KEEP_ALIVE
    return is_copy and compat.name_of(binding.var) == _KEPT


def _with_keep_alives(func: relax.Function) -> relax.Function:
    """End the function with an impure use of each written tensor's last version.

    Each of its results leaves its block too, or a reshape among them would become a view.
    """
    writes = {b.var: written_by(b.value) for b in outermost_bindings(func) if written_by(b.value)}
    overwritten = {tensor for tensors in writes.values() for tensor in tensors}
    keep_alives = []
    for var in (var for var in writes if var not in overwritten):
        call = relax.BlockBuilder().normalize(relax.Call(relax.ExternFunc(KEEP_ALIVE), [var]))
        keep_alives.append(relax.VarBinding(relax.Var(_KEPT, compat.type_of(call)), call))
    result = func.body.body
    results = relax.analysis.get_var2val(func).get(result)
    result = results if isinstance(results, relax.Tuple) else result
    return _impure(func, blocks_of([*runs_of(func), Run(False, keep_alives)], result))


def _with_old_values_copied(func: relax.Function, builder: relax.BlockBuilder) -> relax.Function:
    """Copy a tensor in front of a write if its old values are needed during or after that."""
    uses_left = uses_in(func)
    copies: dict[relax.Var, relax.Var] = {}
    runs = []
    for is_dataflow, bindings in runs_of(func):
        for binding in bindings:
            value = binding.value
            new = []
            for tensor in (tensor for tensor in written_by(value) if uses_left[tensor] > 1):
                copies[tensor] = relax.Var("old", compat.type_of(tensor))
                new.append(relax.VarBinding(copies[tensor], copy_of(builder, tensor)))
            uses_left.subtract(operands(value))
            new.append(rebound(binding, binding.var, _reading(copies, value)))
            runs.append(Run(is_dataflow, new))
    return _impure(func, blocks_of(runs, renamed(func.body.body, copies)))


def _reading(copies: Mapping[relax.Var, relax.Var], value: relax.Expr) -> relax.Expr:
    """Have it read the copies. What it writes in place is still the tensor itself."""
    if op_name(value) != IN_PLACE:
        return renamed(value, copies)
    callee, args, *sizes = value.args
    written = set(map(int, value.attrs.inplace_indices))
    fields = [a if at in written else renamed(a, copies) for at, a in enumerate(args.fields)]
    return compat.with_args(value, [callee, relax.Tuple(fields), *sizes])


def _impure(func: relax.Function, body: relax.SeqExpr) -> relax.Function:
    """Return the function with that body, and marked as one that has effects."""
    body = relax.BlockBuilder().normalize(body)
    return relax.Function(func.params, body, None, False, func.attrs)
