"""Gives each block of a kernel its task, rows and slice, and each thread its place among them."""

import math
from functools import partial

from tvm import tirx

from ..compat import Expr
from ..ir.index import Index, total
from ..schedule.device import Device
from ..schedule.tasks import Launch, Task
from .indices import IndexWriter, fits_int32
from .numerics import for_cuda
from .thread import Thread, wait_if_dependent
from .tile import Tile
from .tir import KernelBuffers, Stmts, assign, barrier, loop, when

_ON_HOST = IndexWriter()


class Block:
    def __init__(
        self, launch: Launch, device: Device, buffers: KernelBuffers, block: Expr, thread: Expr
    ) -> None:
        self._launch = launch
        self._device = device
        self._buffers = buffers
        self._block = block
        self._thread = thread
        # Shuffles need whole warps, so the last may have threads without work.
        self.threads = math.ceil(launch.tasks[0].layout.threads / device.warp) * device.warp

    @property
    def count(self) -> Index:
        """The number of blocks in the grid."""
        if self._launch.loops_over_slices:
            return _blocks_of_rows(self._launch.tasks[0])
        return total(map(_blocks_of, self._launch.tasks))

    def statements(self) -> Stmts:
        """Return all that a block does."""
        if self._launch.tasks[0].part.row_count == 0 and self._launch.loops_over_slices:
            return wait_if_dependent(self._buffers)
        return self._loop_over_slices() if self._launch.loops_over_slices else self._own_task()

    def _own_task(self) -> Stmts:
        """Run the task in whose run of blocks this one is. Its threads all take the same branch."""
        end = Index.of(0)
        bodies = []
        for task in self._launch.tasks:
            first = end
            end += _blocks_of(task)
            if task.part.row_count == 0:
                bodies.append((end, wait_if_dependent(self._buffers)))
            else:
                bodies.append((end, self._from_block(first, task)))

        _, stmts = bodies.pop()
        for end, body in reversed(bodies):
            is_own = tirx.op.tvm_thread_invariant(self._block < _ON_HOST(end, "int64"))
            stmts = when(is_own, body or [tirx.Evaluate(0)], stmts)
        return stmts

    def _from_block(self, first: Index, task: Task) -> Stmts:
        """Run a task whose blocks start at `first`."""
        own_block = self._block - _ON_HOST(first, "int64")
        accesses = task.part.column_accesses
        stride = max((abs(n) for each in accesses for n in each.offset.terms.values()), default=0)
        if first.constant is None or fits_int32(first * task.layout.rows_per_block * stride):
            return self._one_slice(task, own_block)
        # TVM would multiply `first` by that stride in 32 bits, and raise at the overflow.
        register = self._buffers.allocate("own_block", "int32", 1)
        stmts = [assign(register, own_block.astype("int32"))]
        return stmts + self._one_slice(task, register[0].astype("int64"))

    def _one_slice(self, task: Task, block: Expr) -> Stmts:
        """Run one block of the task. Neighbouring blocks take what is neighbouring in memory."""
        if task.part.slice is None:
            return self._run(task, block, 0)
        is_strided = task.layout.is_strided
        inner = _ON_HOST(_blocks_of_rows(task) if is_strided else task.part.slice_count, "int64")
        # A grid has fewer than 2^31 blocks. An empty one has one, which must not divide by 0.
        inner = tirx.max(inner.astype("int32"), 1)
        both = self._buffers.allocate("position", "int32", 2)
        high = tirx.truncdiv(block.astype("int32"), inner)
        stmts = [
            tirx.BufferStore(both, high, [0]),
            tirx.BufferStore(both, block.astype("int32") - both[0] * inner, [1]),
        ]
        of_rows, slice_index = (both[1], both[0]) if is_strided else (both[0], both[1])
        return stmts + self._run(task, of_rows.astype("int64"), slice_index)

    def _loop_over_slices(self) -> Stmts:
        """Run each task in turn. A barrier ends each step that leaves results in shared memory."""

        def step(task: Task, slice_index: Expr) -> Stmts:
            stmts = self._run(task, self._block, slice_index)
            return stmts if task is self._launch.tasks[-1] else [*stmts, barrier()]

        stmts: Stmts = []
        for task in self._launch.tasks:
            slices = task.part.slice_count.constant or 1
            stmts += loop("slice", slices, tirx.ForKind.SERIAL, partial(step, task))
        return stmts

    def _run(self, task: Task, block: Expr, slice_index: Expr, is_inner: bool = False) -> Stmts:
        """Return what a thread does for one slice of the rows of that block.

        A thread's rows count as one row here. With `is_inner`, the block goes on to other work.
        """
        layout = task.layout
        thread = self._thread
        side = layout.side_by_side
        if layout.is_strided:
            thread_in_row = thread // side
            row_in_block = thread % side
        else:
            row_in_block = thread // layout.threads_per_row
            thread_in_row = thread % layout.threads_per_row
        row_count = task.part.row_count * layout.column_groups.count // layout.rows_per_thread
        rows = _ON_HOST(row_count, "int64")
        if side == 1:
            row_in_block = tirx.const(0, "int32")

        has_work = []
        if row_count.constant is None or row_count.constant % side:
            has_work.append(block * side + row_in_block < rows)
        is_filled = layout.threads == self.threads
        if not is_filled:
            has_work.append(thread < layout.threads)
        has_row = tirx.all(*has_work) if has_work else None

        in_one_warp = layout.threads_per_row <= self._device.warp and not layout.is_strided
        has_others = is_inner or self._launch.loops_over_slices or task.merge is not None
        if in_one_warp and not has_others and not layout.stages_odd_rows:
            # There is no barrier, so a thread without a row can skip everything.
            runs = has_row
            accesses_memory = None
        elif in_one_warp and not is_filled and not layout.stages_odd_rows:
            # A warp without work skips a merge. All lanes of the others join its shuffles.
            warps = math.ceil(layout.threads / self._device.warp)
            runs = tirx.all(block * side < rows, thread < warps * self._device.warp)
            accesses_memory = has_row
        else:
            # All threads reach the barriers or none. The test is kept even when always true:
            # without a scope TVM reuses one sum's shared slots, at a further barrier.
            runs = tirx.op.tvm_thread_invariant(block * side < rows)
            accesses_memory = has_row if side > 1 or not is_filled else None

        merge = []
        if task.merge:
            merge = [*self._run(task.merge, block, 0, is_inner=True), barrier()]
        tile = Tile(
            for_cuda(task.part),
            layout,
            self._device,
            self._buffers,
            block,
            row_in_block,
            thread_in_row,
            accesses_memory,
            slice_index,
        )
        return when(runs, Thread(tile, thread, merge).statements())


def _blocks_of_rows(task: Task) -> Index:
    rows_per_block = task.layout.rows_per_block
    return (task.part.row_count + (rows_per_block - 1)) // rows_per_block


def _blocks_of(task: Task) -> Index:
    return _blocks_of_rows(task) * task.part.slice_count
