"""Moves a block's rows between global and shared memory in whole vectors, wherever they start.

A window is shifted by as much as its run is from a vector's boundary in global memory. Its vectors
are then aligned on both sides, and only the run's two ends move element by element.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer, Expr
from ..ir.graph import Access
from ..ir.guards import ALWAYS
from ..ir.index import ZERO, axis
from ..schedule.relaying import is_weight, relayed_accesses, window_size
from ..schedule.tiling import MAX_VECTOR
from . import intrinsics
from .indices import IndexWriter
from .pieces import Piece
from .tile import Tile
from .tir import Stmts, assign, barrier, copy, unrolled, when


@dataclass(frozen=True)
class _Window:
    access: Access
    shared: Buffer
    start: Buffer  # a register with the offset of the run in its tensor
    shift: Buffer  # a register with the place of the run's first element in `shared`
    is_weight: bool  # its run is one row, which all of the block's rows read


class Windows:
    def __init__(self, tile: Tile, thread_in_block: Expr) -> None:
        self._tile = tile
        self._thread = thread_in_block
        self._block = tile.block
        layout = tile.layout
        self._capacity = layout.columns_per_slot * layout.vectors_per_thread
        self._accesses = []
        if layout.relays:
            self._accesses = relayed_accesses(tile.part, layout, self._capacity, tile.device)
        loaded = [load.access for load in tile.part.loads]
        self._inputs: list[_Window] = []
        self._outputs: list[_Window] = []
        for at, access in enumerate(self._accesses):
            # What is updated in place is listed twice, first as a load.
            is_load = access in loaded and access not in self._accesses[:at]
            (self._inputs if is_load else self._outputs).append(self._allocate(access))

    def relays(self, access: Access) -> bool:
        return access in self._accesses

    def load(self) -> Stmts:
        """Find each run, and bring the inputs into their windows, all in one round trip."""
        stmts = [stmt for each in self._inputs + self._outputs for stmt in self._locate(each)]
        writes: Stmts = []
        for window in self._inputs:
            loads, to_shared = self._load_one(window)
            stmts += loads
            writes += to_shared
        return [*stmts, *writes, barrier()] if writes else stmts

    def store(self) -> Stmts:
        """Write the outputs from their windows."""
        stmts = [stmt for window in self._outputs for stmt in self._store_one(window)]
        return [barrier(), *stmts] if stmts else []

    def place(self, piece: Piece, slot: Expr, is_load: bool) -> tuple[Buffer, Expr] | None:
        """Return the window and the piece's offset in it, if the piece is relayed."""
        tile = self._tile
        for window in self._inputs if is_load else self._outputs:
            pieces = tile.pieces(window.access, ALWAYS, is_load)
            if piece in pieces:
                column = tile.vector_index(slot) * tile.layout.vector + min(piece.elements)
                row_start = 0 if window.is_weight else tile.row_in_block * self._width
                return window.shared, window.shift[0] + row_start + column
        return None

    def _allocate(self, access: Access) -> _Window:
        tile = self._tile
        allocate = tile.buffers.allocate
        size = window_size(access, tile.part, tile.layout, self._capacity)
        return _Window(
            access,
            shared=allocate(f"{access.buffer.name}_window", access.buffer.dtype, size, "shared"),
            start=allocate("start", "int64", 1),
            shift=allocate("shift", "int32", 1),
            is_weight=is_weight(access, tile.part),
        )

    @property
    def _width(self) -> Expr:
        return IndexWriter()(self._tile.part.width, "int32")

    def _count(self, window: _Window) -> Expr:
        """Return the number of elements in the block's run. The last block may have fewer rows."""
        if window.is_weight:
            return self._width
        rows = self._tile.layout.rows_per_block
        left = IndexWriter()(self._tile.part.row_count, "int64") - self._block * rows
        return tirx.min(left, tirx.const(rows, "int64")).astype("int32") * self._width

    def _locate(self, window: _Window) -> Stmts:
        part = self._tile.part
        first_row = self._block * self._tile.layout.rows_per_block
        offset = window.access.offset.substituted(part.at(axis("row", part.row_count), ZERO))
        # The address decides, so the tensor needs no more alignment than its elements have.
        low_bits = intrinsics.low_bits_of(self._address(window, 0))
        shift = tirx.truncdiv(low_bits, int(get_bytes(window.shared.dtype)))
        return [
            assign(window.start, IndexWriter(lambda _: first_row)(offset, "int64")),
            assign(window.shift, tirx.truncmod(shift, MAX_VECTOR)),
        ]

    def _address(self, window: _Window, in_run: Expr | int) -> Expr:
        tensor = self._tile.buffers.tensor(window.access.buffer)
        return tirx.address_of(tensor[window.start[0] + in_run])

    def _slots(self, window: _Window) -> int:
        size = int(window.shared.shape[0])
        return -(-(size - MAX_VECTOR) // (MAX_VECTOR * self._tile.layout.threads))

    def _each_vector(self, window: _Window, body: Callable[[Expr, Expr], Stmts]) -> Stmts:
        """Run `body(slot, place in the window)` for each of the thread's vectors in the run."""

        def one_slot(slot: Expr) -> Stmts:
            # The first vector counts as the run's head, even if it is whole.
            at = (slot * self._tile.layout.threads + self._thread + 1) * MAX_VECTOR
            return when(at + MAX_VECTOR <= window.shift[0] + self._count(window), body(slot, at))

        return unrolled("slot", self._slots(window), one_slot)

    def _at_ends(self, window: _Window, body: Callable[[Expr], Stmts]) -> Stmts:
        """Run `body(place in the window)` for one element of the run's head or tail, if any."""
        end = window.shift[0] + self._count(window)
        tail = tirx.max(tirx.truncdiv(end, MAX_VECTOR), 1) * MAX_VECTOR
        at = tirx.Select(self._thread < MAX_VECTOR, self._thread, tail + self._thread - MAX_VECTOR)
        return when(tirx.all(window.shift[0] <= at, at < end), body(at))

    def _load_one(self, window: _Window) -> tuple[Stmts, Stmts]:
        """Return the loads into registers, and the writes from there to the window."""
        buffers = self._tile.buffers
        dtype = window.shared.dtype
        tensor = buffers.tensor(window.access.buffer)
        vectors = buffers.allocate("relayed", dtype, self._slots(window) * MAX_VECTOR)
        single = buffers.allocate("relayed", dtype, 1)
        size = int(get_bytes(dtype)) * MAX_VECTOR
        shift = window.shift[0]

        def load_vector(slot: Expr, at: Expr) -> Stmts:
            to = vectors.access_ptr("w", offset=slot * MAX_VECTOR)
            return [intrinsics.copy_vector(size, to, self._address(window, at - shift))]

        def write_vector(slot: Expr, at: Expr) -> Stmts:
            return copy(MAX_VECTOR, window.shared, at, vectors, slot * MAX_VECTOR)

        def load_single(at: Expr) -> Stmts:
            return [assign(single, tensor[window.start[0] + (at - shift)])]

        def write_single(at: Expr) -> Stmts:
            return [tirx.BufferStore(window.shared, single[0], [at])]

        loads = self._each_vector(window, load_vector) + self._at_ends(window, load_single)
        return loads, self._each_vector(window, write_vector) + self._at_ends(window, write_single)

    def _store_one(self, window: _Window) -> Stmts:
        buffers = self._tile.buffers
        tensor = buffers.tensor(window.access.buffer)
        vector = buffers.allocate("relayed", window.shared.dtype, MAX_VECTOR)
        size = int(get_bytes(window.shared.dtype)) * MAX_VECTOR
        shift = window.shift[0]

        def store_vector(_: Expr, at: Expr) -> Stmts:
            to = self._address(window, at - shift)
            store = intrinsics.copy_vector(size, to, vector.access_ptr("r"))
            return [*copy(MAX_VECTOR, vector, 0, window.shared, at), store]

        def store_single(at: Expr) -> Stmts:
            return [tirx.BufferStore(tensor, window.shared[at], [window.start[0] + (at - shift)])]

        return self._each_vector(window, store_vector) + self._at_ends(window, store_single)
