"""Tells each kernel which of its tensors no other kernel writes, for a dependent launch."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import GLOBAL_SYMBOL, NUM_INPUT, TIR_CALLS, op_name
from ..ir.norm import CONSTANTS_ATTRIBUTE
from ..writes.bindings import outermost_bindings
from ..writes.order import written_by

# An expression that is bound to nothing else, and then the fields taken out of it.
Origin = tuple[Any, ...]
# Tells the copy of a kernel from the kernel, which TVM would otherwise take for one.
_FIRST = "tvm_norm_rule.is_first"


@tvm.transform.module_pass(opt_level=0, name="MarkConstants")
class MarkConstants:
    """Marks a parameter if every call passes it a Relax constant or a weight.

    The weights are a public function's parameters from `num_input` on, as elsewhere in Relax.
    A function that the module itself calls has none, as it may be passed a kernel's result,
    unless it lists them in the attribute that this pass gives to kernels.

    A function's first kernel has no weights either. The caller's own kernel in front of it, such
    as an optimizer's step, may still be writing them. Each later one starts behind that kernel.
    """

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = _with_own_first_kernels(mod)
        always: dict[tvm.ir.GlobalVar, set[int]] = {}
        functions = {name: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}
        called = {name for f in functions.values() for name in relax.analysis.all_global_vars(f)}
        for name, func in functions.items():
            for callee, positions in _uses(func, mod, is_entry=name not in called):
                always[callee] = always.get(callee, positions) & positions
        mod = mod.clone()
        for name, positions in always.items():
            func = mod[name]
            # A public one may also be called from outside, on anything.
            if positions and isinstance(func, tirx.PrimFunc) and GLOBAL_SYMBOL not in func.attrs:
                given = map(int, func.attrs.get(CONSTANTS_ATTRIBUTE, ()))
                mod[name] = func.with_attr(CONSTANTS_ATTRIBUTE, sorted({*positions, *given}))
        return mod


def _calls_in(expr: relax.Expr) -> list[relax.Call]:
    calls: list[relax.Call] = []
    relax.analysis.post_order_visit(
        expr, lambda each: calls.append(each) if isinstance(each, relax.Call) else None
    )
    return calls


def _first_calls(func: relax.Function, mod: tvm.IRModule) -> list[relax.Call]:
    """Return the calls of kernels that may be the first to launch."""
    found = []
    for binding in outermost_bindings(func):
        found += [call for call in _calls_in(binding.value) if op_name(call) in TIR_CALLS]
        if op_name(binding.value) in TIR_CALLS and _launches(mod[binding.value.args[0]]):
            break
    return found


def _launches(func: tirx.PrimFunc) -> bool:
    """Return whether it is sure to be a kernel. A reshape becomes a view."""
    return compat.IS_HOST_FUNCTION not in func.attrs and not relax.analysis.has_reshape_pattern(
        func
    )


def _with_own_first_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Give a first call a copy of its kernel, so that the later calls keep their constants."""
    builder = relax.BlockBuilder(mod)
    for name, func in mod.functions_items():
        if not isinstance(func, relax.Function) or NUM_INPUT not in func.attrs:
            continue
        callees = [call.args[0] for call in _calls_in(func) if op_name(call) in TIR_CALLS]
        copies = {}
        for call in _first_calls(func, mod):
            callee, *args = call.args
            is_shared = sum(map(callee.same_as, callees)) > 1
            if is_shared and GLOBAL_SYMBOL not in mod[callee].attrs:
                copy = builder.add_func(mod[callee].with_attr(_FIRST, True), callee.name_hint)
                copies[call] = compat.with_args(call, [copy, *args])
        if copies:
            replacer = _Replacer()
            replacer.calls = copies
            builder.update_func(name, replacer.visit_expr(func))
    return builder.get()


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    calls: dict[relax.Call, relax.Call]

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        return self.visit_expr_post_order(self.builder_.normalize(self.calls.get(call, call)))


def _uses(
    func: relax.Function, mod: tvm.IRModule, is_entry: bool
) -> Iterator[tuple[tvm.ir.GlobalVar, set[int]]]:
    """Yield each function that `func` calls or passes on, with where its constants are."""
    calls = _calls_in(func)
    bound = relax.analysis.get_var2val(func)

    def origins(expr: relax.Expr) -> list[Origin]:
        if isinstance(expr, relax.Var) and expr in bound:
            return origins(bound[expr])
        if isinstance(expr, relax.Tuple):
            return [origin for field in expr.fields for origin in origins(field)]
        if isinstance(expr, relax.TupleGetItem):
            found = origins(expr.tuple_value)
            return [(*found[0], expr.index)] if len(found) == 1 else found
        return [(expr,)]

    has_weights = is_entry and GLOBAL_SYMBOL in func.attrs and NUM_INPUT in func.attrs
    weights = set(func.params[int(func.attrs[NUM_INPUT]) :]) if has_weights else set()
    listed = {func.params[int(at)] for at in func.attrs.get(CONSTANTS_ATTRIBUTE, ())}
    first = set(_first_calls(func, mod))

    def may_be_written(call: relax.Call) -> list[relax.Expr]:
        return written_by(call) if op_name(call) in TIR_CALLS else [call.op, *call.args]

    exposed = {origin for call in calls for arg in may_be_written(call) for origin in origins(arg)}

    def is_constant(arg: relax.Expr, call: relax.Call) -> bool:
        unwritten = listed if call in first else listed | weights
        return isinstance(compat.type_of(arg), compat.TensorType) and all(
            (origin[0] in unwritten or compat.constant_data(origin[0]) is not None)
            and not any(origin[: end + 1] in exposed for end in range(len(origin)))
            for origin in origins(arg)
        )

    yield from ((name, set()) for name, *_ in exposed if isinstance(name, tvm.ir.GlobalVar))
    for call in (call for call in calls if op_name(call) in TIR_CALLS):
        args = call.args[1].fields if isinstance(call.args[1], relax.Tuple) else ()
        yield call.args[0], {at for at, arg in enumerate(args) if is_constant(arg, call)}
