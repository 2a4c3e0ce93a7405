"""When a thread issues its loads. A short row's time is mostly its waits for them."""

from collections.abc import Mapping
from functools import partial

import tvm
from tvm import tirx

from ..compat import Buffer, Expr, dtype_of
from ..ir.guards import ALWAYS, load_guards
from ..ir.norm import Value, ancestry
from ..ir.phases import Phase
from ..schedule.budget import early_loads
from ..schedule.device import Device
from ..schedule.staging import staged_loads
from . import intrinsics
from .pieces import Piece
from .registers import Registers
from .tile import Tile
from .tir import Stmts, assign, when, zero


class Loading:
    def __init__(self, tile: Tile, phases: list[Phase]) -> None:
        self._tile, self._phases, self._constants = tile, phases, tile.memory.constants
        self._staged: dict[Piece, Buffer] = {}
        self.guards = load_guards(tile.part)
        self.early = early_loads(phases, tile.plan.preloads) if tile.plan.keeps_row else []
        self.registers = self.registers_of(tile, phases[-1])

    def registers_of(self, tile: Tile, phase: Phase) -> Registers:
        last_reads = tile.part.loads_of_rows if phase is self._phases[-1] else ()
        return Registers(tile, self.guards, self._staged, last_reads)

    def is_constant(self, load: Value) -> bool:
        """Whether it needs nothing from an earlier kernel, not even for its address or guard."""
        flags = (flag for case in self.guards[load] for flag in case)
        looks_up = load.args or any(flag.index.lookups for flag in flags)
        return load.detail.buffer in (self._constants or ()) and not looks_up

    def constants(self) -> Stmts:
        return self._issue([load for load in self.early if self.is_constant(load)])

    def rest(self) -> Stmts:
        """All are issued before any is used, so that their latencies overlap."""
        stmts = self._issue([load for load in self.early if not self.is_constant(load)])
        stmts += self._stage() if self._tile.plan.stages_row else []
        # In front of the loads, it makes ptxas wait for the constants before it issues them.
        return stmts + ([] if self._constants is None else [intrinsics.let_next_kernel_start()])

    def tie(self, totals: Mapping[Value, Buffer], for_row: Mapping[Value, Buffer]) -> Stmts:
        """Makes the first sum depend on the early loads that it has no use for.

        Or ptxas would issue them only once the row has arrived, to reuse its registers.
        """
        tile = self._tile
        sums = [value for value in self._phases[0][-1].reductions if value.is_sum]
        if not sums or not tile.plan.preloads:
            return []
        total, needed = totals[sums[0]], set(ancestry(sums))
        # The wait of a dependent launch already keeps the constants in front.
        loads = [v for v in (*for_row, *self.early) if v.op == "load" and not self.is_constant(v)]
        used = [load for load in loads if load in needed and load.per_column]
        unused = [load for load in loads if load not in needed and load.per_column]
        scalars = [for_row[v][0] for v in loads if v not in needed and not v.per_column]

        mixed = tile.memory.allocate("mixed", "int32", 1)

        def on(elements: list[Expr]) -> Stmts:
            return [assign(mixed, mixed[0] ^ _bits(element, tile.device)) for element in elements]

        def one_vector(slot: Expr) -> Stmts:
            stmts = on(self.registers.samples(unused, slot))
            if tile.is_full:
                return stmts
            # In a ragged row, ptxas also holds back a part of the last vector.
            is_last = slot == tile.plan.vectors_per_thread - 1
            return stmts + when(is_last, on(self.registers.samples(used, slot)))

        if not (stmts := on(scalars) + tile.each_vector(one_vector)):
            return []
        # The total stays 0, but no compiler knows that.
        still_zero = tirx.min(total[0], tirx.abs(mixed[0].astype(total.dtype)))
        return [assign(mixed, zero("int32")), *stmts, assign(total, still_zero)]

    def _issue(self, loads: list[Value]) -> Stmts:
        return self._tile.each_vector(partial(self.registers.load, loads))

    def _stage(self) -> Stmts:
        """A thread copies the vectors that it will read itself, so no barrier is needed."""
        whole = self._tile
        for load in staged_loads(whole.part):
            for piece in whole.pieces(load.detail, ALWAYS, is_load=True):
                name, size = f"{piece.buffer.name}_shared", whole.vectors_in_row * piece.lanes
                self._staged[piece] = whole.memory.allocate(name, load.dtype, size, "shared.dyn")

        def one_vector(tile: Tile, slot: Expr) -> Stmts:
            stmts: Stmts = []
            for piece, shared in self._staged.items():
                tensor, at = tile.place(piece, slot, stmts)
                ends = shared[tile.vector_index(slot) * piece.lanes], tensor[at]
                stmts.append(intrinsics.start_copy(*map(tirx.address_of, ends)))
            return stmts

        copies = whole.each_tile(lambda tile: tile.each_vector(partial(one_vector, tile)))
        return [*copies, intrinsics.wait_for_copies()]


def _bits(element: Expr, device: Device) -> Expr:
    """Not converted if it can be helped: the converted weight would keep a register of its own."""
    dtype = dtype_of(element)
    if "float" in dtype and dtype not in device.emulated_types:
        return tirx.reinterpret(f"uint{tvm.DataType(dtype).bits}", element).astype("int32")
    return tirx.reinterpret("int32", element.astype("float32"))
