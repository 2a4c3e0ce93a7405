"""Reads an unscheduled PrimFunc as a list of producers, each of which writes one buffer."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from .. import compat
from ..compat import POWER, Buffer, Expr
from ..ir.norm import KIND_ATTRIBUTE
from ..ir.refusal import Cause, Declined
from ..ir.values import ROOTS, literal_of

NO_ROOT = "it takes no square root of a sum over the row"


@dataclass(frozen=True, eq=False)
class Producer:
    """One store of a block, which runs at every point of `loops`. A reduction has an `init`."""

    position: int  # of its block in the function
    store: tirx.BufferStore
    init: Expr | None
    loops: dict[tirx.Var, Expr]  # each loop's extent, outermost first
    aliases: dict[tirx.Var, Expr]  # what the block's own variables stand for
    reduced: tuple[tirx.Var, ...]  # the loops of more than one step that it reduces over
    assertions: tuple[tirx.AssertStmt, ...]  # of its block

    @property
    def name(self) -> str:
        return f"`{self.store.buffer.name}`"

    def resolve(self, expr: Expr) -> Expr:
        """Return what a variable of the block stands for, or any other expression as it is."""
        while isinstance(expr, tirx.Var) and expr in self.aliases:
            expr = self.aliases[expr]
        return expr

    def nodes_in(self, expr: Expr) -> Iterator[Expr]:
        """Yield the loads and the variables in an expression, through the block's own variables."""
        for node in compat.nodes_in(tirx.Evaluate(expr), (compat.Load, tirx.Var)):
            if node in self.aliases:
                yield from self.nodes_in(self.aliases[node])
            else:
                yield node

    def looks_up(self, index: Expr) -> bool:
        """Return whether the index comes from memory."""
        return any(isinstance(node, compat.Load) for node in self.nodes_in(index))


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, (tirx.IntImm, tirx.FloatImm)) and expr.value == value


def read_producers(func: tirx.PrimFunc) -> dict[Buffer, list[Producer]]:
    """Return the producers of each buffer."""
    if not isinstance(func.body, compat.SBlockRealize):
        raise Declined(Cause.NOT_SCHEDULABLE, "it has no root block, so it is not schedulable TIR")
    root = func.body.block
    if root.match_buffers or not is_constant(func.body.predicate, 1):
        raise Declined(Cause.UNSUPPORTED, "its root block has a predicate or views of buffers")
    blocks = list(_blocks(func.body if root.iter_vars else root.body, ()))
    if KIND_ATTRIBUTE not in func.attrs:
        # Most of a model's functions end here, before any expression is looked at.
        if all(realize.block.init is None for realize, _ in blocks):
            raise Declined(Cause.NOT_A_NORM, "it has no reduction block")
        if len(blocks) == 1:
            raise Declined(
                Cause.NOT_A_NORM, "it is a lone reduction, with nothing scaled by the result"
            )
        if not any(map(is_root, compat.nodes_in(func.body, compat.Call))):
            raise Declined(Cause.NOT_A_NORM, NO_ROOT)
    producers: dict[Buffer, list[Producer]] = {}
    for position, (realize, loops) in enumerate(blocks):
        for producer in _producers_of(position, realize, loops):
            producers.setdefault(producer.store.buffer, []).append(producer)
    return producers


def is_root(call: Expr) -> bool:
    """Return whether a TIR call is a square root or its reciprocal."""
    name = compat.intrinsic_of(call)
    return name in ROOTS or (name == POWER and literal_of(call.args[1]) in (0.5, -0.5))


def _blocks(stmt: tirx.Stmt, loops: tuple[tirx.For, ...]) -> Iterator[tuple[Expr, tuple]]:
    if isinstance(stmt, tirx.SeqStmt):
        for child in stmt.seq:
            yield from _blocks(child, loops)
    elif isinstance(stmt, tirx.For):
        yield from _blocks(stmt.body, (*loops, stmt))
    elif isinstance(stmt, compat.SBlockRealize):
        yield stmt, loops
    else:
        raise Declined(
            Cause.UNSUPPORTED, f"it has a statement outside any block ({type(stmt).__name__})"
        )


def _check_plain(realize: Expr, loops: tuple[tirx.For, ...]) -> None:
    """Decline a block unless it runs at every point of a rectangle of serial loops."""
    block = realize.block
    name = f"block `{block.name_hint}`"
    for loop in loops:
        if loop.thread_binding is not None:
            raise Declined(Cause.NOT_SCHEDULABLE, f"{name} is already bound to threads")
        if not is_constant(loop.min, 0) or not (loop.step is None or is_constant(loop.step, 1)):
            reason = f"a loop around {name} does not count up from 0 in steps of 1"
            raise Declined(Cause.UNSUPPORTED, reason)
        used = compat.nodes_in(tirx.Evaluate(loop.extent), tirx.Var)
        if any(var.same_as(outer.loop_var) for var in used for outer in loops):
            reason = f"a loop around {name} has a length that changes from row to row"
            raise Declined(Cause.UNSUPPORTED, reason)
    if block.match_buffers or block.alloc_buffers or not is_constant(realize.predicate, 1):
        raise Declined(Cause.UNSUPPORTED, f"{name} has a predicate or buffers of its own")


def _producers_of(position: int, realize: Expr, loops: tuple[tirx.For, ...]) -> Iterator[Producer]:
    _check_plain(realize, loops)
    block = realize.block
    name = f"block `{block.name_hint}`"
    extents = {loop.loop_var: loop.extent for loop in loops}
    aliases = {}
    reduced = []
    for axis, binding in zip(block.iter_vars, realize.iter_values, strict=True):
        is_loop = isinstance(binding, tirx.Var) and binding in extents
        if not (is_loop or is_constant(binding, 0)) or not is_constant(axis.dom.min, 0):
            raise Declined(Cause.UNSUPPORTED, f"an axis of {name} is not one whole loop")
        aliases[axis.var] = binding
        is_long = is_loop and not is_constant(extents[binding], 1)
        if is_long and axis.iter_type == tirx.IterVar.CommReduce:
            reduced.append(binding)

    stores = []
    assertions = []
    for stmt in _statements(block.body):
        if isinstance(stmt, tirx.Bind):
            aliases[stmt.var] = stmt.value
        elif isinstance(stmt, tirx.BufferStore):
            stores.append(stmt)
        elif isinstance(stmt, tirx.AssertStmt) and block.init is None:
            assertions.append(stmt)
        else:
            raise Declined(
                Cause.UNSUPPORTED, f"{name} holds a {type(stmt).__name__}, not only assignments"
            )
    inits = _statements(block.init) if block.init is not None else []
    if (inits or reduced) and not _initialises(inits, stores):
        raise Declined(Cause.UNSUPPORTED, f"{name} does not initialise exactly what it accumulates")
    reduced_loops = tuple(dict.fromkeys(reduced))
    for i, store in enumerate(stores):
        init = inits[i].value if inits else None
        yield Producer(position, store, init, extents, aliases, reduced_loops, tuple(assertions))


def _statements(stmt: tirx.Stmt) -> list[tirx.Stmt]:
    return list(stmt.seq) if isinstance(stmt, tirx.SeqStmt) else [stmt]


def _initialises(inits: list[tirx.Stmt], stores: list[tirx.BufferStore]) -> bool:
    return len(inits) == len(stores) and all(
        isinstance(init, tirx.BufferStore) and same_element(init.buffer, init.indices, store)
        for init, store in zip(inits, stores, strict=True)
    )


def same_element(buffer: Buffer, indices: list[Expr], store: tirx.BufferStore) -> bool:
    return buffer.same_as(store.buffer) and all(
        a.same_as(b) or (is_constant(a, 0) and is_constant(b, 0))
        for a, b in zip(indices, store.indices, strict=True)
    )
