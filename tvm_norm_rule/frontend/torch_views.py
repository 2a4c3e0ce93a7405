"""Finds the writes in place that torch.export has turned into new tensors.

The exported graph has no writes. `cache[1][rows] = x` has become

    select_scatter(cache, index_put(select(cache, 0, 1), [rows], x), 0, 1)

and the program's signature says that this result replaces `cache`. This module reads such a chain
back as the views that were taken, and the value that was written through them.
"""

import operator
import sys
from dataclasses import dataclass, replace
from typing import Any

from .torch_norms import arguments_of

Node = Any  # of torch.fx
# The name of a method of `Place`, and then its arguments, which may be nodes and symbolic sizes.
Step = tuple[Any, ...]

_RESHAPES = (
    "view.default",
    "_unsafe_view.default",
    "unsqueeze.default",
    "squeeze.dim",
    "squeeze.dims",
    "alias.default",
)
_INTO_SLICES = ("slice_scatter.default", "select_scatter.default")


@dataclass(frozen=True)
class Assignment:
    """`tensor[place] = value`, where the steps lead from the tensor to the place."""

    steps: tuple[Step, ...]
    value: Node | float
    accumulates: bool = False

    def through(self, steps: tuple[Step, ...]) -> "Assignment":
        return replace(self, steps=steps + self.steps)


@dataclass(frozen=True)
class Update:
    """`result` is `base` with these assignments made, one after another."""

    base: Node
    assignments: tuple[Assignment, ...]
    result: Node


def operator_of(node: Node) -> str:
    return str(node.target.__name__) if getattr(node, "op", "") == "call_function" else ""


def updates_to(node: Node) -> list[Update]:
    """Return the updates of which `node` is the last, from the first on."""
    updates: list[Update] = []
    while update := _last_update(node):
        updates.insert(0, update)
        node = update.base
    return updates


def assignment_of(node: Node) -> Assignment | None:
    """Return what a scattering operator assigns to its first operand, unless that is by a mask."""
    name = operator_of(node)
    if name in _INTO_SLICES:
        value = arguments_of(node)["src"]
        # `copy` only converts and broadcasts, and would keep the old values' slice alive.
        source = value.args[1] if operator_of(value) == "copy.default" else value
        return Assignment(_slice_of(node, value), source)
    if name == "index_copy.default":
        args = arguments_of(node)
        indices = [None] * (args["dim"] % len(_shape(node))) + [args["index"]]
        return Assignment((("indexed", indices, False),), args["source"])
    if name == "index_put.default" and not is_masked(node):
        args = arguments_of(node)
        return Assignment((("indexed", args["indices"], True),), args["values"], args["accumulate"])
    if name == "scatter.src" and _is_same_shape(node.args[2], node.args[3]):
        args = arguments_of(node)
        axis = args["dim"] % len(_shape(node))
        return Assignment((("scattered", axis, args["index"]),), args["src"])
    return None


def is_masked(index_put: Node) -> bool:
    types = (str(each.meta["val"].dtype) for each in index_put.args[1] if each is not None)
    return any(dtype in ("torch.bool", "torch.uint8") for dtype in types)


def _last_update(node: Node) -> Update | None:
    name = operator_of(node)
    if name == "clone.default":  # PyTorch's decompositions leave one behind some writes
        is_behind_write = len(node.args[0].users) == 1 and _last_update(node.args[0])
        return Update(node.args[0], (), node) if is_behind_write else None
    if name in (*_RESHAPES, "permute.default"):
        return _update_through_view(node)
    assignment = assignment_of(node)
    if assignment is None:
        return None
    base = node.args[0]
    if name in _INTO_SLICES:
        view, inner = _within(node.args[1])
        source, steps = _sliced_from(view)
        if inner and source is base and _is_same(steps, assignment.steps):
            return Update(base, tuple(each.through(steps) for each in inner), node)
    return Update(base, (assignment,), node)


def _within(node: Node) -> tuple[Node, list[Assignment]]:
    """Return a view and the assignments to it that give `node`. No other node sees those."""
    assignments: list[Assignment] = []
    while len(node.users) == 1 and (update := _last_update(node)):
        assignments[:0] = update.assignments
        node = update.base
    return node, assignments


def _update_through_view(back: Node) -> Update | None:
    """Read `back(assignments(view(base)))`, where `back` undoes the view."""
    view, inner = _within(back.args[0])
    if not inner:
        return None
    step: Step
    if operator_of(back) in _RESHAPES and operator_of(view) in _RESHAPES:
        is_undone = _is_same_shape(view.args[0], back)
        step = ("reshaped", _shape(view))
    elif operator_of(back) == operator_of(view) == "permute.default":
        rank = len(_shape(view))
        order = [axis % rank for axis in view.args[1]]
        is_undone = [order[axis] for axis in back.args[1]] == list(range(rank))
        step = ("permuted", order)
    else:
        return None
    assignments = tuple(each.through((step,)) for each in inner)
    return Update(view.args[0], assignments, back) if is_undone else None


def _slice_of(scatter: Node, view: Node) -> tuple[Step, ...]:
    """Return the steps of a `slice`, a `select` or their scatters, which give the view's shape."""
    args = arguments_of(scatter)
    axis = args["dim"] % len(_shape(args["self"]))
    if "index" in args:
        return ("sliced", axis, args["index"], 1, 1), ("reshaped", _shape(view))
    start = args["start"] or 0
    size = _shape(args["self"])[axis]
    if isinstance(start, int) and isinstance(size, int):
        start = slice(start, sys.maxsize).indices(size)[0]
    return (("sliced", axis, start, args["step"], _shape(view)[axis]),)


def _sliced_from(view: Node) -> tuple[Node | None, tuple[Step, ...]]:
    """Return what the view is a slice of, and how. `split` and `unbind` give slices too."""
    name = operator_of(view)
    if name in ("slice.Tensor", "select.int"):
        return view.args[0], _slice_of(view, view)
    if name in _RESHAPES:
        source, steps = _sliced_from(view.args[0])
        return source, (*steps, ("reshaped", _shape(view)))
    if view.target is operator.getitem and operator_of(view.args[0]) == "split_with_sizes.default":
        split, at = view.args
        args = arguments_of(split)
        sizes = [_value(size) for size in args["split_sizes"]]
        axis = args["dim"] % len(_shape(view))
        return args["self"], (("sliced", axis, sum(sizes[:at]), 1, sizes[at]),)
    return None, ()


def _shape(node: Node) -> list[Any]:
    return list(node.meta["val"].shape)


def _value(argument: Any) -> Any:
    """Return a number as it is, and the symbolic value of a node."""
    return argument.meta["val"] if hasattr(argument, "meta") else argument


def _is_same_shape(a: Node, b: Node) -> bool:
    return _is_same(_shape(a), _shape(b))


def _is_same(a: Any, b: Any) -> bool:
    """Return whether two steps, or their parts, are known to be equal at every size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return bool(statically_known_true(_value(a) == _value(b)))
