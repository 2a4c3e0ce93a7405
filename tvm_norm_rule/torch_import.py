"""A converter for TVM's torch importer, whose own gives copies of y for mean and rstd."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from . import compat


def torch_convert_map() -> dict[str, Callable[[Any, Any], Any]]:
    """For `from_exported_program(program, custom_convert_map=torch_convert_map())`."""
    return {"native_layer_norm.default": _native_layer_norm}


def _native_layer_norm(node: Any, importer: Any) -> tuple[relax.Var, relax.Var, relax.Var]:
    """(y, mean, rstd). As in PyTorch on CUDA, half precision gives float32 statistics."""
    names = ("input", "normalized_shape", "weight", "bias", "eps")
    args = dict(zip(names, node.args), **node.kwargs)
    op, emit = relax.op, importer.block_builder.emit
    stored = compat.tensor_dtype(importer.env[args["input"]])
    compute = "float64" if stored == "float64" else "float32"

    def convert(value: relax.Expr, dtype: str) -> relax.Expr:
        return value if compat.tensor_dtype(value) == dtype else emit(op.astype(value, dtype))

    x = convert(importer.env[args["input"]], compute)
    axes = list(range(-len(args["normalized_shape"]), 0))
    mean = emit(op.mean(x, axes, keepdims=True))
    centred = emit(x - mean)
    variance = op.mean(centred * centred, axes, keepdims=True)
    rstd = emit(op.rsqrt(variance + relax.const(args["eps"], compute)))
    y = emit(centred * rstd)
    if args["weight"] is not None:
        y = emit(y * convert(importer.env[args["weight"]], compute))
    if args["bias"] is not None:
        y = emit(y + convert(importer.env[args["bias"]], compute))
    return convert(y, stored), mean, rstd
