"""Has `argmax`, `argmin` and sorts treat a NaN as PyTorch and NumPy do.

TVM's pass a NaN by or not, by where it is, and its `argmax` of a row of -infinity is -1, as is
that of unsigned zeros.
"""

import re
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from .. import compat
from ..compat import Expr, op_name
from .nans import is_nan
from .rewriting import map_calls

_SORT_KERNELS = re.compile(r"(sort|argsort|topk)\d*")


def with_ordered_extremes(mod: tvm.IRModule) -> tvm.IRModule:
    """Have `argmax` and `argmin` find the first NaN. Each computes its keys in its own kernel."""

    def rewrite(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
        if op_name(call) not in ("argmax", "argmin") or not _has_shape(call.args[0]):
            return call
        name, attrs = op_name(call), call.attrs
        axis = None if attrs.axis is None else int(attrs.axis)

        def place(x: te.Tensor) -> te.Tensor:
            if "float" not in str(x.dtype):  # it is -1 if all are the type's last value
                return topi.maximum(getattr(topi, name)(x, axis, bool(attrs.keepdims)), 0)
            keys = _keys(x, sign_of_nan=1 if name == "argmax" else -1)
            return getattr(topi, name)(keys, axis, bool(attrs.keepdims))

        return mutator.builder_.call_te(place, call.args[0], primfunc_name_hint=name)

    return map_calls(mod, rewrite)


@tvm.transform.module_pass(opt_level=0, name="SortByKeys")
def sort_by_keys(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Have a sort on the CPU take a NaN for the greatest value. Its code is in TVM's runtime."""

    def rewrite(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
        name = op_name(call)
        if name not in ("sort", "argsort", "topk") or not _has_floats(call):
            return call
        x, attrs = call.args[0], call.attrs
        keys = mutator.builder_.emit(mutator.builder_.call_te(_keys, x, primfunc_name_hint="keys"))
        if name == "argsort":
            return compat.with_args(call, [keys])
        if name == "sort":
            places = relax.op.argsort(keys, attrs.axis, attrs.descending, "int64")
            return relax.op.gather_elements(x, places, attrs.axis)
        places = relax.op.topk(keys, attrs.k, attrs.axis, "indices", attrs.largest, attrs.dtype)
        places = mutator.builder_.emit(places)
        values = relax.op.gather_elements(x, places, attrs.axis)
        results = {"values": values, "indices": places, "both": relax.Tuple([values, places])}
        return results[str(attrs.ret_type)]

    return map_calls(mod, rewrite)


def _has_floats(call: relax.Call) -> bool:
    return "float" in compat.tensor_dtype(call.args[0]) and _has_shape(call.args[0])


def _has_shape(x: relax.Expr) -> bool:
    return isinstance(compat.type_of(x).shape, relax.ShapeExpr)


def _keys(x: te.Tensor, sign_of_nan: int = 1) -> te.Tensor:
    """Return integers in the order of the values, with every NaN beyond that infinity."""
    bits, exponent_bits = (64, 11) if str(x.dtype) == "float64" else (32, 8)
    integer = f"int{bits}"
    infinity = tirx.const(((1 << exponent_bits) - 1) << (bits - 1 - exponent_bits), integer)

    def key(value: Expr) -> Expr:
        # The tests are on the float. TVM 0.26 takes minutes to simplify those on its bits.
        magnitude = tirx.reinterpret(integer, tirx.abs(value))
        number = tirx.Select(value < 0, -magnitude, magnitude)
        return tirx.Select(is_nan(value), (infinity + 1) * sign_of_nan, number)

    wide = topi.cast(x, f"float{bits}")
    return te.compute(x.shape, lambda *at: key(wide(*at)), "keys")


def sorting_nans_last(name: str, func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Have a sort on a GPU take a NaN for the greatest value. Keys would cost it two launches."""
    if not _SORT_KERNELS.fullmatch(name):
        return func

    def rewrite(test: Expr) -> Expr:
        if "float" not in compat.dtype_of(test.a):
            return test
        is_less = isinstance(test, (tirx.LT, tirx.LE))
        lesser, greater = (test.a, test.b) if is_less else (test.b, test.a)
        if isinstance(test, (tirx.LE, tirx.GE)):
            return tirx.Or(test, is_nan(greater))
        return tirx.Or(test, tirx.And(is_nan(greater), tirx.Not(is_nan(lesser))))

    tests = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
    return func.with_body(compat.map_nodes(func.body, tests, rewrite))
