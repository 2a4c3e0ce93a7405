"""Chooses the launches for rows that no block can keep in its registers.

The slices, and the order in which their results are merged, follow from a row alone. The number of
rows only decides who does that work, so a row's bits are the same in any batch.

    looped:        one launch, in which a block loops over the slices of its rows
    split:         a block for each slice; each block of the second launch merges for itself
    merged apart:  the same with a small launch between the two, where that merge would be long
"""

from dataclasses import replace
from functools import cached_property

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access
from ..ir.index import ONE, Index, predicate
from ..ir.norm import Part
from ..ir.phases import loads_of, split_into_phases
from .accesses import large_accesses
from .contiguous import Contiguous
from .device import Device
from .layout import MERGED_SLICES_PER_THREAD, Choices, Holding, Layout, round_down, round_up
from .registers import hold_row
from .slices import Scopes, sliced
from .tasks import Launch, Specialisation, Task, alone
from .tiling import Tiling

# One SM moves this in the 2 microseconds that a further launch costs.
LAUNCH_BYTES = 160 << 10
# Blocks on each SM that fill a GPU, as one loads while the other sums.
BLOCKS_TO_FILL = 2
# Up to here a looping block may find its rows in the cache for the second read.
MOST_LOOPED_BYTES = 512 << 10


def is_long(tiling: Tiling, device: Device, choices: Choices) -> bool:
    """Return whether its rows are to be sliced. The number of rows plays no part in that."""
    width = tiling.part.width.constant
    if width is None:
        return True
    if width <= tiling.slice_width(device):
        return False
    if widest := tiling.widest_whole_row(device):
        return width > widest

    if choices.holding is alone(tiling, device, choices).layout.holding is Holding.SHARED:
        return False
    whole = alone(tiling, device, Choices()).layout
    if whole.holding is not Holding.PACKED:
        return not whole.holding.in_registers
    # Few such blocks would be slow, and could not be split without changing the order of a sum.
    first_loads = loads_of(split_into_phases(tiling.part, keep_row=False)[:1])
    moved = [load.access for load in first_loads]
    moved += [output.access for output in tiling.part.outputs if output.per_column]
    return _bytes_of_a_block(moved, width, whole) > LAUNCH_BYTES


def _bytes_of_a_block(accesses: list[Access], width: int, layout: Layout) -> int:
    return sum(get_bytes(each.buffer.dtype) for each in accesses) * width * layout.rows_per_block


class LongRows:
    def __init__(self, tiling: Tiling, device: Device, choices: Choices) -> None:
        self.tiling = tiling
        self._device = device
        self._choices = choices
        self._width = tiling.slice_width(device)
        self.slices = (tiling.part.width + (self._width - 1)) // self._width

    def ways(self, has_alternatives: bool) -> list[Specialisation]:
        """Return the ways to run it, of which the first whose conditions hold is the best.

        Without `has_alternatives` there is just one, which is right for every size.
        """
        is_short_merge = predicate(-self.slices + self._most_merged_slices)
        ways: list[Specialisation] = []
        for condition, way in (
            (is_short_merge * self._should_loop(), self._looped),
            (is_short_merge, self._split),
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
            return self._looped()
        return Specialisation((), (Launch((alone(self.tiling, self._device, self._choices),)),))

    @cached_property
    def layout(self) -> Layout:
        """The layout of the last pass over a slice. All have the same threads."""
        parts = sliced(self.tiling.part, self._width, Scopes(1, False, False)).parts
        return self._over_slices([part for part in parts if part.slice][-1]).layout

    def _should_loop(self) -> Index:
        """Return whether blocks that loop over their rows fill the GPU, or finish soon anyway."""
        part = self.tiling.part
        width = part.width.constant
        if width is None or not any(total.reduces_row for total in part.reductions):
            return Index.of(0)
        moved = _bytes_of_a_block(large_accesses(part), width, self.layout)
        if moved <= LAUNCH_BYTES:
            return ONE
        if moved > MOST_LOOPED_BYTES:
            return Index.of(0)
        blocks = BLOCKS_TO_FILL * self._device.multiprocessors
        return predicate(part.row_count - blocks * self.layout.rows_per_block)

    def _looped(self) -> Specialisation:
        scopes = Scopes(self.layout.rows_per_block, shares_partials=True, shares_statistics=True)
        parts = sliced(self.tiling.part, self._width, scopes).parts
        tasks = [self._over_slices(p) if p.slice else self._merge_in_block(p) for p in parts]
        return Specialisation((), (Launch(tuple(tasks), loops_over_slices=True),))

    def _split(self) -> Specialisation:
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
        choices = self._choices
        if choices.holding is Holding.SHARED:
            choices = replace(choices, holding=None)
        threads = choices.threads_per_row or self.tiling.threads_of_slice(self._device)
        choices = replace(choices, threads_per_row=threads)
        return alone(replace(self.tiling, part=part), self._device, choices)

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
        return alone(Contiguous(part, vector=1), self._device, Choices())

    def _merge_in_block(self, part: Part) -> Task:
        """Lay out a merge for just those rows of which the block has slices."""
        slices = self.slices.constant or self._most_merged_slices
        layout = Layout(
            self.slices.constant,
            vector=1,
            threads_per_row=round_up(-(-slices // MERGED_SLICES_PER_THREAD)),
            rows_per_block=self.layout.rows_per_block,
        )
        return Task(part, hold_row(part, layout, slices, self._device, Holding.EARLY))
