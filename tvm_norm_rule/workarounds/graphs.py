"""Runs a function as a CUDA graph if it asks for that, and keeps pooled memory out of graphs."""

import tvm
from tvm import relax
from tvm.ir.transform import Pass, PassContext

from ..codegen.workspaces import PlanWorkspaces

# TVM's option for the whole build. Here it is also an attribute, by which a Relax function asks.
USE_CUDA_GRAPH = "relax.backend.use_cuda_graph"


def planning_for_graphs() -> Pass:
    """Return a pass that has Relax plan all kernels' intermediates, if graphs are captured."""

    @tvm.transform.module_pass(opt_level=0, name="PlanWorkspacesOfGraphs")
    def plan(mod: tvm.IRModule, context: PassContext) -> tvm.IRModule:
        of_all_kernels: Pass = PlanWorkspaces(of_all_kernels=True)
        return of_all_kernels(mod) if _has_graphs(mod, context) else mod

    return plan


def capturing_graphs() -> Pass:
    """Return RewriteCUDAGraph, which also runs if a function asks for it."""

    @tvm.transform.module_pass(opt_level=0, name="RewriteCUDAGraph")
    def capture(mod: tvm.IRModule, context: PassContext) -> tvm.IRModule:
        with PassContext(config={USE_CUDA_GRAPH: _has_graphs(mod, context)}):
            return relax.transform.RewriteCUDAGraph()(mod)

    return capture


def _has_graphs(mod: tvm.IRModule, context: PassContext) -> bool:
    """Return whether graphs are wanted. The option, if it is given, has the last word."""
    is_asked = any(USE_CUDA_GRAPH in func.attrs for func in mod.functions.values())
    return bool(context.config.get(USE_CUDA_GRAPH, is_asked))
