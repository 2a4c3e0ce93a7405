"""Imports slices of dynamic length, and notes the sizes for which the imported graph is right.

TVM gives `positions[:, :n]` the length min(n, 512), which matches no other, so BERT does not
import. PyTorch has the length n, and the condition n <= 512. This takes both from PyTorch, unless
all that follows the program's slices works at any length. They are then cut short as in Python.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
import tvm
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax, tirx

from .. import compat
from ..frontend.limits import Mistranslated
from ..frontend.torch_norms import arguments_of
from .size_checks import CONDITIONS_ATTRIBUTE, parse, text_of
from .torch_arguments import by_tvm

# PyTorch takes every size to be at least this, also the length of a slice, and needs no such bound.
_ASSUMED_LEAST = 2
# Beside the element-wise operators, these are told no size and have no operand that must match.
_FOR_ANY_LENGTH = {
    *("_to_copy", "alias", "permute", "unsqueeze", "slice", "flip", "cat", "getitem"),
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "cumsum"),
    *("_softmax", "_log_softmax", "_assert_tensor_metadata"),
}
_UPPER_BOUNDS = "tir_var_upper_bound"
_LOWER_BOUNDS = "tir_var_lower_bound"


class NeedsWholeSlices(Exception):
    """Something behind a slice relies on its length, so it must not be cut short."""


class Sizes:
    """What one import has assumed about the dynamic sizes."""

    def __init__(self, cuts_slices_short: bool) -> None:
        self.cuts_slices_short = cuts_slices_short
        self.conditions: list[str] = []
        self.maybe_short: set[Any] = set()  # the nodes whose shapes may be less than recorded
        # By a size's name, the ranges in which one of its bounds is only due to a slice.
        self.lower_edges: dict[str, list[range]] = {}
        self.upper_edges: dict[str, list[range]] = {}

    def following(self, convert: Callable[[], Any], node: Any) -> Any:
        """Convert a node, and see that it works at any length if it is behind such a slice."""
        if self.maybe_short.isdisjoint(node.all_input_nodes):
            return convert()
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not is_pointwise and node.target.__name__.partition(".")[0] not in _FOR_ANY_LENGTH:
            raise NeedsWholeSlices
        result = convert()
        if isinstance(node.meta.get("val"), torch.Tensor):
            shape = compat.type_of(result).shape
            if not isinstance(shape, relax.ShapeExpr):
                raise NeedsWholeSlices
            if all(isinstance(size, tirx.IntImm) for size in shape.values):
                return result
        self.maybe_short.add(node)
        return result

    def attached(self, mod: tvm.IRModule, program: Any) -> tvm.IRModule:
        """Give `main` the conditions of its slices, and those of the program."""
        names = _names_of_numbers(program)
        conditions = [*self.conditions, *_divisibility(program, names)]
        bounds: dict[str, dict[str, int]] = {_LOWER_BOUNDS: {}, _UPPER_BOUNDS: {}}
        for symbol, allowed in program.range_constraints.items():
            if not isinstance(symbol, sympy.Symbol) or str(symbol).startswith("u"):
                continue
            name = names.get(symbol, str(symbol))
            lower, upper = float(allowed.lower), float(allowed.upper)
            if math.isfinite(lower) and not _is_edge(lower, self.lower_edges.get(str(symbol))):
                bounds[_LOWER_BOUNDS][str(symbol)] = int(lower)
                if lower > _ASSUMED_LEAST:
                    conditions.append(f"{int(lower)} <= {name}")
            if math.isfinite(upper) and not _is_edge(upper, self.upper_edges.get(str(symbol))):
                bounds[_UPPER_BOUNDS][str(symbol)] = int(upper)
                conditions.append(f"{name} <= {int(upper)}")

        main = mod["main"]
        for key in (key for key in bounds if key in main.attrs):  # memory is planned by these
            kept = {name: b for name, b in main.attrs[key].items() if str(name) in bounds[key]}
            main = main.with_attr(key, kept) if kept else main.without_attr(key)
        if conditions:
            main = main.with_attr(CONDITIONS_ATTRIBUTE, list(dict.fromkeys(conditions)))
        mod["main"] = main
        return mod


def _is_edge(bound: float, edges: list[range] | None) -> bool:
    return any(int(bound) in edge for edge in edges or ())


def _names_of_numbers(program: Any) -> dict[Any, str]:
    """Return the name of each integer argument, by PyTorch's symbol for it."""
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    return {val.node.expr: name for name, val in values.items() if isinstance(val, torch.SymInt)}


def _divisibility(program: Any, names: dict[Any, str]) -> list[str]:
    """Return the tests such as `n % 2 == 0` that the export has settled."""
    recorded = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    mode = torch._guards.detect_fake_mode(recorded)
    conditions = []
    for guard in mode.shape_env.guards if mode and mode.shape_env else ():
        test = guard.expr
        if not isinstance(test, (sympy.Eq, sympy.Ne)) or not test.rhs.is_Integer:
            continue
        if type(test.lhs).__name__.endswith("Mod") and test.lhs.args[1].is_Integer:
            size, divisor = test.lhs.args
            size = size.subs({symbol: sympy.Symbol(name) for symbol, name in names.items()})
            conditions.append(f"({size}) % {divisor} {test.rel_op} {test.rhs}")
    return conditions


def _slice(node: Any, importer: Any) -> relax.Expr:
    args = arguments_of(node)
    x = importer.env[args["self"]]
    axis = args["dim"] % node.meta["val"].ndim
    if args["dim"] < 0:  # as from `narrow`; TVM cannot lower that with a dynamic size
        node.update_arg(1, axis)
    extent, length = (each.meta["val"].shape[axis] for each in (args["self"], node))
    start, end = (_in_torch(args[name]) for name in ("start", "end"))
    is_static = all(isinstance(value, (int, type(None))) for value in (extent, start, end))
    if is_static or args["step"] != 1 or not isinstance(compat.type_of(x).shape, relax.ShapeExpr):
        return by_tvm(node, importer)

    sizes = importer.sizes
    own_extent = compat.type_of(x).shape.values[axis]
    own_start, own_end = (importer.env.get(args[name], args[name]) for name in ("start", "end"))
    first, last = _bounds(own_start, own_end, own_extent)
    needed = [(0, first), (first, last), (last, own_extent)]
    is_within = all(_holds(*pair, least=1) for pair in needed)
    is_proven = statically_known_true(length == _length(start, end, extent))
    # TVM cannot fuse the length that it gives a slice which is cut short at a dynamic bound.
    has_fixed_bounds = not any(isinstance(bound, torch.SymInt) for bound in (start, end))
    if not is_within and has_fixed_bounds and sizes.cuts_slices_short:
        sizes.maybe_short.add(node)
        has_both_ends = args["start"] not in (None, 0) and args["end"] not in (None, sys.maxsize)
        if has_both_ends and not _holds(first, last, least=0):  # TVM's length would be negative
            sizes.conditions.append(f"{text_of(first)} <= {text_of(last)}")
        _note_edges(sizes, start, end, extent, is_cut_short=True)
        return by_tvm(node, importer)
    is_whole = statically_known_true(length == extent)
    if not is_proven and not is_whole:
        return by_tvm(node, importer)

    if not is_proven:  # it ends behind the tensor, or starts in front of it
        needed = [(first, 0), (own_extent, last)]
    _note_edges(sizes, start, end, extent, is_cut_short=False)
    unproven = (pair for pair in needed if not _holds(*pair, least=0))
    sizes.conditions += [f"{text_of(low)} <= {text_of(high)}" for low, high in unproven]
    if is_whole:
        return x
    sliced = relax.op.strided_slice(x, [axis], [first], [last], assume_inbound=True)
    return importer.block_builder.emit(sliced)


def _holds(low: Any, high: Any, least: int) -> bool:
    """Return whether low <= high for all sizes from `least` on."""
    text = f"{text_of(low)} <= {text_of(high)}"
    names = compile(text, "<condition>", "eval").co_names
    sizes = {name: tirx.Var(name, "int64") for name in names}
    condition = parse(text, sizes)
    analyzer = compat.Analyzer()
    for size in sizes.values():
        analyzer.bind(size, tvm.ir.Range(*(tirx.const(n, "int64") for n in (least, 1 << 40))))
    return condition is not None and bool(analyzer.can_prove(condition))


def _note_edges(sizes: Sizes, start: Any, end: Any, extent: Any, is_cut_short: bool) -> None:
    """Note the bounds that PyTorch has only so that it can tell this slice's length."""
    given = [each for each in (start, end, extent) if each is not None]
    fixed = [abs(each) for each in given if isinstance(each, int) and each < sys.maxsize]
    dynamic = (each.node.expr.free_symbols for each in given if isinstance(each, torch.SymInt))
    for name in map(str, set().union(*dynamic)):
        if not isinstance(extent, int):
            sizes.lower_edges.setdefault(name, []).append(range(sum(fixed) + _ASSUMED_LEAST + 1))
        if is_cut_short:
            edges = (range(each - _ASSUMED_LEAST, each + 1) for each in fixed)
            sizes.upper_edges.setdefault(name, []).extend(edges)


def _in_torch(argument: Any) -> Any:
    """Return a number as it is, and the symbolic value of a node."""
    return argument.meta["val"] if hasattr(argument, "meta") else argument


def _length(start: Any, end: Any, extent: Any) -> Any:
    first, last = _bounds(start, end, extent)
    return last - first


def _bounds(start: Any, end: Any, extent: Any) -> tuple[Any, Any]:
    """Return where a slice starts and ends, counted from the front and not clamped."""

    def place(index: Any, default: Any) -> Any:
        if not isinstance(index, (int, type(None))):
            return index
        if index is None or index == sys.maxsize:
            return default
        return extent + index if index < 0 else index

    return place(start, 0), place(end, extent)


def _size(node: Any, importer: Any) -> Any:
    """Refuse the size of a tensor whose shape TVM has lost, for which it gives 0."""
    if not isinstance(compat.type_of(importer.env[node.args[0]]).shape, relax.ShapeExpr):
        raise Mistranslated("TVM does not know the shape of the tensor.")
    return by_tvm(node, importer)


CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {"slice.Tensor": _slice, "sym_size.int": _size}
