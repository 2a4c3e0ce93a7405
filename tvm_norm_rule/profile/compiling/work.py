"""Counts a kernel's launches, and the arithmetic that no schedule can avoid."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from ... import compat
from ..cards import FLOAT16_INTO_FLOAT32
from ..records import Argument, LaunchGrid
from .traffic import bound_sizes


class Launch(NamedTuple):
    kernel: str  # its name in the CUDA source, if the function is called `main`
    grid: LaunchGrid | None  # None if its size is not known


def launches_in(func: tirx.PrimFunc, arguments: list[Argument]) -> list[Launch]:
    """Return the launches that a scheduled function makes for these arguments."""
    analyzer = bound_sizes(func, arguments)[0]
    # TVM numbers the kernels in the order in which they stand, whether they run or not.
    names = (f"main_kernel_{at}" if at else "main_kernel" for at in itertools.count())

    def number(expr: compat.Expr) -> int | None:
        value = analyzer.simplify(expr)
        return int(value) if isinstance(value, tirx.IntImm) else None

    def visit(stmt: tirx.Stmt | None) -> list[Launch]:
        if isinstance(stmt, tirx.SeqStmt):
            return [launch for each in stmt.seq for launch in visit(each)]
        if isinstance(stmt, compat.SBlockRealize):
            return visit(stmt.block.body)
        if isinstance(stmt, tirx.IfThenElse):
            then, otherwise = visit(stmt.then_case), visit(stmt.else_case)
            return otherwise if number(stmt.condition) == 0 else then
        if stmt is not None and _bound_axis(stmt):
            return [Launch(next(names), _grid_of(stmt, number))]
        if isinstance(stmt, tirx.Bind) and (value := number(stmt.value)) is not None:
            analyzer.bind(stmt.var, tirx.const(value, compat.dtype_of(stmt.var)), True)
        if isinstance(stmt, tirx.For):  # on the host, as over the levels of a cumsum
            turns = number(stmt.extent)
            return visit(stmt.body) * (1 if turns is None else turns)
        return visit(stmt.body) if stmt is not None and hasattr(stmt, "body") else []

    return visit(func.body)


def _bound_axis(stmt: tirx.Stmt) -> tuple[str, compat.Expr] | None:
    """Return the name and extent of the axis of blocks or threads that it opens, if any."""
    if isinstance(stmt, tirx.For) and stmt.thread_binding is not None:
        return str(stmt.thread_binding.thread_tag), stmt.extent
    if getattr(stmt, "attr_key", None) == "thread_extent":
        return str(stmt.node.thread_tag), stmt.value
    return None


def _grid_of(kernel: tirx.Stmt, number: Callable[[compat.Expr], int | None]) -> LaunchGrid | None:
    axes = filter(None, map(_bound_axis, compat.nodes_in(kernel, (tirx.For, tirx.AttrStmt))))
    extents: dict[str, int] = {}
    for name, extent in axes:
        if (size := number(extent)) is None:
            return None
        extents[name] = max(extents.get(name, 1), size)
    blocks, threads = (
        math.prod(size for name, size in extents.items() if name.startswith(kind))
        for kind in ("blockIdx", "threadIdx")
    )
    return LaunchGrid(blocks, threads)


def operations(func: tirx.PrimFunc, arguments: list[Argument]) -> dict[str, int]:
    """Count the operations in its reductions, by type. A multiply-add counts as two."""
    if compat.is_scheduled(func):  # its blocks no longer show their domains
        return {}
    analyzer = bound_sizes(func, arguments)[0]
    counts = Counter[str]()
    for block in (b for b in compat.nodes_in(func.body, compat.SBlock) if b.init is not None):
        extents = [analyzer.simplify(axis.dom.extent) for axis in block.iter_vars]
        if not all(isinstance(extent, tirx.IntImm) for extent in extents):
            continue
        for update in compat.nodes_in(block.body, tirx.BufferStore):
            term = getattr(update.value, "b", update.value)
            is_product = isinstance(term, tirx.Mul)
            operand = term.a if is_product else term
            # Tensor cores take narrow operands and add in a wider type.
            operand = operand.value if is_product and isinstance(operand, tirx.Cast) else operand
            dtype = compat.dtype_of(operand)
            if is_product and dtype == "float16" and compat.dtype_of(term) == "float32":
                dtype = FLOAT16_INTO_FLOAT32
            counts[dtype] += math.prod(map(int, extents)) * (1 + is_product)
    return dict(counts)
