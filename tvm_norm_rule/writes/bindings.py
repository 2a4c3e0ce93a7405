"""Regroups a Relax function's bindings into other blocks, and counts the uses of its variables."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tvm import relax

from .. import compat


class Run(NamedTuple):
    """Neighbouring bindings that go into one kind of block."""

    is_dataflow: bool
    bindings: list[relax.Binding]


def runs_of(func: relax.Function) -> list[Run]:
    blocks = func.body.blocks
    return [Run(isinstance(block, relax.DataflowBlock), list(block.bindings)) for block in blocks]


def outermost_bindings(func: relax.Function) -> list[relax.Binding]:
    return [binding for block in func.body.blocks for binding in block.bindings]


def regrouped(
    func: relax.Function, is_dataflow: Callable[[relax.Binding, bool], bool]
) -> relax.Function:
    """Move each binding into a dataflow block or out of one, given whether it is in one now."""

    @relax.expr_functor.mutator
    class Regrouper(relax.PyExprMutator):
        def visit_seq_expr_(self, seq: relax.SeqExpr) -> relax.Expr:
            runs = [
                Run(is_dataflow(binding, isinstance(block, relax.DataflowBlock)), [binding])
                for block in seq.blocks
                for binding in block.bindings
            ]
            return self.visit_expr_post_order(blocks_of(runs, seq.body))

    return Regrouper().visit_expr(func)


def blocks_of(runs: Iterable[Run], result: relax.Expr) -> relax.SeqExpr:
    """Make blocks of the runs. A variable that is used outside its own block gets to leave it."""
    groups = itertools.groupby((run for run in runs if run.bindings), lambda run: run.is_dataflow)
    runs = [Run(kind, [b for run in group for b in run.bindings]) for kind, group in groups]
    leaving: dict[relax.Var, relax.Var] = {}
    used_later = set(operands(result))
    for is_dataflow, bindings in reversed(runs):
        for var in (binding.var for binding in bindings):
            if isinstance(var, relax.DataflowVar) and (var in used_later or not is_dataflow):
                leaving[var] = relax.Var(compat.name_of(var), compat.type_of(var))
        used_later.update(var for binding in bindings for var in operands(binding.value))

    def moved(binding: relax.Binding) -> relax.Binding:
        var = leaving.get(binding.var, binding.var)
        return rebound(binding, var, renamed(binding.value, leaving))

    blocks = [
        (relax.DataflowBlock if is_dataflow else relax.BindingBlock)(list(map(moved, bindings)))
        for is_dataflow, bindings in runs
    ]
    return relax.SeqExpr(blocks, renamed(result, leaving))


def with_first_call(
    func: relax.Function, call: relax.Call, builder: relax.BlockBuilder
) -> relax.Function:
    """Return the function with that call in front of all its bindings."""
    call = builder.normalize(call)
    first = relax.BindingBlock([relax.VarBinding(relax.Var("checked", compat.type_of(call)), call)])
    body = relax.SeqExpr([first, *func.body.blocks], func.body.body)
    result = compat.type_of(func).ret
    return builder.normalize(relax.Function(func.params, body, result, func.is_pure, func.attrs))


def rebound(binding: relax.Binding, var: relax.Var, value: relax.Expr) -> relax.Binding:
    """Return a binding of the same kind."""
    if isinstance(binding, relax.MatchCast):
        return relax.MatchCast(var, value, compat.type_of(var))
    return relax.VarBinding(var, value)


def renamed(expr: relax.Expr, names: Mapping[relax.Var, relax.Var]) -> relax.Expr:
    if not any(var in names for var in operands(expr)):
        return expr
    renamer = _Renamer()
    renamer.names = names
    return renamer.visit_expr(expr)


def operands(expr: relax.Expr) -> list[relax.Var]:
    """Return the variables that it uses, once for each use."""
    if isinstance(expr, (relax.Tuple, relax.Call)):
        inner = expr.fields if isinstance(expr, relax.Tuple) else [expr.op, *expr.args]
    elif isinstance(expr, relax.If):
        inner = [expr.cond, expr.true_branch, expr.false_branch]
    elif isinstance(expr, relax.SeqExpr):
        inner = [*(binding.value for b in expr.blocks for binding in b.bindings), expr.body]
    else:
        return list(relax.analysis.free_vars(expr))
    return [var for each in inner for var in operands(each)]


def uses_in(func: relax.Function) -> Counter[relax.Var]:
    return Counter(operands(func.body))


@relax.expr_functor.mutator
class _Renamer(relax.PyExprMutator):
    names: Mapping[relax.Var, relax.Var]

    def visit_var_(self, var: relax.Var) -> relax.Var:
        return self.names.get(var, var)

    visit_dataflow_var_ = visit_var_
