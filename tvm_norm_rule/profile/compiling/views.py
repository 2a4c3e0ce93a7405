"""Finds the kernels that a build turns into views, and so never launches."""

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ... import compat
from ...pipeline import stock_scheduling
from ...workarounds.quick_parsing import quick_parsing
from .traffic import inlined


def with_reshapes_as_views(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Turn reshapes into views as TVM does, which judges each kernel as it is scheduled."""
    mod = mod.clone()
    originals = {name: f for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}
    for name, func in originals.items():
        mod[name] = _as_judged(func, target) or func.with_body(tirx.Evaluate(0))
    mod = relax.transform.RewriteDataflowReshape()(mod)
    mod.update(tvm.IRModule(originals))
    return mod


def _as_judged(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc | None:
    """Return the function as it is scheduled, if it may be a reshape."""
    tensors = [buffer for buffer in compat.buffer_params(func) if buffer is not None]
    try:
        # Scheduling makes one block of a chain, and can hide a reshape of a symbolic size.
        if not relax.analysis.has_reshape_pattern(inlined(func) if len(tensors) == 2 else func):
            return None
        with target, quick_parsing():
            schedule = tvm.transform.Sequential(stock_scheduling(target))
            func = schedule(tvm.IRModule({"main": func}))["main"]
        return func if relax.analysis.has_reshape_pattern(func) else None
    except (ValueError, RuntimeError):  # from 2^31 elements on, so those stay kernels
        return None
