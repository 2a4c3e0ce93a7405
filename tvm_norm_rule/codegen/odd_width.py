"""Moves a block's rows between global and shared memory in whole vectors, wherever they start.

The rows are one run in memory. Its copy in shared memory is shifted by as much as the run is from a
vector's boundary. The vectors are then aligned on both sides, and only the run's two ends move
element by element.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer, Expr
from ..ir.graph import Access
from ..ir.guards import ALWAYS
from ..ir.index import ZERO, axis
from ..schedule.accesses import MAX_VECTOR
from ..schedule.odd_width import is_weight, staged_accesses, staged_size
from . import intrinsics
from .indices import IndexWriter
from .pieces import Piece
from .tile import Tile
from .tir import Stmts, assign, barrier, copy, unrolled, when


@dataclass(frozen=True)
class _SharedRun:
    access: Access
    shared: Buffer
    start: Buffer  # a register with the offset of the run in its tensor
    shift: Buffer  # a register with the place of the run's first element in `shared`
    is_weight: bool  # its run is one row, which all of the block's rows read


class SharedRuns:
    def __init__(self, tile: Tile, thread_in_block: Expr) -> None:
        self._tile = tile
        self._thread = thread_in_block
        self._block = tile.block
        layout = tile.layout
        self._capacity = layout.columns_per_slot * layout.vectors_per_thread
        self._accesses = []
        if layout.stages_odd_rows:
            self._accesses = staged_accesses(tile.part, layout, self._capacity, tile.device)
        loaded = [load.access for load in tile.part.loads]
        self._inputs: list[_SharedRun] = []
        self._outputs: list[_SharedRun] = []
        for at, access in enumerate(self._accesses):
            # What is updated in place is listed twice, first as a load.
            is_load = access in loaded and access not in self._accesses[:at]
            (self._inputs if is_load else self._outputs).append(self._allocate(access))

    def stages(self, access: Access) -> bool:
        return access in self._accesses

    def load(self) -> Stmts:
        """Find each run, and bring the inputs into shared memory, all in one round trip."""
        stmts = [stmt for each in self._inputs + self._outputs for stmt in self._locate(each)]
        writes: Stmts = []
        for run in self._inputs:
            loads, to_shared = self._load_one(run)
            stmts += loads
            writes += to_shared
        return [*stmts, *writes, barrier()] if writes else stmts

    def store(self) -> Stmts:
        """Write the outputs from shared memory."""
        stmts = [stmt for run in self._outputs for stmt in self._store_one(run)]
        return [barrier(), *stmts] if stmts else []

    def place(self, piece: Piece, slot: Expr, is_load: bool) -> tuple[Buffer, Expr] | None:
        """Return the shared buffer and the piece's offset in it, if the piece is staged."""
        tile = self._tile
        for run in self._inputs if is_load else self._outputs:
            pieces = tile.pieces(run.access, ALWAYS, is_load)
            if piece in pieces:
                column = tile.vector_index(slot) * tile.layout.vector + min(piece.elements)
                row_start = 0 if run.is_weight else tile.row_in_block * self._width
                return run.shared, run.shift[0] + row_start + column
        return None

    def _allocate(self, access: Access) -> _SharedRun:
        tile = self._tile
        allocate = tile.buffers.allocate
        size = staged_size(access, tile.part, tile.layout, self._capacity)
        return _SharedRun(
            access,
            shared=allocate(f"{access.buffer.name}_shared", access.buffer.dtype, size, "shared"),
            start=allocate("start", "int64", 1),
            shift=allocate("shift", "int32", 1),
            is_weight=is_weight(access, tile.part),
        )

    @property
    def _width(self) -> Expr:
        return IndexWriter()(self._tile.part.width, "int32")

    def _count(self, run: _SharedRun) -> Expr:
        """Return the number of elements in the block's run. The last block may have fewer rows."""
        if run.is_weight:
            return self._width
        rows = self._tile.layout.rows_per_block
        left = IndexWriter()(self._tile.part.row_count, "int64") - self._block * rows
        return tirx.min(left, tirx.const(rows, "int64")).astype("int32") * self._width

    def _locate(self, run: _SharedRun) -> Stmts:
        part = self._tile.part
        first_row = self._block * self._tile.layout.rows_per_block
        offset = run.access.offset.substituted(part.at(axis("row", part.row_count), ZERO))
        # The address decides, so the tensor needs no more alignment than its elements have.
        low_bits = intrinsics.low_bits_of(self._address(run, 0))
        shift = tirx.truncdiv(low_bits, int(get_bytes(run.shared.dtype)))
        return [
            assign(run.start, IndexWriter(lambda _: first_row)(offset, "int64")),
            assign(run.shift, tirx.truncmod(shift, MAX_VECTOR)),
        ]

    def _address(self, run: _SharedRun, in_run: Expr | int) -> Expr:
        tensor = self._tile.buffers.tensor(run.access.buffer)
        return tirx.address_of(tensor[run.start[0] + in_run])

    def _slots(self, run: _SharedRun) -> int:
        size = int(run.shared.shape[0])
        return -(-(size - MAX_VECTOR) // (MAX_VECTOR * self._tile.layout.threads))

    def _each_vector(self, run: _SharedRun, body: Callable[[Expr, Expr], Stmts]) -> Stmts:
        """Run `body(slot, place in shared memory)` for each of the thread's vectors in the run."""

        def one_slot(slot: Expr) -> Stmts:
            # The first vector counts as the run's head, even if it is whole.
            at = (slot * self._tile.layout.threads + self._thread + 1) * MAX_VECTOR
            return when(at + MAX_VECTOR <= run.shift[0] + self._count(run), body(slot, at))

        return unrolled("slot", self._slots(run), one_slot)

    def _at_ends(self, run: _SharedRun, body: Callable[[Expr], Stmts]) -> Stmts:
        """Run `body(place in shared memory)` for one element of the run's head or tail, if any."""
        end = run.shift[0] + self._count(run)
        tail = tirx.max(tirx.truncdiv(end, MAX_VECTOR), 1) * MAX_VECTOR
        at = tirx.Select(self._thread < MAX_VECTOR, self._thread, tail + self._thread - MAX_VECTOR)
        return when(tirx.all(run.shift[0] <= at, at < end), body(at))

    def _load_one(self, run: _SharedRun) -> tuple[Stmts, Stmts]:
        """Return the loads into registers, and the writes from there to shared memory."""
        buffers = self._tile.buffers
        dtype = run.shared.dtype
        tensor = buffers.tensor(run.access.buffer)
        vectors = buffers.allocate("staged", dtype, self._slots(run) * MAX_VECTOR)
        single = buffers.allocate("staged", dtype, 1)
        size = int(get_bytes(dtype)) * MAX_VECTOR
        shift = run.shift[0]

        def load_vector(slot: Expr, at: Expr) -> Stmts:
            to = vectors.access_ptr("w", offset=slot * MAX_VECTOR)
            return [intrinsics.copy_vector(size, to, self._address(run, at - shift))]

        def write_vector(slot: Expr, at: Expr) -> Stmts:
            return copy(MAX_VECTOR, run.shared, at, vectors, slot * MAX_VECTOR)

        def load_single(at: Expr) -> Stmts:
            return [assign(single, tensor[run.start[0] + (at - shift)])]

        def write_single(at: Expr) -> Stmts:
            return [tirx.BufferStore(run.shared, single[0], [at])]

        loads = self._each_vector(run, load_vector) + self._at_ends(run, load_single)
        return loads, self._each_vector(run, write_vector) + self._at_ends(run, write_single)

    def _store_one(self, run: _SharedRun) -> Stmts:
        buffers = self._tile.buffers
        tensor = buffers.tensor(run.access.buffer)
        vector = buffers.allocate("staged", run.shared.dtype, MAX_VECTOR)
        size = int(get_bytes(run.shared.dtype)) * MAX_VECTOR
        shift = run.shift[0]

        def store_vector(_: Expr, at: Expr) -> Stmts:
            to = self._address(run, at - shift)
            store = intrinsics.copy_vector(size, to, vector.access_ptr("r"))
            return [*copy(MAX_VECTOR, vector, 0, run.shared, at), store]

        def store_single(at: Expr) -> Stmts:
            return [tirx.BufferStore(tensor, run.shared[at], [run.start[0] + (at - shift)])]

        return self._each_vector(run, store_vector) + self._at_ends(run, store_single)
