"""Whether a wide row can wait in shared memory, which holds more rows than the registers do."""

from collections import Counter
from dataclasses import replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.guards import ALWAYS, load_guards
from ..ir.norm import Part, Value
from ..ir.phases import split_into_phases
from .device import Device
from .plan import Plan
from .tiling import ACCESS_BYTES

# Below this width the registers hold enough rows.
STAGED_WIDTH = 8192
# Every card that can copy to shared memory grants a block 99 KB or more.
MOST_STAGED_BYTES = 96 << 10


def staged_loads(part: Part) -> list[Value]:
    """Those that would be read again after a sum."""
    phases = split_into_phases(part, keep_row=False)
    reads = Counter(load for phase in phases for step in phase for load in step.loads)
    return [load for load, count in reads.items() if count > 1]


def staged(part: Part, plan: Plan, device: Device) -> Plan | None:
    """`plan`, which reads its row again, with that read from shared memory."""
    width, loads, guards = plan.width or 0, staged_loads(part), load_guards(part)
    fits = 0 < sum(get_bytes(load.dtype) for load in loads) * width <= MOST_STAGED_BYTES
    is_wide = width >= STAGED_WIDTH and plan.rows_per_block == 1 and not plan.across_rows
    can_copy = all(guards[v] == ALWAYS and _is_whole_vectors(v, part, plan, device) for v in loads)
    if device.copies_to_shared and fits and is_wide and can_copy:
        return replace(plan, stages_row=True)
    return None


def _is_whole_vectors(load: Value, part: Part, plan: Plan, device: Device) -> bool:
    assert part.column
    start, size = load.detail.offset - part.column.index, get_bytes(load.dtype)
    runs = (start.alignment * size, plan.vector * size, load.detail.buffer.data_alignment)
    return (
        part.column not in start.axes
        and size > 1  # TVM has no vector of 16 lanes
        and load.dtype not in device.emulated_types
        and all(run % ACCESS_BYTES == 0 for run in runs)
    )
