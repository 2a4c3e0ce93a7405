"""Follows an element of an output back to the inputs, and gives the graph of values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tvm import tirx

from .. import compat
from ..compat import Buffer, Expr, Op
from ..ir.graph import Branch, Reducer, Value, ancestry, is_call
from ..ir.index import (
    COLUMN,
    ONE,
    ZERO,
    Atom,
    Index,
    Predicate,
    axis,
    digits,
    in_bounds,
    negated,
    predicate,
)
from ..ir.norm import Check
from ..ir.refusal import Cause, Declined
from ..ir.values import HALF_TYPES, ValueFactory, check_depth, lookup
from .indices import MAX_KEY_LENGTH, arithmetic, chosen
from .producers import Producer
from .program import Box, Loops, Point, Program
from .reductions import (
    in_memory_order,
    is_count,
    is_exact_in_float32,
    is_group,
    place_and_columns,
    read_reduction,
)

# Each concatenation can double the places at which an earlier tensor is needed.
_MAX_READS = 3000

T = TypeVar("T")


def not_row_wise() -> Declined:
    reason = "an element needs a reduction over something else than its row, or a group in it"
    return Declined(Cause.NOT_ROW_WISE, reason)


@dataclass(frozen=True)
class Read:
    """An element that was needed, of an input or of an intermediate."""

    buffer: Buffer
    point: Point
    is_reduced: bool  # it was needed for a reduction's term
    width: Index | None  # of the reduction that gives it, if one does


class _Element(NamedTuple):
    """An element as a producer writes it, or as the caller has passed it."""

    buffer: Buffer
    point: Point
    producer: Producer | None


@dataclass(frozen=True, eq=False)
class _Iteration:
    """A producer at one point of its loops."""

    producer: Producer
    loops: Loops
    values: dict[Expr, Value] = field(default_factory=dict)
    indices: dict[tuple[Expr, bool], Index | None] = field(default_factory=dict)


class Tracer:
    """Evaluates producers symbolically."""

    def __init__(
        self, program: Program, column: Index | None, covered_width: Index | None = None
    ) -> None:
        """Make a tracer whose reductions run along `column`, or without one each along its own.

        `covered_width` is a width that `column` is known to cover.
        """
        self.reads: list[Read] = []
        self._program = program
        self._sizes = program.sizes
        self._column = column
        self._covered_width = covered_width
        self._make = ValueFactory()
        self._elements: dict[_Element, Value] = {}
        self._assumed: set[Index] = set()
        self._lookup_checks: dict[Value, list[Check]] = {}
        self._depth = self._open_reductions = self._work = 0

    def written(self, box: Box) -> tuple[Point, Value]:
        """Return where the box's producer stores, with its lookups, and what it stores there."""
        self._depth = self._open_reductions = self._work = 0
        store = box.producer.store
        iteration = _Iteration(box.producer, box.loops)
        point = list(box.point)
        for at in box.looked_up:
            point[at] = self._index_into(store.buffer, at, store.indices[at], iteration)
        element = _Element(store.buffer, tuple(point), box.producer)
        with self._assuming(box.conditions):
            return element.point, self._element(element, box.loops)

    @contextmanager
    def _assuming(self, conditions: tuple[Index, ...]) -> Iterator[None]:
        """Take only one side of each choice on these. What is traced so is not kept for others."""
        elements = self._elements
        self._assumed = {each for each in conditions if each.predicate}
        if self._assumed:
            self._elements = dict(elements)
        try:
            yield
        finally:
            self._assumed = set()
            self._elements = elements

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget what was read if the trace is declined, so that it suggests no later place."""
        reads = len(self.reads)
        elements = dict(self._elements)
        try:
            yield
        except Declined:
            del self.reads[reads:]
            self._elements = elements
            raise

    def checks(self, box: Box, stored: Value) -> tuple[Check, ...]:
        """Return the producer's own assertions, and that each looked-up index is within bounds."""
        producer = box.producer
        store = producer.store
        wanted = [(each.condition, compat.message_of(each)) for each in producer.assertions]
        for at in box.looked_up:
            within = compat.is_within(store.indices[at], store.buffer.shape[at])
            wanted.append((within, f"an index into axis {at} of {producer.name} is out of bounds"))

        iteration = _Iteration(producer, box.loops)
        checks: dict[Value, Check] = {}
        for expr, message in wanted:
            condition = self._value(expr, iteration)
            if condition.per_column or condition.phase:
                reason = f"the check of {producer.name} differs by column, or needs one of its sums"
                raise Declined(Cause.UNSUPPORTED, reason)
            checks.setdefault(condition, Check(condition, message))
        # A load on one side of a choice may have any index on the other.
        for value in ancestry([stored], stop=_is_choice):
            for check in self._lookup_checks.get(value, ()):
                checks.setdefault(check.condition, check)
        return tuple(checks.values())

    def _note_lookups(self, load: Expr, value: Value, reader: _Iteration) -> None:
        """Note that `value` is right only if the indices that it looks up are within bounds."""
        buffer = compat.loaded_buffer(load)
        for at, index in enumerate(load.indices):
            if reader.producer.looks_up(index):
                condition = self._value(compat.is_within(index, buffer.shape[at]), reader)
                check = Check(condition, f"an index into axis {at} is out of bounds")
                self._lookup_checks.setdefault(value, []).append(check)

    def _element(self, element: _Element, loops: Loops | None = None) -> Value:
        if element in self._elements:
            return self._elements[element]
        buffer, point, producer = element
        loops = loops or (self._program.loops_at(producer, point) if producer else {})
        is_reduction = producer is not None and producer.init is not None
        is_unrolled = producer is not None and is_reduction and self._unrolls(producer, loops)
        width = (
            self._program.width(producer) if producer and is_reduction and not is_unrolled else None
        )
        self.reads.append(Read(buffer, point, self._open_reductions > 0, width))
        self._count_work()

        value: Value
        if producer is None:
            value = self._make.load(self._sizes.access(buffer, point))
        else:
            iteration = _Iteration(producer, loops)
            if is_unrolled:
                value = self._unrolled(iteration)
            elif width is None:
                value = self._value(producer.store.value, iteration)
            else:
                value = self._reduction(iteration, width)
        self._elements[element] = value
        return value

    def _count_work(self) -> None:
        self._work += 1
        if self._work > _MAX_READS:
            raise Declined(
                Cause.TOO_LARGE, f"an element is made from more than {_MAX_READS} others"
            )

    def _unrolls(self, producer: Producer, loops: Loops) -> bool:
        """Return whether one thread is to do all of a reduction, as a few plain operations."""
        if not self._program.is_short(producer):
            return False
        if "float" not in str(producer.store.buffer.dtype):
            return True
        place, along = place_and_columns(loops)
        return not (along and is_group(along, self._program.width(producer), place))

    def _unrolled(self, iteration: _Iteration) -> Value:
        producer = iteration.producer
        op, _, term = read_reduction(producer)
        extents = [self._sizes.extents(producer)[loop] for loop in producer.reduced]
        dtype = str(producer.store.buffer.dtype)
        # As any 16-bit sum, it is rounded once.
        wide = "float32" if dtype in HALF_TYPES else dtype
        total: Value = self._make.cast(self._make.scalar(producer.init), wide)
        for at in range(self._program.width(producer).constant or 0):
            loops = iteration.loops | dict(zip(producer.reduced, digits(Index.of(at), extents)))
            value = self._make.cast(self._value(term, _Iteration(producer, loops)), wide)
            is_first_term = op is Op.ADD and at == 0
            total = value if is_first_term else self._make.operation(op, wide, total, value)
        return self._make.cast(total, dtype)

    def _reduction(self, iteration: _Iteration, width: Index) -> Value:
        """Return the result of a reduction, whose terms are the columns or a group of them."""
        if width == 0:
            raise Declined(Cause.UNSUPPORTED, "its rows are empty")
        producer = iteration.producer
        op, identity, term = read_reduction(producer)
        # If which result is needed depends on the column, each covers just a group of columns.
        place, along = place_and_columns(iteration.loops)
        if along:
            if not is_group(along, width, place):
                raise not_row_wise()
            position = next(iter(along)).index % width
            is_term = ONE
        else:
            position, is_term = self._column_of_term(width)

        reduced = in_memory_order(producer, term)
        extents = [self._sizes.extents(producer)[loop] for loop in reduced]
        loops = iteration.loops | dict(zip(reduced, digits(position, extents)))
        self._open_reductions += 1
        value = self._value(term, _Iteration(producer, loops))
        self._open_reductions -= 1
        value = self._make.branch(is_term, value, self._make.constant(identity, value.dtype))
        reducer = Reducer(op, identity, width.constant if along else None)
        if op is Op.ADD and is_count(value):  # as of a mask; the kernel sums only floats
            counted = self._make.cast(value, "float32" if is_exact_in_float32(width) else "float64")
            return self._make.cast(self._make.reduce(reducer, counted, along), value.dtype)
        return self._make.reduce(reducer, value, along)

    def _column_of_term(self, width: Index) -> tuple[Index, Index]:
        """Return which term a column has, and whether it has one. A row may be wider than a sum."""
        column = axis(COLUMN, width) if self._column is None else self._column
        extent = column.axis.extent if column.axis else ONE
        if width != self._covered_width and not (extent - width).is_non_negative:
            raise not_row_wise()
        return in_bounds(column, width), predicate(width - 1 - column)

    def _value(self, expr: Expr, iteration: _Iteration) -> Value:
        # An expression that is used twice, through a let or as one object, is traced once.
        expr = iteration.producer.resolve(expr)
        if expr not in iteration.values:
            iteration.values[expr] = self._nested(self._operation, expr, iteration)
        return iteration.values[expr]

    def _nested(self, trace: Callable[..., T], *args: Any) -> T:
        self._depth += 1
        check_depth(self._depth)
        result = trace(*args)
        self._depth -= 1
        return result

    def _operation(self, expr: Expr, iteration: _Iteration) -> Value:
        if isinstance(expr, compat.Load):
            value = self._element(self._place(expr, iteration))
            self._note_lookups(expr, value, iteration)
            return value
        if isinstance(expr, tirx.Var) and expr in iteration.loops:
            position = iteration.loops[expr].without_promises
            return self._make.position(position, compat.dtype_of(expr))
        if isinstance(expr, (tirx.Var, tirx.IntImm, tirx.FloatImm)):
            return self._make.scalar(expr)

        choice = compat.choice(expr)
        condition = None if choice is None else self._index(choice[0], iteration)
        if choice and condition is not None:
            source = self._source(expr, iteration)
            if source:
                return self._element(source)
            return self._branch(condition, choice[1], choice[2], iteration)

        if op := compat.op_of(expr):
            args = [self._value(operand, iteration) for operand in compat.operands_of(expr)]
            return self._make.operation(op, compat.dtype_of(expr), *args)
        if isinstance(expr, compat.Call) and compat.is_arithmetic(expr):
            args = [self._value(arg, iteration) for arg in expr.args]
            return self._make.call(compat.intrinsic_of(expr), compat.dtype_of(expr), *args)
        name = iteration.producer.name
        kind = type(expr).__name__
        raise Declined(
            Cause.UNSUPPORTED, f"{name} uses a {kind} that is not plain scalar arithmetic"
        )

    def _branch(
        self, condition: Index, then: Expr, otherwise: Expr, iteration: _Iteration
    ) -> Value:
        """Return a choice by position as branches on single predicates.

        A side that cannot be chosen is not traced.
        """

        def split(rest: Index, undecided: list[Atom]) -> Value:
            if rest.constant is not None:
                return self._value(then if rest.constant else otherwise, iteration)
            first, *others = undecided
            if first.index in self._assumed:
                return split(_decided(rest, first, 1), others)
            if isinstance(first, Predicate) and self._assumed and negated(first) in self._assumed:
                return split(_decided(rest, first, 0), others)
            if_true = split(_decided(rest, first, 1), others)
            if_false = split(_decided(rest, first, 0), others)
            return self._make.branch(first.index, if_true, if_false)

        predicates = dict.fromkeys(atom for factors in condition.terms for atom in factors)
        return split(condition, list(predicates))

    def _source(self, expr: Expr, iteration: _Iteration) -> _Element | None:
        """Return the element that `expr` copies, if it is of one tensor whatever is chosen.

        A roll, or a concatenation of slices of one tensor, is then a single access.
        """
        expr = iteration.producer.resolve(expr)
        if isinstance(expr, compat.Load):
            element = self._place(expr, iteration)
            _, point, producer = element
            if producer is None or producer.init is not None:
                return element
            earlier = _Iteration(producer, self._program.loops_at(producer, point))
            found = self._nested(self._source, producer.store.value, earlier)
            return found if found and _lookups(found.point) <= _lookups(point) else element
        choice = compat.choice(expr)
        holds = None if choice is None else self._index(choice[0], iteration)
        if choice is None or holds is None:
            return None
        if holds.constant is not None:
            return self._source(choice[1 if holds.constant else 2], iteration)
        self._count_work()
        then = self._source(choice[1], iteration)
        otherwise = then and self._source(choice[2], iteration)
        if not then or not otherwise or not then.buffer.same_as(otherwise.buffer):
            return None
        if then.producer is not otherwise.producer:  # one is from before an update in place
            return None
        if _lookups(then.point) != _lookups(otherwise.point):  # each is valid only on its own side
            return None
        folded = []
        for a, b, size in zip(then.point, otherwise.point, self._sizes.shape(then.buffer)):
            if a == b:
                folded.append(a)
                continue
            index = chosen(holds, a.without_promises, b.without_promises)
            if index is None:
                return None
            folded.append(in_bounds(index, size))
        return then._replace(point=tuple(folded))

    def _place(self, load: Expr, reader: _Iteration) -> _Element:
        buffer = compat.loaded_buffer(load)
        point = tuple(
            self._index_into(buffer, at, index, reader) for at, index in enumerate(load.indices)
        )
        writer = self._program.writer(buffer, reader.producer)
        if writer:
            is_earlier = writer.position < reader.producer.position
            if not (is_earlier and self._are_in_step(writer, reader, point)):
                raise Declined(Cause.UNPROVEN, f"{writer.name} is read before it is complete")
        for later in self._program.overwriters(buffer, reader.producer):
            if not self._are_in_step(later, reader, point):
                reason = f"{later.name} is read while other elements of it are updated in place"
                raise Declined(Cause.UNPROVEN, reason)
        return _Element(buffer, point, writer)

    def _index_into(self, buffer: Buffer, at: int, expr: Expr, iteration: _Iteration) -> Index:
        """Return `expr` as the index into that dimension of the buffer."""
        index = self._index(expr, iteration, may_look_up=True)
        assert index is not None
        index = in_bounds(index, self._sizes.shape(buffer)[at])
        if len(index.key) > MAX_KEY_LENGTH:
            reason = "an index goes through too many views that do not cancel"
            raise Declined(Cause.TOO_LARGE, reason)
        return index

    def _index(self, expr: Expr, iteration: _Iteration, may_look_up: bool = False) -> Index | None:
        """Return `expr` as an index, or None if it needs memory and may not look that up."""
        expr = iteration.producer.resolve(expr)
        key = (expr, may_look_up)
        if key not in iteration.indices:
            iteration.indices[key] = self._nested(self._read_index, expr, iteration, may_look_up)
        return iteration.indices[key]

    def _read_index(self, expr: Expr, iteration: _Iteration, may_look_up: bool) -> Index | None:
        if isinstance(expr, tirx.Var):
            is_size = expr not in iteration.loops and "int" in compat.dtype_of(expr)
            return self._sizes.read(expr) if is_size else iteration.loops.get(expr)
        found = arithmetic(expr, lambda operand: self._index(operand, iteration))
        if found is not None:
            return self._sizes.named(found)
        if not may_look_up:
            return None
        # A lookup is kept as small as it can be, so that the strides around it stay in sight.
        if compat.op_of(expr) in (Op.ADD, Op.SUB, Op.MUL):
            found = arithmetic(expr, lambda operand: self._index(operand, iteration, True))
            if found is not None:
                return found
        value = self._value(expr, iteration)
        if value.per_column or value.phase:
            reason = "it looks up an index for each column, or by a result of its own"
            raise Declined(Cause.UNSUPPORTED, reason)
        return lookup(value)

    def _are_in_step(self, writer: Producer, reader: _Iteration, point: Point) -> bool:
        """Return whether the loops that both share stand alike for the write and for the read.

        The order of their blocks then decides whether `reader` sees the element old or new.
        """
        shared = [loop for loop in writer.loops if loop in reader.loops]
        written = self._program.loops_at(writer, point) if shared else {}
        return all(
            loop in written
            and written[loop].without_promises == reader.loops[loop].without_promises
            for loop in shared
        )


def _is_choice(value: Value) -> bool:
    return isinstance(value, Branch) or is_call(value, compat.LAZY_SELECT)


def _lookups(point: Point) -> set[Value]:
    return {value for index in point for value in index.lookups}


def _decided(condition: Index, known: Atom, truth: int) -> Index:
    """Return the condition with 0 or 1 in place of one of its predicates."""
    with_it = condition.where(lambda factors: known in factors)
    return condition - with_it + (with_it.divided(known.index) or ZERO) * truth
