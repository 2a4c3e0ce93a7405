"""A dataflow block as a graph, and the way back to a block."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter

from tvm import relax, tirx
from tvm.s_tir.dlight.base import get_bytes

from .. import compat
from ..analysis.indices import Sizes
from ..compat import BROADCAST, OPAQUE, TIR_CALLS, op_name
from ..frontend.elementwise import OPERATOR_ATTRIBUTE
from ..ir.norm import MOST_SHORT_TERMS
from ..ir.shapes import Shape, broadcasts_to, mixed_rows, shape_of
from ..writes.kernels import assigned_shape, is_assignment
from ..writes.order import written_by
from .stock import StockFusion

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
_REDUCTIONS = ("sum", "mean", "nn.softmax")
# Each element of their result is one of an operand's, or a constant.
_VIEWS = (
    *RESHAPES,
    "permute_dims",
    "strided_slice",
    "split",
    "concat",
    "stack",
    "take",
    "flip",
    "broadcast_to",
    "tile",
    "repeat",
    "nn.pad",
)


@dataclass(eq=False)
class Node:
    """One binding of the block."""

    position: int
    binding: relax.Binding
    operands: list["Node"]  # those that are bound in the same block
    # The operands, the last match_cast, which may define its extents, and for a write in place the
    # readers of the old values.
    after: list["Node"]
    constant: bool  # FoldConstant will compute it
    elementwise: bool
    is_view: bool
    extents: Shape | None  # without the unit ones
    size: int  # its elements, for ranking only; 0 if unknown
    library_calls_before: int  # nothing moves across a call of outside code
    users: list["Node"] = field(default_factory=list)
    kernel: list["Node"] | None = None  # the nodes that TVM would fuse it with, itself included
    region: "Region | None" = None
    is_gone: bool = False  # a region has replaced it
    vouched_kind: str | None = None  # of the kernel around this root, if that is no whole norm
    is_operator: bool = True  # or it is a call of someone's own TIR
    assigns_to: relax.Expr | None = None  # the tensor that it writes, if it may join a kernel
    assigns_a_part: bool = False  # and it leaves other elements of that as they are
    overwritten_by: list["Node"] = field(default_factory=list)  # the writes to what it reads

    @cached_property
    def op(self) -> str:
        """Its operator, or "item" for a field of a tuple."""
        value = self.binding.value
        return "item" if isinstance(value, relax.TupleGetItem) else op_name(value)

    @cached_property
    def args(self) -> list[relax.Expr]:
        return arguments(self.binding.value)

    @cached_property
    def bytes(self) -> int:
        return self.size * get_bytes(compat.tensor_dtype(self.binding.var))

    @cached_property
    def widens(self) -> bool:
        """Whether it is a conversion to a type that is no narrower."""
        if self.op != "astype":
            return False
        source, result = (compat.tensor_dtype(e) for e in (self.args[0], self.binding.var))
        return bool(get_bytes(source) <= get_bytes(result))

    @cached_property
    def terms(self) -> int | None:
        """How many elements each of its results is reduced from, if that is a fixed number."""
        if self.op == "matmul":
            return mixed_rows(self.binding.value)
        shape = shape_of(self.args[0]) if self.op in _REDUCTIONS else None
        if not shape:
            return None
        axes = self.binding.value.attrs.axis
        axes = range(len(shape)) if axes is None else [axes] if self.op == "nn.softmax" else axes
        extents: list = [shape[int(axis)] for axis in axes]
        return math.prod(extents) if all(isinstance(each, int) for each in extents) else None

    @property
    def is_short_reduction(self) -> bool:
        return 0 < (self.terms or 0) <= MOST_SHORT_TERMS

    @cached_property
    def leaves_block(self) -> bool:
        return not isinstance(self.binding.var, relax.DataflowVar)


@dataclass(eq=False)
class Region:
    """The nodes of one norm kernel. It repeats the work of `copies`, which stay for other users."""

    members: set[Node]
    copies: set[Node] = field(default_factory=set)
    bindings: list[relax.Binding] = field(default_factory=list)  # what replaces the members
    kind: str | None = None  # of a kernel that is no whole norm, and so has to be vouched for

    @property
    def nodes(self) -> list[Node]:
        return in_order(self.members | self.copies)

    @property
    def after(self) -> list[Node]:
        inside = self.members | self.copies
        found = [earlier for node in inside for earlier in node.after if earlier not in inside]
        # A copied node that stays for others has to read the old values too.
        overwritten = {n for n in self.copies if not self.members.isdisjoint(n.overwritten_by)}
        return found + list(overwritten - self.removed if overwritten else ())

    @property
    def later_writes(self) -> set[Node]:
        """The writes outside it that have to wait for it, as it reads their tensors."""
        return {write for node in self.nodes for write in node.overwritten_by} - self.members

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
        written_again = {node.assigns_to for node in self.members}

        def is_output(node: Node) -> bool:
            is_last_write = node.assigns_to is not None and node.binding.var not in written_again
            return is_last_write or node.leaves_block or not gone.issuperset(node.users)

        return list(filter(is_output, in_order(self.members)))

    def __str__(self) -> str:
        return ", ".join(node.op for node in self.nodes)


def in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


def arguments(value: relax.Expr) -> list[relax.Expr]:
    """Return the arguments of a call or an item, with the fields of a tuple in its place."""
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    args = value.args[1:2] if op_name(value) in TIR_CALLS else value.args
    return [a for arg in args for a in (arg.fields if isinstance(arg, relax.Tuple) else [arg])]


def bytes_of(expr: relax.Expr, most_elements: int) -> int:
    """Return the size of a tensor, for ranking only. Anything else has none."""
    if shape_of(expr) is None:
        return 0
    elements = min(_size_of(compat.type_of(expr), Sizes([])), most_elements)
    return int(elements * get_bytes(compat.tensor_dtype(expr)))


def read_graph(block: relax.DataflowBlock, stock: StockFusion) -> list[Node]:
    nodes: dict[relax.Var, Node] = {}
    kernels: dict[object, list[Node]] = defaultdict(list)
    readers: dict[relax.Var, list[Node]] = defaultdict(list)
    last_cast: list[Node] = []
    library_calls_before = 0
    sizes = Sizes([])
    joins = (each.value for each in block.bindings if op_name(each.value) == "concat")
    joined = {field for join in joins for field in arguments(join)}
    for position, binding in enumerate(block.bindings):
        var = binding.var
        value = binding.value
        used = relax.analysis.free_vars(value)
        operands = [nodes[v] for v in used if v in nodes]
        shape = shape_of(var)
        is_padding = op_name(value) == "full" and var in joined and not used
        constant = (
            var in stock.pattern
            and shape is not None
            and all(isinstance(extent, int) for extent in shape)
            and all(v in nodes and nodes[v].constant for v in used)
            and not is_padding
        )
        elementwise = not constant and _is_elementwise(value, shape, stock.pattern.get(var, OPAQUE))
        node = Node(
            position,
            binding,
            operands,
            operands + last_cast,
            constant,
            elementwise,
            is_padding or (not constant and _is_view(binding, operands, stock)),
            without_units(shape),
            _size_of(compat.type_of(var), sizes),
            library_calls_before,
        )
        if op_name(value) == "call_tir":
            node.is_operator = OPERATOR_ATTRIBUTE in stock.mod[value.args[0]].attrs
        # It is declared pure, but nothing shows that it leaves its arguments and their aliases be.
        library_calls_before += op_name(value) in ("call_pure_packed", "call_dps_packed")
        if var in stock.kernel and not constant:
            node.kernel = kernels[stock.kernel[var]]
        elif node.is_view and node.op == "item":
            node.kernel = operands[0].kernel
        if node.kernel is not None:
            node.kernel.append(node)
        for operand in operands:
            operand.users.append(node)
        if isinstance(binding, relax.MatchCast):
            last_cast = [node]
        for tensor in written_by(value):
            _note_write(node, tensor, readers[tensor], stock.mod[value.args[0]])
        for tensor in used:
            readers[tensor].append(node)
        nodes[var] = node
    return list(nodes.values())


def _note_write(node: Node, tensor: relax.Var, readers: list[Node], callee: tirx.PrimFunc) -> None:
    """Put a call in place behind the readers of its tensor, and note if it is an assignment."""
    node.after += readers
    for reader in readers:
        reader.overwritten_by.append(node)
    if is_assignment(callee) and shape_of(node.binding.var) is not None:
        written = _elements(assigned_shape(callee), Sizes([]))
        node.assigns_to = tensor
        node.assigns_a_part = written != node.size
        node.size = written


def _size_of(kind: object, sizes: Sizes) -> int:
    if hasattr(kind, "fields"):
        return sum(_size_of(field, sizes) for field in kind.fields)
    shape = kind.shape if isinstance(kind, compat.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        return 0
    return _elements(shape.values, sizes)


def _elements(shape: list[compat.Expr], sizes: Sizes) -> int:
    each = (int(e) if isinstance(e, tirx.IntImm) else sizes.read(e).nominal for e in shape)
    return max(math.prod(each), 1)


def _is_view(binding: relax.Binding, operands: list[Node], stock: StockFusion) -> bool:
    value = binding.value
    if isinstance(binding, relax.MatchCast):
        return False
    if isinstance(value, relax.TupleGetItem):
        return any(operand.is_view and operand.op == "split" for operand in operands)
    is_size = op_name(value) == "arange" and shape_of(binding.var) == (1,)  # as a tensor
    if not (is_size or op_name(value) in _VIEWS) or binding.var not in stock.pattern:
        return False
    if op_name(value) == "split":  # a whole tuple cannot be a kernel's result
        if not isinstance(binding.var, relax.DataflowVar) or not hasattr(
            compat.type_of(value), "fields"
        ):
            return False
    elif shape_of(binding.var) is None:
        return False
    return all(
        shape_of(arg) is not None or isinstance(arg, relax.ShapeExpr) or compat.is_scalar(arg)
        for arg in arguments(value)
    )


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
        return own is not None and broadcasts_to(own, shape)

    return pattern <= BROADCAST and all(
        map(fits, value.args[:1] if op == "broadcast_to" else arguments(value))
    )


def write_block(nodes: list[Node]) -> relax.DataflowBlock:
    """Return the block with each region in place of its members, reordered as little as can be."""
    units = {
        node.region or node: node.position for node in nodes if node.region or not node.is_gone
    }
    order = TopologicalSorter({unit: [n.region or n for n in unit.after] for unit in units})
    order.prepare()
    ready: list[int] = []
    bindings = []
    while order.is_active():
        for unit in order.get_ready():
            heapq.heappush(ready, units[unit])
        node = nodes[heapq.heappop(ready)]
        bindings += node.region.bindings if node.region else [node.binding]
        order.done(node.region or node)
    return relax.DataflowBlock(bindings)
