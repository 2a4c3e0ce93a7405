"""Gives a reduction of no terms its result. TVM's kernel leaves the output unwritten."""

import math

import numpy as np
import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import op_name
from .rewriting import map_calls

_OF_NOTHING = {
    **{"sum": 0, "matmul": 0, "prod": 1, "max": -math.inf, "min": math.inf},
    **dict.fromkeys(("mean", "variance", "std"), math.nan),
}


def with_empty_sums(mod: tvm.IRModule) -> tvm.IRModule:
    """Replace each reduction of a tensor that is known to be empty."""
    return map_calls(mod, _of_nothing)


def with_separate_starts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Start each reduction of a dynamic length in front of its loop, as dlight does on a GPU."""

    def is_dynamic(axis: tirx.IterVar) -> bool:
        return axis.iter_type == axis.CommReduce and not isinstance(axis.dom.extent, tirx.IntImm)

    blocks = [
        block for block in compat.nodes_in(func.body, compat.SBlock) if block.init is not None
    ]
    names = [block.name_hint for block in blocks if any(map(is_dynamic, block.iter_vars))]
    if not names or compat.is_scheduled(func):
        return func
    schedule = compat.Schedule(func)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        if schedule.get(block).name_hint in names:
            schedule.decompose_reduction(block, schedule.get_loops(block)[0])
    return schedule.mod["main"]


def _of_nothing(call: relax.Call, mutator: relax.PyExprMutator) -> relax.Expr:
    if op_name(call) not in _OF_NOTHING:
        return call
    sizes = getattr(compat.type_of(call.args[0]).shape, "values", ())
    if not any(isinstance(size, tirx.IntImm) and size.value == 0 for size in sizes):
        return call
    result = mutator.builder_.normalize(call)
    dtype = compat.tensor_dtype(result)
    number = _OF_NOTHING[op_name(call)]
    if "int" in dtype and math.isinf(number):
        number = np.iinfo(dtype).max if number > 0 else np.iinfo(dtype).min
    elif dtype == "bool":
        number = number > 0
    return relax.op.full(compat.type_of(result).shape, relax.const(number, dtype), dtype)
