"""A function's producers, and which iteration of which producer writes an element."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

from tvm import tirx

from .. import compat
from ..compat import Buffer, Expr, Op
from ..ir.index import (
    ZERO,
    Axis,
    Division,
    Index,
    Predicate,
    Quotient,
    axis,
    digits,
    flattened,
    in_bounds,
    negated,
    predicate,
    product,
)
from ..ir.inverse import invert, is_one_to_one, refine
from ..ir.norm import MOST_SHORT_TERMS
from ..ir.refusal import Cause, Declined
from .indices import Sizes, arithmetic
from .producers import Producer, read_producers

Point = tuple[Index, ...]
Loops = dict[tirx.Var, Index]


@dataclass(frozen=True, eq=False)
class Box:
    """Iterations of a producer, one for each point of `axes`, and the element that each writes."""

    producer: Producer
    axes: tuple[Axis, ...]
    loops: Loops
    point: Point  # with 0 for whatever is looked up
    looked_up: tuple[int, ...]  # the dimensions whose index comes from memory
    conditions: tuple[Index, ...] = ()  # it has only the points at which all of these hold

    @property
    def size(self) -> Index:
        return product(a.extent for a in self.axes)

    def substituted(self, values: dict[Axis, Index], axes: Sequence[Axis]) -> "Box":
        """Return the box over other axes, given each of its own in terms of those."""
        loops = {loop: index.substituted(values) for loop, index in self.loops.items()}
        point = tuple(index.substituted(values) for index in self.point)
        conditions = tuple(index.substituted(values) for index in self.conditions)
        return replace(self, axes=tuple(axes), loops=loops, point=point, conditions=conditions)

    def sides_of(self, test: Predicate) -> list["Box"]:
        """Return the points at which `test` holds and the others, however they lie in the box."""
        sides = ((*self.conditions, side) for side in (test.index, negated(test)))
        return [replace(self, conditions=each)._without_pinned_axes() for each in sides]

    def _without_pinned_axes(self) -> "Box":
        """Drop the axes that its last condition holds at 0, as where there is just one token."""
        divisions = [atom.index for atom in self.conditions[-1].atoms if isinstance(atom, Division)]
        finer = refine(self.axes, divisions)
        box = self.substituted(finer.old, finer.axes)
        test = box.conditions[-1].predicate
        terms = test.tested.terms.items() if test else ()
        pinned = {factors[0] for factors, n in terms if len(factors) == 1 and n < 0}
        if not terms or len(pinned) < len(terms) or not pinned <= set(box.axes):
            return self
        values = {each: ZERO for each in box.axes if each in pinned}
        return box.substituted(values, [each for each in box.axes if each not in pinned])

    def keeps_below(self, index: Index, limit: Index) -> bool:
        """Return whether the index lies in [0, limit) at each of its points."""
        is_assumed = index.is_non_negative and predicate(limit - 1 - index) in self.conditions
        return index.lies_below(limit) or is_assumed

    def simplified(self, index: Index) -> Index:
        """Return the index without the divisions that its conditions make needless."""
        if not self.conditions:
            return index
        needless = {
            atom: ZERO if isinstance(atom, Quotient) else atom.dividend
            for atom in index.atoms
            if isinstance(atom, Division) and self.keeps_below(atom.dividend, atom.divisor)
        }
        return index.substituted(needless)

    def flattening(self) -> tuple[dict[Axis, Index], tuple[Axis, ...]]:
        """Return the arguments of `substituted` for a single axis, which can be split anew."""
        flat = axis("flat", self.size)
        return dict(zip(self.axes, digits(flat, [a.extent for a in self.axes]))), tuple(flat.axes)

    def cut(self, test: Predicate) -> list["Box"]:
        """Return the boxes on either side of `test`, or none unless its border crosses one axis."""
        for values, axes in (({}, self.axes), self.flattening()):
            moved = test.index.substituted(values)
            divisions = [atom.index for atom in moved.atoms if not isinstance(atom, Predicate)]
            finer = refine(axes, divisions)
            simple_test = moved.substituted(finer.old).predicate
            box = self.substituted(values, axes).substituted(finer.old, finer.axes)
            halves = box._halves(simple_test) if simple_test else []
            if halves:
                return halves
        return []

    def _halves(self, test: Predicate) -> list["Box"]:
        offset = test.tested.fixed_part
        varying = test.tested - offset
        whole = varying.axis or (-varying).axis
        if whole is None or whole not in self.axes:
            return []
        border = -offset if varying.axis else offset + 1
        at = self.axes.index(whole)
        halves = []
        for first, extent in ((ZERO, border), (border, whole.extent - border)):
            if not extent.is_non_negative:
                return []
            half = axis(whole.name, extent)
            axes = (*self.axes[:at], *half.axes, *self.axes[at + 1 :])
            halves.append(self.substituted({whole: first + half}, axes))
        return halves


class Program:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self._producers = read_producers(func)
        self.params = [buffer for buffer in compat.buffer_params(func) if buffer is not None]
        self.sizes = Sizes([*self.params, *self._producers])
        self._box = cache(self._read_box)
        self.is_short = cache(self._is_short)

    def outputs(self) -> list[Box]:
        """Return all that is written to a parameter. Decline if an element is written twice."""
        boxes = [
            self._box(producer) for p in self.params for producer in self._producers.get(p, ())
        ]
        for box in boxes:
            buffer = box.producer.store.buffer
            offset = self.sizes.access(buffer, box.point).offset
            # Strides that come at run time are the caller's to get right.
            is_static = all(isinstance(stride, tirx.IntImm) for stride in buffer.strides)
            if buffer.strides and is_static and not is_one_to_one(offset, box.axes):
                raise Declined(
                    Cause.UNPROVEN, f"the strides of {box.producer.name} let its elements overlap"
                )
        for a, b in combinations(boxes, 2):
            same = a.producer.store.buffer.same_as(b.producer.store.buffer)
            if same and not _lie_apart(a, b):
                raise Declined(
                    Cause.UNPROVEN, f"{a.producer.name} is written in places that may overlap"
                )
        # Only what is stored is traced, so the assertions of an intermediate would be lost.
        stored = {box.producer for box in boxes}
        for producer in (each for group in self._producers.values() for each in group):
            if producer.assertions and producer not in stored:
                reason = f"the block of {producer.name} has an assertion, and writes no parameter"
                raise Declined(Cause.UNSUPPORTED, reason)
        return boxes

    def width(self, reduction: Producer) -> Index:
        """Return its number of terms."""
        return product(self.sizes.extents(reduction)[loop] for loop in reduction.reduced)

    def _is_short(self, reduction: Producer) -> bool:
        """Return whether it has few terms, and is no statistic of a norm's own rows.

        That holds in front of a wider reduction, and for integers that are packed behind one.
        """
        width = self.width(reduction).constant
        if not width or width > MOST_SHORT_TERMS:
            return False
        producers = [each for group in self._producers.values() for each in group]
        if "int" in str(reduction.store.buffer.dtype):
            return any(p.init is not None and p.position < reduction.position for p in producers)
        behind = {reduction.store.buffer}
        for producer in sorted(producers, key=lambda each: each.position):
            loads = (
                n for n in producer.nodes_in(producer.store.value) if isinstance(n, compat.Load)
            )
            if not behind.isdisjoint(map(compat.loaded_buffer, loads)):
                behind.add(producer.store.buffer)
                if producer.init is not None and self.width(producer).nominal > MOST_SHORT_TERMS:
                    return True
        return False

    def overwriters(self, buffer: Buffer, reader: Producer) -> list[Producer]:
        """Return the producers that update a parameter in place, once `reader` has loaded it."""
        producers = self._producers.get(buffer, [])

        def is_later(writer: Producer) -> bool:
            is_own_update = writer is reader and writer.init is None
            return is_own_update or writer.position > reader.position

        is_input = buffer in set(self.params) and all(map(is_later, producers))
        return producers if is_input else []

    def writer(self, buffer: Buffer, reader: Producer) -> Producer | None:
        """Return the one producer of what `reader` loads from a buffer, or None for an input."""
        if self.overwriters(buffer, reader):
            return None
        producers = self._producers.get(buffer, [])
        if len(producers) > 1:
            raise Declined(
                Cause.UNPROVEN,
                f"{producers[0].name} is written in more than one place, and then read",
            )
        if not producers and buffer not in set(self.params):
            raise Declined(Cause.UNPROVEN, f"`{buffer.name}` is read but never written")
        return producers[0] if producers else None

    def loops_at(self, producer: Producer, point: Point) -> Loops:
        """Return where a producer's loops stand when it writes the element at `point`."""
        box = self._box(producer)
        if box.looked_up:
            reason = f"{producer.name} is written at looked-up places, and is also read"
            raise Declined(Cause.UNPROVEN, reason)
        shape = self.sizes.shape(producer.store.buffer)
        extents = [index.axis.extent if index.axis else None for index in box.point]
        if all(extent == size or size == 1 for extent, size in zip(extents, shape)):
            found = {written.axis: index for written, index in zip(box.point, point)}
        else:
            flat = flattened(box.point, shape)
            inverse = invert(flat, box.axes, in_bounds(flattened(point, shape), product(shape)))
            if inverse is None or box.size != product(shape) or not flat.lies_below(box.size):
                raise Declined(Cause.UNPROVEN, f"only a part of {producer.name} is written")
            found = {a: in_bounds(index, a.extent) for a, index in inverse.point.items()}
        return {loop: found[own.axis] if own.axis else ZERO for loop, own in box.loops.items()}

    def _read_box(self, producer: Producer) -> Box:
        reduced = set(producer.reduced)
        extents = self.sizes.extents(producer)
        loops = {
            loop: axis(f"loop{at}", extent)
            for at, (loop, extent) in enumerate(extents.items())
            if loop not in reduced
        }

        # As in PyTorch, the caller promises that looked-up places differ along these loops.
        promised: set[tirx.Var] = set()

        def read(expr: Expr) -> Index | None:
            expr = producer.resolve(expr)
            if isinstance(expr, tirx.Var):
                return loops.get(expr) if expr in extents else self.sizes.read(expr)
            is_linear = compat.op_of(expr) in (Op.ADD, Op.SUB, Op.MUL)
            if is_linear or not producer.looks_up(expr):
                return arithmetic(expr, read)
            promised.update(node for node in producer.nodes_in(expr) if node in loops)
            return ZERO

        written = producer.store.indices
        indices = [read(index) for index in written]
        point = tuple(index for index in indices if index is not None)
        axes = tuple(index.axis for index in loops.values() if index.axis)
        fixed = {each: ZERO for loop in promised for each in loops[loop].axes}
        proven = [each for each in axes if each not in fixed]
        shape = self.sizes.shape(producer.store.buffer)
        if len(point) < len(indices) or not _is_written_once(
            [index.substituted(fixed) for index in point], shape, proven
        ):
            raise Declined(
                Cause.UNPROVEN,
                f"nothing shows that each element of {producer.name} is written only once",
            )
        looked_up = tuple(at for at, index in enumerate(written) if producer.looks_up(index))
        return Box(producer, axes, loops, point, looked_up)


def _is_written_once(point: list[Index], shape: Point, axes: list[Axis]) -> bool:
    moving = [index for index in point if index != 0]
    is_plain = len(moving) == len(axes) and {index.axis for index in moving} == set(axes)
    return is_plain or is_one_to_one(flattened(point, shape), axes)


def _lie_apart(a: Box, b: Box) -> bool:
    """Return whether two boxes of one tensor have no index in common in some dimension."""
    unknown = {*a.looked_up, *b.looked_up}
    return any(
        _is_always_less(first, second) or _is_always_less(second, first)
        for at, (first, second) in enumerate(zip(a.point, b.point))
        if at not in unknown
    )


def _is_always_less(a: Index, b: Index) -> bool:
    most = a.bounds[1]
    least = b.bounds[0]
    return most is not None and least is not None and (least - most - 1).is_non_negative
