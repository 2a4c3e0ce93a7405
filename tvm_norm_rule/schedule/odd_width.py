"""Contiguous rows of an odd width, which start between vectors and are staged in shared memory.

A block's rows are one run in memory. That run moves in whole vectors, and the threads pick their
single elements from shared memory. Weights go the same way, or each batch of their single elements
would be a round trip of its own.
"""

from dataclasses import replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.guards import ALWAYS, load_guards
from ..ir.norm import Part
from .accesses import ACCESS_BYTES, MAX_VECTOR, large_accesses
from .device import Device
from .layout import Holding, Layout
from .registers import hold_row

# A warp's run of wider accesses uses four fifths of its sectors, wherever it starts.
_WIDEST_STAGED_BYTES = 2
# Static shared memory ends at 48 KB, and the reductions need a little.
_MOST_STAGED_BYTES = 40 << 10


def odd_width_layout(
    part: Part, threads: Layout, capacity: int | None, device: Device, wanted: Holding | None
) -> Layout | None:
    """Return the layout with its rows staged, if they need that and then fit in registers."""
    if not capacity or not staged_accesses(part, threads, capacity, device):
        return None
    # Early weights would take a register each.
    layout = hold_row(part, threads, capacity, device, wanted or Holding.LATE)
    return replace(layout, stages_odd_rows=True) if layout.holding.keeps_values else None


def staged_accesses(part: Part, layout: Layout, capacity: int, device: Device) -> list[Access]:
    """Return the loads and stores to stage, for rows that are at most `capacity` wide."""
    if part.column is None or part.slice:
        return []
    guards = load_guards(part)
    guarded = [load.access for load in part.loads if guards[load] != ALWAYS]
    guarded += [output.access for output in part.outputs if output.guard]

    def can_be_staged(access: Access) -> bool:
        is_narrow = get_bytes(access.buffer.dtype) * layout.vector <= _WIDEST_STAGED_BYTES
        is_possible = _is_one_run(access, part, layout) and _has_vectors(access, device)
        return is_narrow and is_possible and access not in guarded

    candidates = list(filter(can_be_staged, large_accesses(part)))
    # Weights that are loaded early already share the row's round trip.
    if candidates and layout.holding is not Holding.EARLY:
        loaded = dict.fromkeys(load.access for load in part.loads if load.per_column)
        candidates += [each for each in loaded if is_weight(each, part) and can_be_staged(each)]

    found = []
    room = _MOST_STAGED_BYTES
    for access in candidates:
        size = get_bytes(access.buffer.dtype) * staged_size(access, part, layout, capacity)
        if size <= room:
            found.append(access)
            room -= size
    return found


def is_weight(access: Access, part: Part) -> bool:
    """Return whether all rows read the same elements of it, so that a block needs them once."""
    return access not in large_accesses(part) and access.offset.axes.isdisjoint(part.rows)


def staged_size(access: Access, part: Part, layout: Layout, capacity: int) -> int:
    """Return the elements of shared memory for a block's run, with room to start anywhere."""
    rows = 1 if is_weight(access, part) else layout.rows_per_block
    slots = -(-capacity // layout.columns_per_slot)
    return rows * slots * layout.columns_per_slot + MAX_VECTOR


def _is_one_run(access: Access, part: Part, layout: Layout) -> bool:
    """Return whether the elements of a block's rows follow one another in memory."""
    assert part.column
    row_start = access.offset - part.column.index
    if part.column in row_start.axes or row_start.lookups:
        return False
    if layout.rows_per_block == 1 or is_weight(access, part):
        return True
    return (row_start - part.row_number * part.width).is_fixed


def _has_vectors(access: Access, device: Device) -> bool:
    """Return whether TVM can copy `MAX_VECTOR` of its elements at once."""
    dtype = str(access.buffer.dtype)
    is_wide_enough = get_bytes(dtype) * MAX_VECTOR <= ACCESS_BYTES
    return is_wide_enough and dtype != "bool" and dtype not in device.emulated_types
