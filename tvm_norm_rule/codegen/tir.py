"""Short ways to write the TIR that the kernel is made of."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir.dlight.base import get_bytes

from .. import compat
from ..compat import Buffer, Expr, flat_view

Stmts = list[tirx.Stmt]


@dataclass(frozen=True)
class Parameters:
    """What all kernels of one function share about its tensors."""

    dependent_launch: bool = False  # an earlier kernel may still be using all but the constants
    constants: frozenset[Buffer] = frozenset()
    # The most bytes that each tensor is accessed in. The kernels fill it in.
    alignments: dict[Buffer, int] = field(default_factory=dict)


class KernelBuffers:
    """The tensors that one kernel uses, as flat views, and the buffers that it allocates."""

    def __init__(self, parameters: Parameters, workspaces: Mapping[Buffer, Buffer]) -> None:
        self.parameters = parameters
        self.declarations: Stmts = []
        self.used: dict[Buffer, Buffer] = {}
        self._workspaces = workspaces
        self._shared: set[Buffer] = set()
        self._scratch: dict[tuple[str, str, int], Buffer] = {}

    def declared(self, buffer: Buffer) -> Buffer:
        """Return the parameter itself, or the buffer that was allocated for a workspace."""
        return self._workspaces.get(buffer, buffer)

    def tensor(self, buffer: Buffer, alignment: int = 1) -> Buffer:
        """Return the flat view of a tensor, and note that it is accessed in so many bytes."""
        if is_shared(buffer):
            if buffer not in self._shared:
                self._shared.add(buffer)
                self.declarations.append(tirx.AllocBuffer(buffer))
            return buffer
        if buffer in self._workspaces:
            return self.used.setdefault(buffer, self._workspaces[buffer])
        if buffer not in self.used:
            # In 64 bits, whatever the extents are in: it may hold more than 2^31 elements.
            size = math.prod(
                (s.astype("int64") for s in buffer.shape), start=tirx.const(1, "int64")
            )
            self.used[buffer], declaration = flat_view(buffer, size)
            self.declarations.append(declaration)
        if alignment > get_bytes(buffer.dtype):
            alignments = self.parameters.alignments
            alignments[buffer] = max(alignments.get(buffer, 1), alignment)
        return self.used[buffer]

    def allocate(self, name: str, dtype: str, size: int, scope: str = "local") -> Buffer:
        buffer = tirx.decl_buffer((size,), dtype, name, scope=scope, layout=None)
        self.declarations.append(tirx.AllocBuffer(buffer))
        return buffer

    def scratch(self, name: str, dtype: str, size: int) -> Buffer:
        """Return shared memory that all who ask for the same get, and must use one at a time."""
        key = (name, str(dtype), size)
        if key not in self._scratch:
            self._scratch[key] = self.allocate(name, dtype, size, "shared")
        return self._scratch[key]


def is_shared(buffer: Buffer) -> bool:
    """Return whether a part's tensor is in shared memory, where another part has left it."""
    return bool(buffer.scope() == "shared")


def zero(dtype: str) -> Expr:
    return tirx.const(0, str(dtype))


def assign(scalar: Buffer, value: Expr) -> tirx.Stmt:
    return tirx.BufferStore(scalar, value, [0])


def barrier() -> tirx.Stmt:
    return tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))


def sequence(stmts: Sequence[tirx.Stmt]) -> tirx.Stmt:
    if not stmts:
        return tirx.Evaluate(0)
    return stmts[0] if len(stmts) == 1 else tirx.SeqStmt(list(stmts))


def when(condition: Expr | None, then: Stmts, otherwise: Stmts | None = None) -> Stmts:
    """Run `then` if the condition holds. The condition None always does."""
    if condition is None or not then:
        return then
    return [tirx.IfThenElse(condition, sequence(then), sequence(otherwise) if otherwise else None)]


def loop(name: str, extent: Expr | int, kind: tirx.ForKind, body: Callable[[Expr], Stmts]) -> Stmts:
    """Run `body(index)` for each index below `extent`. A single step needs no loop."""
    dtype = "int32" if isinstance(extent, int) else "int64"
    zero = tirx.IntImm(dtype, 0)
    if isinstance(extent, int) and extent == 1:
        return body(zero)
    index = tirx.Var(name, dtype)
    stmts = body(index)
    return [tirx.For(index, zero, extent, kind, sequence(stmts))] if stmts else []


def unrolled(name: str, extent: int, body: Callable[[Expr], Stmts]) -> Stmts:
    return loop(name, extent, tirx.ForKind.UNROLLED, body)


def copy(lanes: int, to: Buffer, at: Expr, source: Buffer, start: Expr) -> Stmts:
    """Copy so many neighbouring elements in one access."""

    def element(lane: Expr) -> Stmts:
        return [tirx.BufferStore(to, source[start + lane], [at + lane])]

    return loop("element", lanes, tirx.ForKind.VECTORIZED, element)


def thread_loop(index: tirx.Var, extent: Expr | int, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    dtype = "int32" if isinstance(extent, int) else "int64"
    binding = tirx.IterVar(None, tirx.Var(tag, dtype), tirx.IterVar.ThreadIndex, tag)
    zero = tirx.IntImm(dtype, 0)
    return tirx.For(index, zero, extent, tirx.ForKind.THREAD_BINDING, body, binding)


def with_loop(loop: tirx.For, **changes: Any) -> tirx.Stmt:
    """Return the loop with another `kind` or `body`."""
    kind, body = (changes.get(name, getattr(loop, name)) for name in ("kind", "body"))
    ends = (loop.loop_var, loop.min, loop.extent)
    return tirx.For(*ends, kind, body, loop.thread_binding, loop.annotations)


def with_unrolled_vectors(func: tirx.PrimFunc, test: Callable[[tirx.For], bool]) -> tirx.PrimFunc:
    """Unroll each vectorized loop for which the test holds."""

    def rewrite(loop: tirx.For) -> tirx.Stmt:
        is_chosen = loop.kind == tirx.ForKind.VECTORIZED and test(loop)
        return with_loop(loop, kind=tirx.ForKind.UNROLLED) if is_chosen else loop

    body = compat.map_nodes(func.body, (tirx.For,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def with_body(block: Any, body: tirx.Stmt, buffers: Sequence[Buffer] | None = None) -> tirx.Stmt:
    """Return the block with another body, and perhaps other buffers that it allocates."""
    regions = (block.iter_vars, block.reads, block.writes)
    allocated = block.alloc_buffers if buffers is None else buffers
    others = (block.match_buffers, block.annotations)
    return compat.SBlock(*regions, block.name_hint, body, block.init, allocated, *others)


def with_root(
    func: tirx.PrimFunc, body: tirx.Stmt, buffers: Sequence[Buffer] | None = None
) -> tirx.PrimFunc:
    """Do the same to a function's root block."""
    return func.with_body(compat.SBlockRealize([], True, with_body(func.body.block, body, buffers)))


def element_region(buffer: Buffer, indices: Sequence[Expr]) -> Any:
    ranges = [
        tvm.ir.Range.from_min_extent(at, tirx.const(1, compat.dtype_of(at))) for at in indices
    ]
    return tirx.BufferRegion(buffer, ranges)
