"""Emits the unscheduled kernels that write a value to a place, and tells such a kernel by its form.

They build with TVM's own rules, and are opaque to its fusion, which takes each element of an output
to be written once. FuseNorms can make one a part of a norm's kernel.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import relax, s_tir, tirx

from .. import compat
from ..codegen import build_hooks
from ..codegen.tir import element_region, sequence
from ..compat import Buffer, Expr
from .place import Operand, Place, Point


@dataclass(frozen=True)
class Write:
    """`tensor[place] = value`, where the value is broadcast and converted."""

    tensor: relax.Expr
    place: Place
    value: relax.Expr
    name: str  # of the tensor, for the error if a place lies beyond it
    accumulates: bool = False  # it is `+=`, once for each time that an element is looked up


def emit_in_place(builder: relax.BlockBuilder, write: Write) -> relax.Var:
    """Emit a write into the tensor itself. `keep_writes` must then run on the function."""
    tensor = Operand.of(write.tensor, "tensor")
    value = Operand.of(write.value, "value")
    operands = [tensor, value, *write.place.lookups]
    func, sizes = _function(operands, [_write_nest(write, tensor.buffer, value)])
    return builder.emit(
        compat.call_tir(
            builder.add_func(s_tir.renew_defs(func), "write"),
            [each.tensor for each in operands],
            [compat.type_of(write.tensor)],
            sizes,
            in_place=[0],
        )
    )


def emit_on_copy(builder: relax.BlockBuilder, write: Write) -> relax.Var:
    """Emit a new tensor that has the write, and leave the old one as it is."""
    tensor = Operand.of(write.tensor, "tensor")
    value = Operand.of(write.value, "value")
    result = Operand.of(write.tensor, "result").buffer
    operands = [tensor, value, *write.place.lookups]
    # In one function, or TVM could make the copy a constant or a view, and then write to that.
    nests = [_copy_nest(tensor, result), _write_nest(write, result, value)]
    return builder.emit(_call(builder, "copy_and_write", operands, nests, result))


def copy_of(builder: relax.BlockBuilder, tensor: relax.Expr) -> relax.Call:
    """Return a call that copies the tensor. It stays a copy if its result leaves its block."""
    source = Operand.of(tensor, "tensor")
    result = Operand.of(tensor, "result").buffer
    return builder.normalize(_call(builder, "copy", [source], [_copy_nest(source, result)], result))


def is_assignment(func: tirx.PrimFunc) -> bool:
    """Return whether it is unscheduled, and only stores one element at each step of its loops."""
    if compat.is_scheduled(func) or len(compat.nodes_in(func.body, tirx.BufferStore)) != 1:
        return False
    blocks = [block for block in compat.nodes_in(func.body, compat.SBlock) if block.iter_vars]
    return len(blocks) == 1 and not compat.nodes_in(blocks[0].body, tirx.For)


def assigned_shape(func: tirx.PrimFunc) -> list[Expr]:
    """Return the extents of an assignment's loops."""
    return [loop.extent for loop in compat.nodes_in(func.body, tirx.For)]


def _call(
    builder: relax.BlockBuilder,
    name: str,
    operands: list[Operand],
    nests: list[tirx.Stmt],
    result: Buffer,
) -> relax.Call:
    func, sizes = _function(operands, nests)
    callee = builder.add_func(s_tir.renew_defs(compat.with_outputs(func, [result])), name)
    kind = compat.TensorType(list(result.shape), str(result.dtype))
    return compat.call_tir(callee, [each.tensor for each in operands], [kind], sizes)


def _function(operands: list[Operand], nests: list[tirx.Stmt]) -> tuple[tirx.PrimFunc, list[Expr]]:
    """Return the function, and the sizes that it needs beyond the extents of its tensors.

    Its symbolic sizes are still those of its caller.
    """
    build_hooks.install()  # CUDA's code generator cannot write an assertion
    body = compat.SBlockRealize([], True, compat.SBlock([], [], [], "root", sequence(nests)))
    buffers = [each.buffer for each in operands]
    extents = [extent for buffer in buffers for extent in buffer.shape]
    used = compat.nodes_in(sequence([*map(tirx.Evaluate, extents), body]), tirx.Var)
    known = {extent for extent in extents if isinstance(extent, tirx.Var)}
    known |= {loop.loop_var for loop in compat.nodes_in(body, tirx.For)}
    known |= {axis.var for b in compat.nodes_in(body, compat.SBlock) for axis in b.iter_vars}
    sizes = [var for var in dict.fromkeys(used) if compat.is_number(var) and var not in known]
    return tirx.PrimFunc([*buffers, *sizes], body).with_attr(compat.KERNEL_ATTRIBUTES), sizes


def _copy_nest(source: Operand, result: Buffer) -> tirx.Stmt:
    def copy(point: Point) -> tirx.Stmt:
        return tirx.BufferStore(result, source.broadcast_at(point), point)

    return _nest("copy", source.shape, range(0), copy)


def _write_nest(write: Write, tensor: Buffer, value: Operand) -> tirx.Stmt:
    analyzer = compat.Analyzer()
    # Without its numbers, as the layers of a model are to share one kernel.
    message = "a write to `{}` is out of bounds".format(re.sub(r"\d+", "*", write.name))

    def assign(point: Point) -> tirx.Stmt:
        bounds: list[Expr] = []
        indices = write.place.locate(point, bounds)
        element = value.broadcast_at(point).astype(tensor.dtype)
        if write.accumulates:
            element = tensor[tuple(indices)] + element
        checks = [
            compat.assertion(bound, message, "IndexError")
            for bound in bounds
            if not analyzer.can_prove(bound)
        ]
        return sequence([*checks, tirx.BufferStore(tensor, element, indices)])

    # One thread adds all that goes to an element, as TIR has no atomic addition for every type.
    serial = write.place.looked_up_axes if write.accumulates else range(0)
    return _nest("write", write.place.shape, serial, assign)


def _nest(name: str, shape: Point, serial: range, body: Callable[[Point], tirx.Stmt]) -> tirx.Stmt:
    """Return a block that runs at each point of the shape. It loops over `serial` by itself."""
    point = [tirx.Var(f"v{axis}", "int64") for axis in range(len(shape))]
    zero = tirx.const(0, "int64")
    parallel = [(point[at], shape[at]) for at in range(len(shape)) if at not in serial]
    parallel = parallel or [(tirx.Var("v", "int64"), zero + 1)]

    # dlight takes a region for one element, so these are of the block's first step.
    first_step = body([zero if at in serial else index for at, index in enumerate(point)])
    (store,) = compat.nodes_in(first_step, tirx.BufferStore)
    loads = {compat.loaded_buffer(x): x.indices for x in compat.nodes_in(first_step, compat.Load)}
    block = compat.SBlock(
        [tirx.IterVar(tvm.ir.Range(n), index, tirx.IterVar.DataPar) for index, n in parallel],
        [
            element_region(buffer, at)
            for buffer, at in loads.items()
            if not buffer.same_as(store.buffer)
        ],
        [element_region(store.buffer, store.indices)],
        name,
        _in_loops([(point[at], shape[at]) for at in serial], body(point)),
    )
    loops = [(tirx.Var(f"i{at}", "int64"), extent) for at, (_, extent) in enumerate(parallel)]
    return _in_loops(loops, compat.SBlockRealize([loop for loop, _ in loops], True, block))


def _in_loops(loops: list[tuple[tirx.Var, Expr]], stmt: tirx.Stmt) -> tirx.Stmt:
    for index, extent in reversed(loops):
        stmt = tirx.For(index, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, stmt)
    return stmt
