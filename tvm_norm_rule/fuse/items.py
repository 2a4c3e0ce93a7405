"""Keeps FuseOps from breaking a kernel that reads the results of several others.

It replaces each tuple among a group's parameters by the fields that are used, at a position that it
noted before. Where one tuple has become two fields, the next is replaced at the wrong place.
"""

from collections import Counter

from tvm import relax

from .. import compat
from .graph import Node


def endangered_items(nodes: list[Node]) -> set[relax.Var]:
    """Return the fields of tuples that a kernel reads two of, beside a field of another tuple."""
    found = set()
    for kernel in {id(node.kernel): node.kernel for node in nodes if node.kernel}.values():
        operands = {operand for node in kernel for operand in node.operands}
        tuples = {each: of for each in operands if (of := _tuple_of(each)) is not None}
        counts = Counter(of for each, of in tuples.items() if each.kernel is not kernel)
        if len(counts) > 1:
            found |= {each.binding.var for each, of in tuples.items() if counts[of] > 1}
    return found


def _tuple_of(node: Node) -> object | None:
    """Return what stands for the tuple that the node is a field of, or will be once it is fused."""
    if node.region:
        return node.region if len(node.region.bindings) > 1 else None
    return node.args[0] if node.op == "item" else None


def behind_aliases(block: relax.DataflowBlock, items: set[relax.Var]) -> relax.DataflowBlock:
    """Pass each of these through an alias, which FuseOps takes into no group."""
    bindings = []
    for binding in block.bindings:
        if binding.var in items:
            field = relax.DataflowVar("field", compat.type_of(binding.var))
            bindings += [
                relax.VarBinding(field, binding.value),
                relax.VarBinding(binding.var, field),
            ]
        else:
            bindings.append(binding)
    return relax.DataflowBlock(bindings)
