"""Combines the partial results of a row's threads, or of a group's."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer, Expr, Op, dtype_of
from ..ir.graph import Reducer
from ..schedule.device import Device
from ..schedule.layout import Holding, Layout, round_down
from . import intrinsics
from .tile import Tile
from .tir import Stmts, assign, barrier, when

FULL_WARP_MASK = 0xFFFFFFFF


@dataclass(frozen=True)
class Total:
    registers: Buffer  # one for each of the thread's rows, or for each of its groups
    reducer: Reducer

    @property
    def count(self) -> int:
        return int(self.registers.shape[0])


def combined(reducer: Reducer, total: Expr, term: Expr, device: Device) -> Expr:
    if reducer.op is Op.ADD:
        return total + term
    # CUDA's own maximum would drop a NaN.
    if device.has_maximum_with_nan and dtype_of(total) == "float32":
        return intrinsics.extreme_with_nan("max" if reducer.op is Op.MAX else "min", total, term)
    wins = term > total if reducer.op is Op.MAX else term < total
    return tirx.Select(tirx.Or(wins, tirx.isnan(term)), term, total)


def reduce_groups(totals: list[Total], layout: Layout, device: Device) -> Stmts:
    """Reduce each group, which lies in the same slot of neighbouring threads."""
    stmts: Stmts = []
    for total in totals:
        threads = (total.reducer.group or 0) // layout.vector
        stmts += _butterfly([total], _distances(1, threads)[::-1], device)
    return stmts


def reduce_rows(totals: list[Total], tile: Tile, thread: Expr) -> Stmts:
    """Leave the same, whole result in every thread of the row.

    A strided reduction adds its partial sums as a balanced tree, neighbours first. That order is
    the same however they lie over accumulators, column groups, lanes and warps.
    """
    layout = tile.layout
    if layout.column_groups.count > 1 or layout.accumulators > 1:
        return [stmt for total in totals for stmt in _through_shared_memory(total, tile, thread)]
    return _by_shuffles(totals, tile, thread)


def _by_shuffles(totals: list[Total], tile: Tile, thread: Expr) -> Stmts:
    """Reduce within each warp, and then between the warps, for at most one barrier."""
    layout = tile.layout
    device = tile.device
    # In a strided reduction, the threads of one row are `side` apart.
    side = layout.side_by_side if layout.is_strided else 1
    span = layout.threads_per_row * side
    distances = _distances(side, min(span, device.warp))
    stmts = _butterfly(totals, distances if layout.is_strided else distances[::-1], device)
    warps = span // device.warp
    if warps < 2 or not totals:
        return stmts

    # nvcc turns three reads into one of four. The spare slot is written, or TVM would trim it.
    spare = warps % 4 == 3 and not layout.is_strided
    # TVM asks the driver for more than 48 KB only if the dynamic memory alone is that much. So a
    # staged row just below that would not launch beside static slots.
    scope = "shared.dyn" if layout.holding is Holding.SHARED else "shared"
    writes = []
    reads = []
    for total in totals:
        held = total.registers
        step = side * total.count
        slots = tile.buffers.allocate("warp_totals", held.dtype, warps * step + spare, scope)
        for row in range(total.count):
            own = thread % side * total.count + row
            writes.append(tirx.BufferStore(slots, held[row], [thread // device.warp * step + own]))
            partials = [slots[warp * step + own] for warp in range(warps)]
            reads.append(tirx.BufferStore(held, _pairwise(total.reducer, partials, device), [row]))
        if spare:
            writes += when(thread == 0, [tirx.BufferStore(slots, held[0], [warps])])
    return [*stmts, *when(thread % device.warp < side, writes), barrier(), *reads]


def _through_shared_memory(total: Total, tile: Tile, thread: Expr) -> Stmts:
    """Put all partial results into shared memory, and have a few threads reduce each row's."""
    layout = tile.layout
    held = total.registers
    rows = layout.rows_per_thread
    of_a_group = layout.threads_per_row * layout.accumulators
    pitch = of_a_group + 1  # spreads neighbouring groups over the banks
    # All of a kernel's totals use the same memory in turn, so it has the widest of their types.
    widest = max((each.dtype for each in tile.part.reductions), key=get_bytes)
    dtype = widest if get_bytes(widest) > get_bytes(held.dtype) else held.dtype
    partials = tile.buffers.scratch("of_threads", dtype, layout.column_groups_per_block * pitch)
    results = tile.buffers.scratch("of_rows", held.dtype, layout.rows_per_block)

    writes = []
    reads = []
    for row in range(rows):
        group = tile.column_group_in_block(row)
        for accumulator in range(layout.accumulators):
            at = group * pitch + accumulator * layout.threads_per_row + tile.thread_in_row
            own = held[accumulator * rows + row].astype(dtype)
            writes.append(tirx.BufferStore(partials, own, [at]))
        row_in_block, _ = layout.column_groups.located(group)
        reads.append(tirx.BufferStore(held, results[row_in_block], [row]))

    has_work = thread < layout.threads if layout.threads % tile.device.warp else None
    reduces = _reduce_each_row(total.reducer, partials, pitch, results, tile, thread)
    return [*when(has_work, writes), barrier(), *reduces, barrier(), *reads]


def _reduce_each_row(
    reducer: Reducer, partials: Buffer, pitch: int, results: Buffer, tile: Tile, thread: Expr
) -> Stmts:
    """Give each of the block's rows some neighbouring lanes, which reduce its partial results."""
    layout = tile.layout
    device = tile.device
    rows = layout.rows_per_block
    of_a_group = pitch - 1
    lanes = math.gcd(round_down(max(layout.threads // rows, 1)), of_a_group, device.warp)
    share = of_a_group // lanes
    lane = thread % lanes
    own = Total(tile.buffers.allocate("of_lane", results.dtype, 1), reducer)

    stmts: Stmts = []
    rows_at_a_time = layout.threads // lanes
    for first in range(0, rows, rows_at_a_time):
        row = first + thread // lanes
        has_row = row < min(first + rows_at_a_time, rows)
        terms = [
            partials[layout.column_groups.numbered(row, member) * pitch + lane * share + step]
            for step in range(share)
            for member in range(layout.column_groups.count)
        ]
        terms = [term.astype(results.dtype) for term in terms]
        stmts.append(assign(own.registers, tirx.const(reducer.identity, str(results.dtype))))
        stmts += when(has_row, [assign(own.registers, _pairwise(reducer, terms, device))])
        stmts += _butterfly([own], _distances(1, lanes), device)
        store = tirx.BufferStore(results, own.registers[0], [row])
        stmts += when(tirx.all(has_row, lane == 0), [store])
    return stmts


def _distances(first: int, span: int) -> list[int]:
    """Return those that join the threads a multiple of `first` apart, in each `span` of them."""
    return [distance for distance in (1, 2, 4, 8, 16) if first <= distance < span]


def _butterfly(totals: list[Total], distances: list[int], device: Device) -> Stmts:
    """Combine each thread's totals with those of the thread at each distance in turn."""
    mask = tirx.const(FULL_WARP_MASK, "uint32")
    stmts: Stmts = []
    for distance in distances:
        for total, at in ((each, at) for each in totals for at in range(each.count)):
            own = total.registers[at]
            other = tirx.op.tvm_warp_shuffle_xor(mask, own, distance, device.warp, device.warp)
            if total.reducer.op is not Op.ADD:  # it is used more than once, and must be done once
                name = tirx.Var("other", total.registers.dtype)
                stmts.append(tirx.Bind(name, other))
                other = name
            result = combined(total.reducer, own, other, device)
            stmts.append(tirx.BufferStore(total.registers, result, [at]))
    return stmts


def _pairwise(reducer: Reducer, terms: list[Expr], device: Device) -> Expr:
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    halves = (_pairwise(reducer, half, device) for half in (terms[:middle], terms[middle:]))
    return combined(reducer, next(halves), next(halves), device)
