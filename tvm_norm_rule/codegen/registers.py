"""Loads a thread's vectors into registers and stores them, in whatever order memory has them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tvm import tirx

from ..compat import Buffer, Expr
from ..ir.graph import Load
from ..ir.guards import ALWAYS, Guard, guard_of
from ..ir.index import Index
from ..ir.norm import Output
from ..schedule.registers import REGISTER_BYTES
from . import intrinsics
from .odd_width import SharedRuns
from .pieces import Piece
from .tile import Tile
from .tir import Stmts, copy, unrolled, when, zero


class Registers:
    """What one tile has loaded. Two loads of the same piece share it."""

    def __init__(
        self,
        tile: Tile,
        guards: dict[Load, Guard],
        staged: Mapping[Piece, Buffer],
        shared_runs: SharedRuns,
        last_reads: Collection[Load],
    ) -> None:
        """Start empty.

        `staged` and `shared_runs` have the pieces in shared memory. Only `last_reads` may stream.
        """
        self._tile = tile
        self._guards = guards
        self._staged = staged
        self._shared_runs = shared_runs
        self._last_reads = last_reads
        self._slots = tile.layout.vectors_per_thread
        self._size = tile.layout.vector * tile.layout.rows_per_thread
        self._loaded: dict[Piece, Buffer] = {}
        self._sources: dict[Load, list[tuple[Piece, Buffer]]] = {}

    def load(self, loads: Sequence[Load], slot: Expr) -> Stmts:
        """Load the slot's vector of each, but for the pieces that are held already."""
        pieces = [(load, piece) for load in loads for piece in self._pieces(load)]
        self._sources.update({load: [] for load in loads})
        stmts: Stmts = []
        # The unguarded ones go first, as a guarded load of the same piece can use them.
        for load, piece in sorted(pieces, key=lambda found: found[1].guard != ALWAYS):
            held = self._loaded.get(replace(piece, guard=ALWAYS), self._loaded.get(piece))
            if held is None:
                name = f"{piece.buffer.name}_local"
                held = self._tile.buffers.allocate(name, load.dtype, self._slots * piece.lanes)
                self._loaded[piece] = held
                stmts += self._load_piece(piece, held, slot, load in self._last_reads)
            self._sources[load].append((piece, held))
        return stmts

    def hide(self, slot: Expr, behind: Expr) -> Stmts:
        """Make the compiler convert the slot's vectors once more, and only once `behind` is known.

        It would otherwise keep the wider results, or compute them early, and run out of registers.
        """
        stmts: Stmts = []
        for piece, held in self._loaded.items():
            size = min(piece.size, REGISTER_BYTES)
            lanes = size * piece.lanes // piece.size
            if size > 1 and lanes and str(held.dtype) not in self._tile.device.emulated_types:
                for lane in range(0, piece.lanes, lanes):
                    registers = held.access_ptr("rw", offset=slot * piece.lanes + lane)
                    stmts.append(intrinsics.hide(size, registers, behind))
        return stmts

    def samples(self, loads: Sequence[Load], slot: Expr) -> list[Expr]:
        """Return one element out of each access that these loads have made for the slot."""
        held = {held: piece.lanes for load in loads for piece, held in self._sources[load]}
        return [buffer[slot * lanes] for buffer, lanes in held.items()]

    def reader(self, load: Load, slot: Expr, stmts: Stmts) -> Callable[[Expr], Expr]:
        """Return a function that gives each element of the slot's vector.

        If they were loaded in another order, what puts them in order is appended to `stmts`.
        """
        sources = self._sources[load]
        if not sources:  # it is never needed
            return lambda _: zero(load.dtype)
        piece, held = sources[0]
        lanes = piece.lanes
        if list(piece.elements.items()) == [(e, e % lanes) for e in range(self._size)]:
            return lambda element: held[slot * lanes + element % lanes]
        ordered = self._tile.buffers.allocate("ordered", load.dtype, self._size)
        found = {e: b[slot * p.lanes + lane] for p, b in sources for e, lane in p.elements.items()}
        if step := self._only_step(load):
            first, last = found[0], found[self._size - 1]
            at = [self._tile.writer(slot, row)(step) for row in range(self._size)]
            found = {e: tirx.Select(at[e] == at[0], first, last) for e in range(self._size)}
        stmts += [
            tirx.BufferStore(ordered, found.get(element, zero(load.dtype)), [element])
            for element in range(self._size)
        ]
        return lambda element: ordered[element]

    def store(self, output: Output, results: Buffer, slot: Expr) -> Stmts:
        """Store the slot's vector. `results` has the output for each element of each slot."""
        stmts: Stmts = []
        for piece in self._tile.pieces(output.access, guard_of(output), is_load=False):
            elements = sorted(piece.elements, key=piece.elements.__getitem__)
            first = elements[0]
            if first % piece.lanes == 0 and elements == list(range(first, first + piece.lanes)):
                store = self._store_piece(piece, results, slot * self._size + first, slot)
            else:
                ordered = self._tile.buffers.allocate("ordered", results.dtype, piece.lanes)
                store = [
                    tirx.BufferStore(ordered, results[slot * self._size + element], [lane])
                    for lane, element in enumerate(elements)
                ]
                store += self._store_piece(piece, ordered, 0, slot)
            stmts += when(self._tile.writer(slot).guard(piece.guard), store)
        return stmts

    def _pieces(self, load: Load) -> list[Piece]:
        pieces = self._tile.pieces(load.access, self._guards[load], is_load=True)
        if self._only_step(load):  # each piece would take two registers for its address
            return [piece for piece in pieces if piece.elements.keys() & {0, self._size - 1}]
        return pieces

    def _only_step(self, load: Load) -> Index | None:
        return self._tile.only_step(load.access) if self._guards[load] == ALWAYS else None

    def _streams(self, piece: Piece) -> bool:
        return (
            self._tile.layout.streams
            and piece.size in intrinsics.VECTOR_TYPES
            and str(piece.buffer.dtype) not in self._tile.device.emulated_types
        )

    def _store_piece(self, piece: Piece, source: Buffer, first: Expr | int, slot: Expr) -> Stmts:
        if in_shared := self._shared_runs.place(piece, slot, is_load=False):
            return copy(piece.lanes, *in_shared, source, first)
        stmts: Stmts = []
        tensor, at = self._tile.place(piece, slot, stmts)
        if not self._streams(piece):
            return stmts + copy(piece.lanes, tensor, at, source, first)
        registers = source.access_ptr("r", offset=first)
        return [
            *stmts,
            intrinsics.store_streaming(piece.size, tirx.address_of(tensor[at]), registers),
        ]

    def _fetch(self, piece: Piece, held: Buffer, slot: Expr, is_last: bool) -> Stmts:
        stmts: Stmts = []
        first = slot * piece.lanes
        if piece in self._staged:
            at = self._tile.vector_index(slot) * piece.lanes
            return copy(piece.lanes, held, first, self._staged[piece], at)
        if in_shared := self._shared_runs.place(piece, slot, is_load=True):
            return copy(piece.lanes, held, first, *in_shared)
        tensor, at = self._tile.place(piece, slot, stmts)
        if not (is_last and self._streams(piece)):
            return stmts + copy(piece.lanes, held, first, tensor, at)
        # Given only an element's address, TVM would trim the lanes that are never read.
        registers = held.access_ptr("w", offset=first)
        return [
            *stmts,
            intrinsics.load_streaming(piece.size, registers, tirx.address_of(tensor[at])),
        ]

    def _load_piece(self, piece: Piece, held: Buffer, slot: Expr, is_last: bool) -> Stmts:
        def put(value: Expr, lane: Expr) -> tirx.Stmt:
            return tirx.BufferStore(held, value, [slot * piece.lanes + lane])

        load = self._fetch(piece, held, slot, is_last)
        if piece.guard == ALWAYS:
            return load
        # Both sides of a branch are computed, and C++ allows nothing on a value that was never set.
        blank = unrolled("element", piece.lanes, lambda lane: [put(zero(held.dtype), lane)])
        return blank + when(self._tile.writer(slot).guard(piece.guard), load)
