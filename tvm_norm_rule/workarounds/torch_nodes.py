"""Converts each node of a PyTorch program rightly, or refuses it.

A converter's result is held to the shape and the type that PyTorch recorded. Where it differs, or
the converter ignored an argument, PyTorch's decomposition of that one node takes its place.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import relax, tirx

from .. import compat
from ..frontend.limits import Mistranslated
from ..frontend.torch_bits import is_e8m0
from .torch_promotion import dtype_name, with_promotion
from .torch_spellings import Spelling, decomposition_of, spelling_for

Converter = Callable[[Any, Any], Any]  # of an fx node and TVM's importer
# In the metadata of a node that a spelling has made: the operators that it stands for.
_STANDS_FOR = "tvm_norm_rule.stands_for"


def convert_rightly(convert: Converter | None, node: Any, importer: Any) -> Any:
    """Convert the node with `convert` if that is right for it, and else by another spelling."""
    spelling = spelling_for(node, convert is not None, importer.decompositions)
    if spelling:
        return _spelled_out(spelling, node, importer)
    assert convert, "operators without a converter are refused before the import"
    try:
        result = with_promotion(convert, node, importer)
        if not _is_statistic(node):
            _check_type(result, node.meta.get("val"))
        return result
    except Mistranslated as fault:
        spelling = decomposition_of(node.target)
        if not spelling:
            raise
        try:
            return _spelled_out(spelling, node, importer)
        except Mistranslated:
            raise fault from None


def _is_statistic(node: Any) -> bool:
    """Return whether it is a layer norm's mean or rstd, which are float32 here as on CUDA."""
    is_item = node.target is operator.getitem
    return is_item and node.args[0].target is torch.ops.aten.native_layer_norm.default


def _check_type(result: Any, recorded: Any) -> None:
    """Compare a tensor with PyTorch's. One of several results is compared where it is used."""
    if not isinstance(recorded, torch.Tensor):
        return
    found = compat.type_of(result) if isinstance(result, relax.Expr) else None
    if not isinstance(found, compat.TensorType):
        raise Mistranslated("Its converter gives no tensor.")
    dtype = compat.tensor_dtype(result)
    shape = list(found.shape.values) if isinstance(found.shape, relax.ShapeExpr) else []
    wanted = "uint8" if is_e8m0(recorded) else dtype_name(recorded.dtype)
    differs = any(
        isinstance(own, tirx.IntImm) and isinstance(size, int) and own.value != size
        for own, size in zip(shape, recorded.shape)
    )
    if differs or found.ndim not in (-1, recorded.ndim) or dtype != wanted:
        raise Mistranslated(
            f"Its converter gives {dtype}[{', '.join(map(str, shape))}], where PyTorch has "
            f"{dtype_name(recorded.dtype)}{list(recorded.shape)}."
        )


def _spelled_out(spelling: Spelling, node: Any, importer: Any) -> Any:
    """Trace the spelling on the node's arguments, and convert the nodes that it makes."""
    stands_for = (*node.meta.get(_STANDS_FOR, ()), node.target)
    if stands_for.count(node.target) > 1:
        raise Mistranslated("PyTorch's decomposition of it needs it again.")
    traced = _traced(spelling, node, importer.decompositions)
    env = importer.env
    operands = iter(node.all_input_nodes)
    for step in traced.graph.nodes:
        if step.op == "placeholder":
            env[step] = env[next(operands)]
        elif step.op == "get_attr":
            env[step] = relax.const(importer.tensor_in_tvm(getattr(traced, step.target)))
        elif step.op == "call_function":
            step.meta[_STANDS_FOR] = stands_for
            step.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
            env[step] = _converter_of(step, importer)(step, importer)
    importer.has_dead_code = True  # a converter may have been tried first
    result = torch.fx.node.map_arg(traced.graph.output_node().args[0], env.__getitem__)
    if isinstance(result, (list, tuple)):
        return tuple(result)
    return result


def _converter_of(step: Any, importer: Any) -> Converter:
    name = step.target.__name__
    schema = getattr(step.target, "_schema", None)
    if name not in importer.convert_map or (schema and schema.is_mutable):
        raise Mistranslated(f"PyTorch's decomposition of it needs `{name}`, which TVM lacks.")
    return importer.convert_map[name]


def _traced(spelling: Spelling, node: Any, decompositions: dict) -> Any:
    operands = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values))
        args, options = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        return spelling(*args, **options)

    recorded = [operand.meta["val"] for operand in operands]
    dynamic = _dynamic_sizes(recorded)
    mode = detect_fake_mode([*recorded, node.meta.get("val")]) or FakeTensorMode()
    with mode, enable_python_dispatcher(), torch.no_grad():
        # The tracer tells tensors apart by identity, and two nodes may have recorded the same one.
        values = [each.detach() if isinstance(each, torch.Tensor) else each for each in recorded]
        traced = make_fx(torch.func.functionalize(call), decompositions)(*values)
    if len(_dynamic_sizes(recorded)) < len(dynamic):
        raise Mistranslated("PyTorch's decomposition of it takes no dynamic size.")
    traced.graph.eliminate_dead_code()
    return traced


def _dynamic_sizes(values: list[Any]) -> list[Any]:
    sizes = (size for each in values for size in getattr(each, "shape", [each]))
    return [
        size for size in sizes if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]
