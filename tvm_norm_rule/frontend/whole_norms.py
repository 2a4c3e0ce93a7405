"""Keeps an imported norm operator in one piece, although it is spelled out in small operators.

The operator becomes a call of a primitive function. TVM's FuseTIR makes one PrimFunc of that, so
the norm reaches NormRule whole in any pipeline. FuseNorms inlines it again, to add its neighbours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .. import compat

_ATTRIBUTE = "tvm_norm_rule.whole_norm"
# It is given a function that emits an operator, and then the operands. It returns the result.
Spell = Callable[..., relax.Expr]


def emit_whole_norm(
    builder: relax.BlockBuilder, name: str, spell: Spell, operands: Sequence[relax.Expr | None]
) -> relax.Expr:
    """Emit a call of a new function that computes `spell`. An operand may be None."""
    given = [operand for operand in operands if operand is not None]
    if not all(isinstance(compat.type_of(operand).shape, relax.ShapeExpr) for operand in given):
        return spell(builder.emit, *operands)

    func = primitive_function(name, spell, operands).with_attr(_ATTRIBUTE, True)
    return builder.emit(relax.Call(builder.add_func(func, name), given))


def primitive_function(
    name: str, spell: Spell, operands: Sequence[relax.Expr | None], kept: Sequence[compat.Expr] = ()
) -> relax.Function:
    """Return a function that computes `spell` of such operands, and is to become one kernel.

    The extents in `kept` stay as they are, and each other one becomes a variable.
    """
    sizes: dict[Any, tirx.Var] = {tvm_ffi.StructuralKey(extent): extent for extent in kept}
    params = [None if operand is None else _parameter(operand, sizes) for operand in operands]
    inner = relax.BlockBuilder()
    attributes = {compat.PRIMITIVE: True}
    with inner.function(name, [p for p in params if p is not None], attributes, private=True):
        with inner.dataflow():
            result = inner.emit_output(spell(inner.emit, *params))
        inner.emit_func_output(result)
    return relax.analysis.remove_all_unused(inner.get()[name])


def _parameter(operand: relax.Expr, sizes: dict[Any, tirx.Var]) -> relax.Var:
    """Make a parameter for `operand`, with a variable of its own for each symbolic extent.

    A function could not learn `n` from an extent such as `n + 1`.
    """

    def own(extent: compat.Expr) -> compat.Expr:
        if isinstance(extent, tirx.IntImm):
            return extent
        fresh = tirx.Var(f"size{len(sizes)}", "int64")
        return sizes.setdefault(tvm_ffi.StructuralKey(extent), fresh)

    shape = [own(extent) for extent in compat.type_of(operand).shape.values]
    return relax.Var("operand", compat.TensorType(shape, compat.tensor_dtype(operand)))


def is_whole_norm(func: tvm.ir.BaseFunc) -> bool:
    return _ATTRIBUTE in func.attrs


def inline_whole_norms(mod: tvm.IRModule) -> tvm.IRModule:
    """Put the operators of each function that `emit_whole_norm` made in place of its calls."""
    norms = {name: func for name, func in mod.functions_items() if is_whole_norm(func)}
    if not norms:
        return mod

    @relax.expr_functor.mutator
    class Inliner(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.visit_expr_post_order(call)
            return _inlined(norms[call.op], call, self.builder_) if call.op in norms else call

    mod = mod.clone()
    for name, func in mod.functions_items():
        if name in norms:
            del mod[name]
        elif isinstance(func, relax.Function):
            mod[name] = Inliner().visit_expr(func)
    return mod


def _inlined(func: relax.Function, call: relax.Call, builder: relax.BlockBuilder) -> relax.Expr:
    """Emit its operators in the caller's sizes. TVM's inlining would leave the function's own."""
    values = dict(zip(func.params, call.args))
    sizes = {
        own: given
        for param, arg in values.items()
        for own, given in zip(compat.type_of(param).shape.values, compat.type_of(arg).shape.values)
        if isinstance(own, tirx.Var)
    }

    def in_caller(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.ShapeExpr):
            extents = map(tirx.Evaluate, expr.values)
            given = (compat.map_nodes(e, (tirx.Var,), lambda v: sizes.get(v, v)) for e in extents)
            return relax.ShapeExpr([each.value for each in given])
        if isinstance(expr, relax.Call):
            return builder.emit(compat.with_args(expr, list(map(in_caller, expr.args))))
        return values.get(expr, expr)

    for binding in (binding for block in func.body.blocks for binding in block.bindings):
        values[binding.var] = in_caller(binding.value)
    return values[func.body.body]
