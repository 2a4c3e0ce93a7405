"""Stops a scatter at an index that is beyond its tensor, where TVM's writes other memory.

Its `scatter_nd` does that for a negative index too, which ONNX counts from the end.
"""

from typing import Any

from tvm import tirx

from .. import compat
from ..codegen.tir import sequence, with_body, with_loop
from ..compat import Expr

# How the names of their blocks begin.
_ALONG_ONE_AXIS, _ALONG_FIRST_AXES = "scatter_elements_", "scatter_nd_"


def with_checked_scatters(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def rewrite(block: Any) -> Any:
        if not block.name_hint.startswith((_ALONG_ONE_AXIS, _ALONG_FIRST_AXES)):
            return block
        checked = _on_one_axis if block.name_hint.startswith(_ALONG_ONE_AXIS) else _on_first_axes
        body = compat.map_nodes(block.body, (tirx.BufferStore,), checked)
        return with_body(block, compat.map_nodes(body, (tirx.For,), _on_one_thread))

    body = compat.map_nodes(func.body, (compat.SBlock,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def _on_one_thread(loop: tirx.For) -> tirx.Stmt:
    """TVM's threads on the CPU lose the error of an assertion."""
    is_lost = loop.kind == tirx.ForKind.PARALLEL and compat.nodes_in(loop, tirx.AssertStmt)
    return with_loop(loop, kind=tirx.ForKind.SERIAL) if is_lost else loop


def _in_place_of(store: tirx.BufferStore, kind: Any) -> list[Expr]:
    """Return the nodes of that kind in the store's indices, each once, from left to right."""
    found: list[Expr] = []
    for node in (n for at in store.indices for n in compat.nodes_in(tirx.Evaluate(at), kind)):
        if not any(compat.is_same(node, other) for other in found):
            found.append(node)
    return found


def _check(index: Expr, size: Expr) -> tirx.Stmt:
    index, size = index.astype("int64"), size.astype("int64")
    is_within = compat.is_within(index + size, 2 * size)
    return compat.assertion(is_within, "an index of a scatter is out of bounds", "IndexError")


def _on_one_axis(store: tirx.BufferStore) -> tirx.Stmt:
    """Check the index of a place that has the term `index + int(index < 0) * size`."""
    products = _in_place_of(store, tirx.Mul)
    sizes = [p.b for p in products if isinstance(p.a, tirx.Cast) and isinstance(p.a.value, tirx.LT)]
    size = sizes[0] if sizes else tirx.const(1, "int64")  # a factor of 1 is folded away
    return sequence([*(_check(index, size) for index in _in_place_of(store, compat.Load)), store])


def _on_first_axes(store: tirx.BufferStore) -> tirx.Stmt:
    """Check and wrap the indices of a place that has a term for each, from the last axis on."""
    pairs = list(zip(reversed(_in_place_of(store, compat.Load)), store.buffer.shape))

    def wrapped(load: Expr) -> Expr:
        for index, size in pairs:
            if compat.is_same(load, index):
                return tirx.Select(load < 0, load + size.astype(compat.dtype_of(load)), load)
        return load

    checks = [_check(index, size) for index, size in pairs]
    return sequence([*checks, compat.map_nodes(store, (compat.Load,), wrapped)])
