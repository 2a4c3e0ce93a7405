"""Keeps a reduction across threads from storing past its output.

TVM guards the terms of the rows beyond the last, but not the store of their results. dlight's GEMV
has such rows unless it has a multiple of 16, and stores straight to the output without an epilogue.
"""

from typing import Any

from tvm import tirx

from .. import compat
from ..codegen.tir import element_region, sequence, with_loop, with_root
from ..compat import Buffer


def with_guarded_results(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Have such a reduction end in a register, which a block with the same guard then stores."""
    registers: list[Buffer] = []

    def rewrite(loop: tirx.For) -> tirx.Stmt:
        if not _stores_unguarded(loop):
            return loop
        output = loop.body.block.body.buffer
        register = tirx.decl_buffer(output.shape, output.dtype, "total", scope="local", layout=None)
        registers.append(register)
        reduction = with_loop(loop, body=_reducing_into(register, loop.body))
        return sequence([reduction, _storing(register, loop)])

    if not isinstance(func.body, compat.SBlockRealize):
        return func
    root = func.body.block
    body = compat.map_nodes(root.body, (tirx.For,), rewrite)
    return with_root(func, body, [*root.alloc_buffers, *registers]) if registers else func


def _stores_unguarded(loop: tirx.For) -> bool:
    realize = loop.body
    if loop.kind != tirx.ForKind.THREAD_BINDING or not isinstance(realize, compat.SBlockRealize):
        return False
    block = realize.block
    if block.init is None or not isinstance(block.body, tirx.BufferStore):
        return False
    reduced = [value for axis, value in _bindings(realize) if axis.iter_type == axis.CommReduce]
    is_across_threads = any(_uses(value, loop.loop_var) for value in reduced)
    has_guard = not isinstance(realize.predicate, tirx.IntImm)
    guards_rows = has_guard and not _uses(realize.predicate, loop.loop_var)
    return is_across_threads and guards_rows and block.body.buffer.scope() == "global"


def _bindings(realize: Any) -> list[tuple[tirx.IterVar, compat.Expr]]:
    return list(zip(realize.block.iter_vars, realize.iter_values))


def _uses(expr: compat.Expr, var: tirx.Var) -> bool:
    return any(map(var.same_as, compat.nodes_in(tirx.Evaluate(expr), tirx.Var)))


def _reducing_into(register: Buffer, realize: Any) -> tirx.Stmt:
    block = realize.block
    output = block.body.buffer

    def redirected(node: Any) -> Any:
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(register, node.value, node.indices)
        return register[tuple(node.indices)] if compat.loaded_buffer(node).same_as(output) else node

    update, init = (
        compat.map_nodes(stmt, (tirx.BufferStore, compat.Load), redirected)
        for stmt in (block.body, block.init)
    )
    writes = [tirx.BufferRegion(register, block.writes[0].region)]
    block = compat.SBlock(block.iter_vars, block.reads, writes, block.name_hint, update, init)
    return compat.SBlockRealize(realize.iter_values, realize.predicate, block)


def _storing(register: Buffer, loop: tirx.For) -> tirx.Stmt:
    realize = loop.body
    kept = [(axis, value) for axis, value in _bindings(realize) if axis.iter_type == axis.DataPar]
    fresh = {axis.var: tirx.Var("row", compat.dtype_of(axis.var)) for axis, _ in kept}
    store = realize.block.body
    copy = tirx.BufferStore(store.buffer, register[tuple(store.indices)], store.indices)
    copy = compat.map_nodes(copy, (tirx.Var,), lambda var: fresh.get(var, var))
    axes = [tirx.IterVar(axis.dom, fresh[axis.var], axis.DataPar) for axis, _ in kept]
    reads, writes = ([element_region(b, copy.indices)] for b in (register, store.buffer))
    block = compat.SBlock(axes, reads, writes, "guarded_store", copy)
    thread = tirx.Var("thread", compat.dtype_of(loop.loop_var))
    guard = tirx.And(realize.predicate, tirx.EQ(thread, loop.min))
    body = compat.SBlockRealize([value for _, value in kept], guard, block)
    return tirx.For(thread, loop.min, loop.extent, loop.kind, body, loop.thread_binding)
