"""Reads from the index maps how a part's tensors lie in memory."""

from dataclasses import replace
from typing import NamedTuple

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access, Branch, Load, Value, ancestry, loads_in
from ..ir.index import ONE, ZERO, Axis, Index, Quotient, Remainder, axis
from ..ir.norm import PACK_SIZES, Part

# The widest load or store that every architecture has.
ACCESS_BYTES = 16
# TVM's CUDA code generator has no usable vector of 16 lanes.
MAX_VECTOR = 8
# Memory moves in sectors of this size, so a warp should use all of each.
SECTOR_BYTES = 32
# DRAM is read in two sectors at a time, so a block should take at least as many neighbours.
BURST_BYTES = 64
# Every second element still gains from a wide access, which loads those between them too.
_WIDEST_CONTIGUOUS_STEP = 2


class Digit(NamedTuple):
    """`column // below % extent`."""

    below: int
    extent: int


def full_vector(part: Part) -> int:
    """Return the number of elements that fill an access of the narrowest tensor."""
    # A mask moves byte by byte in any case.
    dtypes = (access.buffer.dtype for access in part.column_accesses)
    sizes = (get_bytes(dtype) for dtype in dtypes if dtype != "bool")
    return min(MAX_VECTOR, ACCESS_BYTES // min(sizes, default=ACCESS_BYTES))


def large_accesses(part: Part) -> list[Access]:
    """Return those with an element of their own for each row and column, unlike weights.

    What is summed counts too if its rows are repeated, as the keys of grouped heads are.
    """
    summed = {load.access for load in loads_in(ancestry(part.reductions))}
    rows = set(part.rows)
    return [
        access
        for access in part.column_accesses
        if (access.offset.axes >= rows or (access in summed and access.offset.axes & rows))
        and not _repeats_along_row(access, part)
    ]


def _repeats_along_row(access: Access, part: Part) -> bool:
    """Return whether it has fewer elements than a row. With one row, only that tells a weight."""
    terms = access.offset.where(lambda factors: any(part.column in atom.axes for atom in factors))
    low, high = terms.bounds
    return low is not None and high is not None and (high - low + 1).nominal < part.width.nominal


def lies_along(access: Access, part: Part) -> bool:
    """Return whether it is contiguous along the row, and not just two rows side by side."""
    is_pair = pitch_of(access, part) != 1 and any(stride_of(access, row) == 1 for row in part.rows)
    return is_contiguous(access, part.column) and not is_pair


def is_contiguous(access: Access, column: Axis | None) -> bool:
    """Return whether neighbouring columns lie close enough together to share a wide access."""
    step = stride_of(access, column).constant if column else None
    return step is not None and abs(step) <= _WIDEST_CONTIGUOUS_STEP


def pitch_of(access: Access, part: Part) -> Index:
    """Return the distance in memory from one column to the next."""
    return stride_of(access, part.column) if part.column else ZERO


def stride_of(access: Access, along: Axis) -> Index:
    """Return the distance in memory from one place on the axis to the next."""
    return access.offset.substituted({along: ONE}) - access.offset.substituted({along: ZERO})


def contiguous_digit(access: Access, part: Part) -> Digit | None:
    """Return the upper digit of the column along which the access has stride 1, if it has one."""
    width = part.width.constant
    if not width:
        return None
    for factors, coefficient in access.offset.terms.items():
        if len(factors) != 1 or coefficient != 1:
            continue
        (atom,) = factors
        quotient = atom.dividend.atom if isinstance(atom, Remainder) else atom
        if not isinstance(quotient, Quotient) or quotient.dividend.axis != part.column:
            continue
        below = quotient.divisor.constant
        if below:
            count = atom.divisor.constant if isinstance(atom, Remainder) else width // below
            if count and width % (below * count) == 0:
                return Digit(below, count)
    return None


def has_runs(part: Part, access: Access, count: int) -> bool:
    """Return whether the rows come in runs of `count` that are neighbours in memory."""
    if part.row_count.alignment % count:
        return False
    first = axis("first", part.row_count // count) * count
    member = axis("member", count)
    of_first = access.offset.substituted(part.at(first))
    return access.offset.substituted(part.at(first + member)) - of_first == member


def has_aligned_runs(part: Part, access: Access, count: int) -> bool:
    """Return whether each run of `count` rows starts at a multiple of that, as a vector must."""
    first = axis("first", part.row_count // count) * count
    return access.offset.substituted(part.at(first) | _same_column(part)).alignment % count == 0


def _same_column(part: Part) -> dict[Axis, Index]:
    return {part.column: part.column.index} if part.column else {}


def at_own_column(access: Access, part: Part) -> Access:
    """Return the access at `column` for one at `k * (column // k) + m`, and else the access itself.

    Such a load is of a near neighbour, as where several values are packed. One vector has both.
    """
    if part.column is None:
        return access
    for count in PACK_SIZES:
        first = part.column.index // count * count
        if first != 0 and first.terms.items() <= access.offset.terms.items():
            neighbour = first + access.offset.constant_term % count
            return replace(access, offset=access.offset - neighbour + part.column.index)
    return access


def has_lookups(part: Part) -> bool:
    stores_at_lookup = any(output.access.offset.lookups for output in part.outputs)
    return stores_at_lookup or any(map(_looks_up, part.values))


def _looks_up(value: Value) -> bool:
    if isinstance(value, Load):
        return bool(value.access.offset.lookups)
    return isinstance(value, Branch) and bool(value.condition.index.lookups)


def with_innermost(part: Part, row: Axis) -> Part:
    """Renumber the rows, so that this axis counts fastest."""
    return replace(part, rows=(*(other for other in part.rows if other != row), row))
