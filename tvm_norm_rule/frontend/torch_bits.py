"""Converters for what quantisers do with a float's bits: bit views, shifts, powers of two, e8m0.

TVM computes nothing rightly in float8_e8m0fnu, so such a tensor is held as its bits, in uint8.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tvm import relax, tirx
from tvm.relax import op

from .. import compat
from ..workarounds.torch_arguments import by_tvm
from .elementwise import emit_bit_cast, emit_elementwise
from .limits import Mistranslated
from .spelling import as_tensor, converted

E8M0 = "float8_e8m0fnu"
_MANTISSA_BITS = 23  # of a float32
_NAN_EXPONENT = 0xFF
# The operators that mean the same for the bits as for the numbers, and the conversions.
_TAKING_E8M0 = {
    *("_to_copy", "view", "reshape", "permute", "squeeze", "unsqueeze", "expand", "repeat"),
    *("slice", "select", "cat", "clone", "alias", "_assert_tensor_metadata", "as_e8m0"),
    *("copy", "slice_scatter", "full"),
}


def is_e8m0(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) == f"torch.{E8M0}"


def check_e8m0(node: Any) -> None:
    """Refuse an operator that would take the bits of such a tensor for its values."""
    has_e8m0 = any(is_e8m0(each.meta.get("val")) for each in (node, *node.all_input_nodes))
    name = node.target.__name__.partition(".")[0]
    is_mixed_copy = name == "copy" and not all(is_e8m0(each.meta["val"]) for each in node.args[:2])
    if has_e8m0 and (name not in _TAKING_E8M0 or is_mixed_copy):
        raise Mistranslated(f"A tensor of {E8M0} can only be converted, viewed and returned.")


def as_e8m0(*_: Any) -> None:
    """Stand for a result that gets its own type again."""


def e8m0_results(program: Any) -> list[Any]:
    results = program.graph.output_node().all_input_nodes
    return [result for result in results if is_e8m0(result.meta.get("val"))]


def restore_e8m0_results(program: Any) -> None:
    output = program.graph.output_node()
    for result in e8m0_results(program):
        with program.graph.inserting_before(output):
            output.replace_input_with(result, program.graph.call_function(as_e8m0, (result,)))


def _int(number: int) -> relax.Expr:
    return relax.const(number, "int32")


def to_e8m0(builder: relax.BlockBuilder, x: relax.Expr) -> relax.Expr:
    """Return the bits of the nearest power of two, as PyTorch rounds. The sign is dropped."""

    def word(number: int) -> relax.Expr:
        return relax.const(number, "uint32")

    # Unsigned, as TVM 0.26 raises for this mask on an int32.
    bits = emit_bit_cast(builder, converted(builder.emit, x, "float32"), "uint32")
    magnitude = builder.emit(op.bitwise_and(bits, word(0x7FFFFFFF)))
    # Half of a step rounds up. Only among the subnormals does that tie go down.
    half = 1 << (_MANTISSA_BITS - 1)
    largest = word(_NAN_EXPONENT << _MANTISSA_BITS)
    exponent = op.right_shift(op.minimum(magnitude, largest) + word(half), word(_MANTISSA_BITS))
    is_lowest = op.less_equal(magnitude, word(half))
    return builder.emit(op.astype(op.where(is_lowest, word(0), exponent), "uint8"))


def from_e8m0(builder: relax.BlockBuilder, x: relax.Expr, dtype: str) -> relax.Expr:
    exponent = builder.emit(op.astype(x, "int32"))
    bits = op.left_shift(exponent, _int(_MANTISSA_BITS))
    # The lowest stands for 2^-127, which is subnormal, and the highest for NaN.
    is_special = op.logical_or(op.equal(exponent, _int(0)), op.equal(exponent, _int(_NAN_EXPONENT)))
    bits = op.bitwise_or(bits, op.where(is_special, _int(1 << (_MANTISSA_BITS - 1)), _int(0)))
    return converted(builder.emit, emit_bit_cast(builder, builder.emit(bits), "float32"), dtype)


def _bit_view(node: Any, importer: Any) -> relax.Expr:
    before, after = node.args[0].meta["val"], node.meta["val"]
    if before.itemsize != after.itemsize or torch.bool in (before.dtype, after.dtype):
        raise Mistranslated("A tensor can be viewed only as another number of the same size.")
    dtype = "uint8" if is_e8m0(after) else importer._convert_data_type(after.dtype)
    return emit_bit_cast(importer.block_builder, importer.env[node.args[0]], dtype)


def _as_e8m0(node: Any, importer: Any) -> relax.Expr:
    return emit_bit_cast(importer.block_builder, importer.env[node.args[0]], E8M0)


def _exact_at_powers_of_two(name: str, node: Any, importer: Any) -> relax.Expr:
    """Call the function itself. Through `exp` or `log`, a whole exponent would not stay whole."""
    x = importer.env[node.args[0]]
    return emit_elementwise(importer.block_builder, name, x, getattr(tirx, name))


def _shift(is_left: bool, node: Any, importer: Any) -> relax.Expr:
    """Shift every bit out for an amount that is negative or too large, as PyTorch does."""
    emit = importer.block_builder.emit
    dtype = importer._convert_data_type(node.meta["val"].dtype)
    x, amount = (as_tensor(emit, importer.env.get(each, each), dtype) for each in node.args)
    shift = op.left_shift if is_left else op.right_shift
    last = 8 * node.meta["val"].itemsize - 1
    if isinstance(node.args[1], int) and 0 <= node.args[1] <= last:
        return emit(shift(x, amount))
    zero, most = relax.const(0, dtype), relax.const(last, dtype)
    is_within = emit(op.logical_and(op.greater_equal(amount, zero), op.less_equal(amount, most)))
    shifted = emit(shift(x, op.where(is_within, amount, most)))
    keeps_sign = not is_left and not compat.tensor_dtype(x).startswith("u")
    return shifted if keeps_sign else emit(op.where(is_within, shifted, zero))


def _full(node: Any, importer: Any) -> relax.Expr:
    """Fill with the bits of the number, if the type is e8m0."""
    if not is_e8m0(node.meta["val"]):
        return by_tvm(node, importer)
    bits = torch.tensor(float(node.args[1])).to(node.meta["val"].dtype).view(torch.uint8).item()
    shape = importer.retrieve_args(node)[0]
    return importer.block_builder.emit(op.full(shape, relax.const(bits, "uint8"), "uint8"))


def _with_mask(operator: Callable[..., relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """Take a mask by its bits. As a number, 0x80000000 would not fit an int32."""
    x = importer.env[node.args[0]]
    dtype = compat.tensor_dtype(x)
    mask = relax.const(np.array(node.args[1]).astype(dtype), dtype)
    return importer.block_builder.emit(operator(x, mask))


_LEFT = (
    "__lshift__.Scalar",
    "__lshift__.Tensor",
    "bitwise_left_shift.Tensor",
    "bitwise_left_shift.Tensor_Scalar",
)
_RIGHT = (
    "__rshift__.Scalar",
    "__rshift__.Tensor",
    "bitwise_right_shift.Tensor",
    "bitwise_right_shift.Tensor_Scalar",
)
CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "view.dtype": _bit_view,
    "full.default": _full,
    "bitwise_and.Scalar": partial(_with_mask, op.bitwise_and),
    "bitwise_or.Scalar": partial(_with_mask, op.bitwise_or),
    "bitwise_xor.Scalar": partial(_with_mask, op.bitwise_xor),
    "exp2.default": partial(_exact_at_powers_of_two, "exp2"),
    "log2.default": partial(_exact_at_powers_of_two, "log2"),
    as_e8m0.__name__: _as_e8m0,
    **dict.fromkeys(_LEFT, partial(_shift, True)),
    **dict.fromkeys(_RIGHT, partial(_shift, False)),
}
