"""Keeps TVM from simplifying floats as if they were real numbers.

It takes `(x + c) - c` for `x`, although that is a way to round. It also takes `x * 0` for 0,
`x != x` for false, and `not x < y` for `x >= y`, none of which holds for a NaN.
"""

import tvm
from tvm import relax, tirx

from .. import compat
from ..codegen.tir import with_unrolled_vectors
from ..compat import Expr, op_name
from ..ir.values import literal_of
from .nans import is_nan
from .rewriting import map_calls

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_BITWISE_NOT = "tirx.bitwise_not"


def with_zeros_in_memory(mod: tvm.IRModule) -> tvm.IRModule:
    """Have a kernel load a factor or a dividend of 0. LegalizeOps would drop the other operand."""

    def rewrite(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
        if op_name(call) not in ("multiply", "divide") or not any(map(_is_zero, call.args)):
            return call
        rank = compat.type_of(mutator.builder_.normalize(call)).ndim
        result = compat.with_args(call, [_as_vector(each) for each in call.args])
        return result if rank else relax.op.reshape(result, ())

    return map_calls(mod, rewrite)


def _is_zero(operand: relax.Expr) -> bool:
    data = compat.constant_data(operand)
    return data is not None and "float" in str(data.dtype) and not data.shape and not data.numpy()


def _as_vector(operand: relax.Expr) -> relax.Expr:
    data = compat.constant_data(operand)
    if data is None or not _is_zero(operand):
        return operand
    return relax.const(data.numpy().reshape(1), str(data.dtype))


def without_false_identities(func: tirx.PrimFunc, is_for_cpu: bool = False) -> tirx.PrimFunc:
    """Give each such expression of a scheduled function a form that TVM leaves as it is."""

    def rewrite(node: Expr) -> Expr:
        if isinstance(node, compat.Call):  # on CUDA, TVM 0.26 takes `~mask` for all true
            is_not = compat.intrinsic_of(node) == _BITWISE_NOT and compat.dtype_of(node) == "bool"
            return _negated(node.args[0]) if is_not else node
        if isinstance(node, tirx.Not):
            return _negated(node.a) if _compares_floats(node.a) else node
        if isinstance(node, tirx.Or):
            are_floats = _compares_floats(node.a) and _compares_floats(node.b)
            return tirx.bitwise_or(node.a, node.b) if are_floats else node
        if "float" not in compat.dtype_of(node.a):
            return node
        if isinstance(node, _COMPARISONS):
            return _comparison(node, is_for_cpu)
        return _arithmetic(node)

    def rewritten(stmt: tirx.Stmt) -> tirx.Stmt:
        kinds = (tirx.Sub, tirx.Mul, tirx.Div, tirx.Not, tirx.Or, compat.Call, *_COMPARISONS)
        return compat.map_nodes(stmt, kinds, rewrite)

    if rewritten(func.body).same_as(func.body):
        return func
    # TVM's CUDA lacks some of the new forms for vectors.
    func = with_unrolled_vectors(func, lambda loop: not rewritten(loop).same_as(loop))
    return func.with_body(rewritten(func.body))


def _compares_floats(test: Expr) -> bool:
    return isinstance(test, _COMPARISONS) and "float" in compat.dtype_of(test.a)


def _negated(test: Expr) -> Expr:
    return tirx.bitwise_xor(test, tirx.const(True, "bool"))


def _comparison(test: Expr, is_for_cpu: bool) -> Expr:
    if compat.is_same(test.a, test.b) and not isinstance(test, (tirx.LT, tirx.GT)):
        return is_nan(test.a) if isinstance(test, tirx.NE) else tirx.Not(is_nan(test.a))
    if is_for_cpu and isinstance(test, tirx.NE):  # there, it is false for any NaN
        return _negated(tirx.EQ(test.a, test.b))
    return test


def _arithmetic(node: Expr) -> Expr:
    if isinstance(node, tirx.Mul):
        for factor, zero in ((node.a, node.b), (node.b, node.a)):
            if literal_of(zero) == 0 and literal_of(factor) is None:
                return _difference(factor, factor)
        return node
    if isinstance(node, tirx.Div):
        if literal_of(node.a) != 0 or literal_of(node.b) is not None:
            return node
        return tirx.Div(is_nan(node.b).astype(compat.dtype_of(node)), node.b)  # 0 where it counts
    cancels = any(compat.is_same(a, b) for a in _terms(node.a) for b in _terms(node.b))
    return _difference(node.a, node.b) if cancels else node


def _terms(value: Expr) -> list[Expr]:
    return [value, value.a, value.b] if isinstance(value, tirx.Add) else [value]


def _difference(a: Expr, b: Expr) -> Expr:
    return tirx.Add(a, tirx.Mul(b, tirx.const(-1, compat.dtype_of(b))))
