"""Decides whether a wide row can be staged in shared memory, which holds more than registers do."""

from collections import Counter

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Load
from ..ir.guards import ALWAYS, load_guards
from ..ir.norm import Part
from ..ir.phases import loads_of, split_into_phases
from .accesses import ACCESS_BYTES
from .device import Device
from .layout import Layout

# Below this width the registers hold enough rows.
STAGED_WIDTH = 8192
# Every GPU that can copy to shared memory grants a block 99 KB or more.
MOST_STAGED_BYTES = 96 << 10


def staged_loads(part: Part) -> list[Load]:
    """Return the loads that a later phase would make again."""
    reads = Counter(loads_of(split_into_phases(part, keep_row=False)))
    return [load for load, count in reads.items() if count > 1]


def can_stage(part: Part, layout: Layout, device: Device) -> bool:
    width = layout.width or 0
    loads = staged_loads(part)
    guards = load_guards(part)
    return (
        device.copies_to_shared
        and width >= STAGED_WIDTH
        and layout.rows_per_block == 1
        and not layout.is_strided
        and 0 < sum(get_bytes(load.dtype) for load in loads) * width <= MOST_STAGED_BYTES
        and all(guards[load] == ALWAYS for load in loads)
        and all(_is_whole_vectors(load, part, layout, device) for load in loads)
    )


def _is_whole_vectors(load: Load, part: Part, layout: Layout, device: Device) -> bool:
    """Return whether cp.async can copy it, which takes contiguous and aligned 16 bytes."""
    assert part.column
    row_start = load.access.offset - part.column.index
    size = get_bytes(load.dtype)
    runs = (row_start.alignment * size, layout.vector * size, load.access.buffer.data_alignment)
    return (
        part.column not in row_start.axes
        and size > 1  # TVM has no vector of 16 lanes
        and load.dtype not in device.emulated_types
        and all(run % ACCESS_BYTES == 0 for run in runs)
    )
