"""Lays a function's outputs over rows and columns, in as few parts as will share their work.

The places are proposed by looking at what two outputs both read. Whether a result is right does not
rest on that: each place is inverted, which proves that an element is written exactly once, and the
value is then traced at that very element.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.graph import ancestry, loads_in
from ..ir.index import (
    COLUMN,
    ZERO,
    Axis,
    Index,
    axis,
    flattened,
    in_bounds,
    maximum,
    predicate,
    product,
)
from ..ir.inverse import invert, refine
from ..ir.norm import PACK_SIZES, Output, Part
from ..ir.refusal import Cause, Declined
from .needs import Needs, Offsets, choose_axes, needs_of_outputs, offsets_of
from .program import Box, Program
from .trace import Tracer, not_row_wise

# Each proposal is traced in full, and the first or second nearly always wins.
_MAX_PROPOSALS = 4
# The columns that one thread holds together.
_VECTOR = max(PACK_SIZES)


class Place(NamedTuple):
    """Which row and which column each point of a box goes to."""

    row: Index
    column: Index


def place_outputs(program: Program) -> tuple[Part, ...]:
    """Return the parts that write all the outputs. The largest that reduces comes first."""
    builders: list[_PartBuilder] = []
    all_needs = needs_of_outputs(program)
    for needs in sorted(all_needs, key=_rank):
        if not any(builder.try_to_add(needs) for builder in builders):
            builders.append(_PartBuilder.starting_with(program, needs))
    parts = [builder.part for builder in builders]
    # The smallest pieces of padding are the most scattered, and would make a slow end of a launch.
    return (*(part for part in parts if part.loads), *(p for p in reversed(parts) if not p.loads))


def _rank(needs: Needs) -> tuple[bool, bool, int]:
    """Put first what reduces, then what fills its box, and then the largest."""
    return needs.width is None, bool(needs.box.conditions), -needs.box.size.nominal


def _distinct_loads(part: Part) -> int:
    """Count the loads, where those of neighbouring columns that share a vector count once."""
    if part.column is None or part.width.alignment % _VECTOR:
        return len(part.loads)
    in_vector = {
        part.column: axis("vector", part.width // _VECTOR) * _VECTOR + axis("lane", _VECTOR)
    }
    accesses = (load.access for load in part.loads)
    return len({(each.buffer, each.offset.substituted(in_vector) // _VECTOR) for each in accesses})


class _PartBuilder:
    """Adds outputs to one part. All share a tracer, so that equal loads are one value."""

    def __init__(self, program: Program, rows: tuple[Axis, ...], column: Index, tracer: Tracer):
        self.part = Part(rows, column.axis, ())
        self._program = program
        self._tracer = tracer
        self._row = _linear_index(rows)
        self._column = column
        self._reads: Offsets = []  # the first of `tracer.reads`, as far as they were needed

    @staticmethod
    def starting_with(program: Program, needs: Needs) -> "_PartBuilder":
        """Return a builder whose rows and columns are those of this box, with the box added."""
        needs, columns = choose_axes(needs)
        rows = tuple(each for each in needs.box.axes if each not in columns)
        width = product(each.extent for each in columns)
        column = axis(COLUMN, width if needs.width is None else maximum(width, needs.width))
        builder = _PartBuilder(program, rows, column, Tracer(program, column, needs.width))
        own_place = Place(_linear_index(rows), _linear_index(columns))
        builder._add_at_best_place(needs, own_place, needs.reduced_reads)
        return builder

    def try_to_add(self, needs: Needs) -> bool:
        """Add the box and return True, unless it is better off as a part of its own."""
        self._reads += offsets_of(self._program, self._tracer.reads[len(self._reads) :])
        flat = _linear_index(needs.box.axes)
        in_order = None
        if needs.box.size == self.part.row_count:
            in_order = Place(flat, ZERO)
        elif needs.box.size == self.part.row_count * self.part.width:
            in_order = Place(*divmod(flat, self.part.width))
        try:
            self._add_at_best_place(needs, in_order, self._reads)
        except Declined:
            return False
        return True

    def _add_at_best_place(self, needs: Needs, in_order: Place | None, known: Offsets) -> None:
        """Add the box at the place that needs the fewest loads. `known` is what the part reads."""
        is_first = not self.part.outputs
        candidates = []
        errors = []
        for place in self._proposals(needs, in_order, known):
            try:
                with self._tracer.attempt():
                    output = self._output(needs.box, place, is_first and place is in_order)
            except Declined as declined:
                errors.append(declined)
                continue
            part = replace(self.part, outputs=(*self.part.outputs, output))
            if not is_first and not self._shares_work(part, output):
                continue
            if len({load.access.buffer for load in part.loads}) == len(part.loads):
                self.part = part  # nothing beats one load of each tensor
                return
            candidates.append(part)
        if not candidates:
            raise errors[0] if errors else not_row_wise()
        self.part = min(candidates, key=_distinct_loads)

    def _shares_work(self, part: Part, output: Output) -> bool:
        """Return whether the output needs no new reduction, or shares a load of the rows."""
        if len(part.reductions) == len(self.part.reductions):
            return True
        shared = set(loads_in(ancestry([output.value]))).intersection(self.part.loads)
        return any(load.per_column and load.axes.issuperset(part.rows) for load in shared)

    def _proposals(self, needs: Needs, in_order: Place | None, known: Offsets) -> Iterator[Place]:
        """Yield the order of the box's axes, then each place where the part reads the same data."""
        seen = {in_order}
        if in_order:
            yield in_order
        if packed := self._packed_place(needs):
            seen.add(packed)
            yield packed
        axes = [*self.part.rows, *self._column.axes]
        first_read = dict(reversed(known))
        for buffer, offset in needs.reads:
            if buffer not in first_read or len(seen) > _MAX_PROPOSALS:
                continue
            inverse = invert(first_read[buffer], axes, offset)
            if inverse is None:
                continue
            point = dict.fromkeys(axes, ZERO) | inverse.point
            row, column = (each.substituted(point) for each in (self._row, self._column))
            place = Place(needs.box.simplified(row), needs.box.simplified(column))
            if place not in seen:
                seen.add(place)
                yield place

    def _packed_place(self, needs: Needs) -> Place | None:
        """Return every k-th column, if it has an integer for so many. Those may be packed in it."""
        count = (self.part.row_count * self.part.width).divided(needs.box.size)
        is_integer = "int" in str(needs.box.producer.store.buffer.dtype)
        if not is_integer or count is None or count.constant not in PACK_SIZES:
            return None
        return Place(*divmod(_linear_index(needs.box.axes) * count, self.part.width))

    def _output(self, box: Box, place: Place, is_own_place: bool) -> Output:
        """Return the output that writes the box, with each element at its place in the part.

        For the place that the part's rows and columns were made from, `is_own_place` is true.
        """
        finer = refine(box.axes, place)
        box = box.substituted(finer.old, finer.axes)
        place = Place(place.row.substituted(finer.old), place.column.substituted(finer.old))
        element, conditions = self._element_at_each_place(box, place, is_own_place)
        box = box.substituted(element, ())
        if ZERO in box.conditions:
            raise not_row_wise()

        sizes = self._program.sizes
        buffer = box.producer.store.buffer
        extents = sizes.extents(box.producer)
        loops = {loop: in_bounds(index, extents[loop]) for loop, index in box.loops.items()}
        point = tuple(map(in_bounds, box.point, sizes.shape(buffer)))
        box = replace(box, loops=loops, point=point)
        point, value = self._tracer.written(box)
        access = sizes.access(buffer, point)

        per_column = value.per_column or access.per_column or place.column != 0
        conditions += box.conditions
        guard = [condition.predicate for condition in conditions if condition.predicate]
        if not per_column:  # one thread stores it, so it needs no test for the first column
            guard = [test for test in guard if test.index != predicate(-self._column)]
        return Output(access, value, tuple(guard), per_column, self._tracer.checks(box, value))

    def _element_at_each_place(
        self, box: Box, place: Place, is_own_place: bool
    ) -> tuple[dict[Axis, Index], tuple[Index, ...]]:
        """Return the box's axes in terms of row and column, and where there is such an element.

        Decline unless that proves each element of the box to be written exactly once.
        """
        reason = f"the elements of {box.producer.name} have no order along its rows"
        unproven = Declined(Cause.NOT_ROW_WISE, reason)

        # At least once: every element's place lies within the part.
        is_in_row = place.column == 0 or box.keeps_below(place.column, self.part.width)
        if not is_own_place and not (is_in_row and box.keeps_below(place.row, self.part.row_count)):
            raise unproven

        # No two elements have the same place: both maps have an inverse.
        rows = invert(place.row, box.axes, self._row)
        columns = invert(place.column, box.axes, self._column)
        if rows is None or columns is None or ZERO in rows.conditions + columns.conditions:
            raise unproven

        # A place names one whole element: each axis follows from just one of row and column.
        if Counter([*rows.point, *columns.point]) != Counter(box.axes):
            raise unproven
        return rows.point | columns.point, rows.conditions + columns.conditions


def _linear_index(axes: Sequence[Axis]) -> Index:
    """Return the index that counts through the points of `axes`."""
    return flattened([each.index for each in axes], [each.extent for each in axes])
