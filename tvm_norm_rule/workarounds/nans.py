"""Has a maximum or a minimum give NaN for a NaN, as in PyTorch, ONNX and NumPy.

CUDA's drops it, and LLVM's keeps it only as the second operand. So `relu`, `clamp`, `amax` and
pooling hide a NaN. TVM also starts a maximum at the least finite number, and not at -infinity.
"""

import math
import re
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from .. import compat
from ..codegen.tir import with_unrolled_vectors
from ..compat import Expr
from ..ir.values import literal_of

_ATTRIBUTE = "tvm_norm_rule.keeps_nans"
# A softmax is NaN wherever its maximum would be.
_SOFTMAX_MAXIMUM = "T_softmax_maxelem"
# TVM's CUDA has no choice between wider vectors.
_MOST_LANES = 4


def extreme(is_maximum: bool, a: Expr, b: Expr) -> Expr:
    """Return the greater or the lesser, which is NaN if either is. It names each twice or more."""
    if literal_of(a) is not None:
        a, b = b, a
    loses = a < b if is_maximum else b < a
    return tirx.Select(loses if _is_number(b) else tirx.Or(loses, is_nan(b)), b, a)


def is_nan(value: Expr) -> Expr:
    """Test it in float32, as TIR has no such test for bfloat16."""
    dtype = compat.dtype_of(value)
    return tirx.isnan(value.astype(re.sub(r"^(bfloat16|float8_e\dm\d(fn)?)", "float32", dtype)))


def _is_number(value: Expr) -> bool:
    number = literal_of(value.value if isinstance(value, tirx.Broadcast) else value)
    return number is not None and not math.isnan(number)


def _extremes_in(stmt: tirx.Stmt) -> list[Expr]:
    return [e for e in compat.nodes_in(stmt, (tirx.Max, tirx.Min)) if "float" in compat.dtype_of(e)]


def keeping_nans(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Mark a function for `rewrite_extremes`, if it has any. TVM cannot schedule their new form."""
    blocks = compat.nodes_in(func.body, compat.SBlock)
    of_softmax = (b for b in blocks if b.name_hint.startswith(_SOFTMAX_MAXIMUM))
    harmless = {each for block in of_softmax for each in _extremes_in(block.body)}
    is_needed = _ATTRIBUTE not in func.attrs and not harmless.issuperset(_extremes_in(func.body))
    return func.with_attr(_ATTRIBUTE, True) if is_needed else func


def without_wide_extremes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Unroll each vectorized loop of a marked function that is too wide for `rewrite_extremes`."""

    def is_too_wide(loop: tirx.For) -> bool:
        return int(loop.extent) > _MOST_LANES and bool(_extremes_in(loop.body))

    return with_unrolled_vectors(func, is_too_wide) if _ATTRIBUTE in func.attrs else func


@tvm.transform.module_pass(opt_level=0, name="RewriteExtremes")
def rewrite_extremes(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Rewrite the marked functions and their kernels, once TVM has lowered their reductions."""
    marked = {name.name_hint for name, func in mod.functions_items() if _ATTRIBUTE in func.attrs}
    marked |= {
        str(func.attrs[compat.GLOBAL_SYMBOL]).removeprefix("__tvm_ffi_")
        for func in mod.functions.values()
        if _ATTRIBUTE in func.attrs and compat.GLOBAL_SYMBOL in func.attrs
    }
    mod = mod.clone() if marked else mod
    for name, func in mod.functions_items():
        if re.sub(r"_kernel(_\d+)?$", "", name.name_hint) in marked:
            body = _from_infinity(func.body)
            mod[name] = func.with_body(compat.map_nodes(body, (tirx.Max, tirx.Min), _with_nan))
    return mod


def _with_nan(node: Expr) -> Expr:
    if "float" not in compat.dtype_of(node):
        return node
    is_maximum = isinstance(node, tirx.Max)
    # Named, or a chain of them would double at each step.
    a, b = (tirx.Var(name, compat.dtype_of(node)) for name in ("a", "b"))
    if _is_number(node.a) or _is_number(node.b):
        value, bound = (node.b, node.a) if _is_number(node.a) else (node.a, node.b)
        return tirx.Let(a, value, extreme(is_maximum, a, bound))
    return tirx.Let(a, node.a, tirx.Let(b, node.b, extreme(is_maximum, a, b)))


def _from_infinity(body: tirx.Stmt) -> tirx.Stmt:
    """Start each running maximum or minimum at an infinity, and not at the last finite number."""
    updates = (s for s in compat.nodes_in(body, tirx.BufferStore) if _is_running_extreme(s))
    running = {store.buffer: isinstance(store.value, tirx.Max) for store in updates}

    def rewrite(store: tirx.BufferStore) -> tirx.Stmt:
        if store.buffer not in running or not isinstance(store.value, tirx.FloatImm):
            return store
        dtype = compat.dtype_of(store.value)
        is_maximum = running[store.buffer]
        if store.value.value != (tirx.min_value if is_maximum else tirx.max_value)(dtype).value:
            return store
        # By its bits, as TVM's CUDA has no infinite constant in 16 bits.
        bits = np.float32(-math.inf if is_maximum else math.inf).view("uint32")
        start = tirx.reinterpret("float32", tirx.const(int(bits), "uint32")).astype(dtype)
        return tirx.BufferStore(store.buffer, start, store.indices)

    return compat.map_nodes(body, (tirx.BufferStore,), rewrite)


def _is_running_extreme(store: tirx.BufferStore) -> bool:
    update = store.value
    if not isinstance(update, (tirx.Max, tirx.Min)) or not isinstance(update.a, compat.Load):
        return False
    return bool(compat.loaded_buffer(update.a).same_as(store.buffer))
