"""Writes a reduction over one element as a plain block.

dlight drops its loop of one step, and then inlines the next block into both the `init` and the
update. That block's work is thus done twice, and the result is wrong with no error.
"""

import tvm
from tvm import tirx
from tvm.s_tir import dlight as dl
from tvm.target import Target

from .. import compat
from ..analysis.producers import is_constant, same_element
from ..compat import Expr, Schedule


def without_single_terms(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rewrite each such reduction in a function that is left to dlight's own rules."""
    if compat.is_scheduled(func):
        return func
    body = compat.map_nodes(func.body, (compat.SBlock,), _as_plain_block)
    return func if body.same_as(func.body) else func.with_body(body)


def schedule_with_single_terms(func: tirx.PrimFunc, target: Target) -> Schedule | None:
    """Rewrite a function that has such a reduction, and schedule it by dlight's default rules.

    A rule cannot pass a changed function on to the next one.
    """
    if target.kind.name != "cuda" or not isinstance(func, tirx.PrimFunc):
        return None
    repaired = without_single_terms(func)
    blocks = [block for block in compat.nodes_in(func.body, compat.SBlock) if block.writes]
    if repaired.same_as(func) or len(blocks) < 2:
        return None
    gpu = dl.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with target:
        mod = dl.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": repaired}))
    return Schedule(mod["main"])


def _as_plain_block(block: tirx.Stmt) -> tirx.Stmt:
    init, update = block.init, block.body
    # TVM inlines nothing into a block of several stores.
    if not isinstance(init, tirx.BufferStore) or not isinstance(update, tirx.BufferStore):
        return block
    reduced = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    has_one_term = all(is_constant(axis.dom.extent, 1) for axis in reduced)
    if not has_one_term or not same_element(init.buffer, init.indices, update):
        return block

    def first_value(load: Expr) -> Expr:
        is_total = same_element(compat.loaded_buffer(load), load.indices, update)
        return init.value if is_total else load

    assignment = compat.map_nodes(update, (compat.Load,), first_value)
    loaded = map(compat.loaded_buffer, compat.nodes_in(assignment, compat.Load))
    if any(map(update.buffer.same_as, loaded)):  # under other indices, so `init` is still needed
        return block

    def as_spatial(axis: tirx.IterVar) -> tirx.IterVar:
        is_reduced = axis.iter_type == tirx.IterVar.CommReduce
        return tirx.IterVar(axis.dom, axis.var, tirx.IterVar.DataPar) if is_reduced else axis

    return compat.SBlock(
        [as_spatial(axis) for axis in block.iter_vars],
        block.reads,
        block.writes,
        block.name_hint,
        assignment,
        None,
        block.alloc_buffers,
        block.match_buffers,
        block.annotations,
    )
