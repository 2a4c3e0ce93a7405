"""Raises if an input that a function writes overlaps another of its inputs.

In PyTorch the other one would see the write. The imported function takes them to lie apart, and
may read it before the write or after.
"""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.s_tir.dlight.base import get_bytes

from .. import compat
from ..codegen.pointers import as_number
from ..codegen.tir import Stmts, loop, sequence
from ..compat import Buffer, Expr
from .bindings import with_first_call

# Of a Relax function. It has the names of the parameters that are written.
WRITTEN_ATTRIBUTE = "tvm_norm_rule.written_inputs"
# Two fields of a DLTensor, by their numbers in TVMStructFieldKind.
_DATA, _BYTE_OFFSET = 1, 8
# A table has a row for each tensor: the addresses of its first byte and behind its last, and how
# many tensors it overlaps, itself among them.
_START, _END, _OVERLAPS = 0, 1, 2
# TVM puts only less than 1024 bytes on the stack, and would need a device for more.
_SPANS_A_TABLE = 42


@tvm.transform.module_pass(opt_level=0, name="CheckOverlaps")
class CheckOverlaps:
    """Has the host compare the addresses before the first kernel. Run it on impure functions."""

    def transform_module(self, mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        builder = relax.BlockBuilder(mod)
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function) and WRITTEN_ATTRIBUTE in func.attrs:
                builder.update_func(name, _with_check(func, builder))
        return builder.get()


def _with_check(func: relax.Function, builder: relax.BlockBuilder) -> relax.Function:
    written = set(map(str, func.attrs[WRITTEN_ATTRIBUTE]))
    func = func.without_attr(WRITTEN_ATTRIBUTE)
    weights = func.params[int(func.attrs.get(compat.NUM_INPUT, len(func.params))) :]
    left_out = {weight for weight in weights if compat.name_of(weight) not in written}
    tensors = [p for p in func.params if p not in left_out and _bytes_of(p) is not None]
    if len(tensors) < 2:
        return func
    lengths = [tirx.Evaluate(_bytes_of(tensor)) for tensor in tensors]
    sizes = list(dict.fromkeys(var for each in lengths for var in compat.nodes_in(each, tirx.Var)))
    callee = builder.add_func(_checker(tensors, sizes, written), "check_overlaps")
    return with_first_call(func, callee(*tensors, *map(compat.as_argument, sizes)), builder)


def _bytes_of(param: relax.Var) -> Expr | None:
    kind = compat.type_of(param)
    if not isinstance(kind, compat.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    element = tirx.const(int(get_bytes(compat.tensor_dtype(param))), "int64")
    return math.prod(kind.shape.values, start=element)


def _checker(tensors: list[relax.Var], sizes: list[tirx.Var], written: set[str]) -> tirx.PrimFunc:
    """Return the host function. It takes handles, as a buffer would have to be on the host."""
    handles = [tirx.Var(compat.name_of(tensor), "handle") for tensor in tensors]
    own_sizes = {size: tirx.Var(compat.name_of(size), "int64") for size in sizes}
    kinds = tuple({tirx.Var, *map(type, sizes)})  # TVM 0.25 has a class of its own for sizes
    counts = [min(_SPANS_A_TABLE, left) for left in range(len(tensors), 0, -_SPANS_A_TABLE)]
    tables = [tirx.decl_buffer((count, 3), "int64", "spans", layout=None) for count in counts]
    places = [(table, row) for table, count in zip(tables, counts) for row in range(count)]

    stmts = [tirx.AllocBuffer(table) for table in tables]
    for tensor, handle, (table, row) in zip(tensors, handles, places):
        data = as_number(tirx.tvm_struct_get(handle, 0, _DATA, "handle"))
        offset = tirx.tvm_struct_get(handle, 0, _BYTE_OFFSET, "uint64").astype("int64")
        length = compat.map_nodes(tirx.Evaluate(_bytes_of(tensor)), kinds, own_sizes.get)
        stmts.append(tirx.BufferStore(table, data + offset, [row, _START]))
        stmts.append(tirx.BufferStore(table, table[row, _START] + length.value, [row, _END]))
        stmts.append(tirx.BufferStore(table, tirx.const(0, "int64"), [row, _OVERLAPS]))
    stmts += [stmt for table in tables for others in tables for stmt in _counting(table, others)]
    for name, (table, row) in zip(map(compat.name_of, tensors), places):
        if name in written:
            message = f"the model writes `{name}`, which overlaps another input, so pass a copy"
            stmts.append(compat.assertion(table[row, _OVERLAPS] <= 1, message))
    func = compat.scheduled_kernel([*handles, *own_sizes.values()], sequence(stmts))
    return func.with_attr(compat.IS_HOST_FUNCTION, True)


def _counting(table: Buffer, others: Buffer) -> Stmts:
    """Add to each row how many tensors of another table it overlaps."""

    def count(row: Expr, other: Expr) -> Stmts:
        first_end = tirx.min(table[row, _END], others[other, _END])
        last_start = tirx.max(table[row, _START], others[other, _START])
        total = table[row, _OVERLAPS] + (last_start < first_end).astype("int64")
        return [tirx.BufferStore(table, total, [row, _OVERLAPS])]

    def rows_of(buffer: Buffer, body: Callable[[Expr], Stmts]) -> Stmts:
        return loop("row", int(buffer.shape[0]), tirx.ForKind.SERIAL, body)

    return rows_of(table, lambda row: rows_of(others, lambda other: count(row, other)))
