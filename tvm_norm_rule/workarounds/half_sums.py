"""Accumulates 16-bit values in float32, as PyTorch and ONNX Runtime do.

TVM keeps a sum in the type of its terms. A float16 sum of ones then stops at 2048, and the mean of
4096 values of 20 is infinite.
"""

from typing import Any

import tvm
from tvm import relax

from .. import compat
from ..compat import op_name
from ..frontend.spelling import converted, widened
from ..ir.values import HALF_TYPES
from .rewriting import as_one_kernel, map_calls

_SUMS = {
    *("sum", "mean", "variance", "std", "prod", "cumsum", "cumprod"),
    *(f"nn.{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}
_SOFTMAXES = {"nn.softmax", "nn.log_softmax"}
# They have their own kernels, which no neighbour joins.
_SCANS = {"cumsum", "cumprod"}
# Each has an attribute for the type that it sums in.
_PRODUCTS = {
    "matmul": relax.op.matmul,
    **{
        f"nn.{name}": getattr(relax.op.nn, name)
        for name in ("conv1d", "conv2d", "conv3d", "conv1d_transpose", "conv2d_transpose")
    },
}


def widen_sums(mod: tvm.IRModule, also_products: bool = False) -> tvm.IRModule:
    """Put conversions around each 16-bit sum, and have a product give float32 if asked."""
    return map_calls(mod, _widen_sum, *([_widen_product] if also_products else []))


def _is_half(call: relax.Call) -> bool:
    return compat.tensor_dtype(call.args[0]) in HALF_TYPES


def _widen_sum(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    name = op_name(call)
    if name not in _SUMS or not _is_half(call):
        return call
    dtype = compat.tensor_dtype(mutator.builder_.normalize(call))
    if name in _SCANS:  # they convert as they load
        scan = getattr(relax.op, name)
        total = scan(call.args[0], call.attrs.axis, "float32", bool(call.attrs.exclusive))
        return relax.op.astype(total, dtype) if dtype in HALF_TYPES else call
    wide = compat.with_args(call, [widened(mutator.builder_.emit, call.args[0])])
    return relax.op.astype(wide, dtype)


def _widen_product(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    if op_name(call) not in _PRODUCTS:
        return call
    dtype = compat.tensor_dtype(mutator.builder_.normalize(call))
    if dtype not in HALF_TYPES:
        return call
    options = compat.attributes_of(call) | {"out_dtype": "float32"}
    return relax.op.astype(_PRODUCTS[op_name(call)](*call.args, **options), dtype)


@tvm.transform.module_pass(opt_level=0, name="SumInFloat32")
def sum_in_float32(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Lower each 16-bit sum to one function with its two conversions, which so add no launch.

    Run it just before LegalizeOps.
    """
    mod = map_calls(widen_sums(mod), _as_one_kernel, _widen_softmax)
    for name, func in mod.functions_items():
        if compat.is_ordinary_function(func):
            mod[name] = relax.analysis.remove_all_unused(func)
    return mod


@tvm.transform.module_pass(opt_level=0, name="ScanInFloat32")
def scan_in_float32(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Widen the running sums and products, for which TVM picks kernels before anything else."""

    def rewrite(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
        return _widen_sum(call, mutator) if op_name(call) in _SCANS else call

    return map_calls(mod, rewrite)


def _as_one_kernel(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Lower `astype(sum(astype(x)))`."""
    if op_name(call) != "astype" or str(call.attrs.dtype) not in HALF_TYPES:
        return call
    total = _value_of(call.args[0], mutator)
    if op_name(total) not in _SUMS - _SCANS:
        return call
    widening = _value_of(total.args[0], mutator)
    if op_name(widening) != "astype" or not _is_half(widening):
        return call
    return _in_float32(total, widening.args[0], str(call.attrs.dtype), mutator)


def _widen_softmax(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    if op_name(call) not in _SOFTMAXES or not _is_half(call):
        return call
    return _in_float32(call, call.args[0], compat.tensor_dtype(call.args[0]), mutator)


def _value_of(expr: relax.Expr, mutator: relax.PyExprMutator) -> Any:
    return mutator.lookup_binding(expr) if isinstance(expr, relax.Var) else expr


def _in_float32(
    call: relax.Call, x: relax.Expr, dtype: str, mutator: relax.PyExprMutator
) -> relax.Expr:
    def spell(emit: Any, operand: relax.Expr) -> relax.Expr:
        return converted(emit, emit(compat.with_args(call, [widened(emit, operand)])), dtype)

    # With the conversion behind it, TVM would no longer fuse what is in front of a plain sum.
    pattern = compat.REDUCTION if op_name(call) in ("sum", "prod") else None
    return as_one_kernel(mutator.builder_, op_name(call).removeprefix("nn."), spell, x, pattern)
