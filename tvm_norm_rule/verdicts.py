"""Finds every norm in a lowered module, also one in pieces, and says what NormRule makes of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from . import compat
from .analysis.producers import is_constant, is_root
from .compat import TIR_CALLS, Buffer, op_name
from .fuse.left_norms import attached_refusal
from .ir.refusal import Cause, Refusal
from .rule import verdict_on
from .schedule.plan import Plan

# Holds the refusal on a kernel that the pipeline has left to other rules.
DECLINED_ATTRIBUTE = "tvm_norm_rule.declined"
_IN_PIECES = Refusal("its steps are in separate kernels", Cause.IN_PIECES)

Verdicts = dict[str, Plan | Refusal]


def explain_kernels(mod: tvm.IRModule, target: Target) -> Verdicts:
    """Return the verdict on each norm. One in pieces goes by the kernel with its square root."""
    kernels = {
        name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)
    }
    flow = cache(lambda: _Flow(mod, kernels))  # not needed where every root is in a taken norm
    verdicts: Verdicts = {}
    for name, func in kernels.items():
        if DECLINED_ATTRIBUTE in func.attrs:
            verdicts[name.name_hint] = Refusal.from_text(str(func.attrs[DECLINED_ATTRIBUTE]))
            continue
        verdict = verdict_on(func, func.attrs.get("target", target))
        if isinstance(verdict, Plan):
            verdicts[name.name_hint] = verdict
        elif any(map(is_root, compat.nodes_in(func.body, compat.Call))):
            is_whole = flow().is_norm_whole(name)
            if is_whole is not None:
                verdicts[name.name_hint] = _best_reason(func, verdict, is_whole)
    return dict(sorted(verdicts.items()))


def _best_reason(kernel: tirx.PrimFunc, own: Refusal, is_whole: bool) -> Refusal:
    """Return the rule's own reason if the kernel has all of the norm, and else FuseNorms'."""
    if is_whole and own.code is not Cause.NO_SQUARE:
        return own
    attached = attached_refusal(kernel)
    if attached is not None:
        return attached
    return own if is_whole else _IN_PIECES


@dataclass(eq=False)
class _Tensor:
    """A buffer in one call of a kernel. An argument is the same object in every call."""

    rank: int  # without the axes of extent 1
    sources: list["_Tensor"] = field(default_factory=list)
    users: list["_Tensor"] = field(default_factory=list)
    is_sum: bool = False


@dataclass
class _Summary:
    reads: dict[Buffer, list[Buffer]]  # for each buffer that the kernel writes
    roots: list[tuple[Buffer, list[Buffer]]]  # where a root goes, and what is under it


class _Flow:
    """How tensors flow through a module's kernels. A norm is a root of a sum that scales a row."""

    def __init__(self, mod: tvm.IRModule, kernels: dict[tvm.ir.GlobalVar, tirx.PrimFunc]) -> None:
        self._kernels = kernels
        self._summaries = {name: _summarise(func) for name, func in kernels.items()}
        self._calls: dict[tvm.ir.GlobalVar, list[dict[Buffer, _Tensor]]] = defaultdict(list)
        self._values: dict[relax.Expr, list[_Tensor]] = {}
        for func in mod.functions.values():
            for binding in _bindings(func.body) if isinstance(func, relax.Function) else ():
                self._values[binding.var] = self._evaluate(binding.value)

    def is_norm_whole(self, name: tvm.ir.GlobalVar) -> bool | None:
        """Return whether the kernel has the sums and the scaling of its norm, beside the root.

        It is None if none of its roots belongs to a norm.
        """
        summary = self._summaries[name]
        # Nothing shows what is around it, or its buffers no longer have their shapes.
        if summary.roots and (name not in self._calls or compat.is_scheduled(self._kernels[name])):
            return True
        for tensors in self._calls[name]:
            own = {tensors[buffer] for buffer in summary.reads}
            for result, operands in summary.roots:
                under_root = [tensors[buffer] for buffer in operands]
                rank = max(tensor.rank for tensor in under_root)
                before = _reach(under_root, rank, lambda t: [] if t.is_sum else t.sources)
                after = _reach([tensors[result]], rank, lambda t: t.users)
                sums = [tensor for tensor in before if tensor.is_sum]
                rows = [tensor for tensor in after if tensor.rank > rank]
                if sums and rows:
                    return own.issuperset(sums) and not own.isdisjoint(rows)
        return None

    def _evaluate(self, value: relax.Expr) -> list[_Tensor]:
        """Return the tensors in a binding's value, and join a kernel's buffers to the graph."""
        if isinstance(value, relax.TupleGetItem):
            return self._values.get(value.tuple_value, [])[value.index :][:1]
        if op_name(value) == "reshape" or isinstance(value, relax.Var):
            return self._values.get(value.args[0] if op_name(value) else value, [])
        if op_name(value) not in TIR_CALLS or value.args[0] not in self._kernels:
            return []
        name = value.args[0]
        params = [b for b in compat.buffer_params(self._kernels[name]) if b is not None]
        args = [a for a in value.args[1].fields if isinstance(compat.type_of(a), compat.TensorType)]
        tensors = {b: t for b, arg in zip(params, args) for t in self._values.get(arg, [])}
        reads = self._summaries[name].reads
        for buffer in (*params, *reads, *(b for sources in reads.values() for b in sources)):
            if buffer not in tensors:
                tensors[buffer] = _Tensor(sum(not is_constant(size, 1) for size in buffer.shape))
        for buffer, sources in reads.items():
            for source in sources:
                if source.same_as(buffer):
                    tensors[buffer].is_sum = True
                else:
                    tensors[buffer].sources.append(tensors[source])
                    tensors[source].users.append(tensors[buffer])
        self._calls[name].append(tensors)
        new = iter(params[len(args) :])
        if op_name(value) == "call_tir":
            return [tensors[buffer] for buffer in new]
        return [tensors[next(new) if at < 0 else params[at]] for at in value.attrs.inplace_indices]


def _reach(
    start: Iterable[_Tensor], rank: int, neighbours: Callable[[_Tensor], list[_Tensor]]
) -> set[_Tensor]:
    """Return all that is reached without passing through a tensor of a higher rank."""
    found = set(start)
    stack = list(found)
    while stack:
        tensor = stack.pop()
        if tensor.rank <= rank:
            new = set(neighbours(tensor)) - found
            stack += new
            found |= new
    return found


def _bindings(body: relax.Expr) -> Iterator[relax.Binding]:
    for binding in (b for block in getattr(body, "blocks", ()) for b in block.bindings):
        if isinstance(binding.value, relax.If):
            yield from _bindings(binding.value.true_branch)
            yield from _bindings(binding.value.false_branch)
        yield binding


def _summarise(func: tirx.PrimFunc) -> _Summary:
    summary = _Summary(defaultdict(list), [])
    lets = {bind.var: bind.value for bind in compat.nodes_in(func.body, tirx.Bind)}

    def nodes(expr: compat.Expr, kind: Any) -> list:
        found = []
        seen = set()
        stack = [expr]
        while stack:
            for node in compat.nodes_in(tirx.Evaluate(stack.pop()), (kind, tirx.Var)):
                if isinstance(node, kind):
                    found.append(node)
                elif node in lets and node not in seen:
                    seen.add(node)
                    stack.append(lets[node])
        return found

    def loaded(expr: compat.Expr) -> list[Buffer]:
        return list(dict.fromkeys(map(compat.loaded_buffer, nodes(expr, compat.Load))))

    for store in compat.nodes_in(func.body, tirx.BufferStore):
        summary.reads[store.buffer] += loaded(store.value)
        for root in filter(is_root, nodes(store.value, compat.Call)):
            if operands := loaded(root.args[0]):
                summary.roots.append((store.buffer, operands))
    return summary
