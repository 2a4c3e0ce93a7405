"""Turns a norm into launches, with alternatives for what is known only at run time."""

import math
from dataclasses import dataclass, replace

from ..compat import Buffer
from ..ir.aliasing import pairs_in
from ..ir.index import ZERO, predicate
from ..ir.norm import Norm, Part
from ..ir.printing import format_norm
from .assumptions import Assumption, assumptions
from .device import Device
from .layout import BLOCK_THREADS, Holding, Request
from .long_rows import LongRows, is_long
from .plan import Plan
from .slices import can_slice
from .tasks import Launch, Specialisation, side_by_side
from .threads import columns_across, most_threads, spread, thread_counts, vectors_per_thread
from .tiling import Tiling, tiling_of

# Each is a kernel of its own, for the symbolic widths that so many threads keep in registers. A row
# fills at least half of one, and so leaves enough bytes in flight.
SYMBOLIC_THREADS = (4, 8, 16, 32, 64, 128, 256, 512)
# Widths that are no multiple of a full vector are rare, and each kernel takes time to build.
SYMBOLIC_THREADS_IF_UNALIGNED = (32, 128, 256)


@dataclass(frozen=True)
class Arrangement:
    """All that the code generator needs to know."""

    plan: Plan  # what users are told
    specialisations: tuple[Specialisation, ...]  # the first that applies runs; the last always does
    outputs: frozenset[Buffer]
    may_be_one: frozenset[tuple[Buffer, Buffer]]  # an input and an output, as one tensor

    def with_dependent_launch(self) -> "Arrangement":
        return replace(self, plan=replace(self.plan, dependent_launch=True))


def arrange(norm: Norm, device: Device, request: Request) -> Arrangement:
    """Return the norm's launches. The plan tells of those for the best-aligned sizes."""
    plans: list[Plan] = []
    found: list[Specialisation] = []
    for conditions, parts in _useful_assumptions(norm.parts):
        plan, for_parts = _for_each_width(norm.kind, parts, device, request, is_best=not plans)
        plans.append(plan)
        found += [replace(each, conditions=conditions + each.conditions) for each in for_parts]
    possible = tuple(each for each in found if ZERO not in each.conditions)
    outputs = frozenset(output.access.buffer for output in norm.outputs)
    pairs = (pair for pair in pairs_in(norm.parts) if pair.is_safe and pair.is_ordered)
    may_be_one = frozenset((pair.source, pair.result) for pair in pairs)
    return Arrangement(replace(plans[0], formula=format_norm(norm)), possible, outputs, may_be_one)


def candidate_requests(norm: Norm, device: Device) -> list[Request]:
    """Return the default request, and then the others that are worth timing."""
    default = arrange(norm, device, Request()).plan
    counts = thread_counts(device)

    def scaled(factor: float) -> int:
        return next((n for n in counts if n >= default.threads_per_row * factor), counts[-1])

    # Fewer threads, or those would limit the rows on a multiprocessor before shared memory does.
    staged = [Request(scaled(factor), holding=Holding.SHARED) for factor in (0.5, 0.25)]
    return [
        Request(),
        *(Request(scaled(factor)) for factor in (2, 0.5, 4)),
        Request(holding=Holding.LATE if default.preloads else Holding.EARLY),
        Request(block_threads=BLOCK_THREADS // 2),
        Request(block_threads=BLOCK_THREADS * 2),
        *(request for request in staged if arrange(norm, device, request).plan.stages_row),
        Request(streams=True),
    ]


def _useful_assumptions(parts: tuple[Part, ...]) -> list[Assumption]:
    """Leave out those on the width where the vectors all lie across rows, whatever it is."""
    found = list(assumptions(parts))
    tilings = (tiling_of(part, len(parts) == 1) for _, assumed in found for part in assumed)
    return found[-1:] if all(each.across and each.vector == 1 for each in tilings) else found


def _for_each_width(
    kind: str, parts: tuple[Part, ...], device: Device, request: Request, is_best: bool
) -> tuple[Plan, list[Specialisation]]:
    """Return the specialisations that together cover every width, and a plan that names them."""
    tilings = [tiling_of(part, is_alone=len(parts) == 1) for part in parts]
    short = _for_short_rows(tilings, device, request, is_best)

    long = [each for each in tilings if is_long(each, device, request) and can_slice(each.part)]
    whole = [each for each in tilings if each not in long]
    together = [side_by_side(whole, device, request)] if whole else []
    plans = [Plan.of(kind, task.layout) for launch in together for task in launch.tasks]
    general = [Specialisation((), tuple(together))]
    unplanned = general[0]
    for tiling in reversed(long):
        rows = LongRows(tiling, device, request)
        ways = rows.ways(has_alternatives=is_best and len(parts) == 1)
        plans.insert(0, _plan_of_slices(kind, rows, ways))
        general = [way.followed_by(rest) for way in ways for rest in general]
        unplanned = (rows.without_workspace() if ways[-1].workspaces else ways[-1]).followed_by(
            unplanned
        )
    if general[-1].workspaces:  # those run only where Relax provides the memory
        general.append(unplanned)

    plan = replace(plans[0], others=tuple(plans[1:]), kept_up_to=max(short, default=0))
    return plan, [*short.values(), *general]


def _plan_of_slices(kind: str, rows: LongRows, ways: list[Specialisation]) -> Plan:
    """Report the layout of a slice, and the launches that few rows take."""
    for_few = next((way for way in ways if not way.launches[0].walks), None)
    slices = rows.slices.constant or 0
    return replace(
        Plan.of(kind, rows.layout),
        width=rows.tiling.part.width.constant,
        slice_width=rows.layout.width or 0,
        blocks_per_row=slices if for_few else 1,
        launches=len(for_few.launches) if for_few else 1,
    )


def _for_short_rows(
    tilings: list[Tiling], device: Device, request: Request, is_best: bool
) -> dict[int, Specialisation]:
    """Return those that keep a row of symbolic width in registers, by their widest row."""
    symbolic = [tiling for tiling in tilings if tiling.part.width.constant is None]
    if not symbolic:
        return {}
    widths = [tiling.part.width for tiling in symbolic]
    found: dict[int, Specialisation] = {}
    for threads, capacity in _tiers(symbolic[0], device, is_best):
        launch = side_by_side(tilings, device, Request(threads, streams=request.streams), capacity)
        if _keeps_symbolic_rows(launch):
            fits = tuple(predicate(-width + capacity) for width in widths)
            if len(tilings) == 1:  # a narrower row has gone to an earlier kernel
                (task,) = launch.tasks
                layout = replace(task.layout, least_width=max(found, default=0))
                launch = Launch((replace(task, layout=layout),))
            found[capacity] = Specialisation(fits, (launch,))
    return found


def _tiers(tiling: Tiling, device: Device, is_best: bool) -> list[tuple[int | None, int]]:
    """Return the threads of a row and the widest row, for each kernel of a symbolic width."""
    if tiling.across:
        layout = spread(tiling, device, Request())
        sums = layout.threads_per_row * layout.accumulators * layout.strands.count
        return [(None, sums * columns_across(tiling))]
    each = vectors_per_thread(tiling) * tiling.vector
    # A group's vectors lie in one slot, which takes so many threads.
    fewest = math.ceil(max(tiling.part.group_sizes, default=0) / tiling.vector)
    counts = SYMBOLIC_THREADS if is_best else SYMBOLIC_THREADS_IF_UNALIGNED
    return [(count, count * each) for count in counts if fewest <= count <= most_threads(device)]


def _keeps_symbolic_rows(launch: Launch) -> bool:
    layouts = [task.layout for task in launch.tasks]
    return all(layout.holding.in_registers for layout in layouts if layout.width is None)
