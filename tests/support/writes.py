"""Modules that write their inputs in place, as the importer emits them."""

import numpy as np
import tvm
from tvm import relax

from support.cuda import checked, on_gpu
from support.norms import relax_module
from tvm_norm_rule import compat
from tvm_norm_rule.writes.kernels import Write, emit_in_place
from tvm_norm_rule.writes.order import keep_writes
from tvm_norm_rule.writes.place import Place


def writing_module(build, **inputs):
    return keep_writes(relax_module(build, **inputs), "main")


def emit(expr):
    return expr if isinstance(expr, relax.Var) else relax.BlockBuilder.current().emit(expr)


def assign(tensor, value, place=lambda whole: whole, accumulates=False):
    """Emit `tensor[place] = value`, and return the tensor's new version."""
    whole = Place(list(compat.type_of(tensor).shape.values))
    write = Write(tensor, place(whole), emit(value), "cache", accumulates)
    return emit_in_place(relax.BlockBuilder.current(), write)


def rows(positions, axis=0, wraps=False):
    return lambda whole: whole.indexed([None] * axis + [positions], wraps)


def call(function, arrays, device=on_gpu):
    """Return the results of a VM's function, and then its arguments as it has left them."""
    tensors = [device(np.copy(array)) for array in arrays]
    results = checked(function, *tensors)
    results = [results] if isinstance(results, tvm.runtime.Tensor) else results
    return [tensor.numpy() for tensor in results], [tensor.numpy() for tensor in tensors]
