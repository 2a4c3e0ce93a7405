"""One dynamic scale for all of a norm's result, which needs a maximum over all of its rows.

The norm's kernel takes the maximum of each row. The scaling is a second kernel of the rule's, in
which each block reduces those maxima for itself. Where they would be a large part of what a block
reads, or their number is symbolic, a small launch between the two does that.
"""

from tvm import relax

from .. import compat
from ..compat import WHOLE_NORMS, op_name
from ..ir.shapes import shape_of
from ..ir.tensor_scales import MOST_MAXIMA_FOR_EACH_ROW, pieces_for_scaling
from .graph import Node

EXTREMES = ("max", "min")
# Longer than the chain from a norm's sum to its result, or from a maximum to the scaling.
_REACH = 16


def by_rows(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Take a maximum or minimum of all of a norm's result from that of each row."""
    shape = shape_of(call.args[0]) if op_name(call) in EXTREMES else None
    if not shape or all(extent == 1 for extent in shape[:-1]) or shape[-1] == 1:
        return call
    axes = range(len(shape)) if call.attrs.axis is None else call.attrs.axis
    if len(axes) < len(shape) or not _is_behind_norm(call.args[0], mutator):
        return call
    of_rows = getattr(relax.op, op_name(call))(call.args[0], [-1], keepdims=True)
    return compat.with_args(call, [mutator.builder_.emit(of_rows)])


def _is_behind_norm(result: relax.Expr, mutator: relax.PyExprMutator) -> bool:
    """Return whether it comes from a reduction along its last axis, through work of its shape."""
    shape = shape_of(result) or ()
    tensors = {result}
    for _ in range(_REACH):
        values = (mutator.lookup_binding(each) for each in tensors if isinstance(each, relax.Var))
        tensors = set()
        for value in values:
            if isinstance(value, relax.Var):
                tensors.add(value)
            elif op_name(value) in (*WHOLE_NORMS, "rsqrt", "sqrt"):
                is_whole = op_name(value) in WHOLE_NORMS
                wanted = shape if is_whole else (*shape[:-1], 1)
                if shape_of(value.args[0]) == wanted:
                    return True
            elif op_name(value) and op_name(value) != "matmul" and "conv" not in op_name(value):
                tensors.update(
                    arg for arg in value.args if (shape_of(arg) or ())[:-1] == shape[:-1]
                )
    return False


def is_merge(node: Node) -> bool:
    """Return whether it reduces the maxima or the minima of all rows to one."""
    of_rows = node.operands[0] if node.op in EXTREMES and node.operands else None
    return of_rows is not None and of_rows.op == node.op and node.extents == () != of_rows.extents


def kernels_behind(merge: Node) -> list[set[Node]]:
    """Return the nodes of each kernel from the merge to the scaling of the whole tensor."""
    of_rows = merge.operands[0]
    size = max((operand.size for operand in of_rows.operands), default=0)
    scalars = {merge}
    scalings = set()
    for _ in range(_REACH):
        users = {user for node in scalars for user in node.users if user.elementwise}
        scalars |= {user for user in users if user.extents == ()}
        scalings |= {user for user in users if user.size == size}
    if not scalings:
        return []
    # The scale may also scale a later result, as that of the product behind it does.
    scalings = {node for node in scalings if _reads_what_was_reduced(node, of_rows)}
    scalars = _in_front_of(scalings, scalars)
    is_static = all(isinstance(extent, int) for extent in of_rows.extents or ())
    has_long_pieces = is_static and pieces_for_scaling(size, of_rows.size) is not None
    if has_long_pieces or (is_static and of_rows.size <= MOST_MAXIMA_FOR_EACH_ROW):
        return [scalars | scalings] if scalings else []
    return [scalars, scalings] if scalings else []


def _sources(node: Node) -> set[Node]:
    """Return the node, and the element-wise work of its size in front of it."""
    found = {node}
    for _ in range(_REACH):
        steps = (each for each in found if each.elementwise or each is node)
        found |= {o for each in steps for o in each.operands if o.size >= each.size}
    return found


def _reads_what_was_reduced(node: Node, of_rows: Node) -> bool:
    return not _sources(node).isdisjoint(_sources(of_rows))


def _in_front_of(scalings: set[Node], scalars: set[Node]) -> set[Node]:
    found = set(scalings)
    for _ in range(_REACH):
        found |= {operand for node in found for operand in node.operands if operand in scalars}
    return found - scalings
