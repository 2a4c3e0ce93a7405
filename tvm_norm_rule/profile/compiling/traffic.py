"""Counts the bytes of its arguments that a kernel touches."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx.analysis import undefined_vars

from ... import compat
from ...analysis.match import match
from ...codegen.indices import IndexWriter
from ...compat import Buffer, Expr
from ...decoder.marks import WINDOW_ATTRIBUTE
from ...ir.index import product
from ...ir.norm import Norm
from ..records import Argument
from ..run.tensors import size_in_bytes


@dataclass(frozen=True)
class Traffic:
    bytes: int
    has_look_up: bool  # an address or a loop depends on data
    # For each argument that is looked up to find an element, the shortest axis that it indexes.
    index_limits: Mapping[int, int] = field(default_factory=dict)


class _Access(NamedTuple):
    buffer: Buffer
    indices: list[Expr]
    is_store: bool


@dataclass(frozen=True)
class _Side:
    """What one access reaches in one dimension."""

    index: Hashable  # the same in every block, whatever that calls its loops
    span: range
    count: int  # of the places in the span, at most


@dataclass(frozen=True)
class _Reach:
    """What one access reaches. A norm's sum and its result have equal ones for the same row."""

    sides: tuple[_Side, ...]
    count: int  # of elements, at most


def bound_sizes(func: tirx.PrimFunc, arguments: list[Argument]) -> tuple[Any, dict[tirx.Var, Any]]:
    """Return an analyzer that knows the function's sizes for these arguments, and those sizes."""
    analyzer = compat.Analyzer()
    sizes = dict[tirx.Var, Any]()
    for param, buffer, argument in zip(func.params, compat.buffer_params(func), arguments):
        if buffer is not None:
            extents = zip(buffer.shape, argument.shape)
            sizes.update((extent, size) for extent, size in extents if isinstance(extent, tirx.Var))
        elif "int" in argument.dtype:
            sizes[param] = argument.value
    for var, size in sizes.items():
        analyzer.bind(var, tirx.const(size, compat.dtype_of(var)))
    return analyzer, sizes


def traffic(
    func: tirx.PrimFunc, arguments: list[Argument], repeated: Container[int] = ()
) -> Traffic:
    """Count the bytes of its arguments that it touches, each once. Intermediates do not count.

    What it updates in place counts once for the loads, and once for the stores. `repeated` has the
    number of each tensor that is the same as an earlier one.
    """
    if WINDOW_ATTRIBUTE in func.attrs:
        return Traffic(_bytes_of_attention(arguments, int(func.attrs[WINDOW_ATTRIBUTE])), True)
    most = _most_elements_of_norm(func, arguments)
    func = inlined(func)
    analyzer, sizes = bound_sizes(func, arguments)
    tensors = zip(compat.buffer_params(func), arguments)
    shapes = {buffer: argument.shape for buffer, argument in tensors if buffer is not None}
    positions = {buffer: at for at, buffer in enumerate(compat.buffer_params(func))}
    # For each tensor, its accesses in one set, or the loads and the stores apart.
    accesses: dict[Buffer, dict[bool, set[_Reach]]] = {buffer: {} for buffer in shapes}
    limits: dict[int, int] = {}
    blocks = compat.nodes_in(func.body, compat.SBlock)
    steps = {}
    for axis in (axis for block in reversed(blocks) for axis in block.iter_vars):
        steps[axis.var] = analyzer.const_int_bound(axis.dom.extent).max_value
        analyzer.bind(axis.var, axis.dom, True)
    for block in (b for b in blocks if b.iter_vars and not compat.nodes_in(b.body, compat.SBlock)):
        for buffer, indices, is_store in (a for a in _accesses(block.body) if a.buffer in shapes):
            is_apart = is_store and arguments[positions[buffer]].role == "updated"
            reach = _reach(indices, shapes[buffer], steps, sizes, analyzer)
            accesses[buffer].setdefault(is_apart, set()).add(reach)
            for index, size in zip(indices, shapes[buffer]):
                for at in (positions[each] for each in _looked_up(index) if each in positions):
                    limits[at] = min(limits.get(at, size), size)
    bits = sum(
        min(_elements(reaches, shape), most.get(positions[b], math.inf))
        * tvm.DataType(b.dtype).bits
        for at, (b, shape) in enumerate(shapes.items())
        for reaches in accesses[b].values() or [set()]
        if at not in repeated
    )
    deciders = [index for access in _accesses(func.body) for index in access.indices]
    deciders += [loop.extent for loop in compat.nodes_in(func.body, tirx.For)]
    deciders += [
        bind.value
        for bind in compat.nodes_in(func.body, tirx.Bind)
        if "int" in compat.dtype_of(bind.var)
    ]
    return Traffic(math.ceil(bits / 8), any(map(_looked_up, deciders)), limits)


def _most_elements_of_norm(func: tirx.PrimFunc, arguments: list[Argument]) -> dict[int, int]:
    """Return a bound for each argument of a norm, which sums only the rows that it stores."""
    norm = None if compat.is_scheduled(func) else match(func)
    if not isinstance(norm, Norm):
        return {}
    analyzer, _ = bound_sizes(func, arguments)
    positions = {buffer: at for at, buffer in enumerate(compat.buffer_params(func))}
    most: Counter[int] = Counter()
    for part in norm.parts:
        for access in {load.access for load in part.loads} | {out.access for out in part.outputs}:
            points = IndexWriter()(product(axis.extent for axis in access.offset.axes), "int64")
            most[positions[access.buffer]] += analyzer.const_int_bound(points).max_value
    return most


def _bytes_of_attention(arguments: list[Argument], window: int) -> int:
    """Count the filled part of the cache, as far as the queries see it, and all else."""
    queries, keys, values, positions, *results = arguments
    tokens = positions.size
    seen = min(int(positions.value or 0) + tokens, window - 1 + tokens)
    read = [replace(each, shape=[each.shape[1], seen, each.shape[3]]) for each in (keys, values)]
    return size_in_bytes([queries, *read, positions, *results])


def _looked_up(expr: Expr) -> list[Buffer]:
    return list(map(compat.loaded_buffer, compat.nodes_in(tirx.Evaluate(expr), compat.Load)))


def inlined(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Inline blocks as a schedule does, which skips the work that a slice would drop."""
    if compat.is_scheduled(func) or not isinstance(func.body, compat.SBlockRealize):
        return func
    schedule = compat.Schedule(func, error_render_level="none")
    for block in schedule.get_child_blocks(schedule.get_sblock(func.body.block.name_hint)):
        with contextlib.suppress(s_tir.ScheduleError):  # outputs and reductions stay
            schedule.compute_inline(block)
    return schedule.mod["main"]


def _accesses(stmt: tirx.Stmt) -> list[_Access]:
    return [
        _Access(node.buffer, node.indices, True)
        if isinstance(node, tirx.BufferStore)
        else _Access(compat.loaded_buffer(node), node.indices, False)
        for node in compat.nodes_in(stmt, (compat.Load, tirx.BufferStore))
    ]


def _reach(
    indices: list[Expr], shape: list[int], steps: dict[tirx.Var, int], fixed: dict, analyzer: Any
) -> _Reach:
    """Return what an access with these indices can touch in a tensor of this shape."""
    bounds = map(analyzer.const_int_bound, indices)
    box = [range(max(b.min_value, 0), min(b.max_value + 1, size)) for b, size in zip(bounds, shape)]
    loops = [set(filter(compat.is_number, undefined_vars(i))) - set(fixed) for i in indices]

    def places(dimensions: list[int]) -> int:
        # Dimensions reach no more than their area, nor than their loops have steps.
        area = math.prod(len(box[at]) for at in dimensions)
        moving = set().union(*(loops[at] for at in dimensions))
        return min(area, math.prod(steps.get(var, area) for var in moving))

    sides = tuple(
        _Side(_key(index, steps), box[at], places([at])) for at, index in enumerate(indices)
    )
    return _Reach(sides, math.prod(map(places, _moving_together(loops))))


def _key(index: Expr, steps: dict[tirx.Var, int]) -> Hashable:
    """Return a key for the index in which a loop is known only by its order and its steps."""
    order: dict[tirx.Var, int] = {}

    def plain(var: tirx.Var) -> Expr:
        if var not in steps:
            return var
        return _plain_loop(order.setdefault(var, len(order)), steps[var], compat.dtype_of(var))

    form = compat.map_nodes(tirx.Evaluate(index), (tirx.Var,), plain)
    # Before TVM 0.27, two tensors of one shape are structurally equal.
    tensors = map(compat.loaded_buffer, compat.nodes_in(form, compat.Load))
    return tvm_ffi.StructuralKey(form), *tensors


@cache
def _plain_loop(order: int, steps: int, dtype: str) -> tirx.Var:
    """Return the one variable for all such loops. Keys compare free variables by identity."""
    return tirx.Var(f"loop_{order}_of_{steps}", dtype)


def _moving_together(loops: list[set[tirx.Var]]) -> list[list[int]]:
    """Return the dimensions in groups, no two of which share a loop."""
    groups: list[list[int]] = []
    for at, own in enumerate(loops):
        linked = [group for group in groups if any(own & loops[other] for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([at, *itertools.chain(*linked)])
    return groups


def _elements(accesses: set[_Reach], shape: list[int]) -> int:
    """Return the lesser of two bounds: the accesses' sum, and the product over the dimensions."""
    if not accesses:  # reached through a pointer
        return math.prod(shape)
    area = 1
    for sides in map(set, zip(*(access.sides for access in accesses))):
        spans = [side.span for side in sides]
        around = max(span.stop for span in spans) - min(span.start for span in spans)
        area *= min(around, sum(side.count for side in sides))
    return min(sum(access.count for access in accesses), area)
