"""Walks a lowered Relax function at given sizes, and lists its calls in the order that they run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.s_tir.dlight.base import get_bytes

from ... import compat
from ...compat import op_name
from ...decoder.marks import POSITIONS_ATTRIBUTE
from ...modules import SIZE_NAMES_ATTRIBUTE, modules_of
from ...stored import ProfileError
from ...writes.order import KEEP_ALIVE
from ..records import Argument
from .places import place_of
from .walks import KernelCall, Memory, Tensor, Walk

_EXTERNAL = ("call_dps_packed", "call_packed", "call_pure_packed", "call_inplace_packed")
_ALIASES = ("reshape", "memory.view", "to_vdevice", "stop_lift_params")
_VIEW = "vm.builtin.reshape"
# The VM's own bookkeeping, which launches nothing.
_ON_HOST = (
    "vm.builtin.tensor_to_shape",
    "vm.builtin.shape_of",
    "relax.run.shape_to_tensor",
    KEEP_ALIVE,
)


def walk(
    mod: tvm.IRModule, function: str, sizes: Mapping[str, int], shape: tuple[int, ...] = ()
) -> Walk:
    """Return what the function does. `shape` is the value of a parameter that is a shape."""
    func = mod[function]
    walker = _Walker(mod, sizes, func.attrs.get(SIZE_NAMES_ATTRIBUTE, {}))
    inputs = int(func.attrs.get(compat.NUM_INPUT, len(func.params)))
    args = [
        shape
        if shape and isinstance(compat.type_of(param), compat.ShapeType)
        else walker.argument(compat.name_of(param), compat.type_of(param), is_weight=at >= inputs)
        for at, param in enumerate(func.params)
    ]
    walker.walk.results = [tensor.memory for tensor in _tensors(walker.function(func, args))]
    _inherit_modules(walker.walk.calls)
    return walker.walk


def _inherit_modules(calls: list[KernelCall]) -> None:
    """Give a call that has no module that of its first reader, whose operator it is a step of."""
    of_reader: dict[Memory, list[str]] = {}
    for call in reversed(calls):
        readers = (of_reader.get(memory) for memory in call.writes)
        call.modules = call.modules or next(filter(None, readers), [])[:1]
        of_reader.update(dict.fromkeys(call.reads, call.modules))


def size_of(expr: compat.Expr, sizes: Mapping[str, int], names: Mapping[str, str]) -> int:
    return int(_Walker(tvm.IRModule(), sizes, names).evaluate(expr))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from _tensors(item)


class _Walker:
    """A value is a Tensor, a list for a tuple, a tuple for a shape, a number, or None."""

    def __init__(
        self, mod: tvm.IRModule, sizes: Mapping[str, int], names: Mapping[str, str]
    ) -> None:
        """`names` has the user's name for some of the symbolic sizes."""
        self._names = {str(symbol): str(name) for symbol, name in names.items()}
        self.walk = Walk(symbols=set(self._names))
        self._mod = mod
        self._sizes = sizes
        self._values: dict[relax.Expr, Any] = {}
        self._known: dict[tirx.Var, int] = {}
        self._entered: list[relax.Function] = []

    def argument(self, name: str, kind: Any, is_weight: bool) -> Any:
        if hasattr(kind, "fields"):
            return [self.argument("", each, is_weight) for each in kind.fields]
        if not isinstance(kind, compat.TensorType):
            return None
        for at, extent in enumerate(getattr(kind.shape, "values", ())):
            for var in tirx.analysis.undefined_vars(extent):
                self.walk.names.setdefault(self._name_of(var), f"input `{name}`, axis {at}")
        shape = self._shape(kind)
        memory = Memory(_bytes(shape, kind), is_given=True, origin=len(self.walk.given))
        self.walk.given[memory] = memory
        return Tensor(shape, memory, place_of(name), is_weight)

    def function(self, func: relax.Function, args: list[Any]) -> Any:
        if any(func.same_as(entered) for entered in self._entered):
            self.walk.notes["A function calls itself, and is counted once."] = None
            return None
        self._entered.append(func)
        for param, value in zip(func.params, args):
            self._values[param] = value
            self._match(compat.type_of(param), value)
        result = self._value(func.body)
        self._entered.pop()
        return result

    def evaluate(self, expr: compat.Expr) -> float:
        if isinstance(expr, (tirx.IntImm, tirx.FloatImm)):
            return expr.value
        analyzer = compat.Analyzer()
        for var in tirx.analysis.undefined_vars(expr):
            self.walk.names.setdefault(name := self._name_of(var), "")
            given = self._sizes.get(name, self._sizes.get(compat.name_of(var)))
            size = self._known.get(var, given)
            if var not in self._known and (type(size) is not int or size < 1):
                self.walk.missing[name] = None
                size = 1
            analyzer.bind(var, tirx.const(size, compat.dtype_of(var)))
        if not isinstance(found := analyzer.simplify(expr), (tirx.IntImm, tirx.FloatImm)):
            raise ProfileError(f"the size {expr} has no value at these sizes")
        return found.value

    def _name_of(self, size: tirx.Var) -> str:
        return self._names.get(compat.name_of(size), compat.name_of(size))

    def _shape(self, kind: Any) -> list[int] | None:
        if isinstance(kind.shape, relax.ShapeExpr):
            return [int(self.evaluate(extent)) for extent in kind.shape.values]
        known = self._values.get(kind.shape) if kind.shape is not None else None
        return list(known) if isinstance(known, tuple) else None

    def _match(self, kind: Any, value: Any) -> None:
        """Learn the sizes that a type names, from a value of that type."""
        for each, item in zip(
            getattr(kind, "fields", ()), value if isinstance(value, list) else ()
        ):
            self._match(each, item)
        extents = getattr(getattr(kind, "shape", kind), "values", None)
        actual = value.shape if isinstance(value, Tensor) else value
        for extent, size in zip(extents or (), actual if isinstance(actual, (list, tuple)) else ()):
            if isinstance(extent, tirx.Var):
                self._known[extent] = size

    def _value(self, expr: relax.Expr) -> Any:
        if isinstance(expr, relax.SeqExpr):
            for binding in (binding for block in expr.blocks for binding in block.bindings):
                self._bind(binding)
            return self._value(expr.body)
        if isinstance(expr, relax.Var) and expr in self._values:
            return self._values[expr]
        if isinstance(expr, relax.Tuple):
            return [self._value(each) for each in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            items = self._value(expr.tuple_value)
            return items[expr.index] if isinstance(items, list) else self._new(compat.type_of(expr))
        if isinstance(expr, relax.ShapeExpr):
            return tuple(int(self.evaluate(extent)) for extent in expr.values)
        if (data := compat.constant_data(expr)) is not None:
            size = math.prod(data.shape) * get_bytes(str(data.dtype))
            memory = self.walk.given.setdefault(expr, Memory(size, is_given=True, origin=expr))
            return Tensor(list(data.shape), memory, is_weight=True)
        if compat.is_scalar(expr):
            return self.evaluate(compat.unwrapped(expr))
        if isinstance(expr, relax.If):
            return self._branch(expr)
        if isinstance(expr, relax.Function):
            return expr
        return self._call(expr) if isinstance(expr, relax.Call) else None

    def _bind(self, binding: relax.Binding) -> None:
        earlier = len(self.walk.calls)
        value = self._value(binding.value)
        for call in self.walk.calls[earlier:]:
            call.modules = call.modules or modules_of(binding)
        kind = compat.type_of(binding.var)
        if isinstance(binding, relax.MatchCast):
            self._match(kind, value)
        if isinstance(kind, compat.TensorType) and not (
            isinstance(value, Tensor) and value.shape is not None
        ):
            value = self._new(kind)
        # mlc-llm passes all weights as one tuple, and names each as it takes it out.
        if (
            isinstance(value, Tensor)
            and value.is_weight
            and value.memory.is_given
            and not value.places
        ):
            value = Tensor(value.shape, value.memory, place_of(compat.name_of(binding.var)), True)
        self._values[binding.var] = value

    def _new(self, kind: Any) -> Any:
        if hasattr(kind, "fields"):
            return [self._new(each) for each in kind.fields]
        if not isinstance(kind, compat.TensorType):
            return None
        shape = self._shape(kind)
        return Tensor(shape, Memory(_bytes(shape, kind)))

    def _branch(self, expr: relax.If) -> Any:
        sides = (expr.true_branch, expr.false_branch)
        if isinstance(condition := self._value(expr.cond), (int, float)):
            return self._value(sides[not condition])
        self.walk.notes["At a branch on data, the side that moves more bytes is counted."] = None
        before = self.walk.calls
        found = []
        for side in sides:
            self.walk.calls = []
            found.append((self._value(side), self.walk.calls))
        result, calls = max(found, key=lambda f: sum(m.bytes for c in f[1] for m in c.uses))
        self.walk.calls = before + calls
        return result

    def _call(self, call: relax.Call) -> Any:
        op = op_name(call)
        if op in compat.TIR_CALLS:
            return self._kernel(call)
        args = [self._value(arg) for arg in call.args]
        is_global = isinstance(call.op, tvm.ir.GlobalVar)
        callee = self._mod[call.op] if is_global else self._values.get(call.op)
        if isinstance(callee, relax.Function) and compat.CODEGEN not in callee.attrs:
            return self.function(callee, args)
        result = self._new(compat.type_of(call))
        if op == "shape_of" and isinstance(args[0], Tensor) and args[0].shape is not None:
            return tuple(args[0].shape)
        if op in _ALIASES and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            return Tensor(result.shape, args[0].memory, args[0].places, args[0].is_weight)
        if op in _EXTERNAL or not op:
            target = call.args[0] if op else call.op
            name = str(
                getattr(target, "global_symbol", getattr(target, "name_hint", op or "closure"))
            )
            if name == _VIEW and isinstance(args[1], Tensor) and isinstance(result, Tensor):
                return Tensor(result.shape, args[1].memory, args[1].places, args[1].is_weight)
            if name not in _ON_HOST:
                self._record(name, None, [], list(_tensors(args)), result)
        return result

    def _kernel(self, call: relax.Call) -> Any:
        func = self._mod[call.args[0]]
        result = self._new(compat.type_of(call))
        given = [self._value(arg) for arg in (*call.args[1].fields, *call.args[2:])]
        inputs = list(_tensors(given))
        outputs = list(_tensors(result))
        numbers = (v if isinstance(v, tuple) else (v,) for v in given if not isinstance(v, Tensor))
        scalars = [number for each in numbers for number in each]
        places = []
        if POSITIONS_ATTRIBUTE in func.attrs:
            result[-1] = replace(result[-1], counts_from=scalars[0])
        if op_name(call) == compat.IN_PLACE:
            places = [int(at) for at in call.attrs.inplace_indices]
            written = [new if at < 0 else inputs[at] for new, at in zip(outputs, places)]
            outputs = [new for new, at in zip(outputs, places) if at < 0]
            result = written if isinstance(result, list) else written[0]
        roles = ["updated" if at in places else "input" for at in range(len(inputs))]
        tensors = zip([*inputs, *outputs], [*roles, *["output"] * len(outputs)])
        arguments: list[Argument] = []
        weights = set()
        for param, buffer in zip(func.params, compat.buffer_params(func)):
            if buffer is None:
                value = scalars.pop(0) if scalars else None
                arguments.append(Argument([], compat.dtype_of(param), "scalar", value or 0))
            elif (found := next(tensors))[0].shape is not None:
                weights |= {len(arguments)} if found[0].is_weight and found[1] == "input" else set()
                arguments.append(found[0].argument(str(buffer.dtype), found[1]))
        is_known = len(arguments) == len(func.params)
        self._record(
            compat.name_of(call.args[0]),
            func if is_known else None,
            arguments if is_known else [],
            inputs,
            result,
        )
        self.walk.calls[-1].weights = frozenset(weights)
        return result

    def _record(
        self, name: str, func: Any, arguments: list[Argument], inputs: list[Tensor], result: Any
    ) -> None:
        places = tuple(dict.fromkeys(place for tensor in inputs for place in tensor.places))
        reads = [tensor.memory for tensor in inputs]
        writes = [tensor.memory for tensor in _tensors(result)]
        repeated = tuple(at for at, tensor in enumerate(inputs) if tensor in inputs[:at])
        self.walk.calls.append(KernelCall(name, func, arguments, places, reads, writes, repeated))


def _bytes(shape: list[int] | None, kind: Any) -> int:
    dtype = str(getattr(kind.dtype, "dtype", kind.dtype) or "")
    return math.prod(shape) * get_bytes(dtype) if shape is not None and dtype else 0
