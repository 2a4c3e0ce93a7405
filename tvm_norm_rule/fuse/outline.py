"""Lowers a region's own operations to one PrimFunc, and calls that in their place."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .. import compat
from ..analysis.match import match
from ..compat import op_name
from ..ir.norm import KIND_ATTRIBUTE, UNALIASED_ATTRIBUTE
from ..ir.refusal import Cause, Refusal
from ..ir.shapes import shape_of
from ..modules import modules_of, span_of
from ..workarounds.noise import legalize_quietly
from .graph import Node, Region

# LegalizeOps writes a scalar operand of these into the TIR. Any other constant is an argument.
_TAKE_SCALARS = {
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "full"),
}
_OF_NORMS_ALONE = (*compat.WHOLE_NORMS, "rsqrt", "sqrt", "std")
# The type of a receipt, which no real tensor has.
_RECEIPT = "uint1x2"


@dataclass(frozen=True)
class _Group:
    mod: tvm.IRModule  # with the region as its function `group`
    inputs: list[relax.Expr]
    sizes: list[tirx.Var]  # that it needs, and that are no extent of an input


@dataclass(frozen=True)
class _Lowered:
    kernel: tirx.PrimFunc
    kind: str
    # FuseTIR drops an input that nothing reads, and reorders the sizes. These say which of the
    # group's each parameter takes.
    inputs: list[int]
    sizes: list[int]


class Outliner:
    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder = builder
        self._source = builder.get().clone()
        self._groups: dict[Region, _Group] = {}
        self._lowered: dict[object, _Lowered | Refusal] = {}

    def refusal_of(self, region: Region) -> Refusal | None:
        """Return why NormRule would decline the region's kernel, or None if it would take it."""
        if not all(map(_can_copy, region.nodes)):
            return Refusal("the shape of one of its steps is not known", Cause.UNSUPPORTED)
        lowered = self._lower(self._group_of(region))
        return lowered if isinstance(lowered, Refusal) else None

    def outline(self, region: Region) -> str:
        """Set the bindings of a region that NormRule takes, and return its kind of norm."""
        group = self._group_of(region)
        lowered = self._lower(group)
        assert not isinstance(lowered, Refusal)
        kind = lowered.kind
        inputs = [group.inputs[at] for at in lowered.inputs]
        sizes = [group.sizes[at] for at in lowered.sizes]
        results = [node.binding.var for node in region.outputs]
        callee = self._builder.add_func(lowered.kernel, f"fused_{kind}")
        types = list(map(compat.type_of, results))
        written = _tensors_written(region)
        in_place = [
            _positions([written[node]], inputs)[0] if node in written else -1
            for node in region.outputs
        ]
        call = compat.call_tir(callee, inputs, types, sizes, in_place)
        call = self._builder.normalize(compat.with_args(call, call.args, _modules_in(region)))
        if len(results) == 1:
            region.bindings = [relax.VarBinding(results[0], call)]
        else:
            both = relax.DataflowVar(kind, compat.type_of(call))
            items = (
                self._builder.normalize(relax.TupleGetItem(both, i)) for i in range(len(results))
            )
            region.bindings = [relax.VarBinding(both, call), *map(relax.VarBinding, results, items)]
        return kind

    def _group_of(self, region: Region) -> _Group:
        if region not in self._groups:
            self._groups[region] = _group(region, self._source)
        return self._groups[region]

    def _lower(self, group: _Group) -> _Lowered | Refusal:
        key = tvm_ffi.StructuralKey(group.mod)
        if key not in self._lowered:
            self._lowered[key] = _checked_kernel(group.mod)
        return self._lowered[key]


def _modules_in(region: Region) -> tvm.ir.Span | None:
    """Return the note of its modules. That of its first norm leads."""
    nodes = region.nodes
    first = next((at for at, node in enumerate(nodes) if node.op in _OF_NORMS_ALONE), 0)
    return span_of(
        each for node in nodes[first:] + nodes[:first] for each in modules_of(node.binding)
    )


def _checked_kernel(mod: tvm.IRModule) -> _Lowered | Refusal:
    try:
        fused = _fused(mod)
    except (RuntimeError, ValueError) as error:  # a smaller region may still work
        first_line = str(error).strip().partition("\n")[0]
        reason = f"TVM's FuseTIR cannot make one function of its steps ({first_line})"
        return Refusal(reason, Cause.IN_PIECES)
    kernel = _without_receipts(fused["group"]).with_attr(UNALIASED_ATTRIBUTE, True)
    main = fused["main"]
    if KIND_ATTRIBUTE in mod.attrs:
        kernel = kernel.with_attr(KIND_ATTRIBUTE, mod.attrs[KIND_ATTRIBUTE])
    norm = match(kernel)
    if isinstance(norm, Refusal):
        return norm

    values = (binding.value for block in main.body.blocks for binding in block.bindings)
    call = next(value for value in values if op_name(value) == "call_tir")
    tensors = [arg for arg in call.args[1].fields if not compat.is_scalar(arg)]
    sizes = getattr(compat.type_of(main.params[-1]), "values", ())
    orders = _positions(tensors, main.params), _positions(compat.scalar_args(call), sizes)
    # Opaque, so that FuseOps adds nothing that the rule might not take.
    return _Lowered(kernel.with_attr(compat.OP_PATTERN, compat.OPAQUE), norm.kind, *orders)


def _positions(items: Iterable[Any], among: Sequence[Any]) -> list[int]:
    return [next(at for at, known in enumerate(among) if known.same_as(item)) for item in items]


def _tensors_written(region: Region) -> dict[Node, relax.Expr]:
    """Return the input that each of the region's assignments writes to."""
    first_version: dict[relax.Expr, relax.Expr] = {}
    for node in (node for node in region.nodes if node.assigns_to is not None):
        first_version[node.binding.var] = first_version.get(node.assigns_to, node.assigns_to)
    return {n: first_version[n.binding.var] for n in region.nodes if n.assigns_to is not None}


def _with_receipt(assignment: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give an assignment in place an output that nothing writes, to make it an ordinary call.

    FuseTIR fails on a function that has both new results and results in place.
    """
    return compat.with_outputs(assignment, [tirx.decl_buffer((), _RECEIPT, layout=None)])


def _without_receipts(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    pairs = zip(compat.params_of(kernel), compat.buffer_params(kernel))
    params = [param for param, buffer in pairs if buffer is None or buffer.dtype != _RECEIPT]
    if len(params) == len(kernel.params):
        return kernel
    return tirx.PrimFunc(params, kernel.body, attrs=kernel.attrs)


def _can_copy(node: Node) -> bool:
    if node.assigns_to is not None:
        return all(shape_of(each) is not None for each in compat.tensor_args(node.binding.value))
    if node.op != "call_tir":
        return bool(node.size)
    call = node.binding.value
    return len(call.args) == 2 and all(shape_of(each) is not None for each in (call, *node.args))


def _fused(mod: tvm.IRModule) -> tvm.IRModule:
    """Return the group as one PrimFunc, with a function `main` that calls it."""
    builder = relax.BlockBuilder(mod)
    name = mod.get_global_var("group")
    params = relax.utils.copy_with_new_vars(mod["group"]).params
    with builder.function("main", list(params)):
        kinds = map(compat.type_of, params)
        args = [
            p if isinstance(k, compat.TensorType) else relax.ShapeExpr(k.values)
            for p, k in zip(params, kinds)
        ]
        builder.emit_func_output(relax.Call(name, args))
    return relax.transform.FuseTIR()(legalize_quietly()(builder.get()))


def _group(region: Region, source: tvm.IRModule) -> _Group:
    bound = {node.binding.var for node in region.nodes}
    args = (arg for node in region.nodes for arg in node.args if not _is_inlined(arg, node))
    inputs = list(dict.fromkeys(a for a in args if a not in bound and shape_of(a) is not None))
    mod = _as_function(region, inputs, [], source)
    if sizes := sorted(relax.analysis.free_symbolic_vars(mod["group"]), key=compat.name_of):
        mod = _as_function(region, inputs, sizes, source)
    if region.kind:
        mod = mod.with_attr(KIND_ATTRIBUTE, region.kind)
    return _Group(mod, inputs, sizes)


def _as_function(
    region: Region, inputs: list[relax.Expr], sizes: list[tirx.Var], source: tvm.IRModule
) -> tvm.IRModule:
    inner = {arg: relax.Var(f"input{at}", compat.type_of(arg)) for at, arg in enumerate(inputs)}
    params = [*inner.values(), *([relax.Var("sizes", compat.ShapeType(sizes))] if sizes else [])]
    builder = relax.BlockBuilder()
    outputs = region.outputs

    def own(arg: relax.Expr, node: Node) -> relax.Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple([own(field, node) for field in arg.fields])
        if node.op == "take" and _is_inlined(arg, node):
            return compat.prim_value(int(compat.constant_data(arg).numpy()))  # type: ignore[union-attr]
        return arg if _is_inlined(arg, node) else inner.get(arg, arg)

    def copy(node: Node) -> relax.Expr:
        call = node.binding.value
        if node.op == "item":
            return relax.TupleGetItem(inner[call.tuple_value], call.index)
        if node.op != "call_tir":
            return compat.with_args(call, [own(arg, node) for arg in call.args])
        callee = builder.add_func(source[call.args[0]].without_attr(compat.GLOBAL_SYMBOL), "step")
        return relax.call_tir(callee, own(call.args[1], node), compat.type_of(call))

    def assign(node: Node) -> relax.Expr:
        call = node.binding.value
        assignment = source[call.args[0]].without_attr(compat.GLOBAL_SYMBOL)
        callee = builder.add_func(_with_receipt(assignment), "step")
        tensors = [own(arg, node) for arg in compat.tensor_args(call)]
        receipt = compat.TensorType((), _RECEIPT)
        return compat.call_tir(callee, tensors, [receipt], compat.scalar_args(call))

    results = []
    with builder.function("group", params, {compat.PRIMITIVE: True}, private=True):
        with builder.dataflow():
            for node in region.nodes:
                if node.assigns_to is not None:
                    results.append(builder.emit_output(assign(node)))
                    inner[node.binding.var] = inner[node.assigns_to]
                elif node in outputs:
                    results.append(builder.emit_output(copy(node)))
                    inner[node.binding.var] = results[-1]
                else:
                    inner[node.binding.var] = builder.emit(copy(node))
        builder.emit_func_output(results if len(results) > 1 else results[0])
    return builder.get()


def _is_inlined(arg: relax.Expr, node: Node) -> bool:
    if node.op == "take":  # at one fixed place
        data = compat.constant_data(arg)
        return data is not None and not data.shape and arg.same_as(node.args[1])
    return node.op in _TAKE_SCALARS and compat.legalizes_to_scalar(arg)
