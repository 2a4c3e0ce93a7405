"""Legalizes `take` and a small whole `power` without the warning that TVM prints for each call.

Neither applies here, as lookups are checked and powers get a safe form. They come from C++, so
Python cannot filter them, and a model has hundreds.
"""

from typing import Any

from tvm import relax, te, tirx
from tvm.ir.transform import Pass

from .. import compat
from ..compat import LEGALIZER, Expr
from .power import LONGEST_PRODUCT, safe_power

# TVM warns of a constant exponent from this on.
_LEAST_WARNED_EXPONENT = 3


def legalize_quietly() -> Pass:
    """Return `LegalizeOps`."""
    return relax.transform.LegalizeOps({"relax.take": _take, "relax.power": _power})


def _by_tvm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return call.op.get_attr(LEGALIZER)(builder, call)


def _take(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    has_tensors = all(isinstance(compat.type_of(arg), compat.TensorType) for arg in call.args)
    if call.attrs.mode != "fast" or call.attrs.axis is None or not has_tensors:
        return _by_tvm(builder, call)

    def take(table: te.Tensor, indices: te.Tensor) -> te.Tensor:
        first = int(call.attrs.axis) % len(table.shape)
        last = first + len(indices.shape)
        shape = [*table.shape[:first], *indices.shape, *table.shape[first + 1 :]]
        return _computed(
            "T_take", shape, lambda *at: table(*at[:first], indices(*at[first:last]), *at[last:])
        )

    return builder.call_te(take, *call.args)


def _power(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Write the product at once, as TVM warns again in each pass that rebuilds a call of `pow`."""
    base, exponent = call.args
    dtype = compat.tensor_dtype(call)
    data = compat.constant_data(exponent)
    if data is None or data.shape or dtype not in ("float16", "float32"):
        return _by_tvm(builder, call)
    number = float(data.numpy())
    if number not in range(_LEAST_WARNED_EXPONENT, LONGEST_PRODUCT + 1):
        return _by_tvm(builder, call)

    def power(x: te.Tensor) -> te.Tensor:
        return _computed(
            "T_power", x.shape, lambda *at: safe_power(x(*at), tirx.const(number, dtype))
        )

    return builder.call_te(power, base)


def _computed(name: str, shape: list[Expr], element: Any) -> te.Tensor:
    return te.compute(shape, element, name, varargs_names=[f"ax{at}" for at in range(len(shape))])
