"""Counts the bytes of its arguments that a kernel touches."""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from .. import compat
from ..compat import Buffer, Expr
from .records import Argument


@dataclass(frozen=True)
class Traffic:
    bytes: int
    has_look_up: bool  # an address or a loop depends on data


def variables_in(expr: Expr) -> list[tirx.Var]:
    return list(dict.fromkeys(compat.nodes_in(tirx.Evaluate(expr), tirx.Var)))


def traffic(func: tirx.PrimFunc, arguments: list[Argument]) -> Traffic:
    """Each element counts once, however often it is read. Intermediates do not count."""
    func = _inlined(func)
    analyzer, shapes = compat.Analyzer(), {}
    sizes: dict[tirx.Var, float | None] = {}
    for param, buffer, argument in zip(func.params, compat.buffer_params(func), arguments):
        if buffer is not None:
            shapes[buffer] = argument.shape
            sizes.update(
                (s, size)
                for s, size in zip(buffer.shape, argument.shape)
                if isinstance(s, tirx.Var)
            )
        elif "int" in argument.dtype:
            sizes[param] = argument.value
    for var, size in sizes.items():
        analyzer.bind(var, tirx.const(size, compat.dtype_of(var)))

    accesses: dict[Buffer, list[tuple[int, list[range]]]] = defaultdict(list)
    for block in (block for block in compat.nodes_in(func.body, compat.SBlock) if block.iter_vars):
        steps = {}
        for axis in block.iter_vars:
            steps[axis.var] = analyzer.const_int_bound(axis.dom.extent).max_value
            analyzer.bind(axis.var, axis.dom, True)
        for buffer, indices in _accesses(block.body):
            if buffer in shapes:
                accesses[buffer].append(_reach(indices, shapes[buffer], steps, sizes, analyzer))
    bits = sum(
        _elements(accesses[b], shape) * tvm.DataType(b.dtype).bits for b, shape in shapes.items()
    )
    deciders = [i for _, indices in _accesses(func.body) for i in indices]
    deciders += [loop.extent for loop in compat.nodes_in(func.body, tirx.For)]
    deciders += [
        bind.value
        for bind in compat.nodes_in(func.body, tirx.Bind)
        if "int" in compat.dtype_of(bind.var)
    ]
    return Traffic(
        math.ceil(bits / 8), any(compat.nodes_in(tirx.Evaluate(e), compat.Load) for e in deciders)
    )


def _inlined(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """As a schedule leaves it: work in front of a slice is done only for what is used."""
    if func.attrs.get("tirx.is_scheduled") or not isinstance(func.body, compat.SBlockRealize):
        return func
    schedule = compat.Schedule(func, error_render_level="none")
    for block in schedule.get_child_blocks(schedule.get_sblock(func.body.block.name_hint)):
        with contextlib.suppress(s_tir.ScheduleError):  # outputs and reductions stay
            schedule.compute_inline(block)
    return schedule.mod["main"]


def _accesses(stmt: tirx.Stmt) -> list[tuple[Buffer, list[Expr]]]:
    return [
        (
            node.buffer if isinstance(node, tirx.BufferStore) else compat.loaded_buffer(node),
            node.indices,
        )
        for node in compat.nodes_in(stmt, (compat.Load, tirx.BufferStore))
    ]


def _reach(
    indices: list[Expr], shape: list[int], steps: dict[tirx.Var, int], fixed: dict, analyzer: Any
) -> tuple[int, list[range]]:
    """How many elements one access can touch, and the box that they lie in."""
    box = []
    groups: list[tuple[set[tirx.Var], int]] = []  # dimensions that move together, and their area
    for index, size in zip(indices, shape):
        bound = analyzer.const_int_bound(index)
        box.append(range(max(bound.min_value, 0), min(bound.max_value + 1, size)))
        moving = {v for v in variables_in(index) if v not in fixed and not compat.is_buffer(v)}
        linked = [group for group in groups if group[0] & moving]
        groups = [group for group in groups if not group[0] & moving]
        area = math.prod((group[1] for group in linked), start=len(box[-1]))
        groups.append((moving.union(*(group[0] for group in linked)), area))
    return math.prod(
        min(area, math.prod(steps.get(v, area) for v in moving)) for moving, area in groups
    ), box


def _elements(accesses: list[tuple[int, list[range]]], shape: list[int]) -> int:
    if not accesses:  # reached through a pointer
        return math.prod(shape)
    sides = zip(*(box for _, box in accesses))
    around = math.prod(max(r.stop for r in side) - min(r.start for r in side) for side in sides)
    return min(sum(count for count, _ in accesses), around)
