"""Keeps FuseTIR from failing on a fused function that takes a size as a scalar.

A decoder with a KV cache has one, as it adds the cache's length to its positions. If the function
also takes sizes as a shape, FuseTIR gives the kernel that scalar twice, and then raises.
"""

import tvm
from tvm import relax

from .. import compat


@tvm.transform.module_pass(opt_level=0, name="PassScalarsAsShapes")
class PassScalarsAsShapes:
    """Turns the scalar parameters of such a function into shapes. Run it after FuseOps."""

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        affected = {name: func for name, func in mod.functions_items() if _is_affected(func)}
        if not affected:
            return mod
        builder = relax.BlockBuilder(mod)
        renamed = {
            name: builder.add_func(_taking_shapes(func), name.name_hint)
            for name, func in affected.items()
        }

        @relax.expr_functor.mutator
        class Caller(relax.PyExprMutator):
            def visit_call_(self, call: relax.Call) -> relax.Expr:
                call = self.visit_expr_post_order(call)
                if call.op not in renamed:
                    return call
                args = [relax.ShapeExpr([arg]) if _is_size(arg) else arg for arg in call.args]
                return relax.Call(renamed[call.op], args)

        mod = builder.get()
        caller = Caller(mod)
        for name, func in mod.functions_items():
            if name in affected:
                del mod[name]
            elif isinstance(func, relax.Function) and not func.attrs.get(compat.PRIMITIVE):
                mod[name] = caller.visit_expr(func)
        return mod


def _is_size(expr: relax.Expr) -> bool:
    return compat.is_scalar(expr) and compat.dtype_of(compat.unwrapped(expr)) == "int64"


def _is_affected(func: tvm.ir.BaseFunc) -> bool:
    if not isinstance(func, relax.Function) or not func.attrs.get(compat.PRIMITIVE):
        return False
    has_shape = any(isinstance(compat.type_of(param), compat.ShapeType) for param in func.params)
    return has_shape and any(map(_is_size, func.params))


def _taking_shapes(func: relax.Function) -> relax.Function:
    params = [
        relax.Var("size", compat.ShapeType([param])) if _is_size(param) else param
        for param in func.params
    ]
    return relax.Function(params, func.body, None, func.is_pure, func.attrs)
