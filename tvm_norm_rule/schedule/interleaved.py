"""Rows whose short runs take turns in memory, as the groups of a channels-last group norm do.

Each channel of such a row is an interleaved column group. Neighbouring groups are neighbours in
memory, so they are reduced like the rows of a strided reduction, and then added up for each row.
"""

import math
from dataclasses import dataclass, replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.index import ZERO, Index, Remainder, digits, flattened
from ..ir.norm import ColumnGroups, Part
from ..ir.values import Copier
from .accesses import (
    BURST_BYTES,
    SECTOR_BYTES,
    Digit,
    contiguous_digit,
    full_vector,
    is_contiguous,
    large_accesses,
    stride_of,
    with_innermost,
)
from .device import Device
from .layout import BLOCK_THREADS, MERGED_SLICES_PER_THREAD, Choices, Layout, round_down, round_up
from .registers import has_activation, hold_row
from .strided import MOST_VECTORS_SIDE_BY_SIDE, NOMINAL_WIDTH, Strided, allows_column_groups

# Contiguous runs of a row that fill a cache line are long enough for the row to go alone.
_CACHE_LINE_BYTES = 128
_SLICE_BLOCK_THREADS = 256


def interleaved(part: Part, access: Access) -> "Interleaved | None":
    """Tile it if each row has short runs in memory, between which its neighbours lie."""
    digit = _run_digit(access, part)
    if digit is None or not allows_column_groups(part):
        return None
    element_bytes = get_bytes(access.buffer.dtype)
    row = next((row for row in part.rows if stride_of(access, row) == digit.extent), None)
    if row is None or not row.extent.constant or digit.extent * element_bytes >= _CACHE_LINE_BYTES:
        return None

    # The fewest groups that fill whole sectors and a burst, or else the whole pixel.
    groups = row.extent.constant
    group_bytes = digit.extent * element_bytes
    fitting = (
        count
        for count in range(1, min(groups, BURST_BYTES) + 1)
        if groups % count == 0
        and count * group_bytes % SECTOR_BYTES == 0
        and count * group_bytes >= BURST_BYTES
    )
    together = next(fitting, groups)
    rows = math.gcd(full_vector(part), together * digit.extent)
    if together * digit.extent // rows > MOST_VECTORS_SIDE_BY_SIDE:
        return None

    part = with_innermost(_with_lowest_digit(part, digit), row)
    assert part.column
    others = [each for each in large_accesses(part) if _run_digit(each, part) is None]
    if any(is_contiguous(each, part.column) for each in others):  # as where heads are transposed
        return None
    # Another tensor may be contiguous along the pixels, as behind a transpose.
    at_next_pixel = {part.column: Index.of(digit.extent)}
    has_both = any(
        each.offset.substituted(at_next_pixel) - each.offset.substituted({part.column: ZERO}) == 1
        for each in large_accesses(part)
    )
    pixels = part.width // digit.extent
    vector = math.gcd(full_vector(part), pixels.alignment) if has_both else 1
    return Interleaved(part, vector, rows, access, digit.extent, together)


def _run_digit(access: Access, part: Part) -> Digit | None:
    """Return the digit of the column along which the access has stride 1, if it has one."""
    for factors, coefficient in access.offset.terms.items():
        lowest = factors[0] if len(factors) == 1 and coefficient == 1 else None
        if isinstance(lowest, Remainder) and lowest.dividend.axis == part.column:
            extent = lowest.divisor.constant
            return Digit(1, extent) if extent and part.width.alignment % extent == 0 else None
    return contiguous_digit(access, part)


def _with_lowest_digit(part: Part, digit: Digit) -> Part:
    """Renumber the columns, so that the digit counts fastest."""
    assert part.column
    if digit.below == 1:
        return part
    above = part.width // (digit.below * digit.extent)
    below, extent = Index.of(digit.below), Index.of(digit.extent)
    high, low, own = digits(part.column.index, [above, below, extent])
    old_column = flattened([high, own, low], [above, extent, below])
    return replace(part, outputs=Copier({part.column: old_column}).outputs(part.outputs))


@dataclass(frozen=True)
class Interleaved(Strided):
    """Here `vector` and `rows` count for column groups."""

    channels: int  # the column groups of one row
    rows_together: int  # whose column groups make a contiguous run, which one block takes

    def threads(self, device: Device, choices: Choices) -> Layout:
        length = (self.part.width // self.channels).constant or NOMINAL_WIDTH
        for_a_share = round_up(math.ceil(length / self.columns_per_thread))
        filling_a_block = round_up(min(math.ceil(BLOCK_THREADS / self._side_by_side), length))
        return Layout(
            self.part.width.constant,
            self.vector,
            threads_per_row=min(max(for_a_share, filling_a_block), self._most_along(device)),
            rows_per_block=self.rows_together,
            streams=choices.streams,
            is_strided=True,
            rows_per_thread=self.rows,
            column_groups=ColumnGroups(self.channels),
        )

    @property
    def _side_by_side(self) -> int:
        return self.rows_together * self.channels // self.rows

    def _most_along(self, device: Device) -> int:
        """Return the most threads that a block has room for along one column group."""
        return round_down(max(device.most_threads // self._side_by_side, 1))

    def alone(self, device: Device, choices: Choices, capacity: int | None) -> Layout:
        return hold_row(self.part, self.threads(device, choices), capacity, device, choices.holding)

    def widest_whole_row(self, device: Device) -> None:
        return None

    def slice_width(self, device: Device) -> int:
        filling_a_block = round_up(math.ceil(_SLICE_BLOCK_THREADS / self._side_by_side))
        threads = min(filling_a_block, self._most_along(device))
        width = threads * self.columns_per_thread * self.channels
        # A thread of a larger block has fewer registers, and an activation would spill them.
        is_large = threads * self._side_by_side > _SLICE_BLOCK_THREADS and threads > 1
        is_halved = is_large and has_activation(self.part)
        return (
            width // 2 if is_halved and self._can_merge(threads // 2, width // 2, device) else width
        )

    def _can_merge(self, threads: int, slice_width: int, device: Device) -> bool:
        """Return whether blocks of so many threads along a row merge such slices themselves."""
        for_each_row = max(threads * self._side_by_side // self.rows_together, 1)
        slices = MERGED_SLICES_PER_THREAD * min(round_down(for_each_row), device.warp)
        width = self.part.width.constant
        return width is not None and width <= slices * slice_width
