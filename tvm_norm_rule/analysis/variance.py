"""Sums a variance about its mean, where the function has `mean(x * x) - mean(x) ** 2`.

That form cancels, and TVM's group and instance norms have it: values near 80000 give NaN.
"""

import math
from dataclasses import replace
from functools import partial

from ..compat import Op
from ..ir.graph import Position, Reduction, Scalar, Value, is_operation
from ..ir.index import ONE, Index
from ..ir.norm import Part
from ..ir.values import Copier, literal
from .indices import Sizes

# How far a rounded `1 / width` may be from the true one, by the precision of bfloat16.
_TOLERANCE = 2**-8


def with_stable_variances(part: Part, sizes: Sizes) -> Part:
    """Return the part with each such variance as `mean((x - mean(x)) ** 2)`."""
    if not any(_one_pass(value, part, sizes) for value in part.values):
        return part
    copier = Copier({}, partial(_about_the_mean, part, sizes))
    return replace(part, outputs=copier.outputs(part.outputs))


def _about_the_mean(part: Part, sizes: Sizes, copier: Copier, value: Value) -> Value | None:
    found = _one_pass(value, part, sizes)
    if found is None:
        return None
    total, mean, squares = found
    make = copier.make
    x = copier.value(total.term)
    deviation = make.operation(Op.SUB, x.dtype, x, make.cast(copier.value(mean), x.dtype))
    square = make.operation(Op.MUL, x.dtype, deviation, deviation)

    def scaled(step: Value) -> Value:
        """Copy the steps from the sum of squares to its mean."""
        if step is squares:
            return make.reduce(squares.reducer, make.cast(square, squares.dtype))
        if not step.reads_memory:
            return copier.value(step)
        return make.operation(step.op, step.dtype, *map(scaled, step.args))  # type: ignore[attr-defined]

    return scaled(value.args[0])


def _one_pass(value: Value, part: Part, sizes: Sizes) -> tuple[Reduction, Value, Reduction] | None:
    """Return the sum, the mean and the sum of squares, if it is a variance made of those."""
    if not is_operation(value, Op.SUB) or value.per_column:
        return None
    mean = _squared(value.args[1])
    total = _averaged(mean, part, sizes) if mean else None
    squares = _averaged(value.args[0], part, sizes)
    if not mean or not total or not squares:
        return None
    x = _squared(squares.term)
    return (total, mean, squares) if x and _unconverted(x) is _unconverted(total.term) else None


def _squared(value: Value) -> Value | None:
    value = _unconverted(value)
    is_square = is_operation(value, Op.MUL) and value.args[0] is value.args[1]
    return value.args[0] if is_square else None


def _unconverted(value: Value) -> Value:
    """Go back through conversions, but not to a wider type, whose value would be another."""
    while is_operation(value, Op.CAST) and _is_exact(value.args[0].dtype, value.dtype):
        value = value.args[0]
    return value


def _is_exact(source: str, result: str) -> bool:
    return result == "float64" or (result == "float32" and source != "float64")


def _averaged(value: Value, part: Part, sizes: Sizes) -> Reduction | None:
    """Return the sum over the row of which `value` is the mean, if it is one."""
    factor = 1.0
    count = ONE
    while not isinstance(value, Reduction):
        if is_operation(value, Op.CAST):
            value = value.args[0]
            continue
        if not is_operation(value, Op.MUL, Op.DIV):
            return None
        is_product = is_operation(value, Op.MUL)
        value, scale = (
            value.args if value.args[0].reads_memory or not is_product else value.args[::-1]
        )
        number = literal(scale)
        size = _size(scale, sizes)
        if number:
            factor *= number if is_product else 1 / number
        elif size is not None and not is_product:
            count *= size
        else:
            return None
    rest = part.width.divided(count)
    if not (value.is_sum and value.reduces_row) or rest is None or rest.constant is None:
        return None
    return value if math.isclose(factor * rest.constant, 1, rel_tol=_TOLERANCE) else None


def _size(value: Value, sizes: Sizes) -> Index | None:
    """Return the product of sizes that `value` is, if it is one."""
    if (number := literal(value)) is not None:
        return Index.of(int(number)) if number.is_integer() else None
    if isinstance(value, Scalar):
        return sizes.read(value.expr)
    if isinstance(value, Position):
        return value.index
    if not is_operation(value, Op.CAST, Op.MUL):
        return None
    size = ONE
    for factor in (_size(arg, sizes) for arg in value.args):
        if factor is None:
            return None
        size *= factor
    return size
