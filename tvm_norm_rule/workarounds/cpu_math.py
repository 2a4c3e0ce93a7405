"""Calls the C library where TVM's own formula for the CPU cancels. It gives 0 for tanh(1e-9)."""

from tvm import tirx

from .. import compat
from ..compat import Expr

_IN_C = {"tirx.tanh": "tanh", "tirx.atanh": "atanh"}


def with_library_calls(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def rewrite(call: Expr) -> Expr:
        name = _IN_C.get(compat.intrinsic_of(call))
        dtype = compat.dtype_of(call) if name else ""
        if dtype == "float64":
            return tirx.call_pure_extern(dtype, name, *call.args)
        if dtype in ("float16", "float32"):
            wide = tirx.call_pure_extern("float32", f"{name}f", call.args[0].astype("float32"))
            return wide.astype(dtype)
        return call

    body = compat.map_nodes(func.body, (compat.Call,), rewrite)
    return func if body.same_as(func.body) else func.with_body(body)
