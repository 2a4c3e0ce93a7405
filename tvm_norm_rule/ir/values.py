"""Makes and copies the graph's values, and tells squares and constants."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

from tvm import tirx

from .. import compat
from ..compat import LAZY_SELECT, POWER, RSQRT, SQRT, Expr, Op
from .graph import (
    Access,
    Branch,
    Call,
    Load,
    Operation,
    Position,
    Reducer,
    Reduction,
    Scalar,
    Value,
    is_call,
    is_operation,
)
from .index import Axis, Index, Lookup, Substitution
from .norm import Output
from .refusal import Cause, Declined

# Everything that walks the graph recurses, so this keeps well inside Python's stack.
MAX_DEPTH = 120
HALF_TYPES = ("float16", "bfloat16")
ROOTS = (SQRT, RSQRT)

Node = TypeVar("Node", bound=Value)


class ValueFactory:
    """Gives one object for equal computations, so a repeated sub-expression is computed once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}

    def load(self, access: Access) -> Load:
        offset = access.offset
        return self._make(
            Load, str(access.buffer.dtype), offset.lookups, offset.axes, access=access
        )

    def scalar(self, expr: Expr) -> Scalar:
        return self._make(Scalar, compat.dtype_of(expr), (), expr=expr)

    def constant(self, number: float, dtype: str) -> Scalar:
        return self.scalar(tirx.const(number, dtype))

    def position(self, index: Index, dtype: str) -> Value:
        if index.constant is not None:
            return self.constant(index.constant, dtype)
        return self._make(Position, dtype, index.lookups, index.axes, index=index)

    def branch(self, condition: Index, then: Value, otherwise: Value) -> Value:
        """Return `then` where the condition is 1, and `otherwise` where it is 0."""
        if condition == 0:
            return otherwise
        if condition.predicate is None or then is otherwise:
            return then
        args = (then, otherwise, *condition.lookups)
        return self._make(Branch, then.dtype, args, condition.axes, condition=condition.predicate)

    def reduce(self, reducer: Reducer, term: Value, along: Iterable[Axis] = ()) -> Reduction:
        """Reduce `term`. For a reducer of groups, `along` is the column that the result keeps."""
        return self._make(Reduction, term.dtype, (term,), frozenset(along), reducer=reducer)

    def operation(self, op: Op, dtype: str, *args: Value) -> Value:
        if op is Op.CAST and args[0].dtype == dtype:
            return args[0]
        return self._make(Operation, dtype, args, op=op)

    def cast(self, value: Value, dtype: str) -> Value:
        return self.operation(Op.CAST, dtype, value)

    def call(self, intrinsic: str, dtype: str, *args: Value) -> Value:
        """Call an intrinsic. A norm is known by its squares and roots, so each has one spelling."""
        exponent = literal(args[1]) if intrinsic == POWER else None
        if exponent == 1:
            return args[0]
        if exponent == 2:
            return self.operation(Op.MUL, dtype, args[0], args[0])
        if exponent == 0.5:
            return self.call(SQRT, dtype, args[0])
        if exponent == -0.5:
            return self.call(RSQRT, dtype, args[0])
        return self._make(Call, dtype, args, intrinsic=intrinsic)

    def _make(
        self,
        kind: type[Node],
        dtype: str,
        args: tuple[Value, ...],
        own_axes: frozenset[Axis] = frozenset(),
        **fields: Any,
    ) -> Node:
        key = (kind.__name__, dtype, args, *map(_key_of, fields.values()))
        if key in self._values:
            return cast(Node, self._values[key])

        axes = own_axes.union(*(arg.axes for arg in args))
        phase = max((arg.phase for arg in args), default=0)
        if kind is Reduction and fields["reducer"].group is None:
            axes = frozenset(axis for axis in axes if not axis.is_column)
            phase += 1
        depth = max((arg.depth for arg in args), default=0) + 1
        check_depth(depth)
        value = kind(
            dtype=dtype,
            args=args,
            axes=axes,
            phase=phase,
            depth=depth,
            reads_memory=kind is Load or any(arg.reads_memory for arg in args),
            serial=len(self._values),
            **fields,
        )
        self._values[key] = value
        return value


def _key_of(field: Any) -> Hashable:
    """Return a constant's text, as TIR compares constants by identity. It tells 0.0 from -0.0."""
    return repr(field.value) if isinstance(field, (tirx.IntImm, tirx.FloatImm)) else field


class Copier:
    """Copies graphs into a new one, with `substitution` put into every index.

    `rewrite(copier, value)` may return another value in place of the copy. Copiers that share a
    `factory` give one object for equal copies.
    """

    def __init__(
        self,
        substitution: Substitution,
        rewrite: Callable[["Copier", Value], Value | None] = lambda *_: None,
        factory: ValueFactory | None = None,
    ) -> None:
        self.make = factory or ValueFactory()
        self._substitution = dict(substitution)
        self._rewrite = rewrite
        self._copies: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        if value not in self._copies:
            self._copies[value] = self._rewrite(self, value) or self._copy(value)
        return self._copies[value]

    def index(self, index: Index) -> Index:
        lookups = {
            atom: lookup(self.value(atom.value)) for atom in index.atoms if isinstance(atom, Lookup)
        }
        return index.substituted(self._substitution | lookups)

    def access(self, access: Access) -> Access:
        return Access(access.buffer, *map(self.index, (access.offset, access.start, access.span)))

    def outputs(self, outputs: Iterable[Output], *conditions: Index) -> tuple[Output, ...]:
        """Return copies that are stored only where `conditions` hold, without any that never is."""
        copies = []
        for output in outputs:
            tests = [*(self.index(test.index) for test in output.guard), *conditions]
            if 0 in tests:
                continue
            access = self.access(output.access)
            value = self.value(output.value)
            guard = tuple(test.predicate for test in tests if test.predicate)
            checks = tuple(replace(c, condition=self.value(c.condition)) for c in output.checks)
            copies.append(replace(output, access=access, value=value, guard=guard, checks=checks))
        return tuple(copies)

    def _copy(self, value: Value) -> Value:
        if isinstance(value, Load):
            return self.make.load(self.access(value.access))
        if isinstance(value, Scalar):
            return self.make.scalar(value.expr)
        if isinstance(value, Position):
            return self.make.position(self.index(value.index), value.dtype)
        args = [self.value(arg) for arg in value.args]
        if isinstance(value, Branch):
            return self.make.branch(self.index(value.condition.index), args[0], args[1])
        if isinstance(value, Reduction):
            axes = (new for old in value.axes for new in self.index(old.index).axes)
            return self.make.reduce(value.reducer, args[0], [a for a in axes if a.is_column])
        if isinstance(value, Call):
            return self.make.call(value.intrinsic, value.dtype, *args)
        assert isinstance(value, Operation)
        return self.make.operation(value.op, value.dtype, *args)


def lookup(value: Value) -> Index:
    """Return an integer value as an index."""
    return Lookup(key=f"value{value.serial}", value=value, is_non_negative=False).index


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Declined(Cause.TOO_LARGE, f"it chains more than {MAX_DEPTH} operations")


def literal(value: Value) -> float | None:
    """Return the number that `value` is, through any conversions to a float type."""
    while is_operation(value, Op.CAST) and "float" in value.dtype:
        value = value.args[0]
    return float(value.expr.value) if isinstance(value, Scalar) and value.is_constant else None


def literal_of(expr: Expr) -> float | None:
    """Return the number that a TIR expression is, through any conversions to a float type."""
    while isinstance(expr, tirx.Cast) and "float" in compat.dtype_of(expr):
        expr = expr.value
    return float(expr.value) if isinstance(expr, (tirx.IntImm, tirx.FloatImm)) else None


def is_square(value: Value) -> bool:
    """Return whether it is `a * a`, perhaps converted or masked, or with constant factors."""
    value = _without_constant_factors(value)
    if is_operation(value, Op.MUL):
        left, right = map(_without_constant_factors, value.args)
        return left is right or is_square(left) != is_square(right)  # the other one is a mask
    if is_operation(value, Op.SELECT) or is_call(value, LAZY_SELECT):
        sides = [side for side in value.args[1:] if side.reads_memory]
        return bool(sides) and all(map(is_square, sides))
    if isinstance(value, Branch):
        sides = [side for side in value.sides if side.reads_memory]
        return bool(sides) and all(map(is_square, sides))
    return is_operation(value, Op.CAST) and value.reads_memory and is_square(value.args[0])


def _without_constant_factors(value: Value) -> Value:
    """Return `a` for `a * c`, `c * a` or `a / c`, where only `a` comes from memory."""
    while is_operation(value, Op.MUL, Op.DIV):
        left, right = value.args
        if left.reads_memory and not right.reads_memory:
            value = left
        elif right.reads_memory and not left.reads_memory and is_operation(value, Op.MUL):
            value = right
        else:
            break
    return value
