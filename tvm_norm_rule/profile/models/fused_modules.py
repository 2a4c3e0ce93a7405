"""Carries the modules of each operator through FuseOps, which gives its results new variables.

The graph before and the one behind it compute the same values, once the groups are looked into.
So each value gets a number by its callee and its operands, which is the same in both.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable

import tvm
from tvm import relax
from tvm.ir.transform import Pass, PassContext

from ... import compat
from ...compat import op_name
from ...modules import bindings_in, modules_of, with_modules

_FUSE_OPS = "FuseOps"
# Is told of each call of a kernel: its number, its binding, and the outermost binding around that.
Visit = Callable[[int, relax.Binding, relax.Binding], None]


def keeping_modules(passes: list[Pass]) -> list[Pass]:
    """Return the passes with a FuseOps whose kernels know the modules of all their operators."""
    return [_wrapped(step) if step.info.name == _FUSE_OPS else step for step in passes]


def _wrapped(fuse_ops: Pass) -> Pass:
    @tvm.transform.module_pass(opt_level=0, name=_FUSE_OPS)
    def fuse(before: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        after = fuse_ops(before).clone()
        for name, func in before.functions_items():
            if compat.is_ordinary_function(func) and any(map(modules_of, bindings_in(func))):
                after[name.name_hint] = _noted(name.name_hint, before, after)
        return after

    return fuse


def _noted(name: str, before: tvm.IRModule, after: tvm.IRModule) -> relax.Function:
    numbers: dict[Hashable, int] = {}
    # Each layer may repeat a call on the same operands, and does so in the same order in both.
    waiting: dict[int, deque[list[str]]] = defaultdict(deque)
    found: dict[relax.Expr, list[tuple[int, list[str]]]] = defaultdict(list)

    def note(number: int, _: relax.Binding, outer: relax.Binding) -> None:
        waiting[number].append(modules_of(outer))

    def collect(number: int, inner: relax.Binding, outer: relax.Binding) -> None:
        pattern = int(after[inner.value.args[0]].attrs.get(compat.OP_PATTERN, compat.OPAQUE))
        if waiting[number]:
            found[outer.var].append((pattern, waiting[number].popleft()))

    _Numbering(before, numbers, note).run(name)
    _Numbering(after, numbers, collect).run(name)
    # A kernel counts for the module of its product or its reduction, and else for its last.
    ordered = {var: sorted(calls, key=lambda call: call[0])[::-1] for var, calls in found.items()}
    modules = {var: [m for _, each in calls for m in each] for var, calls in ordered.items()}
    return with_modules(after[name], modules)


class _Numbering:
    """A value is a number, or a tuple of values."""

    def __init__(self, mod: tvm.IRModule, numbers: dict[Hashable, int], visit: Visit) -> None:
        self._mod = mod
        self._numbers = numbers
        self._visit = visit
        self._values: dict[relax.Expr, Hashable] = {}

    def run(self, name: str) -> None:
        func = self._mod[name]
        self._function(func, [self._number("parameter", at) for at in range(len(func.params))])

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _function(
        self, func: relax.Function, args: list[Hashable], outer: relax.Binding | None = None
    ) -> Hashable:
        self._values.update(zip(func.params, args))
        for binding in bindings_in(func):
            self._values[binding.var] = self._bound(binding, binding if outer is None else outer)
        return self._value(func.body.body)

    def _bound(self, binding: relax.Binding, outer: relax.Binding) -> Hashable:
        call = binding.value
        if not isinstance(call, relax.Call):
            return self._value(call)
        if op_name(call) in compat.TIR_CALLS:
            operands = map(self._value, compat.tensor_args(call))
            number = self._number(call.args[0].name_hint, *operands)
            self._visit(number, binding, outer)
            return number
        args = list(map(self._value, call.args))
        callee = self._mod[call.op] if isinstance(call.op, tvm.ir.GlobalVar) else None
        if isinstance(callee, relax.Function) and callee.attrs.get(compat.PRIMITIVE):
            return self._function(callee, args, outer)
        return self._number(op_name(call), *args)

    def _value(self, expr: relax.Expr) -> Hashable:
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            fields = self._value(expr.tuple_value)
            if isinstance(fields, tuple):
                return fields[expr.index]
            return self._number("item", fields, expr.index)
        return self._values.get(expr)  # constants, shapes and sizes all count as one
