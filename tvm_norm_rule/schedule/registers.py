"""Chooses what a thread holds in registers, against how many rows fit on an SM."""

import math
from dataclasses import replace

from tvm.s_tir.dlight.base import get_bytes

from ..compat import Op
from ..ir.graph import Access, Call, Load, Value, is_operation
from ..ir.index import Axis, Size
from ..ir.norm import COLUMN_IN_VECTOR, Part
from ..ir.phases import Phase, loads_of, split_into_phases
from .accesses import at_own_column, full_vector
from .device import Device
from .layout import VECTORS_PER_THREAD, Holding, Layout
from .staging import can_stage

# An SM's registers are in four files. A warp takes eights of them, all from one file.
REGISTERS_PER_SM = 65536
REGISTER_FILES = 4
REGISTER_GRANULE = 8
REGISTERS_PER_THREAD = 255
REGISTER_BYTES = 4
WARP_THREADS = 32
MOST_RESIDENT_BLOCKS = 16  # that every architecture holds

# What the row leaves for addresses, statistics and the temporaries of an activation.
# With 64 spare, ptxas spilled on some architectures.
SPARE_REGISTERS = 80
# A packed row is known to take no more than was loaded, so plain arithmetic needs less margin.
PACKED_SPARE_REGISTERS = 64
# Of those, what the weights of all vectors may take.
_MOST_REGISTERS_OF_LATE_WEIGHTS = 24
# What a quantiser can be held to, as it finishes one group before it needs the next.
QUANTISER_SPARE_REGISTERS = 48
# What ptxas mostly takes beside the row.
USUAL_SPARE_REGISTERS = 24
# What it can be held to, for plain arithmetic on an even share of a row in a small block.
FEWEST_SPARE_REGISTERS = 16
SMALL_BLOCK_THREADS = 256
# Under a lower limit than this it spills, however short the row.
FEWEST_REGISTERS = 48
# Plain arithmetic has a row, a weight, a bias or residual, and a result. More need more addresses.
MOST_PLAIN_ACCESSES = 4
_PLAIN_OPS = (Op.CAST, Op.ADD, Op.SUB, Op.MUL, Op.DIV)

# Loading weights with the row saves a round trip to memory, which is most of a short row's time.
ALWAYS_EARLY_WIDTH = 4096
# Up to here the least bytes in flight must be likely. Beyond, the wanted ones must be certain.
LIKELY_EARLY_WIDTH = 8192
# Of rows, on one SM. An H100 needs about 30 KB on their way to reach its bandwidth.
LEAST_BYTES_IN_FLIGHT = 36 << 10
LEAST_BYTES_OF_PLAIN_ROWS = 32 << 10  # less margin, as their registers are known
WANTED_BYTES_IN_FLIGHT = 40 << 10

# A row in registers is unrolled, also where it needs few of them, and compile time grows with that.
MAX_UNROLLED_VECTORS = 64
MAX_UNROLLED_ELEMENTS = 128
# A thread that reads its row again holds this many at a time, as much as four full vectors.
REREAD_ELEMENTS = 32


def early_loads(phases: list[Phase], holding: Holding) -> list[Load]:
    """Return what a thread loads into registers before it computes anything."""
    if not holding.in_registers:
        return []
    return loads_of(phases if holding is Holding.EARLY else phases[:1])


def loaded_together(late: list[Load], part: Part, layout: Layout) -> list[Load]:
    """Return the late weights of a packed row that a thread loads for all its vectors at once.

    It unpacks one vector after another, so each would otherwise wait for weights of its own. A
    channel's weight takes just one register for a vector.
    """
    narrow = [load for load in late if _bytes_a_vector(load, part, layout) <= REGISTER_BYTES]
    fits = len(narrow) * layout.vectors_per_thread <= _MOST_REGISTERS_OF_LATE_WEIGHTS
    return narrow if fits and layout.holding is Holding.PACKED else []


def has_activation(part: Part) -> bool:
    return any(map(_has_temporaries, part.values))


def resident_blocks(threads: int, registers: int) -> int:
    """Return how many such blocks the registers of an SM allow."""
    of_a_warp = WARP_THREADS * REGISTER_GRANULE * math.ceil(registers / REGISTER_GRANULE)
    warps = REGISTERS_PER_SM // REGISTER_FILES // of_a_warp * REGISTER_FILES
    return warps // math.ceil(threads / WARP_THREADS)


def hold_row(
    part: Part, layout: Layout, capacity: int | None, device: Device, wanted: Holding | None
) -> Layout:
    """Return the layout with its way of holding a row that is at most `capacity` wide.

    It is the `wanted` way if that fits, and by default as much in registers as pays.
    """
    elements_in_vector = layout.vector * layout.rows_per_thread
    vectors_at_a_time = max(1, min(VECTORS_PER_THREAD, REREAD_ELEMENTS // elements_in_vector))
    vectors_at_a_time = max(vectors_at_a_time, layout.accumulators)
    reread = replace(layout, holding=Holding.REREAD, vectors_per_thread=vectors_at_a_time)
    if wanted is Holding.SHARED and can_stage(part, layout, device):
        return replace(reread, holding=Holding.SHARED)
    if capacity is None:
        return reread

    vectors = math.ceil(capacity / layout.columns_per_slot)
    if vectors > MAX_UNROLLED_VECTORS or vectors * elements_in_vector > MAX_UNROLLED_ELEMENTS:
        return reread
    budget = _most_registers(layout.threads) - SPARE_REGISTERS

    early = replace(layout, holding=Holding.EARLY, vectors_per_thread=vectors)
    if wanted in (None, Holding.EARLY) and _row_registers(part, early) <= budget:
        occupancy = _Occupancy(part, early, capacity, device)
        if occupancy.is_enough:
            return replace(early, resident_blocks=occupancy.blocks_to_demand)
        if wanted is Holding.EARLY:
            return early

    late = replace(early, holding=Holding.LATE)
    if _row_registers(part, late) <= budget:
        if part.group_sizes:
            return replace(
                late, resident_blocks=_blocks_of_a_quantiser(part, late, capacity, device)
            )
        # Left to pick its own limit, ptxas would spill the temporaries of an activation.
        return late if has_activation(part) else replace(late, resident_blocks=None)

    packed = replace(early, holding=Holding.PACKED)
    loads = loads_of(split_into_phases(part, keep_row=False)[:1])
    packed_bytes = vectors * sum(_bytes_a_vector(load, part, packed) for load in loads)
    spare = SPARE_REGISTERS if has_activation(part) else PACKED_SPARE_REGISTERS
    fits = packed_bytes <= (_most_registers(layout.threads) - spare) * REGISTER_BYTES
    return packed if fits and part.reductions and not part.group_sizes else reread


def _blocks_of_a_quantiser(part: Part, late: Layout, capacity: int, device: Device) -> int:
    """Return the launch bound that keeps enough rows in flight, or 1 if that might spill.

    Without a bound, ptxas interleaves the long chains of many elements, each with its temporaries.
    """
    needed = math.ceil(LEAST_BYTES_IN_FLIGHT / max(_bytes_of_a_block(part, late, capacity), 1))
    registers = _row_registers(part, late) + QUANTISER_SPARE_REGISTERS
    possible = min(
        resident_blocks(late.threads, registers),
        device.resident_threads // late.threads,
        MOST_RESIDENT_BLOCKS,
    )
    return needed if needed <= possible else 1


def _most_registers(threads: int) -> int:
    """Return the registers that a thread may have if its block is to fit on an SM."""
    warps_in_file = math.ceil(threads / (WARP_THREADS * REGISTER_FILES))
    registers = REGISTERS_PER_SM // REGISTER_FILES // (warps_in_file * WARP_THREADS)
    return min(registers // REGISTER_GRANULE * REGISTER_GRANULE, REGISTERS_PER_THREAD)


class _Occupancy:
    """How many blocks fit on an SM if they load their weights early."""

    def __init__(self, part: Part, early: Layout, capacity: int, device: Device) -> None:
        self._capacity = capacity
        self._is_plain = _is_plain(part, early, device)
        self._block_bytes = max(_bytes_of_a_block(part, early, capacity), 1)

        is_even = capacity == early.columns_per_slot * early.vectors_per_thread
        is_lean = self._is_plain and (
            early.threads == SMALL_BLOCK_THREADS
            or (is_even and early.threads < SMALL_BLOCK_THREADS)
        )
        spare = FEWEST_SPARE_REGISTERS if is_lean else USUAL_SPARE_REGISTERS
        registers = max(_row_registers(part, early) + spare, FEWEST_REGISTERS)
        self._by_registers = resident_blocks(early.threads, registers)
        self._by_threads = min(device.resident_threads // early.threads, MOST_RESIDENT_BLOCKS)
        # A lone block would leave memory idle while it sums.
        self._wanted = max(math.ceil(WANTED_BYTES_IN_FLIGHT / self._block_bytes), 2)

    @property
    def is_enough(self) -> bool:
        """Whether the round trip that is saved is worth the rows that no longer fit."""
        if self._capacity <= ALWAYS_EARLY_WIDTH:
            return True
        in_flight = self._by_registers * self._block_bytes
        least = LEAST_BYTES_OF_PLAIN_ROWS if self._is_plain else LEAST_BYTES_IN_FLIGHT
        if self._capacity <= LIKELY_EARLY_WIDTH and in_flight >= least:
            return True
        return self._is_plain and self._by_registers >= self._wanted

    @property
    def blocks_to_demand(self) -> int:
        """The launch bound. Without one, ptxas converts the weights early, and fewer rows fit."""
        if not self._is_plain:  # a limit could make it spill
            return 1
        return max(min(self._by_registers, self._by_threads, self._wanted), 1)


def _has_temporaries(value: Value) -> bool:
    """Return whether it takes registers beyond its operands, for each element of a vector."""
    is_division = is_operation(value, Op.DIV) and value.args[1].per_column
    return value.per_column and (isinstance(value, Call) or is_division)


def _is_plain(part: Part, layout: Layout, device: Device) -> bool:
    """Return whether its need for registers is known well enough to set the compiler a limit."""
    values = [value for value in part.values if value.per_column]
    accesses = part.column_accesses
    return (
        layout.width is not None
        and not layout.is_strided
        and layout.vector == full_vector(part)
        and len(accesses) <= MOST_PLAIN_ACCESSES
        and all(isinstance(atom, (Axis, Size)) for each in accesses for atom in each.offset.atoms)
        and all(isinstance(value, Load) or is_operation(value, *_PLAIN_OPS) for value in values)
        and not any(map(_has_temporaries, values))
        and not any(value.dtype in device.emulated_types for value in values)
    )


def _bytes_of_a_block(part: Part, layout: Layout, capacity: int) -> int:
    """Return what a block's first reductions read."""
    loads = loads_of(split_into_phases(part, keep_row=True)[:1])
    return sum(get_bytes(load.dtype) for load in loads) * capacity * layout.rows_per_block


def _row_registers(part: Part, layout: Layout) -> int:
    """Return the most registers that a thread's share of the row holds at one time."""
    phases = split_into_phases(part, keep_row=True)
    loops = [loop for phase in phases for loop in phase]
    held: set[Value] = set(early_loads(phases, layout.holding))
    most = 0
    for done, loop in enumerate(loops):
        # With late weights nothing waits in the first loop: the compiler uses each as it comes.
        if done or layout.holding is Holding.EARLY:
            needed = {operand for later in loops[done:] for operand in later.operands}
            sizes = {_holder(v, part): _bytes_a_vector(v, part, layout) for v in held & needed}
            most = max(most, sum(sizes.values()))
        held.update(loop.loads, loop.kept)
    return math.ceil(most * layout.vectors_per_thread / REGISTER_BYTES)


def _holder(value: Value, part: Part) -> Value | Access:
    """Return what two values have in common if the same registers hold them."""
    return at_own_column(value.access, part) if isinstance(value, Load) else value


def _bytes_a_vector(value: Value, part: Part, layout: Layout) -> int:
    """Return the bytes of registers for one vector of it. Only loaded elements share a register."""
    rows = layout.rows_per_thread if part.rows and part.rows[-1] in value.axes else 1
    size = get_bytes(value.dtype)
    if not isinstance(value, Load):
        return max(size, REGISTER_BYTES) * layout.vector * rows
    offset = at_own_column(value.access, part).offset.substituted(layout.point_in(part))
    varies_in_vector = any(axis.name == COLUMN_IN_VECTOR for axis in offset.axes)
    return max(size * (layout.vector if varies_in_vector else 1) * rows, REGISTER_BYTES)
