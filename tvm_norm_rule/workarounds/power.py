"""`power` without fast math's fault: `powf(x, y)` is exp2(y * log2(x)), so NaN for a negative x."""

import math

from tvm import tirx

from .. import compat
from ..compat import POWER, Expr
from ..ir.values import literal_of

# Up to here a product is no more work than the logarithm and the exponential.
LONGEST_PRODUCT = 8


def with_safe_powers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rewrite each `power` in a function that NormRule does not take.

    In one that was scheduled by hand, a power of a scalar parameter stays. mlc-llm's attention
    kernels raise their positive `rope_theta` to one, and the safe form would only slow them.
    """

    def rewrite(call: Expr) -> Expr:
        if compat.intrinsic_of(call) != POWER or _is_safe(*call.args):
            return call
        if compat.is_scheduled(func) and any(map(call.args[0].same_as, func.params)):
            return call
        return safe_power(*call.args)

    body = compat.map_nodes(func.body, (compat.Call,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def safe_power(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent` as C defines it. A 16-bit power is rounded once."""
    dtype = compat.dtype_of(base)
    number = literal_of(exponent)
    if number == 2:
        return base * base
    if _is_safe(base, exponent):
        return tirx.call_intrin(dtype, POWER, base, exponent)
    x = base.astype("float32")
    y = exponent.astype("float32")
    zero = tirx.const(0, "float32")
    one = tirx.const(1, "float32")
    if number is not None and number.is_integer() and abs(number) <= LONGEST_PRODUCT:
        result = math.prod([x] * int(abs(number)), start=one)
        result = one / result if number < 0 else result
    else:
        size = tirx.call_intrin("float32", POWER, tirx.abs(x), y)
        if number is None:  # fast math has NaN for 1 to the power of infinity
            size = tirx.Select(tirx.EQ(tirx.abs(x), one), one, size)
        signed = tirx.Select(_is_whole(y * 0.5), size, -size)
        of_negative = tirx.Select(_is_whole(y), signed, tirx.const(math.nan, "float32"))
        result = tirx.Select(tirx.EQ(y, zero), one, tirx.Select(x < zero, of_negative, size))
    return result.astype(dtype)


def _is_safe(base: Expr, exponent: Expr) -> bool:
    """Return whether fast math computes this power rightly as it is."""
    if compat.dtype_of(base) not in ("float16", "float32"):  # fast math leaves float64 alone
        return True
    number = literal_of(exponent)
    is_fraction = number is not None and not number.is_integer()  # NaN for a negative base anyway
    return is_fraction or (literal_of(base) or 0) > 0


def _is_whole(number: Expr) -> Expr:
    return tirx.EQ(tirx.floor(number), number)
