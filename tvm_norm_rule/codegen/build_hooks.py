"""Adds the rule's passes to TVM's pipelines.

Of what TVM builds without them, they change only fp8 on the CPU.

A schedule rule has no other say in how its function is built. The hooks are on the functions that
look a TIR pipeline up, and on a pass that each Relax pipeline has. So they also hold for a pipeline
that is registered later, under any name.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from .. import compat
from ..workarounds.float_bits import expand_float_bits
from ..workarounds.kernels import RepairKernels
from ..workarounds.nans import rewrite_extremes
from ..workarounds.narrow_floats import emulate_fp8_on_the_cpu
from ..workarounds.size_checks import CheckSizes
from ..writes.overlaps import CheckOverlaps
from ..writes.state import CheckOwner
from .intrinsics import is_wait, stop_unless
from .pointers import around_checks
from .workspaces import PlanWorkspaces


@cache
def install() -> None:
    """Put the hooks in place, once for the process."""
    hooked = _with_our_passes(compilation_pipeline.get_tir_pipeline)
    # `tirx.build` calls the first for a named pipeline, and the second for a target's default.
    tirx.get_tir_pipeline = hooked
    compilation_pipeline.get_tir_pipeline = hooked
    relax.transform.CallTIRRewrite = _behind_our_passes(relax.transform.CallTIRRewrite)


def _behind_our_passes(make_pass: Callable[[], tvm.transform.Pass]) -> Callable:
    @wraps(make_pass)
    def hooked() -> tvm.transform.Pass:
        stock = make_pass()
        checks = [CheckSizes(), CheckOwner(), CheckOverlaps()]
        ours = [RepairKernels(only_if_imported=True), *checks, PlanWorkspaces()]
        return tvm.transform.Sequential([*ours, stock], name=stock.info.name)

    return hooked


def _with_our_passes(get_pipeline: Callable[..., tuple]) -> Callable[..., tuple]:
    @wraps(get_pipeline)
    def hooked(*args: Any, **options: Any) -> tuple:
        stock, for_host, stock_device = get_pipeline(*args, **options)
        lowering = [
            emulate_fp8_on_the_cpu,
            around_checks(stock),
            rewrite_extremes,
            expand_float_bits,
        ]
        marking = [] if compat.keeps_launch_attribute() else [_mark_dependent_launch]

        def for_device() -> tvm.transform.Pass:
            return tvm.transform.Sequential([*marking, _lower_assertions, stock_device()])

        return tvm.transform.Sequential(lowering), for_host, for_device

    return hooked


@tirx.transform.prim_func_pass(opt_level=0, name="LowerDeviceAssertions")
def _lower_assertions(kernel: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """Turn each assertion of a CUDA kernel into CUDA's. TVM would write the host's code for it."""
    if kernel.attrs["target"].kind.name != "cuda":
        return kernel

    def lowered(stmt: tirx.AssertStmt) -> tirx.Stmt:
        return stop_unless(stmt.condition, compat.message_of(stmt))

    return kernel.with_body(compat.map_nodes(kernel.body, (tirx.AssertStmt,), lowered))


@tirx.transform.prim_func_pass(opt_level=0, name="MarkDependentLaunch")
def _mark_dependent_launch(kernel: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """Ask again for the dependent launch of a kernel that waits, where TVM has dropped that."""
    if not any(map(is_wait, compat.nodes_in(kernel.body, compat.Call))):
        return kernel
    given = kernel.attrs[compat.LAUNCH_ATTRIBUTE]
    return kernel.with_attr(compat.LAUNCH_ATTRIBUTE, [*given, compat.DEPENDENT_LAUNCH])
