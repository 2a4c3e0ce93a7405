"""Makes the compiled model write what the PyTorch program writes: its inputs and its buffers.

TVM's importer drops those writes without a word.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from .. import compat
from ..workarounds.torch_arguments import by_tvm
from ..writes.kernels import Write, copy_of, emit_in_place, emit_on_copy
from ..writes.order import written_by
from ..writes.place import Place
from ..writes.state import held_buffer
from .spelling import converted
from .torch_norms import arguments_of
from .torch_views import Assignment, Node, Step, assignment_of, is_masked, updates_to


def written_tensors(program: Any) -> dict[str, tuple[Node, Node]]:
    """Return the placeholder and the last value of each tensor that is written, by its name."""
    signature = program.graph_signature
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    by_target = {spec.target or spec.arg.name: spec.arg.name for spec in signature.input_specs}
    return {
        spec.target: (placeholders[by_target[spec.target]], last)
        for spec, last in zip(signature.output_specs, program.graph.output_node().args[0])
        if spec.kind.name.endswith("_MUTATION")
    }


def restore_writes(program: Any, keeps_params: bool) -> None:
    """Put the writes back into the program's graph, as nodes that `RESTORED` can import."""
    graph = program.graph
    output = graph.output_node()
    kinds = {spec.arg.name: spec.kind.name for spec in program.graph_signature.input_specs}
    stored = {**program.state_dict, **program.constants}
    last_versions = []
    for name in written_tensors(program):
        tensor, last = written_tensors(program)[name]  # an earlier write may have replaced it
        is_given = kinds[tensor.name] == "USER_INPUT" or (
            keeps_params and kinds[tensor.name] == "PARAMETER"
        )
        if name in stored:
            _check_unshared(name, stored)
        updates = updates_to(last)
        is_in_parts = bool(updates) and updates[0].base is tensor
        if not is_given:
            tensor = _as_state(tensor, name, stored[name])

        if is_in_parts:
            for update in updates:
                with graph.inserting_before(update.result):
                    for assignment in update.assignments:
                        tensor = _write_node(tensor, assignment, name)
                update.result.replace_all_uses_with(tensor)
        else:  # behind all that reads the old values
            with graph.inserting_before(output):
                tensor = _write_node(tensor, Assignment((), last), name)
            if last.op != "placeholder" and last.target not in (state, write_in_place):
                output.replace_input_with(last, tensor)
            _set_result(program, name, tensor)
        last_versions.append(tensor)

    for result in output.all_input_nodes:
        if result not in last_versions:
            with graph.inserting_before(output):
                output.replace_input_with(result, _call(graph, apart_from_writes, result))
    graph.eliminate_dead_code()


# The targets of the nodes that `restore_writes` adds. Only their names matter.
def state(*_: Any) -> None:
    """Stand for a tensor that the library holds and writes."""


def write_in_place(*_: Any) -> None:
    """Stand for a tensor behind a write to it."""


def apart_from_writes(*_: Any) -> None:
    """Stand for a result that must not change when a tensor is written in a later call."""


def _call(graph: Any, target: Callable[..., None], like: Node, *args: Any) -> Node:
    node = graph.call_function(target, (like, *args))
    node.meta["val"] = like.meta.get("val")
    return node


def _write_node(tensor: Node, assignment: Assignment, name: str) -> Node:
    args = (assignment.steps, assignment.value, assignment.accumulates, name)
    return _call(tensor.graph, write_in_place, tensor, *args)


def _set_result(program: Any, name: str, last: Node) -> None:
    output = program.graph.output_node()
    pairs = zip(program.graph_signature.output_specs, output.args[0])
    output.args = (tuple(last if spec.target == name else node for spec, node in pairs),)


def _as_state(placeholder: Node, name: str, initial: Any) -> Node:
    graph = placeholder.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = _call(graph, state, placeholder, name)
    node.meta["initial"] = initial
    placeholder.replace_all_uses_with(node, lambda user: user is not node)
    return node


def check_unshared(program: Any, write: Node) -> None:
    """Refuse a write to a stored tensor that overlaps another, before PyTorch fails to trace it."""
    tensor = write
    # A view or an earlier write gives the tensor that it takes, as its schema says.
    while (schema := getattr(tensor.target, "_schema", None)) and _gives_an_alias(schema):
        tensor = tensor.args[0]
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    stored = {**program.state_dict, **program.constants}
    if names.get(tensor.name) in stored:
        _check_unshared(names[tensor.name], stored)


def _gives_an_alias(schema: Any) -> bool:
    return len(schema.returns) == 1 and schema.returns[0].alias_info is not None


def _check_unshared(name: str, stored: dict[str, Any]) -> None:
    """Refuse a tensor that overlaps another, which would not see the write."""

    def span(tensor: Any) -> range:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())

    own = span(stored[name])
    for other, tensor in stored.items():
        if other != name and hasattr(tensor, "data_ptr") and tensor.numel():
            theirs = span(tensor)
            if own.start < theirs.stop and theirs.start < own.stop:
                raise ValueError(
                    f"The model writes to `{name}` in place, which shares its memory with "
                    f"`{other}`. The compiled model would keep them apart, so give it just one."
                )


def _state(node: Any, importer: Any) -> relax.Expr:
    import torch

    initial = node.meta["initial"].detach().cpu().contiguous()
    data = initial.reshape(-1).view(torch.uint8).numpy().tobytes()
    dtype = compat.tensor_dtype(importer.env[node.args[0]])
    return importer.block_builder.emit(held_buffer(node.args[1], data, list(initial.shape), dtype))


def _write_in_place(node: Any, importer: Any) -> relax.Expr:
    tensor, steps, value, accumulates, name = node.args
    write = _write(tensor, Assignment(steps, value, accumulates), name, importer)
    return emit_in_place(importer.block_builder, write)


def _apart_from_writes(node: Any, importer: Any) -> relax.Expr:
    """Copy a result that is a written tensor itself, as TVM imports `clone` as nothing."""
    builder = importer.block_builder
    result = importer.env[node.args[0]]
    value = result
    while isinstance(value, relax.Var):
        value = builder.lookup_binding(value)
    return builder.emit(copy_of(builder, result)) if written_by(value) else result


def _write(tensor: Node, assignment: Assignment, name: str, importer: Any) -> Write:
    target = importer.env[tensor]
    place = Place(list(importer.shape_of(target)))
    for method, *args in assignment.steps:
        place = getattr(place, method)(*_in_relax(args, importer))
    value = importer.env[assignment.value]
    return Write(target, place, value, name, assignment.accumulates)


def _in_relax(argument: Step | Any, importer: Any) -> Any:
    """Return an argument of a step with Relax's tensors and sizes in place of PyTorch's."""
    import torch

    if isinstance(argument, (list, tuple)):
        return [_in_relax(each, importer) for each in argument]
    if isinstance(argument, torch.SymInt):
        return _size(argument.node.expr, importer)
    return importer.env[argument] if isinstance(argument, torch.fx.Node) else argument


def _size(expr: Any, importer: Any) -> compat.Expr:
    """Return a size that PyTorch has in SymPy as TIR."""
    if expr.is_Integer:
        return tirx.const(int(expr), "int64")
    for node, value in importer.env.items():
        known = node.meta.get("val")
        is_tensor = hasattr(known, "shape") and isinstance(value, relax.Var)
        pairs = zip(known.shape, importer.shape_of(value) or ()) if is_tensor else [(known, value)]
        for size, own in pairs:
            # The shape of a later tensor might be one that only the write itself defines.
            is_given = node.op == "placeholder" or not is_tensor
            if is_given and hasattr(size, "node") and size.node.expr == expr:
                return own
    operations: dict[str, Callable[..., compat.Expr]] = {
        "Add": lambda *terms: sum(terms[1:], terms[0]),
        "Mul": lambda *factors: math.prod(factors[1:], start=factors[0]),
        "FloorDiv": tirx.floordiv,
        "Min": tirx.min,
        "Max": tirx.max,
    }
    if type(expr).__name__ not in operations:
        raise ValueError(f"The size {expr} is not known before the write.")
    return operations[type(expr).__name__](*(_size(each, importer) for each in expr.args))


def _on_copy(node: Any, importer: Any) -> relax.Expr:
    """Convert a scattering operator whose result is a new tensor."""
    assignment = assignment_of(node)
    assert assignment
    write = _write(node.args[0], assignment, node.args[0].name, importer)
    return emit_on_copy(importer.block_builder, write)


def _index_put(node: Any, importer: Any) -> relax.Expr:
    """Convert it with any axes left whole, with negative indices, and with a mask."""
    if not is_masked(node):
        return _on_copy(node, importer)
    args = arguments_of(node)
    emit = importer.block_builder.emit
    *whole, mask = args["indices"]
    rank = node.meta["val"].ndim
    later_axes = rank - len(whole) - mask.meta["val"].ndim
    values = args["values"].meta["val"].shape
    if any(whole) or any(size != 1 for size in values[: max(len(values) - later_axes, 0)]):
        raise ValueError("A mask is taken only alone, and with one value for all that it selects.")
    old = importer.env[args["self"]]
    new = importer.env[args["values"]]
    new = emit(
        relax.op.reshape(new, list(importer.shape_of(new))[max(len(values) - later_axes, 0) :])
    )
    new = converted(emit, new, compat.tensor_dtype(old))
    selected = converted(emit, importer.env[mask], "bool")
    if later_axes:
        selected = emit(relax.op.expand_dims(selected, list(range(-later_axes, 0))))
    return emit(
        relax.op.where(selected, relax.op.add(old, new) if args["accumulate"] else new, old)
    )


def _slice_scatter(node: Any, importer: Any) -> relax.Expr:
    """Check a start that is given at run time. TVM's own takes static places only."""
    start = arguments_of(node)["start"]
    return _on_copy(node, importer) if hasattr(start, "meta") else by_tvm(node, importer)


def _select_scatter(node: Any, importer: Any) -> relax.Expr:
    """Choose between the old and the new elements, as PyTorch's decomposition does."""
    args = arguments_of(node)
    if not isinstance(args["index"], int):
        return _on_copy(node, importer)
    emit = importer.block_builder.emit
    old = importer.env[args["self"]]
    axis = args["dim"] % node.meta["val"].ndim
    shape = list(importer.shape_of(old))
    start = shape[axis] * -1 if args["index"] < 0 else tirx.const(0, "int64")
    places = emit(relax.op.arange(start, start + shape[axis], dtype="int64"))
    places = emit(relax.op.reshape(places, [shape[axis], *[1] * (len(shape) - axis - 1)]))
    new = converted(emit, importer.env[args["src"]], compat.tensor_dtype(old))
    is_new = relax.op.equal(places, relax.const(args["index"], "int64"))
    return emit(relax.op.where(is_new, relax.op.expand_dims(new, axis), old))


RESTORED: dict[str, Callable[[Any, Any], Any]] = {
    state.__name__: _state,
    write_in_place.__name__: _write_in_place,
    apart_from_writes.__name__: _apart_from_writes,
}
CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "index_copy.default": _on_copy,
    "index_put.default": _index_put,
    "select_scatter.default": _select_scatter,
    "slice_scatter.default": _slice_scatter,
}
