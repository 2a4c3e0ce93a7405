"""The sweep's norms with neighbours or at real sizes, as Relax graphs.

Each has its samples on the second axis.
"""

import math

import tvm
from tvm import relax, tirx
from tvm.relax import op

from .. import compat
from ..profile.records import Case
from .cases import EPS, FP8_MAX, GROUPS, PIXELS, SMALLEST_MAXIMUM

# One group of a diffusion model's norm has 4 to 80 channels.
_CHANNELS_IN_GROUP = 8


def block_graph(name: str, dtype: str, width: int) -> tvm.IRModule:
    channels = math.gcd(width, _CHANNELS_IN_GROUP) if name == "group_norm_silu" else width
    sample = {
        "group_norm_silu": (channels, width // channels),
        "channels_first": (width, PIXELS),
        "rms_norm_fp8": (width,),
    }[name]
    # TVM has neither of the other two operators in bfloat16.
    inner = "float32" if dtype == "bfloat16" and name != "rms_norm_fp8" else dtype
    x = relax.Var("x", compat.TensorType((1, tirx.Var("rows", "int64"), *sample), dtype))
    weights = [
        relax.Var(weight, compat.TensorType((channels,), inner))
        for weight in (["weight"] if name == "rms_norm_fp8" else ["weight", "bias"])
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", [x, *weights]):
        with builder.dataflow():
            if name == "rms_norm_fp8":
                results = _quantised(builder, op.nn.rms_norm(x, *weights, [-1], EPS))
            else:
                y = op.astype(x, inner) if inner != dtype else x
                if name == "channels_first":
                    y = op.nn.layer_norm(y, *weights, [2], EPS)
                else:
                    y = op.nn.silu(op.nn.group_norm(y, *weights, 1, 2, [3], EPS))
                results = [op.astype(y, dtype) if inner != dtype else y]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get()


def real_size_graph(case: Case, inner: str) -> tvm.IRModule:
    """Return the norm with all its sizes fixed, computed in the type `inner`."""
    shape = [1, case.rows, *case.sample]
    is_channels_first = case.op in ("group_norm_nchw", "channels_first")
    channel_axis = 2 if is_channels_first else len(shape) - 1
    pixel_axes = [axis for axis in range(2, len(shape)) if axis != channel_axis]
    params = [relax.Var("x", compat.TensorType(shape, case.dtype))]
    for name in ["weight"] if case.op == "rms_norm" else ["weight", "bias"]:
        params.append(relax.Var(name, compat.TensorType([shape[channel_axis]], case.dtype)))

    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            is_converted = inner != case.dtype
            args = [builder.emit(op.astype(p, inner)) if is_converted else p for p in params]
            if case.op == "rms_norm":
                y = op.nn.rms_norm(*args, [channel_axis], EPS)
            elif case.op in ("layer_norm", "channels_first"):
                y = op.nn.layer_norm(*args, [channel_axis], EPS)
            elif case.op == "instance_norm_nhwc":
                y = op.nn.group_norm(*args, shape[channel_axis], channel_axis, pixel_axes, EPS)
            else:
                y = op.nn.silu(op.nn.group_norm(*args, GROUPS, channel_axis, pixel_axes, EPS))
            output = builder.emit_output(
                relax.Tuple([op.astype(y, case.dtype) if is_converted else y])
            )
        builder.emit_func_output(output)
    return builder.get()


def _quantised(builder: relax.BlockBuilder, y: relax.Expr) -> list[relax.Expr]:
    wide = builder.emit(op.astype(y, "float32"))
    largest = op.maximum(op.max(op.abs(wide), [-1], True), relax.const(SMALLEST_MAXIMUM))
    scale = builder.emit(largest / relax.const(FP8_MAX))
    return [op.astype(wide / scale, "float8_e4m3fn"), scale]
