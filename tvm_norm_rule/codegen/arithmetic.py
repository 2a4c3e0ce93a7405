"""Computes a part's values in a thread's registers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer, Expr
from ..ir.graph import Branch, Load, Position, Reduction, Scalar, Value, ancestry, loads_in
from ..ir.guards import ALWAYS, Guard, specialised
from ..ir.norm import Output
from ..ir.phases import ColumnLoop, Phase
from ..ir.values import HALF_TYPES
from ..schedule.layout import Holding
from ..schedule.registers import REGISTER_BYTES, loaded_together
from . import intrinsics
from .indices import IndexWriter
from .numerics import expression, repeats_operands
from .reduction import Total, combined, reduce_groups
from .registers import Registers
from .tile import Tile
from .tir import Stmts, assign, is_shared, unrolled, when, zero


class _Element(NamedTuple):
    """One of a thread's elements: which of its vectors, and which row and column in that."""

    slot: Expr
    row: Expr
    column: Expr


class Arithmetic:
    """Knows in which register each value is, once the statements that it returns have run."""

    def __init__(self, tile: Tile, guards: Mapping[Load, Guard]) -> None:
        self.totals: dict[Value, Total] = {}
        self._tile = tile
        self._layout = tile.layout
        self._guards = guards
        self._allocate = tile.buffers.allocate
        self._vector_size = tile.layout.rows_per_thread * tile.layout.vector
        self._kept: dict[Value, Buffer] = {}  # for a later loop over the columns

    def clear_totals(self, reductions: Sequence[Reduction], count: int) -> Stmts:
        """Give each reduction so many accumulators, and set them to its identity."""
        stmts: Stmts = []
        for reduction in reductions:
            # A 16-bit sum is rounded once, at the end: its partial sums depend on the order anyway.
            dtype = "float32" if reduction.dtype in HALF_TYPES else reduction.dtype
            registers = self._allocate("total", dtype, count)
            self.totals[reduction] = Total(registers, reduction.reducer)
            identity = tirx.const(reduction.reducer.identity, dtype)
            stmts += [tirx.BufferStore(registers, identity, [at]) for at in range(count)]
        return stmts

    def row_value(self, value: Value, row: Expr) -> Expr:
        """Return a value that is the same along one of the thread's rows."""
        if isinstance(value, Scalar) and value.is_constant:
            return value.expr
        if isinstance(value, Reduction):
            return self.totals[value].registers[row].astype(value.dtype)
        return self._tile.row_values[value][row if value.axes else 0]

    def compute_first_row_values(self) -> Stmts:
        """Compute all that is the same along the row, and waits for no reduction and no merge."""

        def is_merged(value: Value) -> bool:
            return any(is_shared(load.access.buffer) for load in loads_in(ancestry([value])))

        values = [v for v in self._tile.part.values if not v.per_column and not is_merged(v)]
        return self._compute_once(values, 0)

    def compute_row_values(self, phase: int) -> Stmts:
        """Compute all that is the same along the row and is first known in `phase`."""
        return self._compute_once(self._tile.part.values, phase)

    def _compute_once(self, values: list[Value], phase: int) -> Stmts:
        stmts: Stmts = []
        for value in values:
            # A variable does get a register, or TVM would move arithmetic on it to the host.
            is_constant = isinstance(value, Scalar) and value.is_constant
            if is_constant or isinstance(value, Reduction) or value.per_column:
                continue
            if value.phase == phase and value not in self._tile.row_values:
                stmts += self.compute_for_row(value)
        return stmts

    def compute_for_row(self, value: Value) -> Stmts:
        """Compute it into a register, as TVM cannot legalise a bfloat16 `Bind` before sm_80."""
        rows = self._layout.rows_per_thread if value.axes else 1
        register = self._allocate("for_row", value.dtype, rows)
        self._tile.row_values[value] = register

        def one_row(row: Expr) -> Stmts:
            if isinstance(value, Load):
                return self._load_for_row(value, register, row)
            args = [self.row_value(arg, row) for arg in value.args]
            result = self._expression(value, args, self._tile.writer(row=row))
            return [tirx.BufferStore(register, result, [row])]

        return unrolled("row", rows, one_row)

    def run_loops(
        self, tile: Tile, registers: Registers, phase: Phase, loaded: list[Load]
    ) -> Stmts:
        """Run a phase's loops over the tile's columns. `registers` already hold `loaded`."""
        stmts: Stmts = []
        for loop in phase:
            groups = [each for each in loop.reductions if not each.reduces_row]
            stmts += self.clear_totals(groups, self._layout.vectors_per_thread)
            late = [load for load in loop.loads if load not in loaded]
            # Behind the wait, ptxas moves no load above a store. So they all go in front here.
            is_dependent = tile.buffers.parameters.dependent_launch
            together = loaded_together(late, tile.part, self._layout)
            in_front = late if is_dependent else together
            stmts += tile.each_vector(partial(registers.load, in_front))
            late = [load for load in late if load not in in_front]
            stmts += self._run_loop(tile, registers, loop, late, together)
            stmts += reduce_groups([self.totals[g] for g in groups], self._layout, tile.device)
        return stmts

    def _load_for_row(self, load: Load, register: Buffer, row: Expr) -> Stmts:
        tile = self._tile
        write = tile.writer(row=row)
        offset = write(load.access.offset.substituted(tile.point))
        fetch = tirx.BufferStore(register, tile.buffers.tensor(load.access.buffer)[offset], [row])
        guard = specialised(self._guards[load], tile.point)
        if guard == ALWAYS and tile.has_rows is None:
            return [fetch]
        blank = tirx.BufferStore(register, zero(load.dtype), [row])
        return [blank, *when(tile.has_rows, when(write.guard(guard), [fetch]))]

    def _expression(self, value: Value, args: list[Expr], write: IndexWriter) -> Expr:
        if isinstance(value, Scalar):
            return value.expr
        if isinstance(value, Position):
            return write(value.index.substituted(self._tile.point), value.dtype)
        if not isinstance(value, Branch):
            return expression(value, args)
        then, otherwise = args[:2]
        condition = value.condition.index.substituted(self._tile.point)
        if condition.predicate:
            return tirx.Select(write.holds(condition.predicate), then, otherwise)
        return otherwise if condition == 0 else then

    def _run_loop(
        self,
        tile: Tile,
        registers: Registers,
        loop: ColumnLoop,
        late: list[Load],
        awaited: list[Load],
    ) -> Stmts:
        """Load what is still missing, compute and store, for one vector after another.

        The first vector waits for all of `awaited`, or ptxas would put off each of those loads.
        """
        size = self._layout.vectors_per_thread * self._vector_size
        for value in loop.kept:
            self._kept[value] = self._allocate("kept", value.dtype, size)
        results = {
            output: self._allocate(f"{output.access.buffer.name}_local", output.value.dtype, size)
            for output in loop.outputs
        }
        loads = dict.fromkeys(load for load in loads_in(loop.operands) if load.per_column)
        # A packed row is unpacked for one vector at a time, each behind the result of the last.
        earlier = [total for total in self.totals if total not in loop.reductions]
        is_unpacked_again = self._layout.holding is Holding.PACKED and bool(earlier)
        latest: Buffer = self._allocate("latest", "float32", 1) if is_unpacked_again else None

        def one_vector(slot: Expr) -> Stmts:
            stmts = registers.hide(slot, latest[0]) if is_unpacked_again else []
            stmts += registers.load(late, slot)
            readers = {load: registers.reader(load, slot, stmts) for load in loads}

            def one_element(row: Expr, column: Expr) -> Stmts:
                return self._compute(tile, loop, readers, results, _Element(slot, row, column))

            def one_row(row: Expr) -> Stmts:
                return unrolled("element", self._layout.vector, partial(one_element, row))

            stmts += unrolled("row", self._layout.rows_per_thread, one_row)
            for output, held in results.items():
                stmts += registers.store(output, held, slot)
            if is_unpacked_again:
                stmts += self._note_result(latest, loop, results, slot)
            return stmts

        def await_weights(slot: Expr) -> Stmts:
            weights = registers.samples(awaited, slot)
            return [assign(latest, latest[0] + weight.astype("float32")) for weight in weights]

        stmts = []
        if is_unpacked_again:
            last_total = self.totals[earlier[-1]].registers[0]
            stmts.append(assign(latest, last_total.astype("float32")))
            stmts += tile.each_vector(await_weights)
        return stmts + tile.each_vector(one_vector)

    def _note_result(
        self, latest: Buffer, loop: ColumnLoop, results: Mapping[Output, Buffer], slot: Expr
    ) -> Stmts:
        """Set `latest` to something that is known only once the slot's vector is done."""
        if loop.reductions:
            return [assign(latest, self.totals[loop.reductions[0]].registers[0].astype("float32"))]
        for held in results.values():
            size = self._vector_size * int(get_bytes(held.dtype))
            if size >= REGISTER_BYTES and str(held.dtype) not in self._tile.device.emulated_types:
                registers = held.access_ptr("r", offset=slot * self._vector_size)
                return [assign(latest, intrinsics.mixed(size // REGISTER_BYTES, registers))]
        return []

    def _compute(
        self,
        tile: Tile,
        loop: ColumnLoop,
        readers: Mapping[Load, Callable[[Expr], Expr]],
        results: Mapping[Output, Buffer],
        element: _Element,
    ) -> Stmts:
        """Compute the loop's values for one element, keep them, and add them to the totals."""
        in_vector = element.row * self._layout.vector + element.column
        in_thread = element.slot * self._vector_size + in_vector
        computed: dict[Value, Expr] = {load: reader(in_vector) for load, reader in readers.items()}

        def read(value: Value) -> Expr:
            if not value.per_column:
                return self.row_value(value, element.row)
            if isinstance(value, Reduction):  # of a group
                return self.totals[value].registers[element.slot].astype(value.dtype)
            return computed[value] if value in computed else self._kept[value][in_thread]

        uses = Counter(loop.operands)
        for value in (*loop.values, *loop.reductions):
            if repeats_operands(value):
                uses.update(value.args)

        stmts: Stmts = []
        write = tile.writer(*element)
        for value in loop.values:
            computed[value] = self._expression(value, [read(arg) for arg in value.args], write)
            if uses[value] > 1:  # or its whole expression would be written out for each use
                register = self._allocate("value", value.dtype, 1)
                stmts.append(assign(register, computed[value]))
                computed[value] = register[0]
        for value in loop.kept:
            stmts.append(tirx.BufferStore(self._kept[value], read(value), [in_thread]))
        for output, held in results.items():
            stmts.append(tirx.BufferStore(held, read(output.value), [in_thread]))
        for reduction in loop.reductions:
            total = self.totals[reduction].registers
            accumulator = element.slot % self._layout.accumulators
            in_row = accumulator * self._layout.rows_per_thread + element.row
            at = in_row if reduction.reduces_row else element.slot
            term = read(reduction.term).astype(total.dtype)
            result = combined(reduction.reducer, total[at], term, tile.device)
            stmts.append(tirx.BufferStore(total, result, [at]))
        return stmts
