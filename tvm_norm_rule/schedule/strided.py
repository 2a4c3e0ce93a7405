"""Strided reductions: neighbouring rows are neighbours in memory, as for channels first.

A thread's vector has the same column of several rows, and neighbouring threads take neighbouring
rows. The threads along a row, and those side by side, are both powers of two.
"""

import math
from dataclasses import dataclass, replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.index import Axis
from ..ir.norm import ColumnGroups, Part
from .accesses import (
    BURST_BYTES,
    SECTOR_BYTES,
    full_vector,
    has_aligned_runs,
    has_lookups,
    has_runs,
    large_accesses,
    pitch_of,
    with_innermost,
)
from .device import Device
from .layout import BLOCK_THREADS, Choices, Layout, round_down, round_up
from .registers import hold_row
from .tiling import Tiling

# Stands for a symbolic number of channels, or of pixels.
NOMINAL_WIDTH = 1024
# Leaves a block of 512 threads 8 along each column group.
MOST_VECTORS_SIDE_BY_SIDE = 64
# A thread has a total for each of its rows, so it takes more vectors to share their cost.
_VECTORS_PER_THREAD = 16
_ELEMENTS_PER_THREAD = 64
# With more than these, a thread needs more registers than the largest block leaves it.
_ELEMENTS_IN_LARGEST_BLOCK = 48
# A run that starts anywhere touches one sector more. Beside these, that wastes a fifth.
_SECTORS_IN_UNALIGNED_RUN = 4
# Each takes a register for each of a thread's column groups, and as much shared memory.
_MOST_ACCUMULATORS_OF_SMALL_MAP = 2
# Of single elements, it takes so many to keep enough bytes in flight.
_ELEMENTS_IF_SHIFTED = 32
# A slice has a share for so many threads. With a burst side by side they are 256.
_SLICE_THREADS = 64


def strided(part: Part, access: Access, row: Axis, vector: int) -> "Strided":
    """Make `row` the innermost, and give a thread as many of its rows as are always contiguous."""
    part = with_innermost(part, row)
    # The rows of one thread share their accesses, so they cannot each look up an index.
    most = 1 if has_lookups(part) else full_vector(part)
    rows = next(count for count in (8, 4, 2, 1) if count <= most and has_runs(part, access, count))
    # Behind a border a tensor starts between vectors. Only single elements then make a warp's run.
    across = [each for each in large_accesses(part) if has_runs(part, each, rows)]
    is_shifted = not all(has_aligned_runs(part, each, rows) for each in across)
    if is_shifted and has_aligned_runs(part, access, rows):
        return Shifted(part, vector, 1, access)
    return Strided(part, vector, rows, access)


def allows_column_groups(part: Part) -> bool:
    """Return whether no row looks up an index, and its partial sums fit in shared memory."""
    sums_in_64_bits = any(total.dtype == "float64" for total in part.reductions)
    return not sums_in_64_bits and not has_lookups(part)


@dataclass(frozen=True)
class Strided(Tiling):
    rows: int  # of one thread
    access: Access  # that is contiguous from row to row

    def threads(self, device: Device, choices: Choices) -> Layout:
        if self.part.slice:
            along, side_by_side = self._block_of_slice(device)
        else:
            along, side_by_side = self._block(device, choices)
        return Layout(
            self.part.width.constant,
            self.vector,
            along,
            rows_per_block=side_by_side * self.rows,
            streams=choices.streams,
            is_strided=True,
            rows_per_thread=self.rows,
            accumulators=self._accumulators(along, full_vector(self.part) // self.rows, device),
        )

    def _block(self, device: Device, choices: Choices) -> tuple[int, int]:
        """Return the threads along a row, and those side by side, which make one run in memory."""
        thread_bytes = self.rows * self._element_bytes
        largest_block = round_down(device.most_threads)
        wanted_block = round_down(min(choices.block_threads, largest_block))
        warp_limit = self._most_side_by_side(device)

        # Along the row, as many threads as give each its share, and leave room to fill a sector.
        vectors = min(_VECTORS_PER_THREAD, _ELEMENTS_PER_THREAD // (self.rows * self.vector))
        width = self.part.width.constant or NOMINAL_WIDTH
        for_a_share = round_up(math.ceil(width / (vectors * self.vector)))
        for_a_share = min(max(for_a_share, BLOCK_THREADS // warp_limit), self._partial_sums(device))
        filling_a_sector = max(SECTOR_BYTES // thread_bytes, 2)
        along = min(
            round_up(choices.threads_per_row or for_a_share),
            max(largest_block // filling_a_sector, 1),
        )

        # Side by side, enough for the wanted block, and for a run that uses its sectors well.
        pitch_bytes = pitch_of(self.access, self.part).alignment * self._element_bytes
        sectors = 1 if pitch_bytes % SECTOR_BYTES == 0 else _SECTORS_IN_UNALIGNED_RUN
        wanted = max(wanted_block // along, sectors * SECTOR_BYTES // thread_bytes)

        # But no more than leave each thread its registers, and no more than a warp has.
        elements = (self.part.width.constant or 0) * self.rows // along
        block_limit = largest_block // 2 if elements > _ELEMENTS_IN_LARGEST_BLOCK else largest_block
        side_by_side = min(wanted, max(block_limit // along, filling_a_sector), warp_limit)

        return max(along, wanted_block // side_by_side), side_by_side

    def _block_of_slice(self, device: Device) -> tuple[int, int]:
        """Do what `_block` does. The rows set the order of a merge, so they are always as many."""
        rows = min(BURST_BYTES // self._element_bytes, self._most_side_by_side(device))
        side_by_side = max(rows // self.rows, 1)
        along = max(self._partial_sums(device) * self.rows // full_vector(self.part), 1)
        return min(along, round_down(device.most_threads) // side_by_side), side_by_side

    @property
    def _element_bytes(self) -> int:
        return int(get_bytes(self.access.buffer.dtype))

    @property
    def columns_per_thread(self) -> int:
        """A thread's share of a row, where it has a full vector of rows."""
        vectors = _ELEMENTS_PER_THREAD // (full_vector(self.part) * self.vector)
        return min(_VECTORS_PER_THREAD, vectors) * self.vector

    def _most_side_by_side(self, device: Device) -> int:
        """Return a warp, or half of one if a tensor also needs two neighbours along the row."""
        return device.warp // 2 if self.vector > 1 else device.warp

    def _partial_sums(self, device: Device) -> int:
        """Return how many partial sums a row has.

        That fixes the order of summation. So it must not depend on how many rows a thread can take,
        which follows from their number. A thread with fewer rows has more of the sums instead.
        """
        width = self.part.width.constant or NOMINAL_WIDTH
        for_a_share = round_up(math.ceil(width / self.columns_per_thread))
        filling_a_block = BLOCK_THREADS // self._most_side_by_side(device)
        return min(max(for_a_share, filling_a_block), self._most_partial_sums(device))

    def _most_partial_sums(self, device: Device) -> int:
        """Return the most threads along a row that leave a block room to fill a sector."""
        vector_bytes = full_vector(self.part) * self._element_bytes
        return round_down(device.most_threads) // max(SECTOR_BYTES // vector_bytes, 2)

    def _accumulators(self, threads: int, most: int, device: Device) -> int:
        """Return how many of a row's partial sums each of so many threads has."""
        return max(min(self._partial_sums(device) // threads, most), 1)

    def alone(self, device: Device, choices: Choices, capacity: int | None) -> Layout:
        if threads := self._threads_of_small_map(device, choices):
            layout = hold_row(self.part, threads, capacity, device, choices.holding)
            if layout.holding.in_registers:
                return layout
        return hold_row(self.part, self.threads(device, choices), capacity, device, choices.holding)

    def _threads_of_small_map(self, device: Device, choices: Choices) -> Layout | None:
        """Give a block all of a small feature map, such as 7 x 7, so that it has whole vectors.

        Its channels start between vectors, but every few of them end with one. Each of those few
        is an interleaved column group.
        """
        part = self.part
        pixels = pitch_of(self.access, part).constant or 0
        rows = full_vector(part)
        channels = rows // math.gcd(rows, pixels)
        is_possible = (
            self.vector == 1
            and channels > 1
            and rows <= pixels <= MOST_VECTORS_SIDE_BY_SIDE * rows // channels
            and part.width.alignment % channels == 0
            and has_runs(part, self.access, pixels)
            and allows_column_groups(part)
        )
        if not is_possible:
            return None

        sums = self._partial_sums(device)
        side_by_side = pixels * channels // rows
        most = round_down(max(device.most_threads // side_by_side, 1))
        along = max(min(sums // channels, most), 1)
        accumulators = self._accumulators(along * channels, _MOST_ACCUMULATORS_OF_SMALL_MAP, device)
        # A map of another size is laid out as usual, and its rows must be summed in the same order.
        if along * accumulators * channels != sums or along * side_by_side > device.most_threads:
            return None
        return Layout(
            part.width.constant,
            vector=1,
            threads_per_row=along,
            rows_per_block=pixels,
            streams=choices.streams,
            is_strided=True,
            rows_per_thread=rows,
            column_groups=ColumnGroups(channels, spacing=pixels),
            accumulators=accumulators,
        )

    def in_block(self, layout: Layout, block_threads: int, device: Device) -> Layout:
        threads = block_threads * layout.rows_per_thread // layout.rows_per_block
        return replace(layout, threads_per_row=threads)

    @property
    def gains_from_aligned_width(self) -> bool:
        return self.vector > 1

    def symbolic_tiers(self, device: Device, is_aligned: bool) -> list[tuple[int | None, int]]:
        layout = self.threads(device, Choices())
        sums = layout.threads_per_row * layout.accumulators * layout.column_groups.count
        return [(None, sums * self.columns_per_thread)]

    def widest_whole_row(self, device: Device) -> int | None:
        return self._most_partial_sums(device) * self.columns_per_thread

    def slice_width(self, device: Device) -> int:
        return _SLICE_THREADS * self.columns_per_thread


@dataclass(frozen=True)
class Shifted(Strided):
    """Rows that start between vectors in one tensor, as behind padding. A thread has one."""

    def _block(self, device: Device, choices: Choices) -> tuple[int, int]:
        side_by_side = self._most_side_by_side(device)
        width = self.part.width.constant or NOMINAL_WIDTH
        for_a_share = round_up(math.ceil(width / (_ELEMENTS_IF_SHIFTED * self.vector)))
        fewest = max(self._partial_sums(device) // full_vector(self.part), 1)
        wanted = max(for_a_share, fewest, choices.block_threads // side_by_side)
        most = round_down(device.most_threads) // side_by_side
        return min(round_up(choices.threads_per_row or wanted), most), side_by_side
