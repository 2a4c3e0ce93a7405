"""Stops at an index that is beyond its tensor, such as a token that is not in the vocabulary.

TVM's `take` and `gather` read other memory there.
"""

from typing import Any

from tvm import tirx

from .. import compat
from ..codegen.tir import sequence, with_body
from ..compat import Expr

# The blocks that `take`, `index_tensor`, `gather_elements` and `gather_nd` become.
_LOOKUPS = ("T_take", "advanced_index", "T_gather")


def with_unwrapped_indices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Count only a negative index from the end, so that one beyond the tensor can be seen.

    The importers ask `take` to wrap around, which is the only way to have that in its own kernel.
    """
    body = compat.map_nodes(func.body, (tirx.Mod,), _unwrapped)
    return func if body.same_as(func.body) else func.with_body(body)


def _unwrapped(outer: Expr) -> Expr:
    """Rewrite `truncmod(truncmod(index, size) + size, size)`."""
    inner = outer.a.a if isinstance(outer.a, tirx.Add) else None
    if not isinstance(inner, tirx.Mod) or not _is_loaded(inner.a):
        return outer
    if not all(compat.is_same(size, outer.b) for size in (inner.b, outer.a.b)):
        return outer
    return tirx.Select(inner.a < 0, inner.a + outer.b, inner.a)


def _is_loaded(index: Expr) -> bool:
    return bool(compat.nodes_in(tirx.Evaluate(index), compat.Load))


def with_checked_lookups(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Assert, in front of each lookup, that its indices are within bounds."""

    def rewrite(block: Any) -> Any:
        if not block.name_hint.startswith(_LOOKUPS) or not isinstance(block.body, tirx.BufferStore):
            return block
        checks = _checks(block.body)
        return with_body(block, sequence([*checks, block.body])) if checks else block

    body = compat.map_nodes(func.body, (compat.SBlock,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def _checks(store: tirx.BufferStore) -> list[tirx.Stmt]:
    # A load that is made only on one side of a choice may have any index on the other.
    calls = compat.nodes_in(store, compat.Call)
    choices = [each for each in calls if compat.intrinsic_of(each) == compat.LAZY_SELECT]
    guarded = {
        load for each in choices for load in compat.nodes_in(tirx.Evaluate(each), compat.Load)
    }
    return [
        compat.assertion(
            compat.is_within(index, size),
            f"an index into axis {axis} is out of bounds",
            "IndexError",
        )
        for load in compat.nodes_in(store, compat.Load)
        if load not in guarded
        for axis, (index, size) in enumerate(zip(load.indices, compat.loaded_buffer(load).shape))
        if _is_loaded(index)
    ]
