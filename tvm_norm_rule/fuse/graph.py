"""A dataflow block as a graph, and the way back to a block."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import tvm_ffi
from tvm import relax, tirx

from .. import compat
from .stock import BROADCAST, OPAQUE, StockFusion, op_name

Shape = tuple[object, ...]  # an int for a static extent, and equal keys for equal symbolic ones
Outline = tuple[int | None, ...]  # the extents other than 1, with None for a symbolic one
RESHAPES = ("reshape", "expand_dims", "squeeze")


@dataclass(eq=False)
class Node:
    position: int
    binding: relax.Binding
    operands: list["Node"]  # those that are bound in the same block
    after: list["Node"]  # the operands, and the last match_cast, which may define its extents
    constant: bool  # FoldConstant will compute it
    elementwise: bool
    extents: Shape | None  # without the unit ones
    stretch: int  # how many calls of outside code come before it; nothing moves across one
    users: list["Node"] = field(default_factory=list)
    kernel: list["Node"] | None = None  # the nodes that TVM would fuse it with, itself included
    region: "Region | None" = None

    @property
    def op(self) -> str:
        return op_name(self.binding.value)

    @property
    def args(self) -> list[relax.Expr]:
        return arguments(self.binding.value)

    @property
    def outline(self) -> Outline:
        return outline_of(self.extents or ())

    @property
    def leaves_block(self) -> bool:
        return not isinstance(self.binding.var, relax.DataflowVar)


@dataclass(eq=False)
class Region:
    """The nodes of one norm kernel. It repeats the work of `copies`, which stay for other users."""

    members: set[Node]
    copies: set[Node] = field(default_factory=set)
    bindings: list[relax.Binding] = field(default_factory=list)  # what replaces the members

    @property
    def nodes(self) -> list[Node]:
        return in_order(self.members | self.copies)

    @property
    def after(self) -> list[Node]:
        inside = self.members | self.copies
        return [earlier for node in inside for earlier in node.after if earlier not in inside]

    @property
    def removed(self) -> set[Node]:
        """The members, and the copied nodes that nothing else uses."""
        gone = set(self.members)
        for node in reversed(in_order(self.copies)):
            if not node.leaves_block and gone.issuperset(node.users):
                gone.add(node)
        return gone

    @property
    def outputs(self) -> list[Node]:
        gone = self.removed
        return [n for n in in_order(self.members) if n.leaves_block or not gone.issuperset(n.users)]

    def __str__(self) -> str:
        return ", ".join(node.op for node in self.nodes)


def in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


def arguments(call: relax.Call) -> list[relax.Expr]:
    return list(call.args[1].fields if op_name(call) == "call_tir" else call.args)


def outline_of(extents: Iterable) -> Outline:
    sizes = (int(e) if isinstance(e, (int, tirx.IntImm)) else None for e in extents)
    return tuple(size for size in sizes if size != 1)


def shape_of(expr: relax.Expr) -> Shape | None:
    kind = compat.type_of(expr)
    shape = kind.shape if isinstance(kind, compat.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        return None
    return tuple(extent_key(extent) for extent in shape.values)


def extent_key(extent: compat.Expr) -> object:
    return int(extent) if isinstance(extent, tirx.IntImm) else tvm_ffi.StructuralKey(extent)


def read_graph(block: relax.DataflowBlock, stock: StockFusion) -> list[Node]:
    nodes: dict[relax.Var, Node] = {}
    kernels: dict[object, list[Node]] = defaultdict(list)
    last_cast: list[Node] = []
    stretch = 0
    for position, binding in enumerate(block.bindings):
        var, value = binding.var, binding.value
        used = relax.analysis.free_vars(value)
        operands = [nodes[v] for v in used if v in nodes]
        shape = shape_of(var)
        constant = (
            var in stock.pattern
            and shape is not None
            and all(isinstance(extent, int) for extent in shape)
            and all(v in nodes and nodes[v].constant for v in used)
        )
        elementwise = not constant and _is_elementwise(value, shape, stock.pattern.get(var, OPAQUE))
        node = Node(
            position,
            binding,
            operands,
            operands + last_cast,
            constant,
            elementwise,
            without_units(shape),
            stretch,
        )
        # It is declared pure, but nothing shows that it leaves its arguments and their aliases be.
        stretch += op_name(value) in ("call_pure_packed", "call_dps_packed")
        if var in stock.kernel and not constant:
            node.kernel = kernels[stock.kernel[var]]
            node.kernel.append(node)
        for operand in operands:
            operand.users.append(node)
        if isinstance(binding, relax.MatchCast):
            last_cast = [node]
        nodes[var] = node
    return list(nodes.values())


def without_units(shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(e for e in shape if not (isinstance(e, int) and e == 1))


def _is_elementwise(value: relax.Expr, shape: Shape | None, pattern: int) -> bool:
    op = op_name(value)
    if shape is None or pattern == OPAQUE or not value.args:
        return False
    if op.startswith("call_") and (op != "call_tir" or len(value.args) > 2):
        return False
    if op in RESHAPES:
        return without_units(shape_of(value.args[0])) == without_units(shape)

    def fits(arg: relax.Expr) -> bool:
        if isinstance(compat.unwrapped(arg), (tirx.IntImm, tirx.FloatImm)):
            return True
        own = shape_of(arg)
        return (
            own is not None
            and len(own) <= len(shape)
            and all(a in (1, b) for a, b in zip(reversed(own), reversed(shape)))
        )

    return pattern <= BROADCAST and all(
        map(fits, value.args[:1] if op == "broadcast_to" else arguments(value))
    )


def write_block(nodes: list[Node]) -> relax.DataflowBlock:
    """The block with each region in place of its members, reordered no more than that needs."""
    units = {node.region or node: node.position for node in nodes}
    waiting = {unit: {n.region or n for n in unit.after} for unit in units}
    followers = defaultdict(list)
    for unit, earlier in waiting.items():
        for other in earlier:
            followers[other].append(unit)
    ready = sorted(units[unit] for unit in units if not waiting[unit])
    bindings = []
    while ready:
        node = nodes[heapq.heappop(ready)]
        unit = node.region or node
        bindings += unit.bindings if isinstance(unit, Region) else [node.binding]
        for follower in followers[unit]:
            waiting[follower].remove(unit)
            if not waiting[follower]:
                heapq.heappush(ready, units[follower])
    assert not any(waiting.values()), "a region makes a cycle"
    return relax.DataflowBlock(bindings)
