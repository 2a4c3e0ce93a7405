"""Turns a norm into launches, with alternatives for what is known only at run time."""

from dataclasses import dataclass, replace

from ..compat import Buffer
from ..ir.aliasing import pairs_in
from ..ir.graph import ancestry, loads_in
from ..ir.index import ZERO, predicate
from ..ir.norm import TENSOR_SCALE, Norm, Part
from ..ir.printing import format_norm
from .assumptions import Assumption, assumptions
from .choice import tiling_of
from .device import Device
from .layout import BLOCK_THREADS, Choices, Holding
from .long_rows import LongRows, is_long
from .padding import Bordered, split_at_border
from .plan import Plan
from .slices import can_slice
from .tasks import Launch, Specialisation, alone, side_by_side
from .tiling import Tiling


@dataclass(frozen=True)
class Arrangement:
    """All that the code generator needs to know."""

    plan: Plan  # what users are told
    specialisations: tuple[Specialisation, ...]  # the first that applies runs; the last always does
    outputs: frozenset[Buffer]
    may_be_one: frozenset[tuple[Buffer, Buffer]]  # an input and an output, as one tensor

    def with_dependent_launch(self) -> "Arrangement":
        return replace(self, plan=replace(self.plan, dependent_launch=True))


def arrange(norm: Norm, device: Device, choices: Choices) -> Arrangement:
    """Return the norm's launches. The plan tells of those for the best-aligned sizes."""
    plans: list[Plan] = []
    found: list[Specialisation] = []
    for conditions, parts in _useful_assumptions(norm.parts):
        plan, for_parts = _for_each_width(norm.kind, parts, device, choices, is_best=not plans)
        plans.append(plan)
        found += [replace(each, conditions=conditions + each.conditions) for each in for_parts]
    possible = tuple(each for each in found if ZERO not in each.conditions)
    outputs = frozenset(output.access.buffer for output in norm.outputs)
    pairs = (pair for pair in pairs_in(norm.parts) if pair.is_safe and pair.is_ordered)
    may_be_one = frozenset((pair.source, pair.result) for pair in pairs)
    plan = replace(plans[0], dtype=_type_of_rows(norm.parts[0]), formula=format_norm(norm))
    return Arrangement(plan, possible, outputs, may_be_one)


def _type_of_rows(part: Part) -> str:
    loads = loads_in(ancestry(part.reductions)) + part.loads
    return next((load.dtype for load in loads if load.per_column), "")


def candidate_choices(norm: Norm, device: Device) -> list[Choices]:
    """Return the default choices, and then the others that are worth timing."""
    default = arrange(norm, device, Choices()).plan.layout
    counts = device.thread_counts

    def scaled(factor: float) -> int:
        return next((n for n in counts if n >= default.threads_per_row * factor), counts[-1])

    def is_staged(choices: Choices) -> bool:
        return arrange(norm, device, choices).plan.layout.holding is Holding.SHARED

    # Fewer threads, or those would limit the occupancy before shared memory does.
    staged = [Choices(scaled(factor), holding=Holding.SHARED) for factor in (0.5, 0.25)]
    return [
        Choices(),
        *(Choices(scaled(factor)) for factor in (2, 0.5, 4)),
        Choices(holding=Holding.LATE if default.holding is Holding.EARLY else Holding.EARLY),
        Choices(block_threads=BLOCK_THREADS // 2),
        Choices(block_threads=BLOCK_THREADS * 2),
        *filter(is_staged, staged),
        Choices(streams=True),
    ]


def _useful_assumptions(parts: tuple[Part, ...]) -> list[Assumption]:
    """Leave out those on the width if no vector depends on it."""
    found = list(assumptions(parts))
    tilings = (tiling_of(part, len(parts) == 1) for _, assumed in found for part in assumed)
    return found if any(each.gains_from_aligned_width for each in tilings) else found[-1:]


def _for_each_width(
    kind: str, parts: tuple[Part, ...], device: Device, choices: Choices, is_best: bool
) -> tuple[Plan, list[Specialisation]]:
    """Return the specialisations that together cover every width, and a plan that names them."""
    tilings = [tiling_of(part, is_alone=len(parts) == 1) for part in parts]
    short = _for_short_rows(tilings, device, choices, is_best)

    # The rows of a tensor's scaling are cut to fill the GPU as they are.
    may_be_long = [] if kind == TENSOR_SCALE and parts[0].rows else tilings
    long = [each for each in may_be_long if is_long(each, device, choices) and can_slice(each.part)]
    whole = [each for each in tilings if each not in long]
    together = [side_by_side(whole, device, choices)] if whole else []
    layouts = [task.layout for launch in together for task in launch.tasks]
    plans = [Plan(kind, layout.width, (layout,)) for layout in layouts]
    general = [Specialisation((), tuple(together))]
    unplanned = general[0]
    for tiling in reversed(long):
        rows = LongRows(tiling, device, choices)
        ways = rows.ways(has_alternatives=is_best and len(parts) == 1)
        plans.insert(0, _plan_of_slices(kind, rows, ways))
        general = [way.followed_by(rest) for way in ways for rest in general]
        unplanned = (rows.without_workspace() if ways[-1].workspaces else ways[-1]).followed_by(
            unplanned
        )
    if general[-1].workspaces:  # those run only where Relax provides the memory
        general.append(unplanned)

    if len(parts) == 1 and long and (bordered := split_at_border(parts[0])):
        plan, ways = _with_border(kind, bordered, device, choices, is_best)
        return replace(plan, width=plans[0].width), [*ways, unplanned]

    plan = replace(
        plans[0], layouts=tuple(each.layout for each in plans), kept_up_to=max(short, default=0)
    )
    return plan, [*short.values(), *general]


def _with_border(
    kind: str, bordered: Bordered, device: Device, choices: Choices, is_best: bool
) -> tuple[Plan, list[Specialisation]]:
    """Return the ways to its statistics, each with the scaling of the lines behind it."""
    plan, ways = _for_each_width(kind, (bordered.statistics,), device, choices, is_best)
    lines = alone(bordered.lines, device, Choices())
    scaling = Specialisation((), (Launch((lines,)),), bordered.workspaces)
    plan = replace(plan, layouts=(plan.layout, lines.layout), launches=plan.launches + 1)
    last = next(at for at, way in enumerate(ways) if not way.conditions)
    return plan, [way.followed_by(scaling) for way in ways[: last + 1]]


def _plan_of_slices(kind: str, rows: LongRows, ways: list[Specialisation]) -> Plan:
    """Report the layout of a slice, and the launches that few rows take."""
    plan = Plan(kind, rows.tiling.part.width.constant, (rows.layout,))
    for_few = next((way for way in ways if not way.launches[0].loops_over_slices), None)
    if for_few is None:
        return plan
    return replace(plan, blocks_per_row=rows.slices.constant, launches=len(for_few.launches))


def _for_short_rows(
    tilings: list[Tiling], device: Device, choices: Choices, is_best: bool
) -> dict[int, Specialisation]:
    """Return those that keep a row of symbolic width in registers, by their widest row."""
    symbolic = [tiling for tiling in tilings if tiling.part.width.constant is None]
    if not symbolic:
        return {}
    widths = [tiling.part.width for tiling in symbolic]
    found: dict[int, Specialisation] = {}
    for threads, capacity in symbolic[0].symbolic_tiers(device, is_best):
        launch = side_by_side(tilings, device, Choices(threads, streams=choices.streams), capacity)
        if _keeps_symbolic_rows(launch):
            fits = tuple(predicate(-width + capacity) for width in widths)
            if len(tilings) == 1:  # a narrower row has gone to an earlier kernel
                (task,) = launch.tasks
                layout = replace(task.layout, least_width=max(found, default=0))
                launch = Launch((replace(task, layout=layout),))
            found[capacity] = Specialisation(fits, (launch,))
    return found


def _keeps_symbolic_rows(launch: Launch) -> bool:
    layouts = [task.layout for task in launch.tasks]
    return all(layout.holding.in_registers for layout in layouts if layout.width is None)
