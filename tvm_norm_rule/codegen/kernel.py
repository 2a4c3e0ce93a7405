"""Builds a norm's loop nest from its own expressions. docs/design.md says why it is built."""

from collections.abc import Iterable

import tvm
from tvm import tirx

from .. import compat
from ..compat import Buffer
from ..ir.norm import CONSTANTS_ATTRIBUTE, NORM_ATTRIBUTE
from ..schedule.device import Device
from ..schedule.launches import Arrangement
from ..schedule.tasks import Launch, Specialisation
from ..workarounds.algebra import without_false_identities
from ..workarounds.narrow_floats import with_emulated
from .block import Block
from .indices import IndexWriter
from .pointers import pointer_checks
from .tir import KernelBuffers, Parameters, Stmts, is_shared, sequence, thread_loop, when
from .workspaces import if_planned

_ON_HOST = IndexWriter()


def build_kernel(func: tirx.PrimFunc, arrangement: Arrangement, device: Device) -> tirx.PrimFunc:
    """Return `func` with a body that computes its norm."""
    parameters = Parameters()
    if arrangement.plan.dependent_launch:
        parameters = Parameters(dependent_launch=True, constants=_constants(func))
        func = func.with_attr(compat.LAUNCH_ATTRIBUTE, [compat.DEPENDENT_LAUNCH])

    # A chain of if and else on the host, built from its end.
    stmts: Stmts = []
    for each in reversed(arrangement.specialisations):
        applies = _ON_HOST.all_hold(c.predicate for c in each.conditions if c.predicate)
        if each.workspaces:
            applies = if_planned(applies)
        stmts = when(applies, _launches(each, device, parameters), stmts)

    tensors = [buffer for buffer in compat.buffer_params(func) if buffer is not None]
    alignments = parameters.alignments
    checks = pointer_checks(tensors, alignments, arrangement.outputs, arrangement.may_be_one)
    func = func.with_body(_block("root", sequence(checks + stmts)))
    func = with_emulated(without_false_identities(func), device.emulated_types)
    return func.with_attr(NORM_ATTRIBUTE, arrangement.plan.to_json())


def _constants(func: tirx.PrimFunc) -> frozenset[Buffer]:
    tensors = {at: b for at, b in enumerate(compat.buffer_params(func)) if b is not None}
    positions = list(map(int, func.attrs.get(CONSTANTS_ATTRIBUTE, ())))
    if not tensors.keys() >= set(positions):
        raise ValueError(
            f"{CONSTANTS_ATTRIBUTE} is {positions}, but the tensors are at {list(tensors)}"
        )
    return frozenset(tensors[at] for at in positions)


def _launches(specialisation: Specialisation, device: Device, parameters: Parameters) -> Stmts:
    workspaces = {
        buffer: tirx.decl_buffer((_ON_HOST(size, "int64"),), buffer.dtype, buffer.name, layout=None)
        for buffer, size in specialisation.workspaces.items()
    }
    kernels = [
        _kernel(launch, device, KernelBuffers(parameters, workspaces))
        for launch in specialisation.launches
    ]
    return [*map(tirx.AllocBuffer, workspaces.values()), *kernels]


def _kernel(launch: Launch, device: Device, buffers: KernelBuffers) -> tirx.Stmt:
    """Return one kernel, in its loops over blocks and threads."""
    block = tirx.Var("block", "int64")
    thread = tirx.Var("thread", "int32")
    writer = Block(launch, device, buffers, block, thread)
    stmts, blocks = writer.statements(), writer.count
    nest = sequence(buffers.declarations + stmts)
    is_dependent = buffers.parameters.dependent_launch

    bounds = [task.layout.resident_blocks for task in launch.tasks]
    if any(bounds):
        # The wait takes registers that the layout did not count, and is for few rows anyway.
        bound = 1 if is_dependent else min(each or 1 for each in bounds)
        nest = tirx.AttrStmt(thread, compat.MIN_BLOCKS_PER_SM, tirx.const(bound), nest)

    written = [output.access.buffer for task in launch.tasks for output in task.part.outputs]
    outputs = [buffer for buffer in dict.fromkeys(written) if not is_shared(buffer)]
    inputs = [buffer for buffer in buffers.used if buffer not in outputs]
    nest = _block("norm", nest, map(buffers.declared, inputs), map(buffers.declared, outputs))
    nest = thread_loop(thread, writer.threads, "threadIdx.x", nest)
    # The runtime launches one block for a grid of 0. Saying so keeps TVM from dropping the guard.
    grid = tirx.max(_ON_HOST(blocks, "int64"), tirx.const(1, "int64"))
    nest = thread_loop(block, grid, "blockIdx.x", nest)

    if is_dependent and blocks.constant is None:
        # An empty launch would skip the wait, so its successor could overtake its predecessor.
        return sequence(when(_ON_HOST(blocks, "int64") > 0, [nest]))
    return nest


def _block(
    name: str, body: tirx.Stmt, reads: Iterable[Buffer] = (), writes: Iterable[Buffer] = ()
) -> tirx.Stmt:
    def whole(buffers: Iterable[Buffer]) -> list:
        return [tirx.BufferRegion(b, [tvm.ir.Range(size) for size in b.shape]) for b in buffers]

    block = compat.SBlock([], whole(reads), whole(writes), name, body)
    return compat.SBlockRealize([], True, block)
