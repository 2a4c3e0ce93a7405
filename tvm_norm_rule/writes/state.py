"""Holds a buffer that a model writes, so that it lasts from call to call and is one VM's alone.

The buffer is a view of a constant, and a VM copies each constant that is on another device than its
own. But a saved library loads its constants onto the CPU, where its VMs would then share them. The
runtime has no other memory that lasts, so there the first VM to run takes the buffers, and any
other raises.
"""

from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.target import Target

from .. import compat
from ..codegen.pointers import as_number
from ..codegen.tir import sequence
from .bindings import outermost_bindings, with_first_call
from .overlaps import WRITTEN_ATTRIBUTE

# The constant ends in the address of its owner's function, which is 0 until one has run.
_OWNER_BYTES = 8
_TAKEN = (
    "the model writes its buffers, and on the CPU TVM would share those with an earlier "
    "VirtualMachine of this library, so load the library again for each VirtualMachine"
)


def held_buffer(name: str, initial: bytes, shape: list[int], dtype: str) -> relax.Expr:
    """Return the buffer as a view of a constant, so that TVM folds no read of it."""
    # TVM merges equal constants, such as two caches of zeros. Their names tell them apart.
    data = initial + name.encode()
    data += bytes(-len(data) % _OWNER_BYTES + _OWNER_BYTES)
    # No VM runs on that device, so each one copies it until the library is saved.
    constant = relax.const(tvm.runtime.tensor(np.frombuffer(data, np.int64), tvm.cpu(1)))
    return relax.op.memory.view(constant, relax.ShapeExpr(shape), dtype)


def held_buffers(func: relax.Function) -> dict[relax.Var, relax.Expr]:
    """Return the function's views of constants, each with its constant."""
    views = (b for b in outermost_bindings(func) if compat.op_name(b.value) == "memory.view")
    viewed = {view.var: view.value.args[0] for view in views}
    return {var: each for var, each in viewed.items() if compat.constant_data(each) is not None}


@tvm.transform.module_pass(opt_level=0, name="CheckOwner")
class CheckOwner:
    """Has a function raise if its buffers are another VM's. Run it on impure functions."""

    def transform_module(self, mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        target = Target.current(allow_none=True)
        if target is not None and "gpu" in target.keys:
            return mod
        builder = relax.BlockBuilder(mod)
        for name, func in mod.functions_items():
            if not isinstance(func, relax.Function) or WRITTEN_ATTRIBUTE not in func.attrs:
                continue
            # A VM copies all of them or none, so the first stands for all.
            for constant in list(held_buffers(func).values())[:1]:
                size = int(compat.type_of(constant).shape[0])
                check = builder.add_func(_checker(size), "check_owner")
                # Each VM has an object of its own for a function, which tells the VMs apart.
                builder.update_func(name, with_first_call(func, check(constant, name), builder))
        return builder.get()


def _checker(size: int) -> tirx.PrimFunc:
    """Return the host function that notes the first caller in the constant, and refuses others."""
    constant = tirx.decl_buffer((size,), "int64", "constant", layout=None)
    caller = tirx.Var("caller", "handle")
    owner = constant[size - 1]
    take = [
        # The object is never freed, or a later VM's could get its address.
        tirx.Evaluate(tirx.call_extern("int32", "TVMFFIObjectIncRef", caller)),
        tirx.BufferStore(constant, as_number(caller), [size - 1]),
    ]
    body = [
        tirx.IfThenElse(owner == 0, sequence(take), None),
        compat.assertion(owner == as_number(caller), _TAKEN, "RuntimeError"),
    ]
    func = compat.scheduled_kernel([constant, caller], sequence(body))
    return func.with_attr(compat.IS_HOST_FUNCTION, True)
