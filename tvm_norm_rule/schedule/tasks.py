"""What a launch consists of, and how parts share one."""

from dataclasses import dataclass, field, replace

from ..compat import Buffer
from ..ir.index import Index
from ..ir.norm import Part
from .device import Device
from .layout import Holding, Layout, Request
from .odd_width import relayed_accesses
from .registers import LIKELY_EARLY_WIDTH, hold_row
from .threads import in_block, other_thread_counts, spread, sums_in_order
from .tiling import Tiling, picture_in_strands


@dataclass(frozen=True)
class Task:
    """A part, as it lies over the threads of a block."""

    part: Part
    layout: Layout
    # Gives a slice its row's statistics. The block runs it while the slice's loads are in flight.
    merge: "Task | None" = None


@dataclass(frozen=True)
class Launch:
    """One kernel. Each task has a run of its blocks, with a block for each slice of its rows."""

    tasks: tuple[Task, ...]
    walks: bool = False  # instead, a block runs all the tasks in turn, over all slices of its rows


@dataclass(frozen=True)
class Specialisation:
    """The launches for sizes that meet all the conditions, which the host tests."""

    conditions: tuple[Index, ...]
    launches: tuple[Launch, ...]
    workspaces: dict[Buffer, Index] = field(default_factory=dict)

    def followed_by(self, other: "Specialisation") -> "Specialisation":
        return Specialisation(
            self.conditions + other.conditions,
            self.launches + other.launches,
            self.workspaces | other.workspaces,
        )


def side_by_side(
    tilings: list[Tiling], device: Device, request: Request, capacity: int | None = None
) -> Launch:
    """Lay out the parts of one kernel. A symbolic width is at most `capacity`, if that is given."""
    if len(tilings) == 1:
        return Launch((alone(tilings[0], device, request, capacity),))

    parts = [tiling.part for tiling in tilings]
    if request.holding is Holding.SHARED:  # their shared memory would add up
        request = replace(request, holding=Holding.LATE)
    # A number of threads is asked for rows like the first. Others take the blocks as they are.
    for_others = replace(request, threads_per_row=None)
    layouts = [
        spread(tiling, device, request if tiling.part.width == parts[0].width else for_others)
        for tiling in tilings
    ]
    block_threads = max(
        layout.threads
        for layout, part in zip(layouts, parts)
        if part.reductions or part is parts[0]
    )
    tasks = []
    for part, own in zip(parts, layouts):
        layout = in_block(own, block_threads, device)
        held = hold_row(part, layout, layout.width or capacity, device, request.holding)
        tasks.append(Task(part, held))
    return Launch(tuple(tasks))


def alone(tiling: Tiling, device: Device, request: Request, capacity: int | None = None) -> Task:
    """Lay out a part that has its kernel's blocks and shared memory to itself."""
    part = tiling.part
    capacity = part.width.constant or capacity
    if picture := picture_in_strands(tiling):
        layout = hold_row(part, spread(picture, device, request), capacity, device, request.holding)
        if layout.holding.in_registers and sums_in_order(layout, picture, device):
            return Task(part, layout)

    layout = spread(tiling, device, request)
    if capacity and relayed_accesses(part, layout, capacity, device):
        # Early weights would take a register each.
        relayed = hold_row(part, layout, capacity, device, request.holding or Holding.LATE)
        if relayed.holding.keeps_values:
            return Task(part, replace(relayed, relays=True))

    held = hold_row(part, layout, capacity, device, request.holding)
    if held.holding is Holding.LATE and request.holding is None and not request.threads_per_row:
        # Other threads may fill the register files better, and leave room for early weights.
        for threads in other_thread_counts(tiling, device):
            other = spread(tiling, device, replace(request, threads_per_row=threads))
            other = hold_row(part, other, capacity, device, None)
            if other.holding is Holding.EARLY and (capacity or 0) <= LIKELY_EARLY_WIDTH:
                return Task(part, other)
    return Task(part, held)
