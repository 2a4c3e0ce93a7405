"""The sweep's norms with a quantiser, a short sum or padding, as Relax graphs.

A graph has its samples on the second axis, as all of the sweep's do.
"""

from collections.abc import Callable

import tvm
from tvm import relax
from tvm.relax import op

from .. import compat
from ..profile.records import Case
from .cases import (
    CAUSAL_PAD,
    CAUSAL_PADDING,
    E2M1_EDGES,
    E2M1_MAX,
    E2M1_SIGN,
    EPS,
    HIGH_NIBBLE,
    NVFP4,
    NVFP4_GROUP,
    NVFP4_SCALES,
    STREAMS,
)

Emit = Callable[[relax.Expr], relax.Expr]


def graph_with_neighbours(case: Case) -> tvm.IRModule:
    x = [1, case.rows, *case.sample]
    body, shapes = {
        NVFP4: (_nvfp4, [x, x[-1:]]),
        STREAMS: (_streams, [x, [*x[:-1], 1], x[-1:]]),
        CAUSAL_PAD: (_causal_pad, [x, x[2:3]]),
    }[case.op]
    params = [
        relax.Var(f"input{at}", compat.TensorType(shape, case.dtype))
        for at, shape in enumerate(shapes)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            output = builder.emit_output(relax.Tuple(body(builder.emit, case, params)))
        builder.emit_func_output(output)
    return builder.get()


def _nvfp4(emit: Emit, case: Case, inputs: list[relax.Var]) -> list[relax.Expr]:
    def byte(number: int) -> relax.Expr:
        return relax.const(number, "uint8")

    y = emit(op.astype(op.nn.rms_norm(*inputs, [-1], EPS), "float32"))
    groups = emit(op.reshape(y, [1, case.rows, -1, NVFP4_GROUP]))
    largest = op.max(op.abs(groups), [-1], True)
    scale = op.clip(largest / relax.const(E2M1_MAX), *NVFP4_SCALES)
    scale = emit(op.astype(scale, "float8_e4m3fn"))
    scaled = emit(op.reshape(groups / op.astype(scale, "float32"), [1, case.rows, case.width]))
    size = emit(op.abs(scaled))
    code = op.astype(scaled < relax.const(0.0), "uint8") * byte(E2M1_SIGN)
    for edge in E2M1_EDGES:
        code = emit(code + op.astype(size > relax.const(edge), "uint8"))
    low, high = (op.strided_slice(code, [2], [first], [case.width], [2]) for first in (0, 1))
    return [scale, emit(low + high * byte(HIGH_NIBBLE))]


def _streams(emit: Emit, case: Case, inputs: list[relax.Var]) -> list[relax.Expr]:
    streams, shares, weight = inputs
    mixed = op.sum(op.astype(streams, "float32") * op.astype(shares, "float32"), [2])
    return [emit(op.nn.rms_norm(op.astype(mixed, case.dtype), weight, [-1], EPS))]


def _causal_pad(emit: Emit, case: Case, inputs: list[relax.Var]) -> list[relax.Expr]:
    x = emit(op.astype(inputs[0], "float32"))
    weight = op.astype(op.reshape(inputs[1], [-1, 1, 1, 1]), "float32")
    y = x * op.rsqrt(op.mean(x * x, [2], True) + relax.const(EPS)) * weight
    widths = [0, 0] * 3 + [width for pair in CAUSAL_PADDING for width in pair]
    return [emit(op.nn.pad(op.astype(op.nn.silu(y), case.dtype), widths))]
