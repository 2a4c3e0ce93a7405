"""Refuses an ONNX node that its converter has not read whole, or gives another shape or type."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from .. import compat
from ..frontend.limits import Mistranslated
from .narrow_floats import NARROW_TYPES

# These change no value at inference, repeat what a shape says, or ask for less precision than is
# used anyway.
_WITHOUT_EFFECT = {
    "tvm_custom",
    "consumed_inputs",
    "is_test",
    "kernel_shape",
    "momentum",
    "num_outputs",
    "ratio",
    "seed",
    "stash_type",
    "mask_index_type",
}
# The operands that an operator needs only in some of its modes, which are checked by themselves.
_OPTIONAL_OPERANDS = {"Resize": {1, 2}, "Dropout": {1}}
# Shape inference reads only operands such as axes and sizes.
_MOST_ELEMENTS_READ = 64


class _Attributes(dict):
    """Notes each name that is looked up."""

    def __init__(self, attributes: dict) -> None:
        super().__init__(attributes)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)


class _Operands(onnx_input):
    """Notes the position of each operand that is looked at."""

    def __init__(self, operands: Any) -> None:
        super().__init__(operands)
        self.read: set[int] = set()

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return super().__getitem__(at)
        self.read.add(at % max(len(self), 1) if at < 0 else at)
        return list.__getitem__(self, at) if at < len(self) else None

    def __iter__(self) -> Iterator[Any]:
        self.read.update(range(len(self)))
        return super().__iter__()

    def __add__(self, others: Any) -> Any:  # as where an old opset's attribute becomes an operand
        return onnx_input([*self, *others])


def convert_rightly(
    convert: Callable[[Any, dict], relax.Expr], node: Any, inputs: list, attrs: dict, opset: int
) -> relax.Expr:
    """Return `convert(inputs, attrs)`, or raise if that cannot be the node's result."""
    operands, attributes = _Operands(inputs), _Attributes(attrs)
    result = convert(operands, attributes)
    schema = _schema_of(node, opset)
    for attribute in node.attribute:
        name = attribute.name
        if name not in attributes.read | _WITHOUT_EFFECT and not _is_default(attribute, schema):
            raise Mistranslated(f"Its converter ignores {name}={attrs[name]}.")
    for at, operand in enumerate(inputs):
        is_needed = operand is not None and at not in _OPTIONAL_OPERANDS.get(node.op_type, ())
        if is_needed and at not in operands.read:
            raise Mistranslated(f"Its converter ignores the input `{node.input[at]}`.")

    is_tuple = isinstance(compat.type_of(result), relax.TupleType)
    kinds = list(compat.type_of(result).fields) if is_tuple else [compat.type_of(result)]
    for kind in (*kinds, *(compat.type_of(each) for each in inputs if each is not None)):
        _check_number_format(kind)
    inferred = _inferred_types(node, schema, inputs, opset)
    for name, kind in zip(node.output, kinds):
        if name in inferred and isinstance(kind, compat.TensorType):
            wanted = inferred[name].tensor_type
            if not is_tuple and (data := compat.constant_data(result)) is not None:
                # NumPy has computed it, by its own rules of promotion.
                dtype = _dtype_of(wanted) or str(data.dtype)
                result = result if dtype == str(data.dtype) else relax.const(data.numpy(), dtype)
                kind = compat.type_of(result)
            _check_type(name, kind, wanted)
    return result


def _schema_of(node: Any, opset: int) -> Any:
    is_standard = node.domain in ("", "ai.onnx")
    try:
        return onnx.defs.get_schema(node.op_type, opset) if is_standard else None
    except onnx.defs.SchemaError:  # as for ONNX Runtime's layer norms before ONNX had any
        return None


def _is_default(attribute: Any, schema: Any) -> bool:
    """Compare it with the schema's default. Without one, 0 asks for nothing."""
    value = onnx.helper.get_attribute_value(attribute)
    declared = schema.attributes.get(attribute.name) if schema else None
    if declared is not None and declared.default_value.name:
        return bool(value == onnx.helper.get_attribute_value(declared.default_value))
    return not (any(value) if isinstance(value, list) else value)


def _dtype_in_tvm(kind: Any) -> str:
    return str(getattr(kind.dtype, "dtype", kind.dtype))


def _check_number_format(kind: Any) -> None:
    dtype = _dtype_in_tvm(kind) if isinstance(kind, compat.TensorType) else ""
    if dtype.startswith(("float8_", "float6_", "float4_")) and dtype not in NARROW_TYPES:
        raise Mistranslated(f"TVM converts {dtype} wrongly.")


def _dtype_of(tensor_type: Any) -> str | None:
    number = tensor_type.elem_type
    return str(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))) if number else None


def _sizes_of(kind: Any) -> list[int | None] | None:
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None
    return [size.value if isinstance(size, tirx.IntImm) else None for size in kind.shape.values]


def _inferred_types(node: Any, schema: Any, inputs: list, opset: int) -> dict[str, Any]:
    """Return what ONNX infers from the operands, if TVM has each of them as a tensor."""
    given = {name: each for name, each in zip(node.input, inputs) if each is not None}
    kinds = {name: compat.type_of(each) for name, each in given.items()}
    if schema is None or not all(isinstance(kind, compat.TensorType) for kind in kinds.values()):
        return {}
    constants = {name: compat.constant_data(each) for name, each in given.items()}
    try:
        types = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(np.dtype(_dtype_in_tvm(kind))), _sizes_of(kind)
            )
            for name, kind in kinds.items()
        }
        values = {
            name: onnx.numpy_helper.from_array(data.numpy(), name)
            for name, data in constants.items()
            if data is not None and np.prod(data.shape) <= _MOST_ELEMENTS_READ
        }
        imports = [onnx.helper.make_opsetid("", opset)]
        return dict(
            onnx.shape_inference.infer_node_outputs(schema, node, types, values, None, imports)
        )
    except (TypeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return {}  # an unknown type, or a node that TVM takes although ONNX would not


def _check_type(name: str, kind: Any, wanted: Any) -> None:
    dtype, sizes = _dtype_in_tvm(kind), _sizes_of(kind)
    wanted_sizes = [
        dim.dim_value if dim.HasField("dim_value") else None for dim in wanted.shape.dim
    ]
    differs = _dtype_of(wanted) not in (None, dtype)
    if sizes is not None and wanted.HasField("shape"):
        pairs = zip(sizes, wanted_sizes)
        differs |= len(sizes) != len(wanted_sizes)
        differs |= any(None not in (own, size) and own != size for own, size in pairs)
    if differs:
        raise Mistranslated(
            f"Its converter gives `{name}` as {dtype}{sizes}, where ONNX has "
            f"{_dtype_of(wanted)}{wanted_sizes}."
        )
