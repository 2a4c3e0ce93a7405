"""Adds the rule's passes to TVM's pipelines. They change nothing that TVM builds without them.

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
from .alignment import check_alignment
from .intrinsics import is_wait, stop_unless
from .workspaces import PlanWorkspaces


@cache
def install() -> None:
    """Put the hooks in place, once for the process."""
    hooked = _with_our_passes(compilation_pipeline.get_tir_pipeline)
    # `tirx.build` calls the first for a named pipeline, and the second for a target's default.
    tirx.get_tir_pipeline = hooked
    compilation_pipeline.get_tir_pipeline = hooked
    relax.transform.CallTIRRewrite = _behind_planning(relax.transform.CallTIRRewrite)


def _behind_planning(make_pass: Callable[[], tvm.transform.Pass]) -> Callable:
    @wraps(make_pass)
    def hooked() -> tvm.transform.Pass:
        stock = make_pass()
        return tvm.transform.Sequential([PlanWorkspaces(), stock], name=stock.info.name)

    return hooked


def _with_our_passes(get_pipeline: Callable[..., tuple]) -> Callable[..., tuple]:
    @wraps(get_pipeline)
    def hooked(*args: Any, **options: Any) -> tuple:
        lowering, stock_host, stock_device = get_pipeline(*args, **options)
        marking = [] if compat.keeps_launch_attribute() else [_mark_dependent_launch]

        def for_host() -> tvm.transform.Pass:
            return tvm.transform.Sequential([check_alignment, stock_host()])

        def for_device() -> tvm.transform.Pass:
            return tvm.transform.Sequential([*marking, _lower_assertions, stock_device()])

        return lowering, for_host, for_device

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
