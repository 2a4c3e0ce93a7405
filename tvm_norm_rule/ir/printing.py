"""Prints a norm as a few lines of maths."""

from collections import Counter

from ..compat import Buffer, Op
from .graph import Access, Branch, Call, Load, Operation, Position, Reduction, Scalar, Value
from .index import Atom, Index, Lookup
from .norm import Norm, Part

# Each with how tightly it binds. Every other operation is printed as a call.
_INFIX = {
    Op.MUL: ("*", 3),
    Op.DIV: ("/", 3),
    Op.ADD: ("+", 2),
    Op.SUB: ("-", 2),
    Op.EQ: ("==", 1),
    Op.NE: ("!=", 1),
    Op.LT: ("<", 1),
    Op.LE: ("<=", 1),
    Op.GT: (">", 1),
    Op.GE: (">=", 1),
    Op.AND: ("and", 0),
}
_TIGHTEST = 4
_REDUCERS = {Op.ADD: "sum", Op.MAX: "row_max", Op.MIN: "row_min"}


def format_norm(norm: Norm) -> str:
    """Return each part's loops, its shared values and its stores. Tensors have flat offsets."""
    names = _tensor_names(norm)
    return "\n".join(line for part in norm.parts for line in _PartPrinter(part, names).lines())


def _tensor_names(norm: Norm) -> dict[Buffer, str]:
    """Give each tensor a name of its own. TVM calls many of them `compute`."""
    accesses = [load.access for part in norm.parts for load in part.loads]
    accesses += [output.access for output in norm.outputs]
    names = {}
    earlier: Counter[str] = Counter()
    for buffer in dict.fromkeys(access.buffer for access in accesses):
        names[buffer] = buffer.name + "'" * earlier[buffer.name]
        earlier[buffer.name] += 1
    return names


class _PartPrinter:
    def __init__(self, part: Part, tensor_names: dict[Buffer, str]) -> None:
        self._part = part
        self._tensor_names = tensor_names
        self._value_names: dict[Value, str] = {}
        self._atom_names: dict[Atom, str] = {
            row: "row" if len(part.rows) == 1 else f"row{at}" for at, row in enumerate(part.rows)
        }

    def lines(self) -> list[str]:
        part = self._part
        uses = Counter(arg for value in part.values for arg in value.args)
        uses.update(value for output in part.outputs for value in output.operands)

        body = []
        for value in part.values:
            is_shared = uses[value] > 1 and not isinstance(value, Scalar)
            if is_shared or isinstance(value, Reduction):
                name = f"t{len(self._value_names)}"
                body.append(f"{name} = {self._expression(value)}")
                self._value_names[value] = name
        conditions = (check.condition for output in part.outputs for check in output.checks)
        body += [f"assert {self._expression(each)}" for each in dict.fromkeys(conditions)]
        for output in part.outputs:
            store = f"{self._element(output.access)} = {self._expression(output.value)}"
            tests = " and ".join(self._index(test.index) for test in output.guard)
            body.append(f"if {tests}: {store}" if tests else store)

        axes = [*part.rows, *filter(None, [part.column])]
        loops = [f"{self._index(axis.index)} < {self._index(axis.extent)}" for axis in axes]
        return [f"for {', '.join(loops) or 'one element'}:", *(f"  {line}" for line in body)]

    def _expression(self, value: Value, outer_binding: int = 0) -> str:
        """Return its text, in brackets if it binds less tightly than what it stands in."""
        if value in self._value_names:
            return self._value_names[value]
        if isinstance(value, Operation) and value.op in _INFIX:
            symbol, binding = _INFIX[value.op]
            left = self._expression(value.args[0], binding)
            right = self._expression(value.args[1], binding + 1)  # rounding is not associative
            text = f"{left} {symbol} {right}"
            return f"({text})" if binding < outer_binding else text
        if isinstance(value, Load):
            return self._element(value.access)
        if isinstance(value, Scalar):
            return _number(value) if value.is_constant else str(value.expr)
        if isinstance(value, Position):
            text = self._index(value.index)
            return text if value.index.atom else f"({text})"
        if isinstance(value, Branch):
            then, otherwise = map(self._expression, value.sides)
            return f"({then} if {self._index(value.condition.index)} else {otherwise})"

        args = [self._expression(arg) for arg in value.args]
        if isinstance(value, Reduction) and value.reducer.group:
            args.append(f"group={value.reducer.group}")
        return f"{_function_name(value)}({', '.join(args)})"

    def _element(self, access: Access) -> str:
        return f"{self._tensor_names[access.buffer]}[{self._index(access.offset)}]"

    def _index(self, index: Index) -> str:
        lookups = {
            atom: self._expression(atom.value, _TIGHTEST)
            for atom in index.atoms
            if isinstance(atom, Lookup)
        }
        return index.format({**self._atom_names, **lookups})


def _number(constant: Scalar) -> str:
    """Round a float to the digits that float32 has, so that an epsilon reads as it was written."""
    number = constant.expr.value
    return f"{number:.7g}" if isinstance(number, float) else str(number)


def _function_name(value: Value) -> str:
    if isinstance(value, Reduction):
        return _REDUCERS[value.reducer.op]
    if isinstance(value, Call):
        return value.intrinsic.rpartition(".")[2]
    assert isinstance(value, Operation)
    return value.dtype if value.op is Op.CAST else value.op.name.lower()
