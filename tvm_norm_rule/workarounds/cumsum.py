"""Puts barriers into TVM's cumsum, whose threads read and write shared memory in one statement.

That is right only while a warp runs in step, which CUDA does not promise from sm_70 on.
"""

from tvm import tirx

from .. import compat
from ..codegen.tir import barrier, sequence, with_loop
from ..compat import Expr

_KERNEL = "gpu_2d_continuous_cumsum"


def with_barriers_in_scan(name: str, func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Have each step of the scan read its addend, wait for all threads, and only then add it."""
    if not name.startswith(_KERNEL):
        return func
    return func.with_body(compat.map_nodes(func.body, (tirx.For,), _in_two_phases))


def _in_two_phases(loop: tirx.For) -> tirx.Stmt:
    """Rewrite `for j: if condition: shared[own + j] += shared[other]`."""
    tests = compat.nodes_in(loop.body, tirx.IfThenElse)
    stores = compat.nodes_in(loop.body, tirx.BufferStore)
    if loop.kind != tirx.ForKind.VECTORIZED or len(tests) != 1 or len(stores) != 1:
        return loop
    (test,), (store,) = tests, stores
    if store.buffer.scope() != "shared" or not isinstance(store.value, tirx.Add):
        return loop

    lets = {bind.var: bind.value for bind in compat.nodes_in(loop.body, tirx.Bind)}
    zero = tirx.const(0, str(store.buffer.dtype))
    read = tirx.Evaluate(tirx.if_then_else(test.condition, store.value.b, zero))
    addend: Expr = tirx.Var("addend", str(store.buffer.dtype))
    before = tirx.Bind(addend, compat.map_nodes(read, (tirx.Var,), lambda v: lets.get(v, v)).value)
    added = tirx.BufferStore(store.buffer, store.value.a + addend, store.indices)
    after = with_loop(loop, body=compat.map_nodes(loop.body, (tirx.BufferStore,), lambda _: added))
    return sequence([barrier(), before, barrier(), after])
