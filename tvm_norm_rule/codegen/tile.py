"""Which elements a thread owns, and how they move between global memory and its registers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tvm import tirx

from ..compat import Buffer, Expr
from ..ir.guards import Guard, specialised
from ..ir.index import ZERO, Atom, Index
from ..ir.norm import TILE_AXES, Access, Part, Value
from ..schedule.device import Device
from ..schedule.plan import Plan
from .indices import IndexWriter, fits_int32
from .pieces import Piece, pieces_of
from .tir import Memory, Stmts, assign, loop, unrolled, when

_, ROW, VECTOR, ELEMENT = TILE_AXES
_MOST_UNROLLED_TILES = 4


@dataclass(frozen=True)
class Tile:
    """One thread's `plan.vectors_per_thread` vectors, out of the row's tile number `index`.

    A vector is `plan.vector` columns of `plan.rows_per_thread` rows.
    """

    part: Part
    plan: Plan
    device: Device
    memory: Memory
    row: Expr  # counted in the rows of a thread
    lane: Expr
    has_rows: Expr | None  # for a thread that has to stay for the barriers even without rows
    looked_up: Mapping[Value, Buffer]
    index: Expr | int = 0
    _starts: dict[Index, Buffer] = field(default_factory=dict, init=False)

    @cached_property
    def point(self) -> dict[Atom, Index]:
        return self.part.tiled(self.plan.rows_per_thread, self.plan.vector)

    @cached_property
    def vectors_in_row(self) -> Expr | int:
        count = self.part.width // self.plan.vector
        return count.constant or self.writer()(count)

    @cached_property
    def is_full(self) -> bool:
        """Whether every thread has all of its vectors."""
        count, plan = self.vectors_in_row, self.plan
        return isinstance(count, int) and not count % (
            plan.threads_per_row * plan.vectors_per_thread
        )

    def writer(
        self, slot: Expr | int = 0, row: Expr | int = 0, element: Expr | int = 0
    ) -> IndexWriter:
        axes = dict(zip(TILE_AXES, (self.row, row, self.vector_index(slot), element)))

        def variable(atom: Atom) -> Expr:
            if atom.kind == "lookup":
                register = self.looked_up[atom.source]
                return register[row if int(register.shape[0]) > 1 else 0]
            found = axes[atom.source]
            return tirx.const(found, "int32") if isinstance(found, int) else found

        return IndexWriter(variable)

    def each_vector(self, body: Callable[[Expr], Stmts]) -> Stmts:
        """`body(slot)` for each of the thread's vectors that lies within the row."""

        def guarded(slot: Expr) -> Stmts:
            # Once unrolled, TVM drops the guard from every vector that always lies within.
            is_within = self.vector_index(slot) < self.vectors_in_row
            return when(None if self.is_full else is_within, body(slot))

        return when(self.has_rows, unrolled("slot", self.plan.vectors_per_thread, guarded))

    def each_tile(self, body: Callable[["Tile"], Stmts]) -> Stmts:
        """A loop over the row's tiles."""
        in_tile = self.plan.threads_per_row * self.plan.vectors_per_thread

        def one_tile(index: Expr) -> Stmts:
            stmts = body(tile := replace(self, index=index))
            return tile.locate() + stmts

        tiles = (self.vectors_in_row + (in_tile - 1)) // in_tile
        # In a loop, each tile's weights would be a trip to memory of their own.
        unrolls = self.plan.stages_row and tiles <= _MOST_UNROLLED_TILES
        return loop(
            "tile", tiles, tirx.ForKind.UNROLLED if unrolls else tirx.ForKind.SERIAL, one_tile
        )

    def pieces(self, access: Access, guard: Guard, is_load: bool) -> list[Piece]:
        tiled = Access(
            access.buffer, access.offset.substituted(self.point), access.start, access.span
        )
        axes = {a.source: a for index in self.point.values() for a in index.axes}
        points = [
            {axes[name]: Index.of(at) for name, at in ((ROW, row), (ELEMENT, e)) if name in axes}
            for row in range(self.plan.rows_per_thread)
            for e in range(self.plan.vector)
        ]
        return pieces_of(tiled, specialised(guard, self.point), points, self.device, is_load)

    def place(self, piece: Piece, slot: Expr, stmts: Stmts) -> tuple[Buffer, Expr]:
        """The tensor and the offset of the piece's first lane, once `stmts` have run."""
        number = self._number(piece.number, slot, stmts)
        # Counted in pieces, so that TVM can see that the access is aligned.
        return self.memory.tensor(piece.buffer, piece.size), number * piece.lanes

    def locate(self) -> Stmts:
        """Sets the registers that the copies so far count from, so it goes in front of them."""
        return [assign(start, self.writer()(at, "int64")) for at, start in self._starts.items()]

    def vector_index(self, slot: Expr | int) -> Expr:
        step = self.index * self.plan.vectors_per_thread + slot
        return step * self.plan.threads_per_row + self.lane

    def _number(self, number: Index, slot: Expr, stmts: Stmts) -> Expr:
        """As a register the start stays one term of each address, whatever TVM simplifies: nvcc
        splits a 16-byte store into four when its address is a longer sum of 64-bit terms."""
        write = self.writer(slot)
        if fits_int32(number):
            return write(number)
        vector = next((a for a in number.axes if a.source == VECTOR), None)
        linear = number.where(lambda factors: vector in factors)
        stride = linear.divided(vector.index) if vector else ZERO
        curved = (number - linear).where(lambda factors: any(vector in a.axes for a in factors))
        if stride is None or not stride.is_fixed:
            stride, curved = ZERO, curved + linear
        start = (number - curved).where(bool)
        if start not in self._starts:
            self._starts[start] = self.memory.allocate("start", "int64", 1)
        step = write(stride, "int64") * (slot * self.plan.threads_per_row)
        found = self._starts[start][0] + (step + write(number - curved - start, "int64"))
        if curved == 0:
            return found
        register = self.memory.allocate("offset", "int64", 1)
        stmts.append(assign(register, found + write(curved, "int64")))
        return register[0]
