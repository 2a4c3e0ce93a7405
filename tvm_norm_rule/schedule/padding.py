"""The parts that padding behind a norm leaves: runs of zeros, and long rows with a border.

A border makes a feature map's lines start between vectors. So a long row's sums read the map
itself, in whole vectors, and a second kernel scales it line by line.
"""

import math
from typing import NamedTuple

from tvm import tirx

from ..compat import Buffer
from ..ir.graph import Access, Branch, Value
from ..ir.index import COLUMN, ZERO, Axis, Index, Predicate, Remainder, axis, predicate
from ..ir.norm import Output, Part
from ..ir.values import Copier
from .accesses import large_accesses, stride_of
from .contiguous import Contiguous, vector_along
from .repeats import without_repeated_rows
from .slices import PASSED_TYPES, can_slice, is_statistic

# What a block fills. Each of 128 threads then has 16 whole vectors to store.
_FILLED_ELEMENTS = 16384
# A shorter line does not repay the statistics and weights that are loaded for it.
_SHORTEST_LINE = 32


def in_long_runs(part: Part) -> Part:
    """Join the rows of a constant that follow one another in memory, so that they have vectors."""
    if part.loads or len(part.outputs) != 1 or part.column is None:
        return part
    (output,) = part.outputs
    if output.guard or output.value.axes:
        return part
    access = output.access
    axes = [*part.rows, part.column]
    run = Index.of(1)
    joined: list[Axis] = []
    while axes and axes[-1].extent.constant and stride_of(access, axes[-1]) == run:
        run *= axes[-1].extent
        joined.insert(0, axes.pop())
    length = run.constant or 0
    if len(joined) < 2 or length < _FILLED_ELEMENTS:
        return part

    piece = axis("piece", math.ceil(length / _FILLED_ELEMENTS))
    column = axis(COLUMN, _FILLED_ELEMENTS)
    position = piece * _FILLED_ELEMENTS + column
    point = dict.fromkeys(joined, ZERO) | {part.column: position}
    outputs = Copier(point).outputs(part.outputs, predicate(run - 1 - position))
    return Part((*axes, *piece.axes), column.axis, outputs)


class Bordered(NamedTuple):
    """A part as two, with the workspace through which the first passes statistics to the second."""

    statistics: Part
    lines: Contiguous
    workspaces: dict[Buffer, Index]


def split_at_border(part: Part) -> Bordered | None:
    """Split a part whose sums leave out a border, which makes its rows wider than they are."""
    summed = _summed_width(part)
    line = _line_length(part)
    if summed is None or line is None or not can_slice(part):
        return None
    assert part.column

    inner = axis(COLUMN, summed)
    sums = Copier({part.column: inner})
    stored = list(sums.outputs(output for output in part.outputs if not output.per_column))
    workspaces: dict[Buffer, Index] = {}

    def passed_on(reader: Copier, value: Value) -> Value | None:
        if not is_statistic(value):
            return None
        dtype = value.dtype if value.dtype in PASSED_TYPES else "float32"
        buffer = tirx.decl_buffer((1,), dtype, "statistics", layout=None)
        workspaces[buffer] = part.row_count
        access = Access(buffer, part.row_number, ZERO, part.row_count)
        stored.append(Output(access, sums.make.cast(sums.value(value), dtype), (), False))
        return reader.make.cast(reader.make.load(access), value.dtype)

    which_line = axis("line", part.width // line)
    in_line = axis(COLUMN, line)
    scaling = Copier({part.column: which_line * line + in_line}, passed_on)
    outputs = scaling.outputs(output for output in part.outputs if output.per_column)
    lines = Part((*part.rows, *which_line.axes), in_line.axis, outputs)
    statistics = Part(part.rows, inner.axis, tuple(stored))
    lines = without_repeated_rows(lines)
    return Bordered(statistics, Contiguous(lines, _vector_of_lines(lines)), workspaces)


def _summed_width(part: Part) -> int | None:
    """Return the number of columns that have a term, if all reductions leave out the others."""
    tests = {
        total.term.condition if isinstance(total.term, Branch) else None
        for total in part.reductions
    }
    test = tests.pop() if len(tests) == 1 and not part.group_sizes else None
    if test is None or part.column is None or part.width.constant is None:
        return None
    return (test.tested + part.column.index + 1).constant


def _line_length(part: Part) -> int | None:
    """Return the lowest digit of the column by which a large tensor is indexed."""
    # A frame that is repeated often enough is small beside the output.
    rows = [load.access for load in part.loads_of_rows]
    lengths = {
        atom.divisor.constant or 0
        for access in (*large_accesses(part), *rows)
        for atom in access.offset.atoms
        if isinstance(atom, Remainder) and atom.dividend.axis == part.column
    }
    fitting = (n for n in lengths if n >= _SHORTEST_LINE and part.width.alignment % n == 0)
    return min(fitting, default=None)


def _vector_of_lines(part: Part) -> int:
    """Return 1 unless all have whole vectors. A warp's single elements still make one run."""
    assert part.column
    large = large_accesses(part)
    vector = vector_along(part, large)
    for access in large:
        is_folded = any(
            isinstance(a, Predicate) and part.column in a.axes for a in access.offset.atoms
        )
        start = access.offset - part.column.index
        vector = 1 if is_folded else math.gcd(vector, start.alignment)
    return vector
