"""Rounds, loads and stores bfloat16 and fp8 by the bits of a float32.

Each formula names its operand, and TVM cannot emulate a type within a `Let`. So a kernel has a call
in its place until TVM has lowered it.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from .. import compat
from ..compat import Expr

# It is in the compiler's error if a kernel is built without the pass that expands the calls.
_PREFIX = "build_with_tvm_norm_rule_to_"
# Of a float32.
_SIGN, _MAGNITUDE, _INFINITY, _QUIET_NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_MANTISSA_BITS, _BIAS = 23, 127
# Of both fp8 types. The magnitude with all bits set is NaN, and only e5m2 has an infinity.
_FP8_SIGN, _FP8_MAGNITUDE, _E5M2_INFINITY = 0x80, 0x7F, 0x7C
_SIGN_SHIFT = 24
# A bfloat16 is the upper half of a float32.
_BFLOAT16_SHIFT = 16


def rounded(value: Expr, dtype: str) -> Expr:
    """Return the float32 that is nearest in that type, with ties to even. fp8 saturates."""
    return tirx.call_pure_extern("float32", f"{_PREFIX}round_{dtype}", value)


def code_type(dtype: str) -> str:
    """Return the unsigned type that holds the bits of that one."""
    return f"uint{tvm.DataType(dtype).bits}"


def decoded(code: Expr, dtype: str) -> Expr:
    """Return the float32 that those bits are in that type."""
    return tirx.call_pure_extern("float32", f"{_PREFIX}decode_{dtype}", code)


def encoded(value: Expr, dtype: str) -> Expr:
    """Return the bits of a float32 that is one of that type's values."""
    return tirx.call_pure_extern(code_type(dtype), f"{_PREFIX}encode_{dtype}", value)


def without_round_trips(stmt: tirx.Stmt) -> tirx.Stmt:
    """Pass on the bits that are only decoded to be encoded again. A NaN then keeps its own."""

    def rewrite(call: Expr) -> Expr:
        step, dtype = _step_of(call)
        if step != "encode":
            return call
        value = call.args[1]
        while isinstance(value, tirx.Cast) and compat.dtype_of(value) in (dtype, "float32"):
            value = value.value
        return value.args[1] if _step_of(value) == ("decode", dtype) else call

    return compat.map_nodes(stmt, (compat.Call,), rewrite)


def _step_of(expr: Expr) -> tuple[str, str]:
    """Return which of the formulas it calls, and for which type. Both are empty for all else."""
    is_extern = isinstance(expr, compat.Call) and compat.intrinsic_of(expr) == compat.PURE_EXTERN
    name = str(expr.args[0].value) if is_extern else ""
    if not name.startswith(_PREFIX):
        return "", ""
    step, _, dtype = name.removeprefix(_PREFIX).partition("_")
    return step, dtype


@tirx.transform.prim_func_pass(opt_level=0, name="ExpandFloatBits")
def expand_float_bits(func: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """Put the formulas in place of the calls."""
    formulas: dict[str, Callable[[Expr, str], Expr]] = {
        "round": _round,
        "decode": _decode,
        "encode": _encode,
    }

    def expand(call: Expr) -> Expr:
        step, dtype = _step_of(call)
        if not step:
            return call
        operand = tirx.Var("operand", compat.dtype_of(call.args[1]))
        return tirx.Let(operand, call.args[1], formulas[step](operand, dtype))

    return func.with_body(compat.map_nodes(func.body, (compat.Call,), expand))


def _bits(number: int) -> Expr:
    return tirx.const(number, "uint32")


def _bits_of(value: Expr | float) -> Expr:
    if isinstance(value, float):
        return _bits(int(np.float32(value).view("uint32")))
    return tirx.reinterpret("uint32", value)


def _float_of(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)


def _round(value: Expr, dtype: str) -> Expr:
    magnitude = _bits_of(value) & _bits(_MAGNITUDE)
    nearest = _to_bfloat16(magnitude) if dtype == "bfloat16" else _to_fp8(magnitude, dtype)
    return _float_of(nearest | (_bits_of(value) & _bits(_SIGN)))


def _to_bfloat16(magnitude: Expr) -> Expr:
    magnitude = tirx.min(magnitude, _bits(_QUIET_NAN))  # CUDA's own NaN would carry into the sign
    is_odd = (magnitude >> _bits(16)) & _bits(1)
    return (magnitude + _bits(0x7FFF) + is_odd) & _bits(0xFFFF0000)


def _to_fp8(magnitude: Expr, dtype: str) -> Expr:
    info = ml_dtypes.finfo(dtype)
    within = tirx.min(magnitude, _bits_of(float(info.max)))
    power = tirx.max(within & _bits(_INFINITY), _bits_of(float(info.smallest_normal)))
    # The last bit of this number is worth one of the type's steps, so a sum with it counts those.
    shift = power + _bits((_MANTISSA_BITS - info.nmant) << _MANTISSA_BITS)
    steps = (_bits_of(_float_of(within) + _float_of(shift)) - shift).astype("float32")
    nearest = steps * _float_of(power) * float(info.eps)
    return tirx.Select(magnitude > _bits(_INFINITY), _bits(_QUIET_NAN), _bits_of(nearest))


def _exponent_offset(dtype: str) -> Expr:
    """Return what makes a float32's exponent of that of an fp8 type."""
    return _bits((_BIAS - 1 + ml_dtypes.finfo(dtype).minexp) << _MANTISSA_BITS)


def _decode(stored: Expr, dtype: str) -> Expr:
    code = stored.astype("uint32")
    if dtype == "bfloat16":
        return _float_of(code << _bits(_BFLOAT16_SHIFT))
    info = ml_dtypes.finfo(dtype)
    magnitude = code & _bits(_FP8_MAGNITUDE)
    normal = (magnitude << _bits(_MANTISSA_BITS - info.nmant)) + _exponent_offset(dtype)
    subnormal = _bits_of(magnitude.astype("float32") * float(info.smallest_subnormal))
    bits = tirx.Select(magnitude < _bits(1 << info.nmant), subnormal, normal)
    last_number = _FP8_MAGNITUDE - 1
    if dtype == "float8_e5m2":
        last_number = _E5M2_INFINITY
        bits = tirx.Select(tirx.EQ(magnitude, _bits(last_number)), _bits_of(math.inf), bits)
    bits = tirx.Select(magnitude > _bits(last_number), _bits(_QUIET_NAN), bits)
    return _float_of(bits | ((code & _bits(_FP8_SIGN)) << _bits(_SIGN_SHIFT)))


def _encode(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return (_bits_of(value) >> _bits(_BFLOAT16_SHIFT)).astype("uint16")
    info = ml_dtypes.finfo(dtype)
    magnitude = _bits_of(value) & _bits(_MAGNITUDE)
    normal = (magnitude - _exponent_offset(dtype)) >> _bits(_MANTISSA_BITS - info.nmant)
    subnormal = (_float_of(magnitude) * (1 / float(info.smallest_subnormal))).astype("uint32")
    code = tirx.Select(magnitude < _bits_of(float(info.smallest_normal)), subnormal, normal)
    code = tirx.Select(tirx.EQ(magnitude, _bits(_INFINITY)), _bits(_E5M2_INFINITY), code)
    code = tirx.Select(magnitude > _bits(_INFINITY), _bits(_FP8_MAGNITUDE), code)
    return (code | ((_bits_of(value) >> _bits(_SIGN_SHIFT)) & _bits(_FP8_SIGN))).astype("uint8")
