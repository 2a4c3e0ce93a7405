"""The forms that operations take under CUDA's fast math, which TVM always turns on."""

import math
from dataclasses import replace

from tvm import tirx

from .. import compat
from ..compat import POWER, SIGMOID, Expr, Op
from ..ir.graph import Call, Operation, Reduction, Value, is_call, is_operation
from ..ir.norm import Part
from ..ir.values import HALF_TYPES, Copier, is_square, literal
from ..workarounds.nans import extreme
from ..workarounds.power import safe_power

_ROUNDED_DIVISION = "__fdiv_rn"


def for_cuda(part: Part) -> Part:
    """Return the part with each division in the form that is best under fast math."""
    return replace(part, outputs=Copier({}, _rewrite_division).outputs(part.outputs))


def _rewrite_division(copier: Copier, value: Value) -> Value | None:
    if not is_operation(value, Op.DIV):
        return None
    make = copier.make
    top, bottom = map(copier.value, value.args)
    if top.per_column and not bottom.per_column and top.dtype in ("float32", *HALF_TYPES):
        # CUDA divides by multiplying with a float32 reciprocal. One for the row is enough.
        wide_top = make.cast(top, "float32")
        wide_bottom = make.cast(bottom, "float32")
        reciprocal = make.operation(Op.DIV, "float32", make.constant(1, "float32"), wide_bottom)
        return make.cast(make.operation(Op.MUL, "float32", wide_top, reciprocal), top.dtype)
    is_mean = isinstance(top, Reduction) and top.is_sum and not is_square(top.term)
    if is_mean and top.dtype == "float32" and not _is_power_of_two(literal(bottom)):
        # A mean that is one bit off leaves a constant row non-zero, and rstd magnifies that.
        return make.call(_ROUNDED_DIVISION, "float32", top, bottom)
    return None


def _is_power_of_two(number: float | None) -> bool:
    return number is not None and math.frexp(number)[0] == 0.5


def repeats_operands(value: Value) -> bool:
    """Return whether its form names each operand several times."""
    is_extreme = _is_float_extreme(value) or (isinstance(value, Reduction) and not value.is_sum)
    return is_extreme or is_call(value, POWER)


def _is_float_extreme(value: Value) -> bool:
    return is_operation(value, Op.MAX, Op.MIN) and "float" in value.dtype


def expression(value: Value, args: list[Expr]) -> Expr:
    """Return the TIR of an operation or a call."""
    if _is_float_extreme(value):  # CUDA's own would drop a NaN
        return extreme(is_operation(value, Op.MAX), *args)
    if isinstance(value, Operation):
        return compat.operation(value.op, value.dtype, args)
    assert isinstance(value, Call)
    if value.intrinsic == POWER:
        return safe_power(*args)
    if value.intrinsic == SIGMOID and value.dtype == "float32":
        # TVM's own has `0 - x`, which takes an instruction. The values are the same.
        return 1.0 / (1.0 + tirx.exp(args[0] * -1.0))
    if value.intrinsic == _ROUNDED_DIVISION:
        return tirx.call_pure_extern(value.dtype, value.intrinsic, *args)
    return tirx.call_intrin(value.dtype, value.intrinsic, *args)
