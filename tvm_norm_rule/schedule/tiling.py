"""Chooses the neighbouring elements that a thread handles together, from the index maps."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvm.s_tir.dlight.base import get_bytes

from ..ir.graph import Access, Branch, Load, Value, ancestry, loads_in
from ..ir.index import ONE, ZERO, Axis, Index, Quotient, Remainder, axis, digits, flattened
from ..ir.norm import Part, Strands
from ..ir.values import Copier

# The widest load or store that every architecture has.
ACCESS_BYTES = 16
# TVM's CUDA code generator has no usable vector of 16 lanes.
MAX_VECTOR = 8
# A group's vectors must fit in one warp.
_MOST_VECTORS_IN_GROUP = 32
# Every second element still gains from a wide access, which loads those between them too.
_WIDEST_CONTIGUOUS_STEP = 2
# Memory moves in sectors of this size, so a warp should use all of each.
SECTOR_BYTES = 32
# DRAM is read in two sectors at a time, so a block should take at least as many neighbours.
BURST_BYTES = 64
# Contiguous runs of a row that fill a cache line are long enough for the row to go alone.
_CACHE_LINE_BYTES = 128
# Leaves a block of 512 threads 8 along each strand.
_MOST_VECTORS_OF_STRANDS = 64


@dataclass(frozen=True)
class Tiling:
    part: Part  # with its rows and columns in the order in which threads take them
    vector: int  # along the row
    rows: int = 1  # across rows
    across: Access | None = None  # is contiguous across rows, so neighbouring threads take those
    strands: Strands = field(default_factory=Strands)  # `vector` and `rows` count for these
    rows_together: int = 1  # whose strands make a contiguous run, which one block takes


class _Digit(NamedTuple):
    """`column // below % extent`."""

    below: int
    extent: int


def full_vector(part: Part) -> int:
    """Return the number of elements that fill an access of the narrowest tensor."""
    sizes = (get_bytes(access.buffer.dtype) for access in part.column_accesses)
    return min(MAX_VECTOR, ACCESS_BYTES // min(sizes, default=ACCESS_BYTES))


def tiling_of(part: Part, is_alone: bool = True) -> Tiling:
    """Return vectors along the row, or in whatever direction a large tensor is contiguous.

    Strands set the size of a block, so only a part that is alone in its launch can have them.
    """
    if part.group_sizes:
        wanted = max(full_vector(part), max(part.group_sizes) // _MOST_VECTORS_IN_GROUP)
        return Tiling(part, math.gcd(wanted, *part.group_sizes))
    large = large_accesses(part)
    for access in large if is_alone else ():
        if in_strands := _channels_last_groups(part, access):
            return in_strands
    along = [access for access in large if _lies_along(access, part)]
    vector = _within_runs(math.gcd(full_vector(part), part.width.alignment), along)
    for access in (access for access in large if access not in along):
        if digit := _contiguous_digit(access, part):
            return _transposed(part, digit, has_both=bool(along))
        for row in part.rows:
            if _step(access, row) == 1:
                return _across(part, access, row, vector if along else 1)
    return Tiling(part, vector)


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


def _lies_along(access: Access, part: Part) -> bool:
    """Return whether it is contiguous along the row, and not just two rows side by side."""
    is_pair = pitch_of(access, part) != 1 and any(_step(access, row) == 1 for row in part.rows)
    return is_contiguous(access, part.column) and not is_pair


def _repeats_along_row(access: Access, part: Part) -> bool:
    """Return whether it has fewer elements than a row. With one row, only that tells a weight."""
    terms = access.offset.where(lambda factors: any(part.column in atom.axes for atom in factors))
    low, high = terms.bounds
    return low is not None and high is not None and (high - low + 1).nominal < part.width.nominal


def picture_in_strands(tiling: Tiling) -> Tiling | None:
    """Return whole vectors for small channels-first pictures, whose channels start between them."""
    part = tiling.part
    if tiling.across is None or tiling.vector > 1 or tiling.strands.count > 1:
        return None
    pixels = pitch_of(tiling.across, part).constant or 0
    rows = full_vector(part)
    channels = rows // math.gcd(rows, pixels)
    is_possible = (
        channels > 1
        and rows <= pixels <= _MOST_VECTORS_OF_STRANDS * rows // channels
        and part.width.alignment % channels == 0
        and _has_runs(part, tiling.across, pixels)
        and _allows_strands(part)
    )
    strands = Strands(channels, spacing=pixels)
    return Tiling(part, 1, rows, tiling.across, strands, pixels) if is_possible else None


def _channels_last_groups(part: Part, access: Access) -> Tiling | None:
    """Return strands if each row has short runs in memory, between which its neighbours lie."""
    digit = _run_digit(access, part)
    if digit is None or not _allows_strands(part):
        return None
    element_bytes = get_bytes(access.buffer.dtype)
    row = next((row for row in part.rows if _step(access, row) == digit.extent), None)
    if row is None or not row.extent.constant or digit.extent * element_bytes >= _CACHE_LINE_BYTES:
        return None

    # The fewest groups that fill whole sectors and a burst, or else the whole pixel.
    groups = row.extent.constant
    group_bytes = digit.extent * element_bytes
    fitting = (
        count
        for count in range(1, min(groups, BURST_BYTES) + 1)
        if groups % count == 0
        and count * group_bytes % SECTOR_BYTES == 0
        and count * group_bytes >= BURST_BYTES
    )
    together = next(fitting, groups)
    rows = math.gcd(full_vector(part), together * digit.extent)
    if together * digit.extent // rows > _MOST_VECTORS_OF_STRANDS:
        return None

    part = _with_innermost(_with_lowest_digit(part, digit), row)
    assert part.column
    others = [each for each in large_accesses(part) if _run_digit(each, part) is None]
    if any(is_contiguous(each, part.column) for each in others):  # as where heads are transposed
        return None
    # Another tensor may be contiguous along the pixels, as behind a transpose.
    at_next_pixel = {part.column: Index.of(digit.extent)}
    has_both = any(
        each.offset.substituted(at_next_pixel) - each.offset.substituted({part.column: ZERO}) == 1
        for each in large_accesses(part)
    )
    pixels = part.width // digit.extent
    vector = math.gcd(full_vector(part), pixels.alignment) if has_both else 1
    return Tiling(part, vector, rows, access, Strands(digit.extent), together)


def _allows_strands(part: Part) -> bool:
    """Return whether no row looks up an index, and its partial sums fit in shared memory."""
    sums_in_64_bits = any(total.dtype == "float64" for total in part.reductions)
    return not sums_in_64_bits and not _has_lookups(part)


def _run_digit(access: Access, part: Part) -> _Digit | None:
    """Return the digit of the column along which the access has stride 1, if it has one."""
    for factors, coefficient in access.offset.terms.items():
        lowest = factors[0] if len(factors) == 1 and coefficient == 1 else None
        if isinstance(lowest, Remainder) and lowest.dividend.axis == part.column:
            extent = lowest.divisor.constant
            return _Digit(1, extent) if extent and part.width.alignment % extent == 0 else None
    return _contiguous_digit(access, part)


def _with_lowest_digit(part: Part, digit: _Digit) -> Part:
    """Renumber the columns, so that the digit counts fastest."""
    assert part.column
    if digit.below == 1:
        return part
    above = part.width // (digit.below * digit.extent)
    below, extent = Index.of(digit.below), Index.of(digit.extent)
    high, low, own = digits(part.column.index, [above, below, extent])
    old_column = flattened([high, own, low], [above, extent, below])
    return replace(part, outputs=Copier({part.column: old_column}).outputs(part.outputs))


def _with_innermost(part: Part, row: Axis) -> Part:
    return replace(part, rows=(*(other for other in part.rows if other != row), row))


def is_contiguous(access: Access, column: Axis | None) -> bool:
    """Return whether neighbouring columns lie close enough together to share a wide access."""
    step = _step(access, column).constant if column else None
    return step is not None and abs(step) <= _WIDEST_CONTIGUOUS_STEP


def pitch_of(access: Access, part: Part) -> Index:
    """Return the distance in memory from one column to the next."""
    return _step(access, part.column) if part.column else ZERO


def _step(access: Access, along: Axis) -> Index:
    return access.offset.substituted({along: ONE}) - access.offset.substituted({along: ZERO})


def _within_runs(vector: int, accesses: list[Access]) -> int:
    """Shorten the vector so that it ends with each contiguous run, or it would move piecemeal."""
    run_lengths = [
        atom.divisor.constant or 0
        for access in accesses
        for atom in access.offset.atoms
        if isinstance(atom, Remainder) and atom.dividend.axis and atom.dividend.axis.is_column
    ]
    shorter = math.gcd(vector, *(length for length in run_lengths if length > vector))
    return shorter if shorter > 1 else vector


def _contiguous_digit(access: Access, part: Part) -> _Digit | None:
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
                return _Digit(below, count)
    return None


def _transposed(part: Part, digit: _Digit, has_both: bool) -> Tiling:
    """Renumber the columns, so that a vector is a block that is contiguous along the digit.

    With `has_both`, another tensor is contiguous along the row, and the block is so both ways.
    """
    assert part.column
    tall = math.gcd(digit.extent, full_vector(part))
    wide = math.gcd(digit.below, full_vector(part)) if has_both else 1
    blocks_wide = digit.below // wide
    blocks_tall = digit.extent // tall
    above = part.width // (digit.below * digit.extent)

    new_shape = [above, *map(Index.of, (blocks_wide, blocks_tall, tall, wide))]
    outer, block_x, block_y, y, x = digits(part.column.index, new_shape)
    old_shape = [above, *map(Index.of, (blocks_tall, tall, blocks_wide, wide))]
    old_column = flattened([outer, block_y, y, block_x, x], old_shape)
    outputs = Copier({part.column: old_column}).outputs(part.outputs)
    return Tiling(replace(part, outputs=outputs), tall * wide)


def _across(part: Part, access: Access, row: Axis, vector: int) -> Tiling:
    """Make `row` the innermost, and give a thread as many of its rows as are always contiguous."""
    part = _with_innermost(part, row)
    # The rows of one thread share their accesses, so they cannot each look up an index.
    most = 1 if _has_lookups(part) else full_vector(part)
    rows = next(count for count in (8, 4, 2, 1) if count <= most and _has_runs(part, access, count))
    return Tiling(part, vector, rows, access)


def _has_lookups(part: Part) -> bool:
    stores_at_lookup = any(output.access.offset.lookups for output in part.outputs)
    return stores_at_lookup or any(map(_looks_up, part.values))


def _looks_up(value: Value) -> bool:
    if isinstance(value, Load):
        return bool(value.access.offset.lookups)
    return isinstance(value, Branch) and bool(value.condition.index.lookups)


def _has_runs(part: Part, access: Access, count: int) -> bool:
    """Return whether the rows come in runs of `count` that are neighbours in memory."""
    if part.row_count.alignment % count:
        return False
    first = axis("first", part.row_count // count) * count
    member = axis("member", count)
    of_first = access.offset.substituted(part.at(first))
    return access.offset.substituted(part.at(first + member)) - of_first == member
