"""Has Relax plan the workspace of a long row, as it plans any other tensor.

A PrimFunc's own workspace comes from a pool, and goes back once its launches are issued. A CUDA
graph would keep that address, and two streams would share it. So the rule's functions allocate
nothing. They hold the launches that need a workspace behind a condition that is false, and take one
block for each row instead. `PlanWorkspaces` turns those launches on, and passes them their memory.
"""

from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .. import compat
from ..compat import GLOBAL_SYMBOL, IN_PLACE, TIR_CALLS, Buffer, Expr, op_name
from ..ir.norm import NORM_ATTRIBUTE
from .pointers import split_checks
from .tir import sequence, with_root


def if_planned(condition: Expr | None) -> Expr:
    """Return a condition that is false until `with_split_rows` has run, and then this one."""
    never = tirx.const(False, "bool")
    return never if condition is None else tirx.And(never, condition)


def with_split_rows(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Turn on the launches that need a workspace, which is then taken from TVM's pool."""
    if NORM_ATTRIBUTE not in func.attrs:
        return func

    def is_never(expr: Expr) -> bool:
        return isinstance(expr, tirx.IntImm) and not expr.value

    def turned_on(stmt: tirx.Stmt) -> tirx.Stmt:
        if not isinstance(stmt, tirx.IfThenElse):
            return stmt
        condition = stmt.condition
        if is_never(condition):
            return stmt.then_case
        rest = stmt.else_case
        if isinstance(condition, tirx.And) and is_never(condition.a):
            condition = condition.b
            # The launches that stood in for these can no longer be reached.
            if tvm_ffi.structural_equal(getattr(rest, "condition", None), condition):
                rest = rest.else_case
        return tirx.IfThenElse(condition, stmt.then_case, None if rest is None else turned_on(rest))

    checks, launches = split_checks(func.body.block.body)
    return with_root(func, sequence([*checks, turned_on(launches)]))


@tvm.transform.module_pass(opt_level=0, name="PlanWorkspaces")
class PlanWorkspaces:
    """Makes the workspaces of the rule's functions further results of each call of them.

    With `of_all_kernels`, it does the same for other scheduled functions, whose intermediate
    tensors come from the same pool.
    """

    def __init__(self, of_all_kernels: bool = False) -> None:
        self._of_all_kernels = of_all_kernels

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        functions = {name: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}
        lifted = {
            name: found
            for name, func in mod.functions_items()
            if self._is_wanted(func) and (found := _lifted(with_split_rows(func)))
        }
        for func in functions.values() if lifted else ():
            for name in _used_otherwise(func, mod, lifted):
                lifted.pop(name, None)
        if not lifted:
            return mod

        caller = _Caller(mod)
        caller.original = mod
        caller.lifted = {}
        for name, (func, workspaces) in lifted.items():
            if GLOBAL_SYMBOL in func.attrs:  # others may call it as it is
                callee = caller.builder_.add_func(func.without_attr(GLOBAL_SYMBOL), name.name_hint)
            else:
                callee = compat.global_name(name.name_hint, like=func)
            caller.lifted[name] = callee, func, workspaces
        rewritten = {name: caller.visit_expr(func) for name, func in functions.items()}
        mod = caller.builder_.get().clone()
        for name, (callee, func, _) in caller.lifted.items():
            if GLOBAL_SYMBOL not in func.attrs:
                del mod[name]
                mod[callee] = func
        mod.update(tvm.IRModule(rewritten))
        return mod

    def _is_wanted(self, func: tvm.ir.BaseFunc) -> bool:
        if not isinstance(func, tirx.PrimFunc) or not isinstance(func.body, compat.SBlockRealize):
            return False
        return NORM_ATTRIBUTE in func.attrs or (self._of_all_kernels and compat.is_scheduled(func))


def _lifted(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[Buffer]] | None:
    """Return the function with its workspaces for outputs, and those, if it has any."""
    root = func.body.block
    in_body = dict.fromkeys(stmt.buffer for stmt in _host_allocations(root.body))
    workspaces = [b for b in (*root.alloc_buffers, *in_body) if b.scope() == "global"]
    if not workspaces:
        return None

    def without(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.Evaluate(0) if stmt.buffer in set(workspaces) else stmt

    body = compat.map_nodes(root.body, (tirx.AllocBuffer,), without)
    func = with_root(func, body, [b for b in root.alloc_buffers if b not in set(workspaces)])
    return compat.with_outputs(func, workspaces), workspaces


def _host_allocations(stmt: tirx.Stmt | None) -> Iterator[tirx.AllocBuffer]:
    """Yield the allocations that are in no loop, and so in no kernel."""
    if isinstance(stmt, tirx.AllocBuffer):
        yield stmt
    elif isinstance(stmt, tirx.SeqStmt):
        for each in stmt.seq:
            yield from _host_allocations(each)
    elif isinstance(stmt, tirx.IfThenElse):
        yield from _host_allocations(stmt.then_case)
        yield from _host_allocations(stmt.else_case)
    elif isinstance(stmt, compat.SBlockRealize):
        yield from _host_allocations(stmt.block.body)


def _used_otherwise(func: relax.Function, mod: tvm.IRModule, lifted: dict) -> list[Any]:
    """Return the functions that it uses in a way that cannot be given their workspaces."""
    uses: list[tvm.ir.GlobalVar] = []

    def visit(expr: relax.Expr) -> None:
        if not isinstance(expr, relax.Call):
            return
        names = [each for each in (expr.op, *expr.args) if isinstance(each, tvm.ir.GlobalVar)]
        for name in (name for name in names if name in lifted):
            is_call = op_name(expr) in TIR_CALLS
            if not is_call or _types_of(lifted[name][1], expr, mod[name]) is None:
                uses.append(name)

    relax.analysis.post_order_visit(func, visit)
    return uses


def _results_of(call: relax.Call) -> list[Any]:
    kind = compat.type_of(call)
    return list(getattr(kind, "fields", [kind]))


def _places_of(call: relax.Call) -> list[int]:
    """Return the argument that each result is, or -1 for a new one."""
    if op_name(call) == IN_PLACE:
        return list(map(int, call.attrs.inplace_indices))
    return [-1] * len(_results_of(call))


def _types_of(workspaces: list[Buffer], call: relax.Call, callee: tirx.PrimFunc) -> list | None:
    """Return the workspaces' types in the caller's sizes, unless the call does not show one."""
    if not isinstance(call.args[1], relax.Tuple):
        return None
    kinds = [compat.type_of(arg) for arg in compat.tensor_args(call)]
    kinds += [kind for kind, at in zip(_results_of(call), _places_of(call)) if at < 0]
    buffers = compat.buffer_params(callee)
    numbers = (param for param, buffer in zip(callee.params, buffers) if buffer is None)
    sizes = dict(zip(numbers, compat.scalar_args(call)))
    for buffer, kind in zip((buffer for buffer in buffers if buffer is not None), kinds):
        given = getattr(getattr(kind, "shape", None), "values", ())
        sizes |= {own: size for own, size in zip(buffer.shape, given) if isinstance(own, tirx.Var)}

    def in_caller(var: tirx.Var) -> Expr:
        return sizes[var].astype(compat.dtype_of(var))

    types = []
    for buffer in workspaces:
        extents = [tirx.Evaluate(extent.astype("int64")) for extent in buffer.shape]
        if any(var not in sizes for each in extents for var in compat.nodes_in(each, tirx.Var)):
            return None
        shape = [compat.map_nodes(each, (tirx.Var,), in_caller).value for each in extents]
        shape = list(map(compat.Analyzer().simplify, shape))
        types.append(compat.TensorType(shape, str(buffer.dtype)))
    return types


@relax.expr_functor.mutator
class _Caller(relax.PyExprMutator):
    original: tvm.IRModule
    # For each function, the name and the body that take its place, and its workspaces.
    lifted: dict[tvm.ir.GlobalVar, tuple[tvm.ir.GlobalVar, tirx.PrimFunc, list[Buffer]]]

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) not in TIR_CALLS or call.args[0] not in self.lifted:
            return call
        call = self.builder_.normalize(call)
        callee, _, workspaces = self.lifted[call.args[0]]
        own = _results_of(call)
        added = _types_of(workspaces, call, self.original[call.args[0]]) or []
        places = _places_of(call) + [-1] * len(added)
        tensors, sizes = compat.tensor_args(call), compat.scalar_args(call)
        results = self.builder_.emit(compat.call_tir(callee, tensors, own + added, sizes, places))
        items = [relax.TupleGetItem(results, at) for at in range(len(own))]
        return relax.Tuple(items) if hasattr(compat.type_of(call), "fields") else items[0]
