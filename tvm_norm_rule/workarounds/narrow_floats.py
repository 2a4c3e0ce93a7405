"""Rounds to bfloat16 and fp8 as the function says.

Where the target lacks such a type, TVM computes it in a wider one and rounds only what it stores
to a tensor. So `x.to(fp8).float()` gives `x`. Its conversions of fp8 then know no zero, subnormal
or NaN: it loads the e4m3fn 0 as 0.0078. On any target, it saturates every conversion to fp8.
"""

from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from .. import compat
from ..codegen.tir import assign, sequence, with_unrolled_vectors
from ..compat import Buffer, Expr
from .float_bits import code_type, decoded, encoded, rounded, without_round_trips

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
NARROW_TYPES = ("bfloat16", *FP8_TYPES)
_HOLDS_FP8 = "float16"  # every value of both types, exactly
_ATTRIBUTE = "tvm_norm_rule.emulated"
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)


def with_emulated(func: tirx.PrimFunc, emulated: Collection[str]) -> tirx.PrimFunc:
    """Spell out all conversions of the types that the target lacks. A second run does nothing."""
    if not emulated or _ATTRIBUTE in func.attrs:
        return func
    fp8_types = set(FP8_TYPES) & set(emulated)
    repaired = _with_wide_intermediates(_with_roundings(func, emulated), fp8_types)
    repaired = _with_fp8_codes(_with_bit_casts(repaired, emulated), fp8_types)
    if repaired.same_as(func):
        return func
    return repaired.with_body(without_round_trips(repaired.body)).with_attr(_ATTRIBUTE, True)


@tirx.transform.prim_func_pass(opt_level=0, name="EmulateFp8OnTheCpu")
def emulate_fp8_on_the_cpu(func: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """Do that in a function that TVM builds by itself, as it does to fold a weight's conversion."""
    is_for_cpu = "target" in func.attrs and func.attrs["target"].kind.name == "llvm"
    has_fp8 = any(b is not None and str(b.dtype) in FP8_TYPES for b in compat.buffer_params(func))
    return with_emulated(func, NARROW_TYPES) if is_for_cpu and has_fp8 else func


def _with_roundings(func: tirx.PrimFunc, emulated: Collection[str]) -> tirx.PrimFunc:
    """Round each result of an emulated type in float32, where TVM cannot drop that."""
    # TVM has to recognise the step of a reduction.
    blocks = compat.nodes_in(func.body, compat.SBlock)
    stores = (
        s for b in blocks if b.init is not None for s in compat.nodes_in(b.body, tirx.BufferStore)
    )
    totals = {store.buffer for store in stores}

    def is_total(operand: Expr) -> bool:
        return isinstance(operand, compat.Load) and compat.loaded_buffer(operand) in totals

    def rewrite(node: Expr) -> Expr:
        dtype = compat.dtype_of(node)
        if dtype not in emulated:
            return node
        if isinstance(node, tirx.Cast):
            return tirx.Cast(dtype, rounded(node.value.astype("float32"), dtype))
        if isinstance(node, compat.Call):
            is_exact = not compat.is_arithmetic(node) or not _is_on_own_type(node)
        else:
            is_exact = isinstance(node, tirx.Add) and is_total(node.a)
        return node if is_exact else tirx.Cast(dtype, rounded(tirx.Cast("float32", node), dtype))

    body = compat.map_nodes(func.body, (tirx.Cast, compat.Call, *_ARITHMETIC), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def _is_on_own_type(call: Expr) -> bool:
    """Tell a function such as `exp` from a choice, or from a `reinterpret` of an integer."""
    return all(compat.dtype_of(arg) == compat.dtype_of(call) for arg in call.args)


def _with_wide_intermediates(func: tirx.PrimFunc, fp8_types: Collection[str]) -> tirx.PrimFunc:
    """Allocate float16 in place of fp8. TVM does so too, unless it uses that memory twice."""
    blocks = compat.nodes_in(func.body, compat.SBlock)
    allocated = [buffer for block in blocks for buffer in block.alloc_buffers]
    allocated += [stmt.buffer for stmt in compat.nodes_in(func.body, tirx.AllocBuffer)]
    wide = {
        b: tirx.decl_buffer(b.shape, _HOLDS_FP8, b.name, scope=b.scope(), layout=None)
        for b in allocated
        if str(b.dtype) in fp8_types
    }

    def rewrite(node: Any) -> Any:
        if isinstance(node, compat.SBlock):
            return _with_other_buffers(node, wide)
        buffer = compat.loaded_buffer(node) if isinstance(node, compat.Load) else node.buffer
        if buffer not in wide:
            return node
        if isinstance(node, compat.Load):
            return tirx.Cast(str(buffer.dtype), wide[buffer][tuple(node.indices)])
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(wide[buffer], tirx.Cast(_HOLDS_FP8, node.value), node.indices)
        return tirx.AllocBuffer(wide[buffer])

    kinds = (compat.Load, tirx.BufferStore, tirx.AllocBuffer, compat.SBlock)
    return func.with_body(compat.map_nodes(func.body, kinds, rewrite)) if wide else func


def _with_other_buffers(block: Any, others: Mapping[Buffer, Buffer]) -> tirx.Stmt:
    def moved(region: Any) -> Any:
        buffer = compat.loaded_buffer(region)
        return tirx.BufferRegion(others.get(buffer, buffer), region.region)

    reads, writes = list(map(moved, block.reads)), list(map(moved, block.writes))
    allocated = [others.get(buffer, buffer) for buffer in block.alloc_buffers]
    rest = (block.body, block.init, allocated, block.match_buffers, block.annotations)
    return compat.SBlock(block.iter_vars, reads, writes, block.name_hint, *rest)


def _with_bit_casts(func: tirx.PrimFunc, emulated: Collection[str]) -> tirx.PrimFunc:
    """Spell out each view of such a type's bits, as TVM holds its values in a wider type."""

    def rewrite(call: Expr) -> Expr:
        if compat.intrinsic_of(call) != compat.BIT_CAST:
            return call
        (value,) = call.args
        source, dtype = compat.dtype_of(value), compat.dtype_of(call)
        if source not in emulated and dtype not in emulated:
            return call
        code = _code_of(value) if source in emulated else tirx.reinterpret(code_type(source), value)
        if dtype in emulated:
            return tirx.Cast(dtype, decoded(code, dtype))
        return tirx.reinterpret(dtype, code)

    body = compat.map_nodes(func.body, (compat.Call,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def _with_fp8_codes(func: tirx.PrimFunc, fp8_types: Collection[str]) -> tirx.PrimFunc:
    """Load and store each tensor of such a type by its bytes."""

    def is_coded(buffer: Buffer) -> bool:
        return str(buffer.dtype) in fp8_types

    def stores_codes(loop: tirx.For) -> bool:
        return any(is_coded(store.buffer) for store in compat.nodes_in(loop, tirx.BufferStore))

    def rewrite(node: Any) -> Any:
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else compat.loaded_buffer(node)
        dtype = str(buffer.dtype)
        if not is_coded(buffer):
            return node
        if isinstance(node, compat.Load):
            return tirx.Cast(dtype, decoded(tirx.reinterpret("uint8", node), dtype))
        # It goes through a register, as TVM emulates nothing within a `reinterpret`.
        byte = tirx.decl_buffer((1,), "uint8", "code", scope="local", layout=None)
        return sequence(
            [
                tirx.AllocBuffer(byte),
                assign(byte, _code_of(node.value)),
                tirx.BufferStore(buffer, tirx.reinterpret(dtype, byte[0]), node.indices),
            ]
        )

    func = with_unrolled_vectors(func, stores_codes)
    body = compat.map_nodes(func.body, (compat.Load, tirx.BufferStore), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)


def _code_of(value: Expr) -> Expr:
    return encoded(tirx.Cast("float32", value), compat.dtype_of(value))


def cast_without_saturation(emit: Any, x: relax.Expr, dtype: str) -> relax.Expr:
    """Convert to fp8, with infinity or else NaN for what is beyond the type's range."""
    info = ml_dtypes.finfo(dtype)
    half_step = float(info.eps) * 2.0 ** (info.maxexp - 2)
    wide = emit(relax.op.astype(x, "float32")) if compat.tensor_dtype(x) != "float32" else x
    limit = relax.const(float(info.max) + half_step, "float32")
    if dtype == "float8_e4m3fn":  # it has no infinity, and a tie goes to its largest value
        beyond = relax.op.greater(relax.op.abs(wide), limit)
        return emit(relax.op.astype(relax.op.where(beyond, relax.const(np.nan), wide), dtype))

    result = emit(relax.op.astype(wide, dtype))
    rank = compat.type_of(x).ndim
    for sign in (1, -1):
        # It is loaded from memory, as TVM would saturate a number in the code too.
        infinity = relax.const(np.full([1] * max(rank, 1), sign * np.inf, dtype), dtype)
        beyond = relax.op.greater_equal(wide if sign > 0 else -wide, limit)
        result = emit(relax.op.where(beyond, infinity, result))
    return result if rank else emit(relax.op.reshape(result, ()))
