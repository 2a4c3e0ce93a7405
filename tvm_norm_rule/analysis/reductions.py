"""Reads a producer that reduces: its operator, its terms, and what each result is over."""

from typing import Any

from tvm import tirx

from .. import compat
from ..compat import Expr, Op
from ..ir.graph import Value, is_operation
from ..ir.index import (
    Axis,
    Index,
    axis,
)
from ..ir.refusal import Cause, Declined
from ..ir.values import literal_of
from .producers import Producer, same_element
from .program import Loops

# A group's threads are neighbours within one warp, at 4 elements each or more.
GROUP_SIZES = (2, 4, 8, 16, 32, 64, 128)


def place_and_columns(loops: Loops) -> tuple[list[Index], set[Axis]]:
    """Return which result of a reduction is needed, and the columns on which that depends."""
    place = [index.without_promises for index in loops.values()]
    return place, {each for index in place for each in index.axes if each.is_column}


def is_group(along: set[Axis], size: Index, place: list[Index]) -> bool:
    """Return whether `place` is the same within each group of so many neighbouring columns."""
    column, *others = along
    count = column.extent.divided(size)
    if others or size.constant not in GROUP_SIZES or count is None:
        return False
    member = axis("member", size)
    in_groups = {column: axis("group", count) * size + member}
    return not any(member.axes & index.substituted(in_groups).axes for index in place)


def is_count(term: Value) -> bool:
    return "int" in term.dtype and is_operation(term, Op.CAST) and term.args[0].dtype == "bool"


def is_exact_in_float32(count: Index) -> bool:
    return count.constant is not None and count.constant <= 1 << 24


def read_reduction(producer: Producer) -> tuple[Op, float, Expr]:
    """Return the op, identity and term of `total = identity; total = op(total, term)`."""
    update = producer.resolve(producer.store.value)
    identity = literal_of(producer.init)
    op = compat.op_of(update)
    if op and identity is not None and (op in (Op.MAX, Op.MIN) or (op is Op.ADD and identity == 0)):
        for total, term in ((update.a, update.b), (update.b, update.a)):
            is_load = isinstance(total, compat.Load)
            if is_load and same_element(compat.loaded_buffer(total), total.indices, producer.store):
                return op, identity, term
    reason = f"the reduction {producer.name} is no sum from 0, maximum or minimum"
    raise Declined(Cause.UNSUPPORTED, reason)


def in_memory_order(producer: Producer, term: Expr) -> list[tirx.Var]:
    """Return the reduced loops, ordered as they index what is summed."""
    if len(producer.reduced) < 2:
        return list(producer.reduced)
    reduced = set(producer.reduced)
    orders = [list(producer.reduced)]

    def visit(node: Any) -> None:
        if isinstance(node, compat.Load):
            indices = (producer.resolve(index) for index in node.indices)
            order = list(dict.fromkeys(index for index in indices if index in reduced))
            if len(order) == len(reduced):
                orders.append(order)

    compat.walk(tirx.Evaluate(term), visit)
    return orders[-1]
