"""Reads TIR's integer expressions as index maps."""

import operator
from collections.abc import Callable
from functools import cache

import tvm_ffi
from tvm import tirx

from .. import compat
from ..compat import Buffer, Expr, Op
from ..ir.graph import Access
from ..ir.index import ONE, Index, Size, flattened, maximum, predicate, total
from ..ir.refusal import Cause, Declined
from .producers import Producer

_ARITHMETIC: dict[Op, Callable[[Index, Index], Index]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOOR_DIV: operator.floordiv,
    Op.FLOOR_MOD: operator.mod,
    Op.MAX: maximum,
    Op.MIN: lambda a, b: -maximum(-a, -b),
    # C's division, which is the same where nothing is negative.
    Op.DIV: operator.floordiv,
    Op.MOD: operator.mod,
}
_COMPARISONS: dict[Op, Callable[[Index], Index]] = {
    Op.GE: predicate,
    Op.GT: lambda difference: predicate(difference - 1),
    Op.LE: lambda difference: predicate(-difference),
    Op.LT: lambda difference: predicate(-difference - 1),
    Op.EQ: lambda difference: predicate(difference) * predicate(-difference),
    Op.NE: lambda difference: predicate(difference - 1) + predicate(-difference - 1),
}
_INDEX_TYPES = ("int32", "int64")
# Products and choices can double an index at each step. Real views stay far below these.
MAX_KEY_LENGTH = 6000
_MAX_PRODUCT_TERMS = 400
# A choice by position is traced for each way in which its predicates can fall.
_MAX_PREDICATES_IN_SUM = 6

Reader = Callable[[Expr], Index | None]


def arithmetic(expr: Expr, read: Reader) -> Index | None:
    """Return `expr` as an index, with `read` for its operands. A condition is 0 or 1.

    It is None if `expr` is no index arithmetic, or is too involved to be worth treating as such.
    """
    found = _arithmetic(expr, read)
    if found is None or len(found.key) > MAX_KEY_LENGTH:
        return None
    if compat.dtype_of(expr) == "bool" and len(found.terms) > 1:
        predicates = {atom for factors in found.terms for atom in factors}
        return found if len(predicates) <= _MAX_PREDICATES_IN_SUM else None
    return found


def chosen(condition: Index, then: Index, otherwise: Index) -> Index | None:
    """Return `then` where the condition is 1 and else `otherwise`, unless that is too long."""
    difference = then - otherwise
    return otherwise + difference * condition if _can_multiply(difference, condition) else None


def _can_multiply(a: Index, b: Index) -> bool:
    is_short = len(a.key) + len(b.key) <= MAX_KEY_LENGTH
    return is_short and len(a.terms) * len(b.terms) <= _MAX_PRODUCT_TERMS


def _arithmetic(expr: Expr, read: Reader) -> Index | None:
    if isinstance(expr, tirx.IntImm):
        return Index.of(int(expr.value))
    op = compat.op_of(expr)
    if op is Op.CAST:
        types = (compat.dtype_of(expr), compat.dtype_of(expr.value))
        return read(expr.value) if set(types) <= set(_INDEX_TYPES) else None
    if op is Op.NOT:
        inner = read(expr.a)
        return None if inner is None else ONE - inner
    if choice := compat.choice(expr):
        condition, then, otherwise = map(read, choice)
        if condition is None or then is None or otherwise is None:
            return None
        return chosen(condition, then, otherwise)

    if op is Op.MAX and (clamped := _clamped(expr, read)) is not None:
        return clamped

    is_logic = op in (Op.AND, Op.OR)
    is_on_integers = op in _ARITHMETIC or op in _COMPARISONS
    if not is_logic and not (is_on_integers and compat.dtype_of(expr.a) in _INDEX_TYPES):
        return None
    a = read(expr.a)
    b = None if a is None else read(expr.b)
    if op is None or a is None or b is None:
        return None
    if op in (Op.DIV, Op.MOD) and not (a.is_non_negative and b.is_non_negative):
        return None
    if (is_logic or op is Op.MUL) and not _can_multiply(a, b):
        return None
    if is_logic:
        return a * b if op is Op.AND else a + b - a * b
    return _ARITHMETIC[op](a, b) if op in _ARITHMETIC else _COMPARISONS[op](a - b)


def _clamped(expr: Expr, read: Reader) -> Index | None:
    """Return `max(low, min(high, x))` with a test for each end, rather than one within another."""
    if compat.op_of(expr.b) is not Op.MIN or compat.dtype_of(expr) not in _INDEX_TYPES:
        return None
    low, high, x = map(read, (expr.a, expr.b.a, expr.b.b))
    if low is None or high is None or x is None or not (high - low).is_non_negative:
        return None
    return maximum(low, x) - maximum(-high, -x) - x


class Sizes:
    """The shapes and other integers that a launch of one function fixes."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._atoms: dict[object, Index] = {}
        self.shape = cache(self._shape)
        self.extents = cache(self._extents)
        self._layout = cache(self._read_layout)
        for buffer in buffers:
            for size in (*buffer.shape, *buffer.strides, buffer.elem_offset):
                for factor in _factors(size):
                    self._atom(factor, is_non_negative=True)
        self._names: dict[Index, Index] = {}
        symbolic = (s for buffer in buffers for s in buffer.shape if not isinstance(s, tirx.IntImm))
        for size in sorted(symbolic, key=lambda size: self.read(size).nominal):
            index = self.read(size)
            if not index.is_non_negative and index.atom is None:
                self._names[index] = Size(key=f"extent{len(self._names)}", expr=size).index

    def named(self, index: Index) -> Index:
        """Return an extent such as `n - 1` as one size, which is known not to be negative."""
        if not index.is_fixed or index.is_non_negative:
            return index
        for extent, name in self._names.items():
            count = index.divided(extent)
            if count is not None and count.is_non_negative:
                return name * count
        return index

    def read(self, expr: Expr) -> Index:
        found = arithmetic(expr, self.read)
        return self._atom(expr, is_non_negative=False) if found is None else self.named(found)

    def access(self, buffer: Buffer, point: tuple[Index, ...]) -> Access:
        start, strides, span = self._layout(buffer)
        if strides:
            offset = total(index * stride for index, stride in zip(point, strides)).without_promises
        else:
            offset = flattened(point, self.shape(buffer))
        return Access(buffer, start + offset, start, span)

    def _shape(self, buffer: Buffer) -> tuple[Index, ...]:
        return tuple(map(self.read, buffer.shape))

    def _extents(self, producer: Producer) -> dict[tirx.Var, Index]:
        return {loop: self.read(extent) for loop, extent in producer.loops.items()}

    def _read_layout(self, buffer: Buffer) -> tuple[Index, list[Index], Index]:
        """Return its first offset, its strides unless it is dense, and its span."""
        shape = self.shape(buffer)
        strides = list(map(self.read, buffer.strides))
        last = [size - 1 for size in shape]
        reach = total(map(operator.mul, last, strides)) if strides else flattened(last, shape)
        return self.read(buffer.elem_offset), strides, reach + 1

    def _atom(self, expr: Expr, is_non_negative: bool) -> Index:
        key = expr if isinstance(expr, tirx.Var) else tvm_ffi.StructuralKey(expr)
        if key not in self._atoms:
            if compat.nodes_in(tirx.Evaluate(expr), compat.Load):  # the launcher would read it
                raise Declined(Cause.UNSUPPORTED, "one of its extents is loaded from device memory")
            name = f"size{len(self._atoms)}"
            self._atoms[key] = Size(key=name, expr=expr, is_non_negative=is_non_negative).index
        return self._atoms[key]


def _factors(size: Expr) -> list[tirx.Var]:
    """Return the variables that it is a product of. In a shape, they are not negative."""
    if isinstance(size, tirx.Mul):
        return _factors(size.a) + _factors(size.b)
    return [size] if isinstance(size, tirx.Var) else []
