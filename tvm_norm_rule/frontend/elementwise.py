"""Element-wise operators that Relax lacks, such as a bit cast, as calls of TIR."""

from collections.abc import Callable

import tvm
from tvm import relax, te, tirx

from .. import compat
from ..compat import Expr

# Tells FuseNorms that such a function is as good as one of Relax's operators.
OPERATOR_ATTRIBUTE = "tvm_norm_rule.operator"


def emit_elementwise(
    builder: relax.BlockBuilder, name: str, x: relax.Expr, element: Callable[[Expr], Expr]
) -> relax.Expr:
    def compute(tensor: te.Tensor) -> te.Tensor:
        return te.compute(tensor.shape, lambda *at: element(tensor(*at)), name)

    attributes = {OPERATOR_ATTRIBUTE: True}
    return builder.emit_te(compute, x, primfunc_name_hint=name, primfunc_attrs=attributes)


def emit_bit_cast(builder: relax.BlockBuilder, x: relax.Expr, dtype: str) -> relax.Expr:
    """Read each element's bits as another type of the same size."""
    source = compat.tensor_dtype(x)
    assert tvm.DataType(source).bits == tvm.DataType(dtype).bits
    if source == dtype:
        return x
    if "int" in source and "int" in dtype:
        return builder.emit(relax.op.astype(x, dtype))
    return emit_elementwise(builder, "bit_cast", x, lambda value: tirx.reinterpret(dtype, value))
