"""Decides when a thread issues its loads. A short row's time is mostly its waits for them."""

from collections.abc import Mapping
from functools import partial

import tvm
from tvm import tirx

from ..compat import Buffer, Expr, dtype_of
from ..ir.graph import Load, Value, ancestry, loads_in
from ..ir.guards import ALWAYS, load_guards
from ..ir.phases import Phase
from ..schedule.device import Device
from ..schedule.registers import early_loads
from ..schedule.staging import staged_loads
from . import intrinsics
from .odd_width import SharedRuns
from .pieces import Piece
from .reduction import Total
from .registers import Registers
from .tile import Tile
from .tir import Stmts, assign, when, zero


class Loading:
    def __init__(self, tile: Tile, phases: list[Phase], shared_runs: SharedRuns) -> None:
        self._shared_runs = shared_runs
        self._tile = tile
        self._phases = phases
        self._staged: dict[Piece, Buffer] = {}
        self.guards = load_guards(tile.part)
        self.early = early_loads(phases, tile.layout.holding)
        self.registers = self.registers_of(tile, phases[-1])  # for a row that stays in them

    def registers_of(self, tile: Tile, phase: Phase) -> Registers:
        """Return empty registers for what one phase loads of one tile."""
        last_reads = tile.part.loads_of_rows if phase is self._phases[-1] else ()
        return Registers(tile, self.guards, self._staged, self._shared_runs, last_reads)

    def is_constant(self, load: Load) -> bool:
        """Return whether it needs nothing from an earlier kernel, even for its address or guard."""
        tests = (test for clause in self.guards[load] for test in clause)
        looks_up = load.access.offset.lookups or any(test.index.lookups for test in tests)
        is_constant = load.access.buffer in self._tile.buffers.parameters.constants
        return is_constant and not looks_up and not self._shared_runs.stages(load.access)

    def load_constants(self) -> Stmts:
        """Issue the early loads of constants."""
        return self._issue([load for load in self.early if self.is_constant(load)])

    def load_others(self) -> Stmts:
        """Issue the early loads that `load_constants` has left."""
        return self._issue([load for load in self.early if not self.is_constant(load)])

    def copy_to_shared(self) -> Stmts:
        """Stage the row. A thread copies the vectors that it will read, so it needs no barrier."""
        whole = self._tile
        for load in staged_loads(whole.part):
            for piece in whole.pieces(load.access, ALWAYS, is_load=True):
                name = f"{piece.buffer.name}_shared"
                size = whole.vectors_in_row * piece.lanes
                self._staged[piece] = whole.buffers.allocate(name, load.dtype, size, "shared.dyn")

        def one_vector(tile: Tile, slot: Expr) -> Stmts:
            stmts: Stmts = []
            for piece, shared in self._staged.items():
                tensor, at = tile.place(piece, slot, stmts)
                to = tirx.address_of(shared[tile.vector_index(slot) * piece.lanes])
                stmts.append(intrinsics.start_copy(to, tirx.address_of(tensor[at])))
            return stmts

        copies = whole.each_tile(lambda tile: tile.each_vector(partial(one_vector, tile)))
        return [*copies, intrinsics.wait_for_copies()]

    def pin_early_loads(self, totals: Mapping[Value, Total]) -> Stmts:
        """Make the first sum depend on the early loads that it has no use for.

        Otherwise ptxas would issue them only once the row has arrived, to reuse its registers.
        """
        tile = self._tile
        sums = [reduction for reduction in self._phases[0][-1].reductions if reduction.is_sum]
        if not sums:
            return []
        needed = set(ancestry(sums))
        # The wait of a dependent launch already keeps the constants in front.
        loads = [v for v in (*loads_in(tile.row_values), *self.early) if not self.is_constant(v)]
        used = [load for load in loads if load in needed and load.per_column]
        unused = [load for load in loads if load not in needed and load.per_column]
        unused_scalars = [load for load in loads if load not in needed and not load.per_column]
        mixed = tile.buffers.allocate("mixed", "int32", 1)

        def mix(elements: list[Expr]) -> Stmts:
            return [assign(mixed, mixed[0] ^ _bits(element, tile.device)) for element in elements]

        def one_vector(slot: Expr) -> Stmts:
            stmts = mix(self.registers.samples(unused, slot))
            if tile.is_full:
                return stmts
            # In a ragged row, ptxas also holds back a part of the last vector.
            is_last = slot == tile.layout.vectors_per_thread - 1
            return stmts + when(is_last, mix(self.registers.samples(used, slot)))

        stmts = mix([tile.row_values[load][0] for load in unused_scalars])
        stmts += tile.each_vector(one_vector)
        if not stmts:
            return []
        # The total stays 0, but no compiler knows that.
        total = totals[sums[0]].registers
        still_zero = tirx.min(total[0], tirx.abs(mixed[0].astype(total.dtype)))
        stmts = [assign(mixed, zero("int32")), *stmts, assign(total, still_zero)]
        # Any accumulator that did not wait could start on the row before those loads are issued.
        rows = tile.layout.rows_per_thread
        others = range(rows, rows * tile.layout.accumulators, rows)
        return stmts + [tirx.BufferStore(total, total[0], [at]) for at in others]

    def _issue(self, loads: list[Load]) -> Stmts:
        return self._tile.each_vector(partial(self.registers.load, loads))


def _bits(element: Expr, device: Device) -> Expr:
    """Return it as an int32, if possible unconverted: a converted weight would take a register."""
    dtype = dtype_of(element)
    if "float" in dtype and dtype not in device.emulated_types:
        return tirx.reinterpret(f"uint{tvm.DataType(dtype).bits}", element).astype("int32")
    return tirx.reinterpret("int32", element.astype("float32"))
