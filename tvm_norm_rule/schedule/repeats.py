"""Rows that a border repeats, as a causal pad repeats a video's first frame, are computed once."""

from dataclasses import replace
from itertools import takewhile

from ..ir.graph import Value
from ..ir.index import Axis, Index, Remainder, axis, predicate
from ..ir.norm import Output, Part
from ..ir.values import Copier, ValueFactory

# At each end. Every repeat is one more store in the kernel's code.
_MOST_REPEATS = 3
# Below this share of the rows, the tests in front of those stores cost more than the loads saved.
_LEAST_REPEATED_SHARE = 1 / 16


def without_repeated_rows(part: Part) -> Part:
    """Have the first and the last of an axis's distinct rows also stored in place of their repeats.

    The part must have no reductions. It is returned as it is if no axis has enough repeats.
    """
    split = _with_digits_as_axes(part)
    for row in split.rows:
        extent = row.extent.constant
        if extent is None:
            continue
        leading = _repeats(split, row, range(extent))
        trailing = _repeats(split, row, range(extent - 1, leading - 1, -1))
        if leading + trailing >= extent * _LEAST_REPEATED_SHARE:
            return _folded(split, row, leading, trailing)
    return part


def _with_digits_as_axes(part: Part) -> Part:
    """Split each row axis by which a load takes a remainder, as lines into frames and heights."""
    atoms = (atom for load in part.loads for atom in load.access.offset.atoms)
    for atom in (atom for atom in atoms if isinstance(atom, Remainder)):
        whole = atom.dividend.axis
        if whole is None or whole not in part.rows:
            continue
        count = whole.extent.divided(atom.divisor)
        if count is None:
            continue
        high = axis(f"{whole.name}h", count)
        low = axis(f"{whole.name}l", atom.divisor)
        rows = _replaced(part.rows, whole, [high, low])
        outputs = Copier({whole: high * atom.divisor + low}).outputs(part.outputs)
        return _with_digits_as_axes(replace(part, rows=rows, outputs=outputs))
    return part


def _repeats(part: Part, row: Axis, steps: range) -> int:
    """Return how many of those steps along the axis, after the first, have the first's values."""
    factory = ValueFactory()

    def values_at(step: int) -> list[Value]:
        copier = Copier({row: Index.of(step)}, factory=factory)
        return [copier.value(output.value) for output in part.outputs]

    first = values_at(steps[0])
    later = steps[1 : 1 + _MOST_REPEATS]
    return len(list(takewhile(lambda step: values_at(step) == first, later)))


def _folded(part: Part, row: Axis, leading: int, trailing: int) -> Part:
    count = (row.extent.constant or 0) - leading - trailing
    distinct = axis(row.name, count)
    copier = Copier({row: distinct + leading})
    outputs = list(copier.outputs(part.outputs))

    def stored_at(step: int, condition: Index) -> list[Output]:
        moved = Copier({row: Index.of(step)}, factory=copier.make)
        places = ((output, moved.outputs([output], condition)) for output in part.outputs)
        return [
            replace(place, value=copier.value(output.value))
            for output, found in places
            for place in found
        ]

    for step in range(leading):
        outputs += stored_at(step, predicate(-distinct))
    for step in range(leading + count, leading + count + trailing):
        outputs += stored_at(step, predicate(distinct - (count - 1)))
    return replace(part, rows=_replaced(part.rows, row, [distinct]), outputs=tuple(outputs))


def _replaced(rows: tuple[Axis, ...], old: Axis, new: list[Index]) -> tuple[Axis, ...]:
    at = rows.index(old)
    return (*rows[:at], *(each.axis for each in new if each.axis), *rows[at + 1 :])
