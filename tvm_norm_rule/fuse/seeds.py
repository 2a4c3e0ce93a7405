"""Finds the operations that a norm cannot do without: from its sums to the scaling of the row.

An assignment in place is a seed too, so that it joins a norm or the work before it.

The search is loose. NormRule's own analysis has the last word on whether a group is a norm.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import relax

from .. import compat
from ..compat import WHOLE_NORMS
from ..ir.norm import GLOBAL_RESPONSE_NORM, TENSOR_SCALE
from ..ir.shapes import Shape, broadcasts_to, shape_of
from .graph import Node, Region, without_units
from .stock import ops_in
from .tensor_scales import is_merge, kernels_behind

_ROOTS = ("sqrt", "rsqrt", "power", "std")
_REDUCTIONS = ("mean", "sum", "variance", "std")
# By these, padding is left out of a sum.
_MASKINGS = ("multiply", "where")
# Longer than any chain from a sum to the scaling in a real norm. It bounds the search.
_REACH = 12
# Enough for a conversion and a product with the weight, in either order, and a constant factor.
_NUMERATOR_REACH = 4


@dataclass(eq=False)
class Seed:
    """What a norm's region grows from."""

    root: Node  # the square root, the whole operator, or the assignment
    nodes: set[Node]
    extents: Shape  # of the tensor that is normalised

    @property
    def is_write(self) -> bool:
        return self.root.assigns_to is not None

    @property
    def is_tensor_scale(self) -> bool:
        return self.root.vouched_kind == TENSOR_SCALE

    @cached_property
    def size(self) -> int:
        """The number of elements that it normalises, for ranking only."""
        return max(node.size for node in self.nodes)

    @property
    def width(self) -> int:
        """The number of elements in a row, with 1 for a symbolic extent of a whole operator."""
        if self.root.op not in WHOLE_NORMS:
            return self.size // max(self.root.size, 1)
        shape = shape_of(self.root.binding.var) or ()
        extents = (shape[int(axis)] for axis in self.root.binding.value.attrs.axes)
        return math.prod(extent for extent in extents if isinstance(extent, int))

    @property
    def last_width(self) -> int | None:
        """The width of its rows, if they are its last axis and that is static."""
        width = self.extents[-1] if self.extents and not self.root.vouched_kind else None
        for node in (each for each in self.nodes if each.op in (*WHOLE_NORMS, *_REDUCTIONS)):
            attrs = node.binding.value.attrs
            axes = attrs.axes if node.op in WHOLE_NORMS else attrs.axis
            rank = compat.type_of(node.args[0]).ndim
            if [int(axis) % rank for axis in axes or ()] != [rank - 1]:
                return None
        return width if isinstance(width, int) and width else None

    @cached_property
    def stock_kernel(self) -> Region | None:
        """The kernel that TVM's own fusion would put it into, if it is a whole operator."""
        if self.root.op in WHOLE_NORMS and self.root.kernel:
            return Region(set(self.root.kernel))
        return None


def may_hold_norms(func: tvm.ir.BaseFunc) -> bool:
    if not compat.is_ordinary_function(func):
        return False
    ops = ops_in(func)
    is_spelled_out = not ops.isdisjoint(_ROOTS) and not ops.isdisjoint(_REDUCTIONS)
    return is_spelled_out or not ops.isdisjoint(WHOLE_NORMS)


def find_seeds(nodes: list[Node]) -> list[Seed]:
    seeds: list[Seed] = []
    owner: dict[Node, Seed] = {}
    means = {
        _summed_tensor(node): node for node in nodes if node.op == "mean" and not node.constant
    }
    for node in nodes:
        if node.constant or node in owner:
            continue
        for seed in _seeds_at(node):
            seed.nodes |= _own_means(seed, means)
            # Two scalings by one statistic belong to one kernel.
            for other in {owner[n] for n in seed.nodes if n in owner}:
                seed.nodes |= other.nodes
                seeds.remove(other)
            owner.update(dict.fromkeys(seed.nodes, seed))
            seeds.append(seed)
    return seeds


def _seeds_at(root: Node) -> list[Seed]:
    if root.assigns_to is not None:
        return [Seed(root, {root}, ())]
    if is_merge(root):
        return _seeds_of_tensor_scale(root)
    if root.op in WHOLE_NORMS:
        known = all(shape_of(arg) is not None for arg in root.binding.value.args)
        return [Seed(root, {root}, root.extents)] if known and root.extents is not None else []
    if root.op not in _ROOTS or (root.op == "power" and not _has_exponent(root, 0.5, -0.5)):
        return []
    nodes = _statistic(root, _REACH)
    full = _summed_extents(nodes)
    if full is None:
        return []
    scaling = _scaling(root, full, _REACH, is_lone=root.extents == full)
    if not scaling:
        return []
    if second := _second_half(root, scaling, full):
        root.vouched_kind = second.root.vouched_kind = GLOBAL_RESPONSE_NORM
        return [Seed(root, nodes, full), second]
    nodes |= scaling
    for node in [n for n in scaling if n.extents == full]:
        numerators = (o for o in node.operands if o.extents == full and o not in nodes)
        nodes = nodes.union(*(_numerator(o, nodes, _NUMERATOR_REACH) for o in numerators))
    return [Seed(root, nodes, full)]


def _summed_extents(nodes: set[Node]) -> Shape | None:
    """Return those of what the sums are over. A mask that is counted may have fewer."""
    shapes = [shape_of(node.args[0]) for node in nodes if node.op in _REDUCTIONS]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    for full in known:
        extents = without_units(full)
        if all(without_units(each) == extents or broadcasts_to(each, full) for each in known):
            return extents
    return None


def _seeds_of_tensor_scale(merge: Node) -> list[Seed]:
    seeds = []
    for nodes in kernels_behind(merge):
        root = min(nodes, key=lambda node: node.position)
        root.vouched_kind = TENSOR_SCALE
        seeds.append(Seed(root, nodes, ()))
    return seeds


def _summed_tensor(reduction: Node) -> tuple[relax.Expr, Shape | None]:
    """Return what it reduces, before any conversion, and the extents that it leaves."""
    is_converted = reduction.operands and reduction.operands[0].op == "astype"
    return (reduction.operands[0] if is_converted else reduction).args[0], reduction.extents


def _own_means(seed: Seed, means: dict[tuple, Node]) -> set[Node]:
    """Return each mean that a variance of the seed computes anyway, and that is used behind it."""
    variances = (node for node in seed.nodes if node.op in ("variance", "std"))
    found = {means[key] for key in map(_summed_tensor, variances) if key in means}
    first = min((mean.position for mean in found), default=None)
    stack = list(seed.nodes)
    seen = set(seed.nodes)
    while stack and first is not None:
        earlier = {node for node in stack.pop().operands if node.position >= first} - seen
        stack += earlier
        seen |= earlier
    return found - seen


def _second_half(root: Node, scaling: set[Node], full: Shape) -> Seed | None:
    """Return the scaling of a global response norm, which divides by the mean of all its roots.

    That mean needs the results of other rows, so it starts a second kernel.
    """
    roots = [root]
    for node in roots:
        roots += [user for user in node.users if user.op == "astype"]
    for mean in (user for node in roots for user in node.users if user.op in ("mean", "sum")):
        nodes = _scaling(mean, full, _REACH, is_lone=False)
        if not nodes.isdisjoint(scaling):
            return Seed(mean, nodes, full)
    return None


def _numerator(node: Node, seed: set[Node], reach: int) -> set[Node]:
    """Return the steps by which a numerator comes from the seed, or from another `x - mean(x)`.

    In `w * (x - mean) / std`, the product with the weight is such a step.
    """
    if node in seed:
        return {node}
    if reach <= 0 or not node.elementwise:
        return set()
    if centred := _centred(node, _REACH):
        return centred
    if node.op not in ("multiply", "divide", "astype"):
        return set()
    return _with(node, [_numerator(operand, seed, reach - 1) for operand in node.operands])


def _with(node: Node, found: list[set[Node]]) -> set[Node]:
    """Return the paths that were found from the node on, with the node, or nothing if none was."""
    return {node}.union(*found) if any(found) else set()


def _statistic(node: Node, reach: int) -> set[Node]:
    """Return what computes this value for each row from sums, or nothing if no sum does."""
    if node.op in _REDUCTIONS and not node.constant:
        terms = [_summed(operand, reach - 1) for operand in node.operands]
        if "int" in compat.tensor_dtype(node.binding.var) and not any(terms):
            return _count(node)
        return {node}.union(*terms)
    if reach <= 0 or not node.elementwise:
        return set()
    return _with(node, [_statistic(operand, reach - 1) for operand in node.operands])


def _count(total: Node) -> set[Node]:
    """Return a sum of truth values with its conversion. The rule sums no other integers."""
    casts = {node for node in total.operands if node.op == "astype"}
    return (
        {total, *casts} if any(compat.tensor_dtype(c.args[0]) == "bool" for c in casts) else set()
    )


def _summed(node: Node, reach: int) -> set[Node]:
    """Return the square and the centring in the term of a sum, with the casts between them."""
    if reach <= 0 or not node.elementwise:
        return set()
    scaled = _scaled_factor(node)
    if scaled or _is_square(node):
        centred = (_centred(operand, reach - 1) for operand in node.operands)
        return {node}.union(scaled, *centred)
    is_scaled = node.op in ("astype", "multiply", "divide") and len(node.operands) == 1
    if is_scaled or node.op in _MASKINGS:
        operands = node.operands if is_scaled else filter(_is_square, node.operands)
        return _with(node, [_summed(operand, reach - 1) for operand in operands])
    return _centred(node, reach)


def _centred(node: Node, reach: int) -> set[Node]:
    """Return `x - mean(x)` with any casts behind it, or nothing."""
    if reach <= 0 or not node.elementwise:
        return set()
    if node.op == "astype" or (node.op in _MASKINGS and _has_subtraction(node)):
        return _with(node, [_centred(operand, reach - 1) for operand in node.operands])
    means = [o for o in node.operands if o.extents != node.extents or o.op == "broadcast_to"]
    return (
        _with(node, [_statistic(o, reach - 1) for o in means]) if node.op == "subtract" else set()
    )


def _has_subtraction(node: Node) -> bool:
    return any(operand.op == "subtract" for operand in node.operands)


def _scaling(node: Node, full: Shape, reach: int, is_lone: bool) -> set[Node]:
    """Return the paths from a statistic to the operations that scale the row by it.

    For a row of a lone element, the statistic has the full shape too.
    """
    if node.extents == full and node.op in ("multiply", "divide"):
        return {node}
    if reach <= 0 or (node.extents == full and node.op != "broadcast_to" and not is_lone):
        return set()
    users = [user for user in node.users if user.elementwise]
    return _with(node, [_scaling(user, full, reach - 1, is_lone) for user in users])


def _is_square(node: Node) -> bool:
    if node.op != "multiply":
        return node.op == "square" or has_unknown_exponent(node) or _has_exponent(node, 2)
    a, b = node.binding.value.args
    return a.same_as(b) or (len(node.operands) == 2 and len({o.op for o in node.operands}) == 1)


def _scaled_factor(node: Node) -> set[Node]:
    """Return the `x / n` of a square that is written `x * (x / n)`, or else nothing."""
    if node.op != "multiply":
        return set()
    return {
        factor
        for factor in node.operands
        if factor.op in ("multiply", "divide")
        and any(inner.same_as(other) for inner in factor.args for other in node.args)
    }


def has_unknown_exponent(node: Node) -> bool:
    return node.op == "power" and compat.constant_data(node.args[1]) is None


def _has_exponent(node: Node, *numbers: float) -> bool:
    data = compat.constant_data(node.args[1]) if node.op == "power" else None
    return data is not None and not data.shape and float(data.numpy()) in numbers
