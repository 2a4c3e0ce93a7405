"""Names the elements of a tensor that a write goes to, through views and lookups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import relax, tirx

from .. import compat
from ..compat import Buffer, Expr

Point = list[Expr]
# Turns a point of a view into a point of what it views. It appends each bound that must hold.
Locate = Callable[[Point, list[Expr]], Point]


@dataclass(frozen=True)
class Operand:
    """A Relax tensor, with the buffer that stands for it in a kernel."""

    tensor: relax.Expr
    buffer: Buffer

    @staticmethod
    def of(tensor: relax.Expr, name: str) -> "Operand":
        shape = compat.type_of(tensor).shape
        if not isinstance(shape, relax.ShapeExpr):
            raise ValueError(f"The shape of its {name} is not known.")
        return Operand(
            tensor, tirx.decl_buffer(shape.values, compat.tensor_dtype(tensor), name, layout=None)
        )

    @property
    def shape(self) -> Point:
        return list(self.buffer.shape)

    def broadcast_at(self, point: Point) -> Expr:
        """Return its element at a point of a larger shape, with NumPy's broadcasting."""
        padded = [_int64(0)] * len(self.shape) + point
        own = padded[len(point) :]
        return self.buffer[tuple(_int64(0) if _is_one(n) else i for n, i in zip(self.shape, own))]


@dataclass(frozen=True)
class Place:
    """Some elements of a tensor, arranged in a shape. Each method returns a view of them."""

    shape: Point
    locate: Locate = lambda point, _: point
    lookups: tuple[Operand, ...] = ()
    looked_up_axes: range = range(0)  # two points that differ in these may be one element

    def sliced(self, axis: int, start: Expr | int, step: int, extent: Expr | int) -> "Place":
        """Take so many elements of an axis. A negative start counts from the end."""
        size = self.shape[axis]
        first = _from_front(_int64(start), size)
        ends = (first, first + (_int64(extent) - 1) * step)

        def locate(point: Point, bounds: list[Expr]) -> Point:
            bounds += [compat.is_within(end, size) for end in ends]
            return _replaced(point, axis, [first + point[axis] * step])

        return self._view(_replaced(self.shape, axis, [_int64(extent)]), locate)

    def permuted(self, order: Sequence[int]) -> "Place":
        def locate(point: Point, _: list[Expr]) -> Point:
            return [point[order.index(axis)] for axis in range(len(order))]

        return self._view([self.shape[axis] for axis in order], locate)

    def reshaped(self, shape: Sequence[Expr | int]) -> "Place":
        """Rearrange the elements. Only axes that are merged or split get a division."""
        new = list(map(_int64, shape))
        groups = _equal_runs(self.shape, new)

        def locate(point: Point, _: list[Expr]) -> Point:
            found = [_int64(0)] * len(self.shape)
            for old_axes, new_axes in groups:
                offset = _int64(0)
                for axis in new_axes:
                    offset = offset * new[axis] + point[axis]
                for axis in reversed(old_axes[1:]):
                    found[axis] = offset % self.shape[axis]
                    offset = offset // self.shape[axis]
                found[old_axes[0]] = offset
            return found

        return self._view(new, locate)

    def indexed(self, indices: Sequence[relax.Expr | None], wraps: bool) -> "Place":
        """Look up some axes as NumPy does. With `wraps`, a negative index counts from the end."""
        lookups = {
            axis: Operand.of(index, "index")
            for axis, index in enumerate(indices)
            if index is not None
        }
        whole = [axis for axis in range(len(self.shape)) if axis not in lookups]
        shared = _broadcast([each.shape for each in lookups.values()])
        # The indices' shape stands where they do if they are neighbours, and else in front.
        are_neighbours = max(lookups) - min(lookups) + 1 == len(lookups)
        first = min(lookups) if are_neighbours else 0
        last = first + len(shared)

        def locate(point: Point, bounds: list[Expr]) -> Point:
            found = dict(zip(whole, point[:first] + point[last:]))
            for axis, lookup in lookups.items():
                index = lookup.broadcast_at(point[first:last]).astype("int64")
                found[axis] = _from_front(index, self.shape[axis]) if wraps else index
                bounds.append(compat.is_within(found[axis], self.shape[axis]))
            return [found[axis] for axis in sorted(found)]

        rest = [self.shape[axis] for axis in whole]
        shape = rest[:first] + shared + rest[first:]
        return self._view(shape, locate, tuple(lookups.values()), range(first, last))

    def scattered(self, axis: int, indices: relax.Expr) -> "Place":
        """Look up one axis for each element of `indices`, as `torch.scatter` does."""
        lookup = Operand.of(indices, "index")

        def locate(point: Point, bounds: list[Expr]) -> Point:
            index = lookup.broadcast_at(point).astype("int64")
            bounds.append(compat.is_within(index, self.shape[axis]))
            return _replaced(point, axis, [index])

        return self._view(lookup.shape, locate, (lookup,), range(axis, axis + 1))

    def _view(
        self,
        shape: Point,
        locate: Locate,
        lookups: tuple[Operand, ...] = (),
        looked_up_axes: range = range(0),
    ) -> "Place":
        assert not self.lookups, "what is looked up is a copy, and has no views"
        return Place(
            shape,
            lambda point, bounds: self.locate(locate(point, bounds), bounds),
            lookups,
            looked_up_axes,
        )


def _int64(number: Expr | int) -> Expr:
    return tirx.const(number, "int64") if isinstance(number, int) else number.astype("int64")


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _from_front(index: Expr, size: Expr) -> Expr:
    if isinstance(index, tirx.IntImm):
        return index + size if index.value < 0 else index
    return tirx.Select(index < 0, index + size, index)


def _replaced(point: Point, axis: int, new: Point) -> Point:
    return point[:axis] + new + point[axis + 1 :]


def _broadcast(shapes: list[Point]) -> Point:
    rank = max(map(len, shapes))
    padded = [[_int64(1)] * (rank - len(shape)) + shape for shape in shapes]
    return [next((n for n in extents if not _is_one(n)), extents[0]) for extents in zip(*padded)]


def _equal_runs(old: Point, new: Point) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of old and new axes that hold equally many elements."""
    analyzer = compat.Analyzer()
    old_axes, new_axes = (
        [at for at, extent in enumerate(shape) if not _is_one(extent)] for shape in (old, new)
    )

    def elements(shape: Point, axes: list[int]) -> Expr:
        return math.prod((shape[at] for at in axes), start=_int64(1))

    runs = []
    while old_axes:
        cuts = (
            (a, b)
            for a in range(1, len(old_axes))
            for b in range(1, len(new_axes))
            if analyzer.can_prove_equal(elements(old, old_axes[:a]), elements(new, new_axes[:b]))
        )
        a, b = next(cuts, (len(old_axes), len(new_axes)))
        runs.append((old_axes[:a], new_axes[:b]))
        old_axes, new_axes = old_axes[a:], new_axes[b:]
    return runs
