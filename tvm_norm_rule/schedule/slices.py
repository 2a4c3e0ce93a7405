"""Cuts long rows into slices, as a sequence of parts that pass their results on.

    sums:    for each slice, reduce its columns
    merge:   for each row, reduce the slices' results, and compute the row's statistics
    finish:  for each slice, compute the outputs

The first two repeat for a reduction whose terms need another. A variance is the exception: it is
summed beside its mean, so a layer norm reads its row twice, as an rms norm does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from ..compat import Buffer, Op
from ..ir.aliasing import updates_row_value
from ..ir.graph import Access, Reducer, Reduction, Value, ancestry, is_operation, reductions_in
from ..ir.guards import load_guards
from ..ir.index import COLUMN, ONE, ZERO, Index, axis, maximum, predicate
from ..ir.norm import SLICE, Output, Part, Slice
from ..ir.values import HALF_TYPES, Copier, ValueFactory

_SUM = Reducer(Op.ADD, 0)
PASSED_TYPES = ("float32", "float64")


@dataclass(frozen=True)
class Scopes:
    """Which results stay in a block's shared memory. The others go to a workspace."""

    rows_per_block: int
    shares_partials: bool  # one block has all the slices of its rows
    shares_statistics: bool  # each block merges for itself


@dataclass(frozen=True)
class Sliced:
    parts: tuple[Part, ...]  # in the order in which they run; the merges have no `slice`
    workspaces: dict[Buffer, Index]  # a name and a type for each, and its number of elements


def can_slice(part: Part) -> bool:
    if updates_row_value(part):  # one block would store it while others have yet to load it
        return False
    # The statistics are computed for every row, so their loads must be in bounds for each.
    statistics = [value for value in part.values if is_statistic(value)]
    nowhere = replace(part.outputs[0].access, offset=ZERO)
    stored = [Output(nowhere, value, (), per_column=False) for value in statistics]
    return load_guards(replace(part, outputs=(*part.outputs, *stored))) == load_guards(part)


def sliced(part: Part, width: int, scopes: Scopes) -> Sliced:
    """Cut the rows into slices of `width`, of which the last may be short."""
    return _Slicer(part, width, scopes).result()


def is_statistic(value: Value) -> bool:
    """Return whether it is a reduction of the row, or is computed from one for the whole row."""
    return value.phase > 0 and not value.per_column


def _deviation(total: Reduction) -> tuple[Value, Value] | None:
    """Return `x` and `m` if it sums `(x - m)^2`, with one `m` for the row."""
    if not total.is_sum or total.dtype in HALF_TYPES or not is_operation(total.term, Op.MUL):
        return None
    difference, other = total.term.args
    if difference is not other or not is_operation(difference, Op.SUB):
        return None
    x, centre = difference.args
    return (x, centre) if is_statistic(centre) else None


def _reads_of_row(part: Part) -> dict[Value, int]:
    """Return, for each reduction of the row, how often the row is read until it is known."""
    reads: dict[Value, int] = {}

    def needed_by(value: Value) -> int:
        return max((reads.get(each, 0) for each in reductions_in(ancestry([value]))), default=0)

    for total in (total for total in part.reductions if total.reduces_row):
        if deviation := _deviation(total):
            x, centre = deviation
            reads[total] = max(needed_by(x) + 1, needed_by(centre))
        else:
            reads[total] = needed_by(total.term) + 1
    return reads


@dataclass(frozen=True)
class _Draft:
    """A part that is being written. Its outputs grow as later parts ask for results."""

    copier: Copier
    outputs: list[Output]


class _Slicer:
    def __init__(self, part: Part, width: int, scopes: Scopes) -> None:
        assert part.column
        self._part = part
        self._width = width
        self._scopes = scopes
        self._count = (part.width + (width - 1)) // width
        self._slice = axis(SLICE, self._count)
        self._column = axis(COLUMN, width)
        self._merged_slice = axis(COLUMN, self._count)  # a merge has the slices for its columns
        old_column = self._slice * width + self._column

        self._reads = _reads_of_row(part)
        self._workspaces: dict[Buffer, Index] = {}
        self._places: dict[tuple[Value, str], tuple[Buffer, Index]] = {}  # and where each starts
        merges = max(self._reads.values(), default=0)
        # Merge k stands between the parts k and k + 1 over slices.
        self._merges = [_Draft(Copier({}, self._merged), []) for _ in range(merges)]
        self._over_slices = [
            _Draft(Copier({part.column: old_column}, partial(self._statistic, at - 1)), [])
            for at in range(merges + 1)
        ]

    def result(self) -> Sliced:
        part = self._part
        finish = self._over_slices[-1]
        if any(output.per_column for output in part.outputs):
            for output in part.outputs:
                is_stored = ONE if output.per_column else predicate(-self._slice)
                finish.outputs.extend(finish.copier.outputs([output], is_stored))
        else:
            last_merge = self._merges[-1]
            last_merge.outputs.extend(last_merge.copier.outputs(part.outputs))

        assert self._slice.axis
        slice_ = Slice(self._slice.axis, self._columns_left(self._slice))
        parts = []
        for at, draft in enumerate(self._over_slices):
            if at > 0:
                outputs = tuple(self._merges[at - 1].outputs)
                parts.append(Part(part.rows, self._merged_slice.axis, outputs))
            parts.append(Part(part.rows, self._column.axis, tuple(draft.outputs), slice_))
        return Sliced(tuple(each for each in parts if each.outputs), self._workspaces)

    def _statistic(self, merge: int, reader: Copier, value: Value) -> Value | None:
        """Have that merge compute a statistic, and return its load in the part behind it."""
        if not is_statistic(value):
            return None
        if value.dtype not in PASSED_TYPES and not isinstance(value, Reduction):
            return None  # it is computed again, from statistics of another type
        draft = self._merges[merge]
        computed = draft.copier.make.cast(draft.copier.value(value), _wide(value.dtype))
        shared = self._scopes.shares_statistics
        access = self._passed_on(draft, computed, "statistics", shared, ONE, ZERO)
        return reader.make.cast(reader.make.load(access), value.dtype)

    def _merged(self, merge: Copier, total: Value) -> Value | None:
        """Return what stands for a reduction in a merge, and have its partial results computed."""
        if not isinstance(total, Reduction):
            return None
        sums = self._over_slices[self._reads[total] - 1]
        if deviation := _deviation(total):
            x, centre = deviation
            return self._squared_deviations(sums, x, merge.value(centre), merge.make)
        term = sums.copier.make.cast(sums.copier.value(total.term), _wide(total.dtype))
        of_slice = self._partial(sums, sums.copier.make.reduce(total.reducer, term), merge.make)
        return merge.make.cast(merge.make.reduce(total.reducer, of_slice), total.dtype)

    def _squared_deviations(
        self, sums: _Draft, x: Value, centre: Value, merge: ValueFactory
    ) -> Value:
        """Return the sum of `(x - centre)^2` over the row, from sums about each slice's own mean.

        With p that mean and d = p - centre, the slice's share of the sum is

            sum((x - p)^2) + d * (2 * sum(x - p) + count * d).
        """
        x = sums.copier.value(x)
        make = sums.copier.make
        op = _operations(make, x.dtype)
        # The identity holds for any p, so this division need not be rounded correctly.
        count = self._length(self._slice, make, x.dtype)
        pivot = op(Op.MUL, make.reduce(_SUM, x), op(Op.DIV, make.constant(1, x.dtype), count))
        offset = op(Op.SUB, x, pivot)
        offsets: Value = make.reduce(_SUM, offset)
        squares: Value = make.reduce(_SUM, op(Op.MUL, offset, offset))
        pivot, offsets, squares = (self._partial(sums, v, merge) for v in (pivot, offsets, squares))

        op = _operations(merge, x.dtype)
        d = op(Op.SUB, pivot, centre)
        count_times_d = op(Op.MUL, self._length(self._merged_slice, merge, x.dtype), d)
        bracket = op(Op.ADD, op(Op.ADD, offsets, offsets), count_times_d)
        total = merge.reduce(_SUM, op(Op.ADD, squares, op(Op.MUL, d, bracket)))
        # Rounding can take the sum of a constant row below 0. A NaN stays.
        zero = merge.constant(0, x.dtype)
        return op(Op.SELECT, merge.operation(Op.LT, "bool", total, zero), zero, total)

    def _columns_left(self, of_slice: Index) -> Index | None:
        is_even = self._part.width.alignment % self._width == 0
        return None if is_even else self._part.width - of_slice * self._width

    def _length(self, of_slice: Index, make: ValueFactory, dtype: str) -> Value:
        """Return the number of columns in a slice. The last may be short."""
        left = self._columns_left(of_slice)
        full = Index.of(self._width)
        length = full if left is None else -maximum(-left, -full)
        return make.cast(make.position(length, "int32"), dtype)

    def _partial(self, sums: _Draft, value: Value, merge: ValueFactory) -> Value:
        """Have a slice's result stored, and return its load in a merge."""
        shared = self._scopes.shares_partials
        stored = self._passed_on(sums, value, "partials", shared, self._count, self._slice)
        offset = stored.offset - self._slice + self._merged_slice
        return merge.load(replace(stored, offset=offset))

    def _passed_on(
        self, draft: _Draft, value: Value, name: str, shared: bool, each: Index, at: Index
    ) -> Access:
        """Have the draft store `value`, `at` its place among the `each` that a row has."""
        row = self._part.row_number
        rows = self._part.row_count
        if shared:
            rows = Index.of(self._scopes.rows_per_block)
            row %= rows
        size = rows * each
        is_new = (value, name) not in self._places
        if is_new and shared:
            buffer = tirx.decl_buffer(
                (size.constant,), value.dtype, name, scope="shared", layout=None
            )
            self._places[value, name] = buffer, ZERO
        elif is_new:
            self._places[value, name] = self._reserve(value.dtype, size)
        buffer, start = self._places[value, name]
        access = Access(buffer, start + row * each + at, start, size)
        if is_new:
            draft.outputs.append(Output(access, value, (), per_column=False))
        return access

    def _reserve(self, dtype: str, size: Index) -> tuple[Buffer, Index]:
        """Add so many elements to the one workspace of that type, and return where they start."""
        buffer = next((each for each in self._workspaces if each.dtype == dtype), None)
        if buffer is None:
            buffer = tirx.decl_buffer((1,), dtype, "workspace", layout=None)
        start = self._workspaces.get(buffer, ZERO)
        self._workspaces[buffer] = start + size
        return buffer, start


def _wide(dtype: str) -> str:
    """Return the type in which such a reduction is accumulated."""
    return "float32" if dtype in HALF_TYPES else dtype


def _operations(make: ValueFactory, dtype: str) -> Callable[..., Value]:
    return lambda op, *args: make.operation(op, dtype, *args)
