"""Notes on each variable of an imported graph which modules of the model compute it.

The note is the variable's span, which TVM's passes keep, and neither print nor compare. A module
is a path such as `encoder.layers.0.fc1` from PyTorch, and a node's name from ONNX.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import tvm
from tvm import relax

from . import compat

# For an operator that the model calls itself, and none of its submodules.
TOP_LEVEL = "(top level)"
# Sets these spans apart from those that TVM's parser makes of a source file.
_PREFIX = "module "
# The importers' attribute with the user's name for each symbolic size.
SIZE_NAMES_ATTRIBUTE = "tvm_norm_rule.size_names"


def modules_of(binding: relax.Binding) -> list[str]:
    """Return the modules whose work the binding does. The first is the one that it counts for."""
    spans = [binding.value.span, binding.var.span]
    single = (each for span in spans if span for each in getattr(span, "spans", [span]))
    names = (str(span.source_name.name) for span in single if span.source_name)
    return list(dict.fromkeys(n.removeprefix(_PREFIX) for n in names if n.startswith(_PREFIX)))


def span_of(modules: Iterable[str]) -> tvm.ir.Span | None:
    names = (tvm.ir.SourceName(_PREFIX + module) for module in dict.fromkeys(modules))
    spans = [tvm.ir.Span(name, 0, 0, 0, 0) for name in names]
    return tvm.ir.SequentialSpan(spans) if len(spans) > 1 else next(iter(spans), None)


def bindings_in(func: relax.Function) -> Iterator[relax.Binding]:
    return (binding for block in func.body.blocks for binding in block.bindings)


def with_modules(
    func: relax.Function, modules: Mapping[relax.Expr, Sequence[str]]
) -> relax.Function:
    """Note these modules, each given for a variable or for the value that is bound to one."""
    of_variable: dict[relax.Expr, Sequence[str]] = {}
    for binding in bindings_in(func):
        # An alias gets them too, as it may take the place of the variable that it stands for.
        found = modules.get(binding.var) or modules.get(binding.value)
        of_variable[binding.var] = found or of_variable.get(binding.value, ())

    @relax.expr_functor.mutator
    class Noter(relax.PyExprMutator):
        def visit_var_def_(self, var: relax.Var) -> relax.Var:
            if not of_variable.get(var):
                return var
            return type(var)(compat.name_of(var), compat.type_of(var), span_of(of_variable[var]))

        visit_dataflow_var_def_ = visit_var_def_

    return Noter().visit_expr(func) if any(of_variable.values()) else func


def with_modules_of_aliases(func: relax.Function) -> relax.Function:
    """Pass each alias's modules to the variable that it stands for, if that has none."""
    modules: dict[relax.Expr, list[str]] = {}
    for binding in reversed(list(bindings_in(func))):
        if modules_of(binding):
            modules.pop(binding.var, None)
        if isinstance(binding.value, relax.Var):
            modules[binding.value] = modules_of(binding) or modules.get(binding.var, [])
    return with_modules(func, modules) if any(modules.values()) else func
