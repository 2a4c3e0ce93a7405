"""The passes put together, for `tvm.compile` and for questions about a whole module."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.relax.backend.cuda import pipeline as cuda_passes
from tvm.s_tir import dlight as dl
from tvm.target import Target

from . import compat
from .fuse import FuseNorms
from .match import ROOTS
from .norm import Refusal
from .plan import Plan
from .power import MendPowers
from .rule import NormRule, explain


def get_pipeline(target: Target | dict | str) -> Pass:
    """TVM's default pipeline for `target`; on CUDA, with FuseNorms, NormRule and a safe `power`.

    tvm.compile(mod, target, relax_pipeline=get_pipeline(target))
    """
    target = Target(target)
    if target.kind.name != "cuda":
        return relax.get_default_pipeline(target)
    ours = [dl.ApplyDefaultSchedule(NormRule()), MendPowers()]
    passes = _before("ApplyDefaultSchedule", ours, _fusing(target))
    lowering = [*cuda_passes.dataflow_lower_passes(target), *cuda_passes.finalize_passes(target)]
    return _under_target(target, passes + lowering)


def stock_passes(target: Target) -> list[Pass]:
    """TVM's own passes from operators to scheduled kernels."""
    return relax.pipeline.library_dispatch_passes(target) + relax.pipeline.legalize_passes(target)


def to_unscheduled_kernels(mod: tvm.IRModule, target: Target, passes: list[Pass]) -> tvm.IRModule:
    """Runs `passes` but for the scheduling. A module with no operators left is kept as it is."""
    lowering = [step for step in passes if step.info.name != "ApplyDefaultSchedule"]
    return _under_target(target, lowering)(mod) if _has_operators(mod) else mod


def _fusing(target: Target) -> list[Pass]:
    return _before("LegalizeOps", [FuseNorms()], stock_passes(target))


def _before(name: str, added: list[Pass], passes: list[Pass]) -> list[Pass]:
    at = [step.info.name for step in passes].index(name)
    return [*passes[:at], *added, *passes[at:]]


def _under_target(target: Target, passes: list[Pass]) -> Pass:
    @tvm.transform.module_pass(opt_level=0, name="NormRulePipeline")
    def pipeline(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(mod)

    return pipeline


def _has_operators(mod: tvm.IRModule) -> bool:
    """Whether anything is left for LegalizeOps to lower."""
    found = []

    def visit(expr: relax.Expr) -> None:
        if isinstance(expr, tvm.ir.Op) and expr.has_attr("FLegalize"):
            found.append(expr.get_attr("FLegalize") is not None)

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, visit)
    return any(found)


def explain_module(mod: tvm.IRModule, target: Target | dict | str) -> dict[str, Plan | Refusal]:
    """For each kernel that is or resembles a norm, NormRule's plan or its reason for declining.

    A module that still has Relax operators is first lowered as `get_pipeline` would lower it.
    """
    target = Target(target)
    return explain_kernels(to_unscheduled_kernels(mod, target, _fusing(target)), target)


def explain_kernels(mod: tvm.IRModule, target: Target) -> dict[str, Plan | Refusal]:
    verdicts = {}
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            verdict = explain(func, func.attrs.get("target", target))
            if verdict or _resembles_norm(func):
                verdicts[name.name_hint] = verdict
    return dict(sorted(verdicts.items()))


def _resembles_norm(func: tirx.PrimFunc) -> bool:
    """Whether it takes a square root of something that it read."""
    roots, loads = [], []

    def visit(node: Any) -> None:
        if isinstance(node, compat.Call) and getattr(node.op, "name", "") in ROOTS:
            roots.append(node)

    compat.walk(func.body, visit)
    for root in roots:
        compat.walk(tirx.Evaluate(root), lambda node: loads.append(isinstance(node, compat.Load)))
    return any(loads)
