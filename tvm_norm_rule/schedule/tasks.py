"""What a launch consists of, and how parts share one."""

from dataclasses import dataclass, field, replace

from ..compat import Buffer
from ..ir.index import Index
from ..ir.norm import Part
from .device import Device
from .layout import Choices, Holding, Layout
from .registers import hold_row
from .tiling import Tiling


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
    # Instead, a block runs all the tasks in turn, over all slices of its rows.
    loops_over_slices: bool = False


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
    tilings: list[Tiling], device: Device, choices: Choices, capacity: int | None = None
) -> Launch:
    """Lay out the parts of one kernel. A symbolic width is at most `capacity`, if that is given."""
    if len(tilings) == 1:
        return Launch((alone(tilings[0], device, choices, capacity),))

    parts = [tiling.part for tiling in tilings]
    if choices.holding is Holding.SHARED:  # their shared memory would add up
        choices = replace(choices, holding=Holding.LATE)
    # A number of threads is asked for rows like the first. Others take the blocks as they are.
    for_others = replace(choices, threads_per_row=None)
    layouts = [
        tiling.threads(device, choices if tiling.part.width == parts[0].width else for_others)
        for tiling in tilings
    ]
    block_threads = max(
        layout.threads
        for layout, part in zip(layouts, parts)
        if part.reductions or part is parts[0]
    )
    tasks = []
    for tiling, own in zip(tilings, layouts):
        part = tiling.part
        layout = tiling.in_block(own, block_threads, device)
        held = hold_row(part, layout, layout.width or capacity, device, choices.holding)
        tasks.append(Task(part, held))
    return Launch(tuple(tasks))


def alone(tiling: Tiling, device: Device, choices: Choices, capacity: int | None = None) -> Task:
    """Lay out a part that has its kernel's blocks and shared memory to itself."""
    part = tiling.part
    return Task(part, tiling.alone(device, choices, part.width.constant or capacity))
