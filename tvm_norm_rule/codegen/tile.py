"""Which elements a thread owns, and where they are in global memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tvm import tirx

from ..compat import Buffer, Expr
from ..ir.graph import Access, Value
from ..ir.guards import Guard, specialised
from ..ir.index import ZERO, Atom, Axis, Index, Lookup, Quotient
from ..ir.norm import (
    BLOCK,
    COLUMN_IN_VECTOR,
    ROW_IN_BLOCK,
    ROW_IN_VECTOR,
    ROW_OF_VECTORS,
    SLICE,
    VECTOR_IN_ROW,
    Part,
)
from ..schedule.accesses import at_own_column
from ..schedule.device import Device
from ..schedule.layout import Holding, Layout
from .division import SharedDivision, split_dividend
from .indices import IndexWriter, fits_int32
from .pieces import Piece, pieces_of
from .tir import KernelBuffers, Stmts, assign, loop, unrolled, when

# Beyond these, the code of a staged row grows by more than its loads gain.
_MOST_UNROLLED_TILES = 4


class _Terms(NamedTuple):
    """A position, as `start + stride * (vectors since the tile's first) + constant + nonlinear`."""

    start: Index
    stride: Index
    constant: int
    nonlinear: Index


@dataclass(frozen=True)
class Tile:
    """The vectors that one thread holds at one time, each in a slot.

    A vector is `layout.vector` columns of `layout.rows_per_thread` rows. A row that stays in
    registers is one tile.
    """

    part: Part
    layout: Layout
    device: Device
    buffers: KernelBuffers
    block: Expr  # counts the blocks of rows
    row_in_block: Expr  # counted in the rows of a thread
    thread_in_row: Expr
    has_rows: Expr | None  # for a thread that has to stay for the barriers even without rows
    slice_index: Expr | int
    # The register of each value that is the same along the row. A row's tiles share them.
    row_values: dict[Value, Buffer] = field(default_factory=dict)
    index: Expr | int = 0  # among the tiles of the row
    _start_registers: dict[Index, Buffer] = field(default_factory=dict, init=False)
    _divisions: dict[tuple[Index, Index], SharedDivision] = field(default_factory=dict, init=False)

    @cached_property
    def point(self) -> dict[Axis, Index]:
        """Each of the part's axes, in terms of the axes that `writer` knows."""
        return self.layout.point_in(self.part)

    @cached_property
    def vectors_in_row(self) -> Expr | int:
        """The number of vectors in a column group of the row, or in this slice of it."""
        columns = self.layout.vector * self.layout.column_groups.count
        count = self.part.width // columns
        write = self.writer()
        if self.part.slice and self.part.slice.columns_left is not None:
            left = write(self.part.slice.columns_left // columns, "int64")
            return tirx.min(left, write(count, "int64")).astype("int32")
        return count.constant or write(count, "int32" if self.layout.holding.in_registers else None)

    @cached_property
    def is_full(self) -> bool:
        """Whether every thread has all of its vectors."""
        count = self.vectors_in_row
        return isinstance(count, int) and count % self._vectors_of_all_threads == 0

    @property
    def _vectors_of_all_threads(self) -> int:
        return self.layout.threads_per_row * self.layout.vectors_per_thread

    def writer(
        self, slot: Expr | int = 0, row: Expr | int = 0, column: Expr | int = 0
    ) -> IndexWriter:
        """Return a writer of indices at that row and column of the vector in that slot."""
        axes = {
            BLOCK: self.block,
            ROW_IN_BLOCK: self.row_in_block,
            ROW_OF_VECTORS: self.block * self.layout.side_by_side + self.row_in_block,
            ROW_IN_VECTOR: row,
            VECTOR_IN_ROW: self.vector_index(slot),
            COLUMN_IN_VECTOR: column,
            SLICE: self.slice_index,
        }

        def variable(atom: Axis | Lookup) -> Expr:
            if isinstance(atom, Lookup):
                register = self.row_values[atom.value]
                return register[row if int(register.shape[0]) > 1 else 0]
            found = axes[atom.name]
            return tirx.const(found, "int32") if isinstance(found, int) else found

        return IndexWriter(variable)

    def column_group_in_block(self, row: Expr | int) -> Expr:
        """Return which of the block's column groups is at that row of the thread's vectors."""
        return self.row_in_block * self.layout.rows_per_thread + row

    def vector_index(self, slot: Expr | int) -> Expr:
        """Return which of the row's vectors is in that slot."""
        slot_in_row = self.index * self.layout.vectors_per_thread + slot
        return slot_in_row * self.layout.threads_per_row + self.thread_in_row

    def each_vector(self, body: Callable[[Expr], Stmts]) -> Stmts:
        """Run `body(slot)` for each of the thread's vectors that lies within the row."""

        def guarded(slot: Expr) -> Stmts:
            # Once unrolled, TVM drops the guard from every vector that always lies within.
            is_within = self.vector_index(slot) < self.vectors_in_row
            if certain := self.layout.least_width // self.layout.columns_per_slot:
                is_within = tirx.any(slot < certain, is_within)
            return when(None if self.is_full else is_within, body(slot))

        return when(self.has_rows, unrolled("slot", self.layout.vectors_per_thread, guarded))

    def each_tile(self, body: Callable[["Tile"], Stmts]) -> Stmts:
        """Run `body(tile)` for each tile of the row."""

        def one_tile(index: Expr) -> Stmts:
            tile = replace(self, index=index)
            stmts = body(tile)
            return tile.set_start_offsets() + stmts

        in_tile = self._vectors_of_all_threads
        most = self.part.width // (self.layout.vector * self.layout.column_groups.count)
        tiles = ((most.constant or self.vectors_in_row) + (in_tile - 1)) // in_tile
        # In a loop, each tile's weights would be a trip to memory of their own.
        unrolls = self.layout.holding is Holding.SHARED and tiles <= _MOST_UNROLLED_TILES
        kind = tirx.ForKind.UNROLLED if unrolls else tirx.ForKind.SERIAL
        return loop("tile", tiles, kind, one_tile)

    def pieces(self, access: Access, guard: Guard, is_load: bool) -> list[Piece]:
        """Return the loads or stores that move one vector of the tensor."""
        tiled = replace(access, offset=access.offset.substituted(self.point))
        axes = {axis.name: axis for index in self.point.values() for axis in index.axes}
        points = []
        for row in range(self.layout.rows_per_thread):
            for column in range(self.layout.vector):
                point = {ROW_IN_VECTOR: row, COLUMN_IN_VECTOR: column}
                points.append({axes[n]: Index.of(at) for n, at in point.items() if n in axes})
        is_of_pack = at_own_column(access, self.part) != access
        guard = specialised(guard, self.point)
        return pieces_of(tiled, guard, points, self.device, is_load, is_of_pack)

    def only_step(self, access: Access) -> Index | None:
        """Return the quotient by which a vector of column groups reads two elements at most.

        A feature map's weight has that form: a vector's pixels belong to one channel, or to two.
        """
        offset = access.offset.substituted(self.point)
        in_vector = {axis for axis in offset.axes if axis.name in (ROW_IN_VECTOR, COLUMN_IN_VECTOR)}
        varying = offset.where(lambda factors: any(atom.axes & in_vector for atom in factors))
        quotient = varying.atom
        if self.layout.column_groups.spacing == 1 or not isinstance(quotient, Quotient):
            return None
        steps = quotient.dividend.where(lambda factors: any(a.axes & in_vector for a in factors))
        is_slow = (quotient.divisor.constant or 0) >= self.layout.rows_per_thread
        return varying if is_slow and steps.axis in in_vector else None

    def place(self, piece: Piece, slot: Expr, stmts: Stmts) -> tuple[Buffer, Expr]:
        """Return the tensor and the offset of the piece's first lane.

        The offset is valid behind `set_start_offsets`, and behind what this appends to `stmts`.
        """
        quotients = self._shared_divisions(piece.position, slot)
        write = self.writer(slot).knowing(quotients)
        # In a slice, nvcc would split a store whose address is a long sum even in 32 bits.
        is_short = fits_int32(piece.position) and self.part.slice is None
        if is_short or (quotients and _is_small(piece.buffer)):
            position = write(piece.position, "int32")
        else:
            position = self._long_position(piece.position, write, slot, stmts)
        # It is a product, so that TVM can see that the access is aligned.
        return self.buffers.tensor(piece.buffer, piece.size), position * piece.lanes

    def set_start_offsets(self) -> Stmts:
        """Set the registers that all calls of `place` so far count from."""
        write = self.writer()
        starts = self._start_registers.items()
        stmts = [assign(held, write(start, "int64")) for start, held in starts]
        return stmts + [stmt for each in self._divisions.values() for stmt in each.prepare(write)]

    def _shared_divisions(self, position: Index, slot: Expr) -> dict[Atom, Expr]:
        """Return the quotients in it that can leave their costly half to `set_start_offsets`."""
        write = self.writer(slot)
        known: dict[Atom, Expr] = {}
        for atom in (atom for atom in position.atoms if isinstance(atom, Quotient)):
            if split := split_dividend(atom):
                large, small = split
                key = (large, atom.divisor)
                if key not in self._divisions:
                    types = ("int64", "float32", "float32")
                    registers = [self.buffers.allocate("division", dtype, 1) for dtype in types]
                    self._divisions[key] = SharedDivision(*key, *registers)
                known[atom] = self._divisions[key].quotient(write(small, "int32"))
        return known

    def _long_position(self, position: Index, write: IndexWriter, slot: Expr, stmts: Stmts) -> Expr:
        """Return a 64-bit position as a sum of just one register and a small step.

        nvcc splits a 16-byte store into four if its address is a longer sum of 64-bit terms. What
        is in a register stays one term, whatever TVM simplifies.
        """
        terms = _split_by_vector(position)
        step = write(terms.stride, "int64") * (slot * self.layout.threads_per_row)
        step += write(Index.of(terms.constant), "int64")
        linear = self._start_register(terms.start)[0] + step
        if terms.nonlinear == 0:
            return linear
        register = self.buffers.allocate("offset", "int64", 1)
        stmts.append(assign(register, linear + write(terms.nonlinear, "int64")))
        return register[0]

    def _start_register(self, start: Index) -> Buffer:
        """Return the register that `set_start_offsets` will set to `start` at the first slot."""
        if start not in self._start_registers:
            self._start_registers[start] = self.buffers.allocate("start", "int64", 1)
        return self._start_registers[start]


def _is_small(buffer: Buffer) -> bool:
    """Return whether any offset within it fits in 32 bits."""
    is_static = all(isinstance(size, tirx.IntImm) for size in (*buffer.shape, buffer.elem_offset))
    if not is_static or buffer.strides:
        return False
    return fits_int32(Index.of(math.prod(map(int, buffer.shape)) + int(buffer.elem_offset)))


def _split_by_vector(position: Index) -> _Terms:
    """Split a position by how its terms depend on which vector of the row it is."""
    vector = next((axis for axis in position.axes if axis.name == VECTOR_IN_ROW), None)
    varying = position.where(lambda factors: any(vector in atom.axes for atom in factors))
    linear = position.where(lambda factors: vector in factors)
    stride = linear.divided(vector.index) if vector else ZERO
    if stride is None or not stride.is_fixed:
        stride = linear = ZERO
    nonlinear = varying - linear
    return _Terms(
        (position - nonlinear).without_constant, stride, position.constant_term, nonlinear
    )
