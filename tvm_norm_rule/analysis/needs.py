"""Finds what the elements of each output need, and by that which of its axes run along a row."""

from dataclasses import dataclass, replace

from ..compat import Buffer
from ..ir.graph import Branch, Reduction, Value, ancestry, loads_in, reductions_in
from ..ir.index import (
    ONE,
    Axis,
    Index,
    axis,
    digits,
    flattened,
    product,
)
from ..ir.inverse import refine
from ..ir.refusal import Cause, Declined
from ..ir.tensor_scales import pieces_for_scaling
from .program import Box, Program
from .trace import Read, Tracer

# Each part is a branch of the kernel with code of its own. A packed q, k and v has three.
MAX_PARTS = 16

Offsets = list[tuple[Buffer, Index]]


@dataclass(frozen=True)
class Needs:
    """What the elements of a box need, each in terms of the box's axes."""

    box: Box
    width: Index | None  # of its widest reductions
    totals: list[Index]  # which result of each of those it needs
    total_count: Index  # how many results the first of them has
    reads: Offsets
    reduced_reads: Offsets  # for the terms of reductions, so also in terms of their columns

    def substituted(self, values: dict[Axis, Index], axes: tuple[Axis, ...]) -> "Needs":
        if all(old.index == new for old, new in values.items()):
            return self
        return replace(
            self,
            box=self.box.substituted(values, axes),
            totals=[index.substituted(values) for index in self.totals],
            reads=[(buffer, at.substituted(values)) for buffer, at in self.reads],
            reduced_reads=[(buffer, at.substituted(values)) for buffer, at in self.reduced_reads],
        )


def needs_of_outputs(program: Program) -> list[Needs]:
    """Trace each output, and cut it wherever different norms meet in it."""
    boxes = program.outputs()
    if not boxes:
        raise Declined(Cause.NOT_A_NORM, "it writes none of its parameters")
    has_several = len(boxes) > 1
    found = []
    while boxes:
        box = boxes.pop(0)
        tracer = Tracer(program, column=None)
        _, value = tracer.written(box)
        halves = _cut_between_norms(box, value)
        # Scales in tiles are padded to whole tiles, whose order scatters the padding.
        if not halves and has_several and (padding := _padding_of_scales(value)):
            halves = box.sides_of(padding.condition)
        if halves:
            boxes[:0] = halves
        else:
            found.append(_needs_of(program, box, tracer.reads))
        if len(found) + len(boxes) > MAX_PARTS:
            reason = f"its outputs have more than {MAX_PARTS} different pieces"
            raise Declined(Cause.TOO_LARGE, reason)
    return found


def _padding_of_scales(value: Value) -> Branch | None:
    """Return the choice between what comes from a maximum and what needs no reduction, if any."""
    # A conversion or a view of the bits may follow the padding.
    while len(value.args) == 1 and not isinstance(value, Reduction):
        (value,) = value.args
    if not isinstance(value, Branch):
        return None
    needed = [reductions_in(ancestry([side])) for side in value.sides]
    has_maximum = any(not total.is_sum for totals in needed for total in totals)
    return value if has_maximum and not all(needed) else None


def _cut_between_norms(box: Box, value: Value) -> list[Box]:
    """Return the halves of the box at the outermost branch between two norms.

    Its sides have other reductions, or it picks between rows that are scaled in different ways. In
    one part, those would have both ways computed.
    """
    outside_reductions = ancestry([value], stop=lambda each: isinstance(each, Reduction))
    branches = [each for each in reversed(outside_reductions) if isinstance(each, Branch)]
    if all(not all(side.reads_memory for side in branch.sides) for branch in branches):
        # It is padding. With the outer axes cut first, its pieces are long runs in memory.
        branches.sort(key=lambda each: [a not in each.condition.axes for a in box.axes])
    for branch in branches:
        then, otherwise = (set(reductions_in(ancestry([side]))) for side in branch.sides)
        picks_rows = any(branch.condition.axes <= total.axes for total in then)
        halves = box.cut(branch.condition) if then != otherwise or picks_rows else []
        if halves:
            return halves
    return []


def _needs_of(program: Program, box: Box, reads: list[Read]) -> Needs:
    widths = [read.width for read in reads if read.width is not None]
    width = max(widths, key=lambda each: each.nominal, default=None)
    widest = [read for read in reads if width is not None and read.width == width]
    totals = [offset for _, offset in offsets_of(program, widest)]
    # Where a lookup picks the result, it varies along the axes of the lookup's own offset.
    lookups = ancestry(value for total in totals for value in total.lookups)
    totals += [load.access.offset for load in loads_in(lookups)]
    return Needs(
        box,
        width,
        totals,
        total_count=product(program.sizes.shape(widest[0].buffer)) if widest else ONE,
        reads=offsets_of(program, [read for read in reads if not read.is_reduced]),
        reduced_reads=offsets_of(program, [read for read in reads if read.is_reduced]),
    )


def offsets_of(program: Program, reads: list[Read]) -> Offsets:
    return [
        (read.buffer, flattened(read.point, program.sizes.shape(read.buffer))) for read in reads
    ]


def choose_axes(needs: Needs) -> tuple[Needs, list[Axis]]:
    """Return the box with its axes split as its reductions need, and those that run along a row.

    An axis runs along a row if all its elements need the same results of the reductions.
    """
    if needs.width is None:
        return needs, list(needs.box.axes[-1:])
    flat = needs.substituted(*needs.box.flattening()) if needs.box.axes else needs
    for whole in (needs, flat):
        finer = refine(whole.box.axes, whole.totals)
        found = whole.substituted(finer.old, finer.axes)
        free = [a for a in finer.axes if not any(a in total.axes for total in found.totals)]
        for start in reversed(range(len(free) + 1)):  # any further axes repeat the row
            if product(a.extent for a in free[start:]) == needs.width:
                return found, free[start:]
        if _reduces_other_data(found) and len(free) > 1:  # then any run of elements is a row
            return _in_long_pieces(needs) or (found, free[-1:])
        width = product(a.extent for a in free).nominal
        sums_each_row_once = found.box.size.nominal <= needs.total_count.nominal * width
        if width >= needs.width.nominal or sums_each_row_once:
            return found, free
    reason = "the views behind it scatter each row, so its sums would be done many times"
    raise Declined(Cause.NOT_ROW_WISE, reason)


def _reduces_other_data(needs: Needs) -> bool:
    """Return whether all elements need the same results, of tensors that they do not read."""
    reduced = {buffer for buffer, _ in needs.reduced_reads}
    is_same_result = not any(total.axes for total in needs.totals)
    return is_same_result and reduced.isdisjoint(buffer for buffer, _ in needs.reads)


def _in_long_pieces(needs: Needs) -> tuple[Needs, list[Axis]] | None:
    """Return the box as few long rows, if its own would do the reductions too often."""
    size = needs.box.size.constant
    terms = needs.width and needs.width.constant
    count = pieces_for_scaling(size, terms) if size and terms else None
    if count is None:
        return None
    length = needs.box.size // count
    piece, in_piece = axis("piece", count), axis("in_piece", length)
    point = digits(piece * length + in_piece, [each.extent for each in needs.box.axes])
    axes = (*piece.axes, *in_piece.axes)
    return needs.substituted(dict(zip(needs.box.axes, point)), axes), list(in_piece.axes)
