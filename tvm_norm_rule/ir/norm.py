"""What a norm computes, as outputs over rows and columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..compat import Expr
from .graph import Access, Load, Reduction, Value, ancestry, loads_in, reductions_in
from .index import ONE, ZERO, Axis, Index, Predicate, axis, digits, flattened, product

Number = TypeVar("Number", Index, Expr)

# Marks a function that NormRule has scheduled, and holds its plan.
NORM_ATTRIBUTE = "tvm_norm_rule.plan"
# The positions of a function's parameters that no kernel writes, such as a model's weights.
CONSTANTS_ATTRIBUTE = "tvm_norm_rule.constants"
# Marks a function that FuseNorms has made. Relax passes none of its inputs as a new output too.
UNALIASED_ATTRIBUTE = "tvm_norm_rule.unaliased"
# Names the kind of a function that is no norm by itself, and that FuseNorms vouches for.
KIND_ATTRIBUTE = "tvm_norm_rule.kind"
# The statistic or the scaling of such a norm, which cannot be one kernel.
GLOBAL_RESPONSE_NORM = "global_response_norm"
# The merge of the maxima of a norm's rows, or the scaling of all rows by one number.
TENSOR_SCALE = "tensor_scale"
# Writes in place with the element-wise work before them, as where keys are rotated but not normed.
WRITE = "write"

# One thread does a reduction of so few terms, as over a token's experts, without any loop.
MOST_SHORT_TERMS = 16
# How many neighbouring columns may be packed into one integer.
PACK_SIZES = (2, 4, 8)

# The axes of `Part.tiled`. A thread's vector has several columns, and may have several rows.
ROW_OF_VECTORS = "tile_row"
ROW_IN_VECTOR = "row"
VECTOR_IN_ROW = "vector"
COLUMN_IN_VECTOR = "element"
# A row of vectors, as its block and its place among the threads that lie side by side there.
BLOCK = "block"
ROW_IN_BLOCK = "side"
# The name of `Slice.axis`.
SLICE = "slice"


@dataclass(frozen=True)
class ColumnGroups:
    """How rows are cut into interleaved column groups, which are then neighbours in memory.

    Group j of a row has its columns j, j + count, and so on. The groups of all rows are numbered in
    the order in which memory has them. A channels-last group norm has one for each channel:

        count = 3, spacing = 1:    row 0 0 0 1 1 1    member 0 1 2 0 1 2

    In a channels-first feature map, the pixels of a few channels follow one another:

        count = 2, spacing = 3:    row 0 1 2 0 1 2    member 0 0 0 1 1 1
    """

    count: int = 1  # of one row
    spacing: int = 1  # from one group of a row to its next

    def located(self, group: Number) -> tuple[Number, Number]:
        """Return the group's row, and which of that row's groups it is."""
        above = group // self.spacing
        row = above // self.count * self.spacing + group % self.spacing
        return row, above % self.count

    def numbered(self, row: Number, member: int) -> Number:
        """Return the group that `located` turns into these."""
        above = row // self.spacing * self.count + member
        return above * self.spacing + row % self.spacing


@dataclass(frozen=True)
class Check:
    """What must hold for a row before it is stored. Otherwise the kernel stops with the message."""

    condition: Value
    message: str


@dataclass(frozen=True)
class Output:
    access: Access
    value: Value
    guard: tuple[Predicate, ...]  # it is stored where all of these hold
    per_column: bool  # if not, it is stored once for the row
    checks: tuple[Check, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        """Its value, and all else that must be known before it is stored."""
        conditions = (check.condition for check in self.checks)
        return (self.value, *self.access.offset.lookups, *conditions)


@dataclass(frozen=True)
class Slice:
    """Which run of a long row a part's columns are. All threads of a block have the same."""

    axis: Axis
    columns_left: Index | None  # from its start to the row's end, if the last slice may be short


@dataclass(frozen=True)
class Part:
    """Rows that are all computed alike. Axes of extent 1 are left out."""

    rows: tuple[Axis, ...]
    column: Axis | None
    outputs: tuple[Output, ...]
    slice: Slice | None = None  # if its columns are only a slice of a longer row

    @property
    def slice_count(self) -> Index:
        return self.slice.axis.extent if self.slice else ONE

    @property
    def width(self) -> Index:
        return self.column.extent if self.column else ONE

    @cached_property
    def row_count(self) -> Index:
        return product(row.extent for row in self.rows)

    @cached_property
    def values(self) -> list[Value]:
        """All that its outputs need, each behind its operands."""
        return ancestry(value for output in self.outputs for value in output.operands)

    @cached_property
    def loads(self) -> list[Load]:
        return loads_in(self.values)

    @cached_property
    def reductions(self) -> list[Reduction]:
        return reductions_in(self.values)

    @property
    def group_sizes(self) -> list[int]:
        """The number of columns in a group, for each reduction that does not cover the row."""
        return [total.reducer.group for total in self.reductions if total.reducer.group]

    @property
    def column_accesses(self) -> list[Access]:
        """The inputs and outputs that vary along the row."""
        loaded = [load.access for load in self.loads if load.per_column]
        return loaded + [output.access for output in self.outputs if output.per_column]

    @property
    def loads_of_rows(self) -> set[Load]:
        """The loads whose elements no two rows share, unlike those of weights."""
        return {load for load in self.loads if load.axes >= set(self.rows)}

    @property
    def row_number(self) -> Index:
        """Which row it is, in terms of the row axes."""
        return flattened([row.index for row in self.rows], [row.extent for row in self.rows])

    def at(self, row: Index, column: Index = ZERO) -> dict[Axis, Index]:
        """Return the value of each axis, given which row and which column it is."""
        point = dict(zip(self.rows, digits(row, [each.extent for each in self.rows])))
        if self.column:
            point[self.column] = column
        return point

    def tiled(
        self, rows: int, columns: int, column_groups: ColumnGroups, side: int
    ) -> dict[Axis, Index]:
        """Return each axis in terms of vectors of so many column groups and columns.

        A block has `side` such vectors side by side.
        """
        vectors = self.row_count * column_groups.count // rows
        row_of_vectors = axis(ROW_OF_VECTORS, vectors)
        if column_groups.count > 1:  # blocks have whole rows, which keeps the divisions small
            row_of_vectors = axis(BLOCK, vectors // side) * side + axis(ROW_IN_BLOCK, side)
        row, member = column_groups.located(row_of_vectors * rows + axis(ROW_IN_VECTOR, rows))
        vector = axis(VECTOR_IN_ROW, self.width // (columns * column_groups.count))
        column_in_group = vector * columns + axis(COLUMN_IN_VECTOR, columns)
        return self.at(row, column_in_group * column_groups.count + member)


@dataclass(frozen=True)
class Norm:
    """A recognised function. Its parts write different elements, and those that reduce go first."""

    kind: str
    parts: tuple[Part, ...]

    @property
    def outputs(self) -> list[Output]:
        return [output for part in self.parts for output in part.outputs]
