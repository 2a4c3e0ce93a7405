"""Rewrites the calls of Relax operators, for the workarounds that replace one."""

from collections.abc import Callable

import tvm
from tvm import relax, tirx

from .. import compat
from ..frontend.whole_norms import Spell, primitive_function
from .noise import legalize_quietly

Rewrite = Callable[[relax.Call, relax.PyExprMutator], relax.Expr]


def map_calls(
    mod: tvm.IRModule, *rewrites: Rewrite, where: Callable[[relax.Function], bool] = lambda _: True
) -> tvm.IRModule:
    """Apply each rewrite in turn to each call. A library's functions stay as they are."""

    @relax.expr_functor.mutator
    class Mapper(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.visit_expr_post_order(call)
            for rewrite in rewrites:
                call = rewrite(call, self)
            return call

    mapper = Mapper(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and compat.CODEGEN not in func.attrs and where(func):
            mapper.builder_.update_func(name, mapper.visit_expr(func))
    return mapper.builder_.get().clone()


def as_pass(rewrite: Callable[[tvm.IRModule], tvm.IRModule], name: str) -> tvm.transform.Pass:
    return tvm.transform.module_pass(lambda mod, _: rewrite(mod), opt_level=0, name=name)


def as_one_kernel(
    builder: relax.BlockBuilder, name: str, spell: Spell, x: relax.Expr, pattern: int | None
) -> relax.Expr:
    """Return a call of one PrimFunc that computes `spell` of `x`, if its shape is known.

    Unlike a primitive function, that can still be fused with its neighbours, by `pattern` if
    that is given. It stays by itself if its operand's shape does not tell all of its sizes.
    """
    if not isinstance(compat.type_of(x).shape, relax.ShapeExpr):
        return spell(builder.emit, x)
    # FuseTIR needs an extent such as `n + 1` as it is, and another one must then tell n.
    shape = list(compat.type_of(x).shape.values)
    sizes = {var for extent in shape for var in compat.nodes_in(tirx.Evaluate(extent), tirx.Var)}
    if not sizes <= set(shape):
        shape, pattern = [], compat.OPAQUE
    func = primitive_function(name, spell, [x], kept=shape)
    scratch = relax.BlockBuilder()
    operand = relax.Var("operand", compat.type_of(x))
    with scratch.function("main", [operand]):
        scratch.emit_func_output(relax.Call(scratch.add_func(func, name), [operand]))
    result = compat.type_of(scratch.get()["main"].body.body)
    lowered = relax.transform.FuseTIR()(legalize_quietly()(scratch.get()))
    kernel = (
        lowered[name] if pattern is None else lowered[name].with_attr(compat.OP_PATTERN, pattern)
    )
    return compat.call_tir(builder.add_func(kernel, name), [x], result, [])
