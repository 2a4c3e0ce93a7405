"""Raises if a model is run at sizes for which it was not exported. TVM checks none of that.

PyTorch settles a test such as `if length > 4` as it exports, so the graph is wrong for other sizes.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import relax, tirx

from .. import compat

# Of a Relax function. It has conditions as Python's text, in the names of the function's sizes.
CONDITIONS_ATTRIBUTE = "tvm_norm_rule.size_conditions"
_OPERATIONS: dict[Any, Callable[..., compat.Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: tirx.floordiv,
    ast.Mod: tirx.floormod,
    ast.LtE: tirx.LE,
    ast.Eq: tirx.EQ,
    ast.NotEq: tirx.NE,
    "min": tirx.min,
    "max": tirx.max,
}


def text_of(size: compat.Expr | int) -> str:
    """Return a size in the form that a condition has it."""
    text = re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(size))
    return text.replace("T.", "").replace("+ -", "- ")


def parse(text: str, sizes: dict[str, tirx.Var]) -> compat.Expr | None:
    """Return the condition as TIR, or None if it has a size or an operation that is not known."""

    def read(node: Any) -> compat.Expr:
        if isinstance(node, ast.Name):
            return sizes[node.id]
        if isinstance(node, ast.Constant):
            return tirx.const(node.value, "int64")
        if isinstance(node, ast.UnaryOp):
            return read(node.operand) * -1
        if isinstance(node, ast.BinOp):
            return _OPERATIONS[type(node.op)](read(node.left), read(node.right))
        if isinstance(node, ast.Compare):
            return _OPERATIONS[type(node.ops[0])](read(node.left), read(node.comparators[0]))
        return _OPERATIONS[node.func.id](*map(read, node.args))

    try:
        return read(ast.parse(text, mode="eval").body)
    except KeyError:
        return None


@tvm.transform.module_pass(opt_level=0, name="CheckSizes")
class CheckSizes:
    """Has the host check each condition once its sizes are known. Run it on impure functions."""

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder = relax.BlockBuilder(mod)
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function) and CONDITIONS_ATTRIBUTE in func.attrs:
                builder.update_func(name, _with_checks(func, builder))
        return builder.get()


def _with_checks(func: relax.Function, builder: relax.BlockBuilder) -> relax.Function:
    waiting = [str(text) for text in func.attrs[CONDITIONS_ATTRIBUTE]]
    known: dict[str, tirx.Var] = {}
    places: dict[str, str] = {}

    def checks(values: Iterable[relax.Var]) -> list[relax.Binding]:
        for value in values:
            for size, place in _sizes_in(value):
                known.setdefault(compat.name_of(size), size)
                places.setdefault(compat.name_of(size), place)
        ready = [text for text in waiting if parse(text, known) is not None]
        waiting[:] = [text for text in waiting if text not in ready]
        if not ready:
            return []
        callee = builder.add_func(_checker(ready, places), "check_sizes")
        call = builder.normalize(relax.Call(callee, list(map(compat.as_argument, known.values()))))
        return [relax.VarBinding(relax.Var("checked", compat.type_of(call)), call)]

    bindings = checks(func.params)
    for binding in (binding for block in func.body.blocks for binding in block.bindings):
        bindings.append(binding)
        if isinstance(binding, relax.MatchCast):
            bindings += checks([binding.var])
    body = relax.SeqExpr([relax.BindingBlock(bindings)], func.body.body)
    checked = relax.Function(func.params, body, compat.type_of(func).ret, func.is_pure, func.attrs)
    return builder.normalize(checked.without_attr(CONDITIONS_ATTRIBUTE))


def _sizes_in(value: relax.Var) -> list[tuple[tirx.Var, str]]:
    """Return the sizes that a parameter or a `match_cast` defines, each with its description."""
    name = compat.name_of(value)
    if compat.is_scalar(value):
        return [(value, f"`{name}`")]
    kind = compat.type_of(value)
    shape = getattr(getattr(kind, "shape", kind), "values", None) or ()
    is_tensor = isinstance(kind, compat.TensorType)
    return [
        (size, f"{name}.shape[{axis}]" if is_tensor else compat.name_of(size))
        for axis, size in enumerate(shape)
        if isinstance(size, tirx.Var)
    ]


def _checker(conditions: list[str], places: dict[str, str]) -> tirx.PrimFunc:
    sizes = {name: tirx.Var(name, "int64") for name in places}

    def check(text: str) -> tirx.Stmt:
        readable = re.sub(r"\w+", lambda word: places.get(word[0], word[0]), text)
        return compat.assertion(parse(text, sizes), f"the model was exported only for {readable}")

    checks = [check(text) for text in conditions]
    body = tirx.SeqStmt(checks) if len(checks) > 1 else checks[0]
    return compat.scheduled_kernel(list(sizes.values()), body).with_attr(
        compat.IS_HOST_FUNCTION, True
    )
