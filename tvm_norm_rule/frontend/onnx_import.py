"""TVM's ONNX importer, with the normalisation operators read as ONNX specifies them."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import tvm
from tvm import relax

from .. import compat
from ..modules import with_modules
from ..progress import working_on
from ..workarounds.imported import finish_import
from . import onnx_fused, onnx_norms
from .limits import naming, no_converter
from .onnx_norms import Node
from .whole_norms import emit_whole_norm

_NORMS = onnx_norms.CONVERTERS | onnx_fused.CONVERTERS
# The positions at which a one-element tensor is a part of the formula, and not a weight.
_FORMULA_OPERANDS = {"Pow": slice(1, 2), "Clip": slice(1, 3)}
# These stay in one piece if only their first output is asked for. Each with its kernel's name.
_WHOLE_NORMS = {
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "SimplifiedLayerNormalization": "rms_norm",
    "InstanceNormalization": "instance_norm",
    "GroupNormalization": "group_norm",
    "GroupNorm": "group_norm",
    "SkipLayerNormalization": "skip_layer_norm",
    "SkipSimplifiedLayerNormalization": "skip_rms_norm",
}


# The importer's methods that override none of TVM's.
_HELPERS = ("_knows", "_converted", "_value_of")


@working_on("importing")
def from_onnx(
    model: Any,
    shape_dict: dict[str, list] | None = None,
    dtype_dict: str | dict[str, str] | None = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
) -> tvm.IRModule:
    """Import as `tvm.relax.frontend.onnx.from_onnx` does, with each operator right or refused.

    With `keep_params_in_input`, scalars such as an exponent stay constants and are no parameters.
    """
    import onnx  # here, as only those who call this need it

    if model.ir_version < 3:
        raise ValueError(f"the model's IR version is {model.ir_version}, and TVM reads 3 and later")
    try:
        onnx.checker.check_model(model)
    except Exception as error:  # as in TVM: it refuses much that imports well
        warnings.warn(str(error), stacklevel=3)
    stated = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)
    importer = _importer_class()(shape_dict, dtype_dict, keep_params_in_input, sanitize_input_names)
    mod = importer.from_onnx(model.graph, stated if opset is None else opset)
    mod["main"] = with_modules(mod["main"], importer.modules)
    return finish_import(mod)


@cache
def _importer_class() -> type:
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    from ..workarounds import onnx_nodes, onnx_operators
    from . import onnx_quantisation

    converters = _NORMS | onnx_operators.CONVERTERS | onnx_quantisation.CONVERTERS

    class Importer(ONNXGraphImporter):
        _params: dict[str, tuple]

        def _parse_graph_initializers(self, graph: Any) -> None:
            super()._parse_graph_initializers(graph)
            self.modules: dict[relax.Expr, list[str]] = {}  # the node that has computed each result
            # It holds each list, so that protobuf gives TVM the same object for it.
            self._by_attributes = {id(a := n.attribute): (n, a) for n in _nodes(graph)}
            in_formulas = {
                name
                for node in _nodes(graph)
                for name in node.input[_FORMULA_OPERANDS.get(node.op_type, slice(0))]
            }
            scalars = {
                self._nodes[tensor.name]: tensor
                for tensor in graph.initializer
                if not tensor.dims or (set(tensor.dims) == {1} and tensor.name in in_formulas)
            }
            for tensor in scalars.values():
                self._nodes[tensor.name] = relax.const(self._parse_array(tensor))
            self._params = {name: p for name, p in self._params.items() if p[0] not in scalars}

        def _check_for_unsupported_ops(self, graph: Any) -> None:
            others = {node.op_type for node in graph.node} - set(_NORMS)
            if missing := sorted(name for name in others if not self._knows(name, graph)):
                raise no_converter(", ".join(f"`{name}`" for name in missing))

        def _knows(self, name: str, graph: Any) -> bool:
            try:
                super()._check_for_unsupported_ops(type(graph)(node=[{"op_type": name}]))
            except tvm.error.OpNotImplemented:
                return False
            return True

        def _parse_attr(self, attributes: Any) -> dict[str, Any]:
            """Read empty lists too.

            TVM raises for one, but MeanVarianceNormalization says "all" so.
            """
            # TVM parses these just before it converts their node, which it does not pass on.
            self._node = self._by_attributes[id(attributes)][0]
            empty = {a.name: () for a in attributes if a.type == a.INTS and not a.ints}
            return super()._parse_attr([a for a in attributes if a.name not in empty]) | empty

        def _convert_operator(self, name: str, inputs: list, attrs: dict, opset: int) -> relax.Expr:
            node = self._node
            with naming(lambda: f"`{name}`") if name not in _NORMS else nullcontext():
                convert = partial(self._converted, name, opset)
                result = onnx_nodes.convert_rightly(convert, node, inputs, attrs, opset)
            for each in result.fields if isinstance(result, relax.Tuple) else [result]:
                if node.name and isinstance(each, (relax.Var, relax.Call)):
                    self.modules.setdefault(each, [node.name])
            return result

        def _converted(self, name: str, opset: int, inputs: Any, attrs: dict) -> relax.Expr:
            stock = partial(super()._convert_operator, name, attrs=attrs, opset=opset)
            if name not in converters:
                return self.bb.normalize(stock(inputs))

            def convert(emit: Any, operands: Any) -> relax.Expr:
                node = Node(name, operands, attrs, opset, emit, stock, self._value_of)
                return converters[name](node)

            def first_output(emit: Any, *operands: relax.Expr) -> relax.Expr:
                result = convert(emit, type(inputs)(operands))
                return result[0] if isinstance(result, relax.Tuple) else result

            if name in _WHOLE_NORMS and attrs["tvm_custom"]["num_outputs"] == 1:
                return emit_whole_norm(self.bb, _WHOLE_NORMS[name], first_output, list(inputs))
            return self.bb.normalize(convert(self.bb.emit, inputs))

        def _value_of(self, operand: relax.Expr) -> Any:
            weights = (value for var, value in self._params.values() if var.same_as(operand))
            data = next(weights, compat.constant_data(operand))
            return None if data is None else data.numpy()

    _check_overrides(Importer, ONNXGraphImporter)
    return Importer


def _check_overrides(ours: type, stock: type) -> None:
    """Raise if TVM has renamed a private method. Its own converters would come back in silence."""
    own = [name for name, value in vars(ours).items() if callable(value) and name not in _HELPERS]
    if missing := [name for name in own if not hasattr(stock, name)]:
        raise RuntimeError(
            f"from_onnx does not support TVM {tvm.__version__}, whose ONNX importer has no "
            f"method {', '.join(missing)}"
        )


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
