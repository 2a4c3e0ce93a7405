"""Chooses the launches for rows that no block can keep in its registers.

The slices, and the order in which their results are merged, follow from a row alone. The number of
rows only decides who does that work, so a row's bits are the same in any batch.

    walked:    one launch, in which a block takes the slices of its rows one after another
    spread:    a block for each slice; each block of the second launch merges for itself
    merged apart:  the same with a small launch between the two, where that merge would be long
"""

from dataclasses import replace
from functools import cached_property

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.index import ONE, Index, predicate
from ..ir.norm import Part
from ..ir.phases import loads_of, split_into_phases
from .device import Device
from .layout import Holding, Layout, Request
from .registers import hold_row
from .slices import Scopes, sliced
from .tasks import Launch, Specialisation, Task, alone
from .threads import columns_across, most_partial_sums, most_threads, round_down, round_up
from .tiling import Tiling, large_accesses

# What 256 threads keep in registers.
SLICE_WIDTH = 8192
SLICE_THREADS = 256
# Across rows, a slice has a share for so many threads. With a burst side by side they are 256.
SLICE_THREADS_ACROSS = 64
# One multiprocessor moves this in the 2 microseconds that a further launch costs.
LAUNCH_BYTES = 160 << 10
# Blocks on each multiprocessor that fill a card, as one loads while the other sums.
BLOCKS_TO_FILL = 2
# Up to here a walking block may find its rows in the cache for the second read.
MOST_WALKED_BYTES = 512 << 10
# A merge beside a slice has to be short: one round trip, and half of the slice's bytes at most.
MERGED_SLICES_PER_THREAD = 4


def is_long(tiling: Tiling, device: Device, request: Request) -> bool:
    """Return whether its rows are to be sliced. The number of rows plays no part in that."""
    width = tiling.part.width.constant
    if width is None:
        return True
    if width <= slice_width(tiling, device):
        return False
    if tiling.across and tiling.strands.count == 1:
        return width > most_partial_sums(tiling, device) * columns_across(tiling)

    if request.holding is alone(tiling, device, request).layout.holding is Holding.SHARED:
        return False
    whole = alone(tiling, device, Request()).layout
    if whole.holding is not Holding.PACKED:
        return not whole.holding.in_registers
    # Few such blocks would be slow, and could not be spread without changing the order of a sum.
    first_loads = loads_of(split_into_phases(tiling.part, keep_row=False)[:1])
    moved = [load.access for load in first_loads]
    moved += [output.access for output in tiling.part.outputs if output.per_column]
    return _bytes_of_a_block(moved, width, whole) > LAUNCH_BYTES


def slice_width(tiling: Tiling, device: Device) -> int:
    if tiling.across is None:
        return SLICE_WIDTH
    if tiling.strands.count == 1:
        return SLICE_THREADS_ACROSS * columns_across(tiling)
    side_by_side = tiling.rows_together * tiling.strands.count // tiling.rows
    most = round_down(max(most_threads(device) // side_by_side, 1))
    threads = min(round_up(-(-SLICE_THREADS // side_by_side)), most)
    return threads * columns_across(tiling) * tiling.strands.count


def _bytes_of_a_block(accesses: list[Access], width: int, layout: Layout) -> int:
    return sum(get_bytes(each.buffer.dtype) for each in accesses) * width * layout.rows_per_block


class LongRows:
    def __init__(self, tiling: Tiling, device: Device, request: Request) -> None:
        self.tiling = tiling
        self._device = device
        self._request = request
        self._width = slice_width(tiling, device)
        self.slices = (tiling.part.width + (self._width - 1)) // self._width

    def ways(self, has_alternatives: bool) -> list[Specialisation]:
        """Return the ways to run it, of which the first whose conditions hold is the best.

        Without `has_alternatives` there is just one, which is right for every size.
        """
        is_short_merge = predicate(-self.slices + self._most_merged_slices)
        ways: list[Specialisation] = []
        for condition, way in (
            (is_short_merge * self._should_walk(), self._walked),
            (is_short_merge, self._spread),
        ):
            if condition == 1:
                return [*ways, way()]
            if condition != 0 and has_alternatives:
                ways.append(replace(way(), conditions=(condition,)))
        return [*ways, self._merged_apart()]

    def without_workspace(self) -> Specialisation:
        """Return a way that is right for every size, and in which one block has all of a row."""
        is_short_merge = predicate(-self.slices + self._most_merged_slices) == 1
        if is_short_merge and any(total.reduces_row for total in self.tiling.part.reductions):
            return self._walked()
        return Specialisation((), (Launch((alone(self.tiling, self._device, self._request),)),))

    @cached_property
    def layout(self) -> Layout:
        """The layout of the last pass over a slice. All have the same threads."""
        parts = sliced(self.tiling.part, self._width, Scopes(1, False, False)).parts
        return self._over_slices([part for part in parts if part.slice][-1]).layout

    def _should_walk(self) -> Index:
        """Return whether blocks that walk their rows fill the card, or finish soon anyway."""
        part = self.tiling.part
        width = part.width.constant
        if width is None or not any(total.reduces_row for total in part.reductions):
            return Index.of(0)
        moved = _bytes_of_a_block(large_accesses(part), width, self.layout)
        if moved <= LAUNCH_BYTES:
            return ONE
        if moved > MOST_WALKED_BYTES:
            return Index.of(0)
        blocks = BLOCKS_TO_FILL * self._device.multiprocessors
        return predicate(part.row_count - blocks * self.layout.rows_per_block)

    def _walked(self) -> Specialisation:
        scopes = Scopes(self.layout.rows_per_block, shares_partials=True, shares_statistics=True)
        parts = sliced(self.tiling.part, self._width, scopes).parts
        tasks = [self._over_slices(p) if p.slice else self._merge_in_block(p) for p in parts]
        return Specialisation((), (Launch(tuple(tasks), walks=True),))

    def _spread(self) -> Specialisation:
        scopes = Scopes(self.layout.rows_per_block, shares_partials=False, shares_statistics=True)
        found = sliced(self.tiling.part, self._width, scopes)
        tasks = []
        merge = None
        for part in found.parts:
            if part.slice:
                tasks.append(replace(self._over_slices(part), merge=merge))
            merge = None if part.slice else self._merge_in_block(part)
        if merge:  # its statistics are the only outputs
            tasks.append(merge)
        return Specialisation((), tuple(Launch((task,)) for task in tasks), found.workspaces)

    def _merged_apart(self) -> Specialisation:
        scopes = Scopes(self.layout.rows_per_block, shares_partials=False, shares_statistics=False)
        found = sliced(self.tiling.part, self._width, scopes)
        tasks = [self._over_slices(p) if p.slice else self._merge_alone(p) for p in found.parts]
        return Specialisation((), tuple(Launch((task,)) for task in tasks), found.workspaces)

    def _over_slices(self, part: Part) -> Task:
        request = self._request
        if request.holding is Holding.SHARED:
            request = replace(request, holding=None)
        if self.tiling.across is None:
            # Symbolic sizes cost each thread guards and divisions, which fewer threads pay less of.
            usual = SLICE_THREADS if self.slices.constant else SLICE_THREADS // 2
            threads = request.threads_per_row or min(usual, most_threads(self._device))
            request = replace(request, threads_per_row=threads)
        return alone(replace(self.tiling, part=part), self._device, request)

    @property
    def _merging_threads(self) -> int:
        """The threads that a block has for the merge of each row, within one warp."""
        for_each_row = max(self.layout.threads // self.layout.rows_per_block, 1)
        return min(round_down(for_each_row), self._device.warp)

    @property
    def _most_merged_slices(self) -> int:
        has_threads = self.layout.threads >= self.layout.rows_per_block
        return MERGED_SLICES_PER_THREAD * self._merging_threads if has_threads else 0

    def _merge_alone(self, part: Part) -> Task:
        return alone(Tiling(part, vector=1), self._device, Request())

    def _merge_in_block(self, part: Part) -> Task:
        """Lay out a merge for just those rows of which the block has slices."""
        slices = self.slices.constant or self._most_merged_slices
        layout = Layout(
            self.slices.constant,
            vector=1,
            threads_per_row=round_up(-(-slices // MERGED_SLICES_PER_THREAD)),
            rows_per_block=self.layout.rows_per_block,
            across_rows=False,
            rows_per_thread=1,
            streams=False,
        )
        return Task(part, hold_row(part, layout, slices, self._device, Holding.EARLY))
