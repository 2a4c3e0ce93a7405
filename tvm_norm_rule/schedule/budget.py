"""Chooses what a thread holds in registers, against how many rows fit on a multiprocessor."""

import math
from dataclasses import replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.norm import Part, Value
from ..ir.phases import Phase, split_into_phases
from .device import Device
from .plan import VECTORS_PER_THREAD, Choice, Plan
from .staging import staged
from .tiling import full_vector

REGISTERS_PER_SM = 65536
REGISTERS_PER_THREAD = 255
# What the row leaves for addresses, statistics and the temporaries of an activation.
# With 64 spare, ptxas spilled on some architectures.
SPARE_REGISTERS = 80
# What ptxas mostly takes, and what it can be held to for plain arithmetic on an even share.
USUAL_SPARE_REGISTERS, FEWEST_SPARE_REGISTERS = 24, 16
FEWEST_REGISTERS = 48
MOST_RESIDENT_BLOCKS = 16  # that every architecture holds
# Loading weights with the row saves a round trip to memory, which is most of a short row's time.
# From the first width on, enough rows must still fit. From the second, that must be certain.
ALWAYS_PRELOAD_WIDTH, PRELOAD_WIDTH = 4096, 8192
# Of rows, on one multiprocessor. An H100 needs about 30 KB on their way to reach its bandwidth.
LEAST_BYTES_IN_FLIGHT, WANTED_BYTES_IN_FLIGHT = 36 << 10, 40 << 10
# A row in registers is unrolled, also where it needs few of them, and compile time grows with that.
MAX_UNROLLED_VECTORS, MAX_UNROLLED_ELEMENTS = 64, 128
_PLAIN_OPS = ("load", "Cast", "Add", "Sub", "Mul", "Div")


def early_loads(phases: list[Phase], preloads: bool) -> list[Value]:
    """What a thread that keeps its row loads before it computes anything."""
    steps = [step for phase in (phases if preloads else phases[:1]) for step in phase]
    return [load for step in steps for load in step.loads]


def resident_blocks(threads: int, registers: int) -> int:
    """How many blocks the registers allow. A warp takes eights of them, from one of four files."""
    warps = REGISTERS_PER_SM // 4 // (32 * 8 * math.ceil(registers / 8)) * 4
    return warps // math.ceil(threads / 32)


def fit_registers(
    part: Part, plan: Plan, capacity: int | None, device: Device, choice: Choice
) -> Plan:
    """Keeps as much in registers as fits, of a row that is at most `capacity` wide."""
    streamed = replace(plan, vectors_per_thread=_streamed_vectors(plan))
    if choice.stages_row and (in_shared := staged(part, streamed, device)):
        return in_shared
    if capacity is None:
        return streamed
    vectors = math.ceil(capacity / (plan.vector * plan.threads_per_row))
    elements = vectors * plan.vector * plan.rows_per_thread
    if vectors > MAX_UNROLLED_VECTORS or elements > MAX_UNROLLED_ELEMENTS:
        return streamed
    budget = min(REGISTERS_PER_SM // plan.threads, REGISTERS_PER_THREAD) - SPARE_REGISTERS
    late = replace(plan, vectors_per_thread=vectors, keeps_row=True)
    early = replace(late, preloads=True)
    if choice.preloads is not False and _row_registers(part, early) <= budget:
        blocks = _blocks_when_early(part, early, capacity, device)
        if blocks or choice.preloads:
            return replace(early, resident_blocks=blocks or 1)
    if _row_registers(part, late) > budget:
        return streamed
    return replace(late, saves_registers=not any(map(_has_temporaries, part.values)))


def _blocks_when_early(part: Part, early: Plan, capacity: int, device: Device) -> int | None:
    """The resident blocks to demand of the compiler. None if early weights leave too few rows."""
    row_bytes = max(_bytes_of_a_block(part, early, capacity), 1)
    is_plain = _is_plain(part, early, device)
    is_even = capacity == early.threads_per_row * early.vectors_per_thread * early.vector
    is_lean = is_plain and is_even and early.threads <= 256
    spare = FEWEST_SPARE_REGISTERS if is_lean else USUAL_SPARE_REGISTERS
    registers = max(_row_registers(part, early) + spare, FEWEST_REGISTERS)
    fit = resident_blocks(early.threads, registers)
    # A lone block would leave memory idle while it sums.
    wanted = max(math.ceil(WANTED_BYTES_IN_FLIGHT / row_bytes), 2)
    is_enough = capacity <= PRELOAD_WIDTH and fit * row_bytes >= LEAST_BYTES_IN_FLIGHT
    if not (capacity <= ALWAYS_PRELOAD_WIDTH or is_enough or (is_plain and fit >= wanted)):
        return None
    # Left alone, ptxas converts the weights early too, and fewer rows fit.
    most = min(device.resident_threads // early.threads, MOST_RESIDENT_BLOCKS)
    return max(min(fit, wanted, most), 1) if is_plain else 1


def _streamed_vectors(plan: Plan) -> int:
    return max(1, min(VECTORS_PER_THREAD, 32 // (plan.vector * plan.rows_per_thread)))


def _has_temporaries(value: Value) -> bool:
    is_division = value.op == "Div" and value.args[1].per_column
    return value.per_column and (value.op == "call" or is_division)


def _is_plain(part: Part, plan: Plan, device: Device) -> bool:
    """Whether its need for registers is known well enough to set the compiler a limit."""
    values = [value for value in part.values if value.per_column]
    return (
        plan.width is not None
        and not plan.across_rows
        and plan.vector == full_vector(part)
        and not any(map(_has_temporaries, values))
        and len(part.column_accesses) <= 4
        and all(a.kind in ("axis", "size") for x in part.column_accesses for a in x.offset.atoms)
        and all(v.op in _PLAIN_OPS and v.dtype not in device.emulated_types for v in values)
    )


def _bytes_of_a_block(part: Part, plan: Plan, capacity: int) -> int:
    """What its first sums read."""
    loads = early_loads(split_into_phases(part, keep_row=True), preloads=False)
    return sum(get_bytes(load.dtype) for load in loads) * capacity * plan.rows_per_block


def _row_registers(part: Part, plan: Plan) -> int:
    """The most registers that a thread's share of the row holds at one time."""
    phases = split_into_phases(part, keep_row=True)
    steps = [step for phase in phases for step in phase]
    held, most = set(early_loads(phases, plan.preloads)), 0
    for done, step in enumerate(steps):
        # Without preloads nothing waits in the first step: the compiler uses each as it comes.
        if done or plan.preloads:
            needed = {operand for later in steps[done:] for operand in later.operands}
            most = max(most, sum(_bytes_a_vector(value, part, plan) for value in held & needed))
        held.update(step.loads, step.kept)
    return math.ceil(most * plan.vectors_per_thread / 4)


def _bytes_a_vector(value: Value, part: Part, plan: Plan) -> int:
    """A register is 4 bytes, and only loaded vectors share one."""
    rows = plan.rows_per_thread if part.rows and part.rows[-1] in value.axes else 1
    size = get_bytes(value.dtype)
    if value.op != "load":
        return max(size, 4) * plan.vector * rows
    point = part.tiled(plan.rows_per_thread, plan.vector)
    varies = {atom.source for atom in value.detail.offset.substituted(point).axes}
    return max(size * (plan.vector if "element" in varies else 1) * rows, 4)
