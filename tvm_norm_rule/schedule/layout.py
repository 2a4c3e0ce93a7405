"""What can be asked of the scheduler, and what it decides for each part of a norm."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ..ir.index import Axis, Index
from ..ir.norm import ColumnGroups, Part

# Rows of a warp or less share a block, as an SM holds only so many blocks.
BLOCK_THREADS = 128
# Several loads in flight for each thread hide latency, and share the cost of the reduction.
# More than 4 hold so many registers that fewer rows fit on an SM.
VECTORS_PER_THREAD = 4
# A merge beside a slice has to be short: one round trip, and half of the slice's bytes at most.
MERGED_SLICES_PER_THREAD = 4


class Holding(Enum):
    """Where a row waits while its reductions finish."""

    EARLY = auto()  # in registers, with the weights, which are loaded in the same round trip
    LATE = auto()  # in registers, and the weights are loaded behind the reductions
    PACKED = auto()  # in registers as it was loaded, and each phase computes from that again
    SHARED = auto()  # in shared memory, from which each phase reads it
    REREAD = auto()  # nowhere: each phase loads it again

    @property
    def in_registers(self) -> bool:
        return self.keeps_values or self is Holding.PACKED

    @property
    def keeps_values(self) -> bool:
        """Whether what one phase has computed is still there for the next."""
        return self in (Holding.EARLY, Holding.LATE)


@dataclass(frozen=True)
class Choices:
    """All that can be tuned. None leaves the choice to the scheduler."""

    threads_per_row: int | None = None
    block_threads: int = BLOCK_THREADS
    # If it does not fit, the row is held LATE, or else PACKED, or else is REREAD.
    holding: Holding | None = None
    streams: bool = False


@dataclass(frozen=True)
class Layout:
    """How one part lies over threads.

    Thread t of a row takes the vectors t, t + threads_per_row, and so on. Nothing that fixes the
    order of summation depends on the number of rows.

    Where a row is cut into column groups, `threads_per_row` and `rows_per_thread` count for those.
    """

    width: int | None  # None if it is known only at run time
    vector: int  # neighbouring elements of a row that a thread handles together
    threads_per_row: int
    rows_per_block: int
    streams: bool = False  # the cache is told that the rows will not be needed again
    is_strided: bool = False  # neighbouring threads take neighbouring rows, as for channels first
    rows_per_thread: int = 1
    holding: Holding = Holding.REREAD
    vectors_per_thread: int = VECTORS_PER_THREAD  # held in registers at one time
    # The compiler must leave registers for so many blocks on an SM. With 1 it may use
    # all that it likes. With None it picks a limit itself, and may reorder loads to meet that.
    resident_blocks: int | None = 1
    column_groups: ColumnGroups = field(default_factory=ColumnGroups)
    # A thread adds its vectors to so many partial sums in turn. It thus does the work of as many
    # threads, and sums in their order.
    accumulators: int = 1
    least_width: int = 0  # that a symbolic width has, so that the first vectors need no guard
    stages_odd_rows: bool = False  # through shared memory, as they start between vectors

    @property
    def threads(self) -> int:
        """The number of threads in a block that have work."""
        return self.threads_per_row * self.column_groups_per_block // self.rows_per_thread

    @property
    def column_groups_per_block(self) -> int:
        return self.rows_per_block * self.column_groups.count

    @property
    def columns_per_slot(self) -> int:
        """The columns that the threads of a row cover with one vector each."""
        return self.threads_per_row * self.vector * self.column_groups.count

    @property
    def side_by_side(self) -> int:
        """The number of threads in a block that have the same columns of different rows."""
        return self.threads // self.threads_per_row

    def point_in(self, part: Part) -> dict[Axis, Index]:
        """Return each of the part's axes in terms of threads, their vectors and their elements."""
        return part.tiled(self.rows_per_thread, self.vector, self.column_groups, self.side_by_side)


def round_down(number: int) -> int:
    """Round down to a power of two."""
    return 1 << (number.bit_length() - 1)


def round_up(number: int) -> int:
    """Round up to a power of two."""
    return round_down(2 * number - 1)
