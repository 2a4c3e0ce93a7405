"""The rule's passes, in three groups by where they go in a pipeline.

`get_pipeline`, the mlc-llm flag and the profiler all take them from here.
"""

from collections.abc import Callable

import tvm
from tvm import tirx
from tvm.ir.transform import Pass, PassContext
from tvm.s_tir import dlight as dl
from tvm.target import Target

from .codegen.workspaces import PlanWorkspaces
from .compat import Schedule
from .fuse import fuse_norms
from .fuse.left_norms import attach_refusals, without_attached_refusals
from .fuse.mark_constants import MarkConstants
from .fuse.prepare import fix_other_operators
from .ir.refusal import Refusal
from .rule import NormRule
from .verdicts import DECLINED_ATTRIBUTE, Verdicts, explain_kernels
from .workarounds.power import with_safe_powers
from .workarounds.single_terms import without_single_terms


def operator_passes() -> list[Pass]:
    """Return the passes on Relax operators, which go in front of LegalizeOps."""

    @tvm.transform.module_pass(opt_level=0, name="FuseNorms")
    def fuse(mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        fusion = fuse_norms(mod)
        return attach_refusals(fusion.mod, fusion.left)

    @tvm.transform.module_pass(opt_level=0, name="FixOperators")
    def fix(mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        return fix_other_operators(mod)

    return [fuse, fix]


def kernel_passes(target: Target, report: Callable[[Verdicts], None]) -> list[Pass]:
    """Return the passes on unscheduled kernels, which go behind FuseTIR.

    They report the verdict on each norm, and prepare the kernels that are left to other rules.
    """

    @tvm.transform.module_pass(opt_level=0, name="PrepareOtherKernels")
    def prepare(mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        verdicts = explain_kernels(mod, target)
        report(verdicts)
        mod = mod.clone()
        for name, func in mod.functions_items():
            if not isinstance(func, tirx.PrimFunc):
                continue
            verdict = verdicts.get(name.name_hint)
            func = without_attached_refusals(func)
            if isinstance(verdict, Refusal):  # once it is scheduled, nothing else shows why
                func = func.with_attr(DECLINED_ATTRIBUTE, verdict.to_text())
            mod[name] = func if verdict else without_single_terms(with_safe_powers(func))
        return mod

    return [prepare]


def scheduling_passes(rule: NormRule) -> list[Pass]:
    """Return the passes that schedule the norms, which go in front of all other scheduling."""
    marking = [MarkConstants()] if rule.dependent_launch else []
    return [*marking, dl.ApplyDefaultSchedule(_Quiet(rule)), PlanWorkspaces()]


class _Quiet(dl.ScheduleRule):
    """NormRule without its warnings, as `kernel_passes` have reported on the whole module."""

    def __init__(self, rule: NormRule) -> None:
        self._rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> list[Schedule] | None:
        schedules = self._rule.schedules(func, target, tunable)
        return None if isinstance(schedules, Refusal) else schedules
