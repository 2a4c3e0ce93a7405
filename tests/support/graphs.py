"""Lowers and runs Relax modules on the CPU."""

import platform

import numpy as np
import tvm
from tvm import relax

from support.norms import numpy_type
from tvm_norm_rule import compat
from tvm_norm_rule.compat import op_name

# Without F16C, LLVM calls conversion routines that its JIT links wrongly on x86.
HOST = tvm.target.Target(
    {"kind": "llvm", "mattr": ["+f16c"] if platform.machine() == "x86_64" else []}
)


def lower(mod):
    return relax.get_pipeline("zero")(mod)


def launches(lowered):
    """The PrimFunc of each kernel call in `main`."""
    values = [b.value for block in lowered["main"].body.blocks for b in block.bindings]
    return [lowered[value.args[0]] for value in values if op_name(value) == "call_tir"]


def run(lowered, *arrays):
    machine = relax.VirtualMachine(tvm.compile(lowered, HOST), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, arrays))
    return [t.numpy() for t in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


def random_arguments(mod):
    rng = np.random.default_rng(0)
    return [
        rng.normal(
            0.3,
            1,
            [
                int(s) if isinstance(s, tvm.tirx.IntImm) else 3
                for s in compat.type_of(p).shape.values
            ],
        ).astype(numpy_type(compat.tensor_dtype(p)))
        for p in mod["main"].params
    ]
