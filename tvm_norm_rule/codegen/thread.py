"""The steps that one thread runs for its rows of one part, in the order in which it runs them."""

from collections.abc import Callable, Iterable
from functools import partial

from tvm import tirx

from ..compat import Expr
from ..ir.aliasing import updates_row_value
from ..ir.guards import guard_of, row_guard_of, specialised
from ..ir.norm import Output
from ..ir.phases import loads_of, split_into_phases
from ..schedule.layout import Holding
from . import intrinsics
from .arithmetic import Arithmetic
from .loading import Loading
from .odd_width import SharedRuns
from .reduction import reduce_rows
from .tile import Tile
from .tir import KernelBuffers, Stmts, assign, barrier, unrolled, when

Step = Callable[[], Stmts]


def wait_if_dependent(buffers: KernelBuffers) -> Stmts:
    """Wait for the earlier kernels, ahead of every further access to the tensors used so far."""
    if not buffers.parameters.dependent_launch:
        return []
    return intrinsics.wait_for_earlier_kernels(buffers.used.values())


class Thread:
    def __init__(self, tile: Tile, thread_in_block: Expr, merge: Stmts) -> None:
        """`merge` is what puts the statistics of a sliced row into shared memory."""
        self._tile = tile
        self._thread_in_block = thread_in_block
        self._holding = tile.layout.holding
        self._phases = split_into_phases(tile.part, self._holding.keeps_values)
        self._merge = merge
        self._shared_runs = SharedRuns(tile, thread_in_block)
        self._loading = Loading(tile, self._phases, self._shared_runs)
        self._arithmetic = Arithmetic(tile, self._loading.guards)

    def statements(self) -> Stmts:
        """Return all that the thread does."""
        steps: list[Step] = [
            self._load_constants,
            self._wait_for_earlier_kernels,
            self._arithmetic.compute_first_row_values,
            self._set_start_offsets,
            self._load_row,
            self._let_next_kernel_start,
            self._merge.copy,
        ]
        for phase in range(len(self._phases)):
            steps += [
                partial(self._arithmetic.compute_row_values, phase),
                partial(self._clear_totals, phase),
                partial(self._pin_early_loads, phase),
                partial(self._check_column_outputs, phase),
                partial(self._run_column_loops, phase),
                partial(self._reduce_across_threads, phase),
            ]
        steps += [self._shared_runs.store, self._check_row_outputs, self._store_row_outputs]

        # These two prepare for the steps behind them, so they are written once those are known.
        written_last = [self._wait_for_earlier_kernels, self._set_start_offsets]
        written = {step: step() for step in steps if step not in written_last}
        written |= {step: step() for step in written_last}
        return [stmt for step in steps for stmt in written[step]]

    def _load_constants(self) -> Stmts:
        """Load what no earlier kernel writes. Only a dependent launch knows of any such tensor."""
        stmts: Stmts = []
        for load in self._tile.part.loads:
            if not load.per_column and self._loading.is_constant(load):
                stmts += self._arithmetic.compute_for_row(load)
        stmts += self._loading.load_constants()
        return self._tile.set_start_offsets() + stmts

    def _wait_for_earlier_kernels(self) -> Stmts:
        return wait_if_dependent(self._tile.buffers)

    def _set_start_offsets(self) -> Stmts:
        """Set them behind the first values for the row, as an offset may need a lookup."""
        return self._tile.set_start_offsets()

    def _load_row(self) -> Stmts:
        """Issue every load that can be issued before any is used, so that their waits overlap."""
        if self._holding is Holding.SHARED:
            return self._loading.copy_to_shared()
        return self._shared_runs.load() + self._loading.load_others()

    def _let_next_kernel_start(self) -> Stmts:
        """Do so behind the loads. In front of them, it makes ptxas wait for the constants first."""
        is_dependent = self._tile.buffers.parameters.dependent_launch
        return [intrinsics.let_next_kernel_start()] if is_dependent else []

    def _clear_totals(self, phase: int) -> Stmts:
        reductions = self._phases[phase][-1].reductions
        layout = self._tile.layout
        count = layout.rows_per_thread * layout.accumulators
        return self._arithmetic.clear_totals(reductions, count)

    def _pin_early_loads(self, phase: int) -> Stmts:
        if phase > 0 or self._holding is not Holding.EARLY:
            return []
        return self._loading.pin_early_loads(self._arithmetic.totals)

    def _check_column_outputs(self, phase: int) -> Stmts:
        """Check as late as can be, so that no load of the row waits for a lookup."""
        return self._check(output for loop in self._phases[phase] for output in loop.outputs)

    def _check_row_outputs(self) -> Stmts:
        return self._check(output for output in self._tile.part.outputs if not output.per_column)

    def _check(self, outputs: Iterable[Output]) -> Stmts:
        """Stop the kernel unless each check holds for the rows that these outputs store."""
        tile = self._tile
        checks = {
            (check.condition, row_guard_of(output)): check.message
            for output in outputs
            for check in output.checks
        }

        def one_row(row: Expr) -> Stmts:
            stmts: Stmts = []
            for (condition, guard), message in checks.items():
                stop = intrinsics.stop_unless(self._arithmetic.row_value(condition, row), message)
                stmts += when(tile.writer(row=row).guard(specialised(guard, tile.point)), [stop])
            return stmts

        return when(tile.has_rows, unrolled("row", tile.layout.rows_per_thread, one_row))

    def _run_column_loops(self, phase: int) -> Stmts:
        loops = self._phases[phase]
        loading = self._loading
        if self._holding.in_registers:
            return self._arithmetic.run_loops(self._tile, loading.registers, loops, loading.early)
        loads = loads_of([loops])

        def one_tile(tile: Tile) -> Stmts:
            registers = loading.registers_of(tile, loops)
            stmts = tile.each_vector(partial(registers.load, loads))
            return stmts + self._arithmetic.run_loops(tile, registers, loops, loads)

        return self._tile.each_tile(one_tile)

    def _reduce_across_threads(self, phase: int) -> Stmts:
        tile = self._tile
        totals = [self._arithmetic.totals[each] for each in self._phases[phase][-1].reductions]
        return reduce_rows(totals, tile, self._thread_in_block)

    def _store_row_outputs(self) -> Stmts:
        """Have the row's first thread store what there is one of for each row, such as the mean."""
        tile = self._tile
        layout = self._tile.layout

        def one_row(row: Expr) -> Stmts:
            write = tile.writer(row=row)
            stmts: Stmts = []
            for output in (output for output in tile.part.outputs if not output.per_column):
                tensor = tile.buffers.tensor(output.access.buffer)
                offset = write(output.access.offset.substituted(tile.point))
                value = self._arithmetic.row_value(output.value, row)
                guard = write.guard(specialised(guard_of(output), tile.point))
                stmts += when(guard, [tirx.BufferStore(tensor, value, [offset])])
            if layout.column_groups.count == 1 or not stmts:
                return stmts
            # In a register, as TVM 0.25 simplifies `(8 * x + 2) % 10 == 0` to false.
            member = tile.buffers.allocate("member", "int32", 1)
            _, own = layout.column_groups.located(tile.column_group_in_block(row))
            return [assign(member, own), *when(member[0] == 0, stmts)]

        stores = unrolled("row", layout.rows_per_thread, one_row)
        stores = when(tile.has_rows, when(tile.thread_in_row == 0, stores))
        # ptxas may delay another warp's load of the old value until just before its use.
        spans_warps = layout.is_strided or layout.threads_per_row > tile.device.warp
        return [barrier(), *stores] if spans_warps and updates_row_value(tile.part) else stores
