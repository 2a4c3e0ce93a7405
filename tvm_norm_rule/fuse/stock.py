"""Asks TVM's own passes which kernels a graph would become without FuseNorms."""

from collections.abc import Callable

import tvm
from tvm import relax

from .. import compat
from ..compat import OPAQUE, TIR_CALLS, op_name
from ..workarounds.noise import legalize_quietly


def ops_in(func: relax.Function) -> set[str]:
    ops: set[str] = set()
    relax.analysis.post_order_visit(func, lambda expr: ops.add(op_name(expr)))
    return ops


def map_dataflow_blocks(
    func: relax.Function, rewrite: Callable[[relax.DataflowBlock], relax.DataflowBlock]
) -> relax.Function:
    @relax.expr_functor.mutator
    class Mapper(relax.PyExprMutator):
        def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
            return rewrite(block)

    return Mapper().visit_expr(func)


class StockFusion:
    """For each bound variable that becomes TIR, its fusion pattern and the kernel it lands in."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.pattern: dict[relax.Var, int] = {}
        self.kernel: dict[relax.Var, object] = {}
        self.mod = mod
        self._tagged: dict[str, relax.Var] = {}
        # No name in the module begins with it, so no tag is one of them.
        self._prefix = "tag"
        while any(name.name_hint.startswith(self._prefix) for name in mod.functions):
            self._prefix += "_"
        legal = legalize_quietly()(self._with_tagged_variables(mod))
        legal = relax.transform.AnnotateTIROpPattern()(legal)
        for name, func in legal.functions_items():
            if isinstance(func, relax.Function):
                legal[name] = map_dataflow_blocks(func, lambda block: self._tag(block, legal))
        for name, func in relax.transform.FuseOps()(legal).functions_items():
            if isinstance(func, relax.Function):
                self._read_group(name.name_hint, func)

    def _with_tagged_variables(self, mod: tvm.IRModule) -> tvm.IRModule:
        """Give each variable a name of its own, which is all that LegalizeOps is sure to keep."""
        tagged = self._tagged
        prefix = self._prefix

        @relax.expr_functor.mutator
        class Tagger(relax.PyExprMutator):
            def visit_var_def_(self, var: relax.Var) -> relax.Var:
                tag = f"{prefix}{len(tagged)}"
                tagged[tag] = var
                return type(var)(tag, compat.type_of(var))

            visit_dataflow_var_def_ = visit_var_def_

        mod = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function):
                mod[name] = Tagger().visit_expr(func)
        return mod

    def _tag(self, block: relax.DataflowBlock, mod: tvm.IRModule) -> relax.DataflowBlock:
        """Give each call a callee that is named as its variable, as FuseOps renames variables."""
        bindings = []
        for binding in block.bindings:
            call = binding.value
            tag = compat.name_of(binding.var)
            is_call = isinstance(binding, relax.VarBinding) and op_name(call) in TIR_CALLS
            if is_call and tag in self._tagged:
                callee = mod[call.args[0]]
                self.pattern[self._tagged[tag]] = int(callee.attrs.get(compat.OP_PATTERN, OPAQUE))
                name = compat.global_name(tag, like=call.args[0])
                mod[name] = callee
                binding = relax.VarBinding(
                    binding.var, compat.with_args(call, [name, *call.args[1:]])
                )
            bindings.append(binding)
        return relax.DataflowBlock(bindings)

    def _read_group(self, name: str, func: relax.Function) -> None:
        is_group = bool(func.attrs.get(compat.PRIMITIVE))

        def visit(expr: relax.Expr) -> None:
            if op_name(expr) in TIR_CALLS and (tag := expr.args[0].name_hint) in self._tagged:
                self.kernel[self._tagged[tag]] = name if is_group else tag

        relax.analysis.post_order_visit(func, visit)
