"""Rows that lie along memory, as a token's does.

Neighbouring threads take neighbouring vectors of one row. A short row has a part of a warp and
shares its block, and a wide row has a block of whole warps.
"""

import math
from dataclasses import dataclass, replace

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.index import Index, Remainder, digits, flattened
from ..ir.norm import Part
from ..ir.values import Copier
from .accesses import MAX_VECTOR, Digit, full_vector, large_accesses
from .device import Device
from .layout import VECTORS_PER_THREAD, Choices, Holding, Layout
from .odd_width import odd_width_layout
from .registers import LIKELY_EARLY_WIDTH, hold_row
from .tiling import Tiling

# A group's vectors must fit in one warp.
_MOST_VECTORS_IN_GROUP = 32
# Within a warp more threads cost no barrier, and 3 gives a 128-wide row a whole cache line a load.
_VECTORS_PER_THREAD_IN_WARP = 3
# Up to this width a row stays in one warp, whatever its vector, and so needs no barrier.
_WARP_ROW_WIDTH = 256
# A thread takes more than the usual vectors if those are so narrow that they add up to less.
_LEAST_THREAD_BYTES = 32
# An access of 2 bytes takes a whole register, so more of those are in flight than the row keeps.
_ELEMENTS_OF_ODD_ROW = 32

# For a width known only at run time: the middle of what the common widths would get.
_SYMBOLIC_WIDTH_THREADS = 128
# Each is a kernel of its own, for the symbolic widths that so many threads keep in registers. A row
# fills at least half of one, and so leaves enough bytes in flight.
_SYMBOLIC_THREADS = (4, 8, 16, 32, 64, 128, 256, 512)
# Widths that are no multiple of a full vector are rare, and each kernel takes time to build.
_SYMBOLIC_THREADS_IF_UNALIGNED = (32, 128, 256)

_SLICE_THREADS = 256
# What those threads keep in registers.
_SLICE_WIDTH = 8192


def vector_along(part: Part, accesses: list[Access]) -> int:
    """Return the widest vector that ends with each contiguous run, or it would move piecemeal."""
    vector = math.gcd(full_vector(part), part.width.alignment)
    run_lengths = [
        atom.divisor.constant or 0
        for access in accesses
        for atom in access.offset.atoms
        if isinstance(atom, Remainder) and atom.dividend.axis and atom.dividend.axis.is_column
    ]
    shorter = math.gcd(vector, *(length for length in run_lengths if length > vector))
    return shorter if shorter > 1 else vector


def with_groups(part: Part) -> "Contiguous":
    """Tile a part that also reduces groups of columns. No vector may reach into two of them."""
    wanted = max(full_vector(part), max(part.group_sizes) // _MOST_VECTORS_IN_GROUP)
    return Contiguous(part, math.gcd(wanted, *part.group_sizes))


def transposed(part: Part, digit: Digit, has_both: bool) -> "Contiguous":
    """Renumber the columns, so that a vector is a block that is contiguous along the digit.

    With `has_both`, another tensor is contiguous along the row, and the block is so both ways.
    """
    assert part.column
    tall = math.gcd(digit.extent, full_vector(part))
    wide = math.gcd(digit.below, full_vector(part)) if has_both else 1
    blocks_wide = digit.below // wide
    blocks_tall = digit.extent // tall
    above = part.width // (digit.below * digit.extent)

    new_shape = [above, *map(Index.of, (blocks_wide, blocks_tall, tall, wide))]
    outer, block_x, block_y, y, x = digits(part.column.index, new_shape)
    old_shape = [above, *map(Index.of, (blocks_tall, tall, blocks_wide, wide))]
    old_column = flattened([outer, block_y, y, block_x, x], old_shape)
    outputs = Copier({part.column: old_column}).outputs(part.outputs)
    return Contiguous(replace(part, outputs=outputs), tall * wide)


@dataclass(frozen=True)
class Contiguous(Tiling):
    def threads(self, device: Device, choices: Choices) -> Layout:
        threads = choices.threads_per_row or min(self._usual_threads(device), device.most_threads)
        threads = max(threads, self._threads_of_group)
        block_threads = min(choices.block_threads, device.most_threads)
        return Layout(
            self.part.width.constant,
            self.vector,
            threads,
            rows_per_block=block_threads // threads if threads <= device.warp else 1,
            streams=choices.streams,
        )

    def _usual_threads(self, device: Device) -> int:
        width = self.part.width.constant
        if width is None:
            return _SYMBOLIC_WIDTH_THREADS
        # A transposed block of several vectors counts as several.
        vectors = width // min(self.vector, MAX_VECTOR)
        each = self._vectors_per_thread
        each_in_warp = _VECTORS_PER_THREAD_IN_WARP if each == VECTORS_PER_THREAD else each
        for threads in device.thread_counts:
            if threads <= device.warp and threads * each_in_warp >= vectors:
                return threads
        if width <= _WARP_ROW_WIDTH:
            return device.warp

        each = max(each, self.vector // MAX_VECTOR)
        is_ragged = vectors % (device.warp * each) != 0
        # With a vector less, the threads may share the row evenly: no guard, and no idle registers.
        threads, rest = divmod(vectors, each - 1)
        is_even = not rest and threads in device.thread_counts
        if is_ragged and is_even and self.vector <= MAX_VECTOR:
            return threads
        return device.warp * math.ceil(vectors / (device.warp * each))

    @property
    def _vectors_per_thread(self) -> int:
        """The number of vectors that a thread should have in flight."""
        sizes = [get_bytes(access.buffer.dtype) for access in large_accesses(self.part)]
        access_bytes = self.vector * max(sizes, default=_LEAST_THREAD_BYTES)
        if access_bytes <= 2:
            return _ELEMENTS_OF_ODD_ROW // self.vector
        return max(VECTORS_PER_THREAD, _LEAST_THREAD_BYTES // access_bytes)

    @property
    def _threads_of_group(self) -> int:
        """Shuffles reduce a group, so its vectors must lie in the same slot of so many threads."""
        return max(self.part.group_sizes, default=0) // self.vector

    def alone(self, device: Device, choices: Choices, capacity: int | None) -> Layout:
        threads = self.threads(device, choices)
        if staged := odd_width_layout(self.part, threads, capacity, device, choices.holding):
            return staged

        usual = hold_row(self.part, threads, capacity, device, choices.holding)
        is_left_to_us = choices.holding is None and not choices.threads_per_row
        if is_left_to_us and usual.holding is Holding.LATE:
            return self._with_early_weights(device, choices) or usual
        return usual

    def _with_early_weights(self, device: Device, choices: Choices) -> Layout | None:
        """Try thread counts near the usual one, which may fill the register files better."""
        width = self.part.width.constant
        if width is None or width > LIKELY_EARLY_WIDTH or self.vector != full_vector(self.part):
            return None
        usual = self._usual_threads(device)
        larger = [count for count in device.thread_counts if usual < count <= usual * 3 // 2]
        smaller = [count for count in device.thread_counts if usual * 3 // 4 <= count < usual]
        for count in larger + smaller:
            threads = self.threads(device, replace(choices, threads_per_row=count))
            layout = hold_row(self.part, threads, width, device, None)
            if layout.holding is Holding.EARLY:
                return layout
        return None

    def in_block(self, layout: Layout, block_threads: int, device: Device) -> Layout:
        threads = layout.threads_per_row if layout.threads_per_row <= device.warp else block_threads
        return replace(layout, threads_per_row=threads, rows_per_block=block_threads // threads)

    def symbolic_tiers(self, device: Device, is_aligned: bool) -> list[tuple[int | None, int]]:
        columns_per_thread = self._vectors_per_thread * self.vector
        return [
            (count, count * columns_per_thread)
            for count in (_SYMBOLIC_THREADS if is_aligned else _SYMBOLIC_THREADS_IF_UNALIGNED)
            if self._threads_of_group <= count <= device.most_threads
        ]

    def slice_width(self, device: Device) -> int:
        return _SLICE_WIDTH

    def threads_of_slice(self, device: Device) -> int:
        # Symbolic sizes cost each thread guards and divisions, which fewer threads pay less of.
        is_symbolic = self.part.width.constant is None
        return min(_SLICE_THREADS // 2 if is_symbolic else _SLICE_THREADS, device.most_threads)
