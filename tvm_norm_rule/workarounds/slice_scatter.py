"""Spells an assignment to a slice as a concatenation, which can join a norm's kernel.

TVM's own kernel for `slice_scatter` can read past the end of what is assigned.
"""

from dataclasses import dataclass

from tvm import relax, tirx
from tvm.relax import op

from .. import compat
from ..compat import op_name
from ..ir.shapes import shape_of

# In one concatenation. A loop of assignments would otherwise make each longer than the last.
_MOST_PARTS = 8


@dataclass(frozen=True)
class _Assignment:
    """`base[start:end:step] = value` along `axis`."""

    base: relax.Expr
    value: relax.Expr
    axis: int
    start: int
    end: int
    step: int

    @property
    def size(self) -> int:
        return int(compat.type_of(self.base).shape.values[self.axis])

    @property
    def is_interleaved(self) -> bool:
        """Whether it writes one element of every `step`, all along the axis."""
        places = len(range(self.start, self.end, self.step))
        return 1 < self.step <= _MOST_PARTS and places * self.step == self.size


def expand_slice_scatter(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    """Rewrite an assignment to static places. What it overwrites of earlier ones is not read."""
    if op_name(call) != "slice_scatter" or shape_of(call.args[0]) is None:
        return call
    if shape_of(call.args[1]) == shape_of(call.args[0]):  # as `x[:]`, also of a dynamic length
        return call.args[1]
    assignment = _read(call)
    if assignment is None:
        return call
    if assignment.step == 1:
        return _contiguous(assignment, mutator)
    return _interleaved(assignment, mutator) if assignment.is_interleaved else call


def _read(call: relax.Call) -> _Assignment | None:
    base, value, *bounds = call.args
    shape = shape_of(base) or ()
    bounds = [compat.unwrapped(bound) for bound in bounds]
    axis = call.attrs.axis % len(shape)
    size = shape[axis]
    if not isinstance(size, int) or not all(isinstance(bound, tirx.IntImm) for bound in bounds):
        return None
    start, end, step = map(int, bounds)
    is_within = 0 <= start < end <= size and step > 0 and shape_of(value) is not None
    return _Assignment(base, value, axis, start, end, step) if is_within else None


def _contiguous(assignment: _Assignment, mutator: relax.PyExprMutator) -> relax.Expr:
    before = _pieces(assignment.base, assignment.axis, 0, assignment.start, mutator)
    after = _pieces(assignment.base, assignment.axis, assignment.end, assignment.size, mutator)
    parts = [*before, assignment.value, *after]
    return op.concat(parts, assignment.axis) if len(parts) > 1 else assignment.value


def _pieces(
    base: relax.Expr, axis: int, start: int, end: int, mutator: relax.PyExprMutator
) -> list[relax.Expr]:
    """Return tensors that make up `base[start:end]`, looking through an earlier assignment."""
    parts = _operands(base, "concat", axis, mutator)
    is_static = all(
        isinstance((shape_of(part) or [None] * (axis + 1))[axis], int) for part in parts
    )
    if not (0 < len(parts) <= _MOST_PARTS and is_static):
        parts = [base]
    pieces = []
    first = 0
    for part in parts:
        size = int(compat.type_of(part).shape.values[axis])
        low = max(start - first, 0)
        high = min(end - first, size)
        if (low, high) == (0, size):
            pieces.append(part)
        elif low < high:
            pieces.append(_slice(part, axis, low, high, mutator))
        first += size
    return pieces


def _slice(
    tensor: relax.Expr, axis: int, start: int, end: int, mutator: relax.PyExprMutator
) -> relax.Expr:
    """Return a slice. That of a filled tensor is filled itself, so that it can join a kernel."""
    piece = mutator.builder_.emit(op.strided_slice(tensor, [axis], [start], [end]))
    while (sliced := _made_by(tensor, "strided_slice", mutator)) is not None:
        tensor = sliced.args[0]
    if (fill := _made_by(tensor, "full", mutator)) is not None:
        shape = compat.type_of(piece).shape
        return mutator.builder_.emit(op.full(shape, fill.args[1], compat.tensor_dtype(piece)))
    return piece


def _interleaved(assignment: _Assignment, mutator: relax.PyExprMutator) -> relax.Expr:
    base = assignment.base
    axis = assignment.axis
    step = assignment.step
    earlier = _made_by(base, "reshape", mutator)
    parts = [] if earlier is None else _operands(earlier.args[0], "stack", axis + 1, mutator)
    if not parts or any(shape_of(part) != shape_of(assignment.value) for part in parts):
        slices = (
            op.strided_slice(base, [axis], [at], [assignment.size], [step]) for at in range(step)
        )
        parts = [mutator.builder_.emit(part) for part in slices]
    parts[assignment.start] = assignment.value
    return op.reshape(mutator.builder_.emit(op.stack(parts, axis + 1)), compat.type_of(base).shape)


def _operands(
    tensor: relax.Expr, joining: str, axis: int, mutator: relax.PyExprMutator
) -> list[relax.Expr]:
    """Return what the operator `joining` has joined along `axis`, if that made `tensor`."""
    call = _made_by(tensor, joining, mutator)
    if call is None or call.attrs.axis != axis or not isinstance(call.args[0], relax.Tuple):
        return []
    return list(call.args[0].fields)


def _made_by(tensor: relax.Expr, name: str, mutator: relax.PyExprMutator) -> relax.Call | None:
    while isinstance(tensor, relax.Var):
        tensor = mutator.lookup_binding(tensor)
    return tensor if op_name(tensor) == name else None
