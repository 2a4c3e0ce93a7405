"""The dlight rule."""

import logging
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm import tirx
from tvm.s_tir.dlight.gpu.base import GPUScheduleRule
from tvm.target import Target

from . import compat
from .analysis.fragments import has_norm_fragment
from .analysis.match import match
from .codegen import build_hooks
from .codegen.kernel import build_kernel
from .compat import Buffer, Schedule
from .ir.norm import NORM_ATTRIBUTE, Norm
from .ir.refusal import Cause, Refusal
from .plan_file import check_arch
from .schedule.device import Device
from .schedule.launches import Arrangement, arrange, candidate_choices
from .schedule.layout import Choices
from .schedule.plan import Asked, Plan
from .schedule.request import Request, is_label, requests_in
from .workarounds.single_terms import schedule_with_single_terms

logger = logging.getLogger("tvm_norm_rule")


class NormRule(GPUScheduleRule):
    """Schedules norms over any axes, with the views and element-wise work around them, for CUDA.

        rms_norm:    y = x / sqrt(mean(x * x) + eps) * w
        layer_norm:  y = d / sqrt(mean(d * d) + eps) * w + b,  where d = x - mean(x)

    Put it first in the list of `ApplyDefaultSchedule`. `explain` says why a function is declined.
    A declined function that looks like a part of a norm also gets a warning in the log.

    With a `plan`, or several, norms of that kind and width get what its `label` names. All others
    get their default. `plan` may also be the path of a file from the profiler's `--tune`.

    `dependent_launch` turns on programmatic dependent launch (PDL), from sm_90 on. A norm is then
    launched while the kernel in front of it ends, and waits before it touches all but constants.
    """

    def __init__(self, plan: Asked = None, *, dependent_launch: bool = False) -> None:
        self._tuned_on: set[tuple[str, str]] = set()  # each plan file, and its architecture
        if isinstance(plan, (str, os.PathLike)) and not is_label(plan):
            path = Path(plan)
            plan, arch = requests_in(path)
            self._tuned_on.add((str(path), arch))
        given: tuple[Any, ...]
        given = tuple(plan) if isinstance(plan, Iterable) else () if plan is None else (plan,)
        if not all(isinstance(each, (Plan, Request)) for each in given):
            raise TypeError(
                f"NormRule takes a Plan, such as explain gives, or a file, not {plan!r}"
            )
        plans = [each for each in given if isinstance(each, Plan)]
        if not dependent_launch and any(each.dependent_launch for each in plans):
            warnings.warn(
                "NormRule launches norms as usual: a plan cannot ask for dependent launch, so pass "
                "dependent_launch=True beside it",
                stacklevel=2,
            )
        self.requests: tuple[Request, ...] = tuple(
            each.tuned(each.label) if isinstance(each, Plan) else each for each in given
        )
        self._tuned_on |= {(r.source, r.arch) for r in self.requests if r.source and r.arch}
        self.dependent_launch = dependent_launch
        build_hooks.install()

    def is_target_available(self, target: Target) -> bool:
        return bool(target.kind.name == "cuda")

    def check_target(self, target: Target) -> None:
        """Raise if its plans were tuned on another architecture."""
        for path, arch in self._tuned_on if self.is_target_available(target) else ():
            check_arch(path, arch, str(target.attrs.get("arch")))

    def plan_of(self, func: tirx.PrimFunc, target: Target) -> Plan | Refusal:
        """Do what `explain` does for an unscheduled function, under this rule's requests."""
        norm = _analyse(func, target)
        if isinstance(norm, Refusal):
            return norm
        return _as_asked(norm, Device.of(target), self.requests).plan

    def apply(
        self, func: tirx.PrimFunc, target: Target, tunable: bool = False
    ) -> Schedule | list[Schedule] | None:
        """Return a schedule, or None for a function that is declined.

        With `tunable`, return a list of candidates, of which the default is the first.
        A function that dlight's own rules would get wrong, for its sum of one term, is repaired and
        then scheduled by those.
        """
        schedules = self.schedules(func, target, tunable)
        if isinstance(schedules, Refusal):
            _warn_of_fragment(func, target, schedules)
            return schedule_with_single_terms(func, target)
        return schedules if tunable else schedules[0]

    def schedules(
        self, func: tirx.PrimFunc, target: Target, tunable: bool = False
    ) -> list[Schedule] | Refusal:
        """Do what `apply` does, but return the reason for declining in place of a warning."""
        self.check_target(target)
        norm = _analyse(func, target)
        if isinstance(norm, Refusal):
            return norm
        device = Device.of(target)
        wanted = [_as_asked(norm, device, self.requests)]
        if tunable:
            wanted = _with_candidates(wanted[0], norm, device)
        if self.dependent_launch:
            lack = dependent_launch_lack(target)
            if lack:
                warnings.warn(f"NormRule launches norms as usual: {lack}", stacklevel=2)
            else:
                wanted = [arrangement.with_dependent_launch() for arrangement in wanted]
        outputs = [output.access.buffer for output in norm.outputs]
        logger.info("NormRule takes %s: %s", _name_of(func, outputs), wanted[0].plan)
        return [Schedule(build_kernel(func, arrangement, device)) for arrangement in wanted]


def explain(func: tirx.PrimFunc, target: Target | dict | str) -> Plan | Refusal:
    """Return the plan by which `NormRule` would schedule `func`, or its reason for declining.

    For a function that it has scheduled, that is the plan that it used. A plan's `formula` shows
    what was recognised.
    """
    verdict = verdict_on(func, target)
    if isinstance(verdict, Refusal) and verdict.code is Cause.NO_SQUARE:
        advice = "if the square is a kernel of its own, run FuseNorms before LegalizeOps"
        return replace(verdict, reason=f"{verdict.reason}; {advice}")
    return verdict


def verdict_on(func: tirx.PrimFunc, target: Target | dict | str) -> Plan | Refusal:
    """Do what `explain` does, without advice that does not apply once FuseNorms has run."""
    if isinstance(func, tirx.PrimFunc) and NORM_ATTRIBUTE in func.attrs:
        return Plan.from_json(func.attrs[NORM_ATTRIBUTE])
    target = Target(target)
    norm = _analyse(func, target)
    return norm if isinstance(norm, Refusal) else arrange(norm, Device.of(target), Choices()).plan


def candidate_plans(func: tirx.PrimFunc, target: Target) -> list[Plan]:
    """Return the plan of each schedule that `NormRule` gives with `tunable`."""
    norm = _analyse(func, target)
    if isinstance(norm, Refusal):
        return []
    device = Device.of(target)
    return [each.plan for each in _with_candidates(arrange(norm, device, Choices()), norm, device)]


def plan_for(func: tirx.PrimFunc, target: Target, request: Request) -> Plan:
    """Return a norm's plan for the request. It has another label if that does not fit."""
    norm = match(func)
    assert isinstance(norm, Norm)
    device = Device.of(target)
    default = arrange(norm, device, Choices()).plan
    try:
        return arrange(norm, device, request.choices(default.layout, device)).plan
    except ValueError:  # no block can have those threads
        return default


def dependent_launch_lack(target: Target) -> str | None:
    """Return why there is no dependent launch for this target, if there is none."""
    if not Device.of(target).has_dependent_launch:
        return f"dependent launch needs sm_90 or later, not {target.attrs.get('arch')}"
    return None


def _analyse(func: tirx.PrimFunc, target: Target) -> Norm | Refusal:
    if target.kind.name != "cuda":
        reason = f"the target is {target.kind.name}, and NormRule is for CUDA only"
        return Refusal(reason, Cause.WRONG_TARGET)
    if not isinstance(func, tirx.PrimFunc):
        reason = f"it is a {type(func).__name__}, not a PrimFunc; see explain_module"
        return Refusal(reason, Cause.NOT_SCHEDULABLE)
    if _is_scheduled(func):
        return Refusal("it is already scheduled by another rule", Cause.NOT_SCHEDULABLE)
    device = Device.of(target)
    if device.max_threads < device.warp:
        reason = f"the target allows {device.max_threads} threads a block, less than a warp"
        return Refusal(reason, Cause.WRONG_TARGET)
    return match(func)


def _is_scheduled(func: tirx.PrimFunc) -> bool:
    return compat.is_scheduled(func) or NORM_ATTRIBUTE in func.attrs


def _as_asked(norm: Norm, device: Device, requests: tuple[Request, ...]) -> Arrangement:
    """Arrange the norm as the first request for such a norm asks, or else by default."""
    default = arrange(norm, device, Choices())
    alike = (each for each in requests if each.norms == default.plan.norms)
    request = next((each for each in alike if each.dtype in (None, default.plan.dtype)), None)
    if request is None:
        return default
    found = arrange(norm, device, request.choices(default.plan.layout, device))
    if found.plan.label != request.label:
        warnings.warn(
            f"NormRule uses {found.plan.label!r} in place of {request.label!r}, which does not "
            f"fit this {request.norms}",
            stacklevel=3,
        )
    return replace(found, plan=replace(found.plan, source=request.source))


def _with_candidates(first: Arrangement, norm: Norm, device: Device) -> list[Arrangement]:
    distinct = {first.plan: first}
    for choices in candidate_choices(norm, device):
        found = arrange(norm, device, choices)
        distinct.setdefault(found.plan, found)
    return list(distinct.values())


def _warn_of_fragment(func: tirx.PrimFunc, target: Target, refusal: Refusal) -> None:
    """Warn if the function looks like a norm. Most that are declined do not, and need no word."""
    if target.kind.name != "cuda" or not isinstance(func, tirx.PrimFunc):
        return
    if _is_scheduled(func) or not has_norm_fragment(func):
        return
    written = {store.buffer for store in compat.nodes_in(func.body, tirx.BufferStore)}
    logger.warning(
        "NormRule leaves %s to the next rule: %s. If it is a part of a norm that is spelled out in "
        "small operators, run FuseNorms before LegalizeOps, or use get_pipeline.",
        _name_of(func, [b for b in compat.buffer_params(func) if b is not None and b in written]),
        refusal.reason,
    )


def _name_of(func: tirx.PrimFunc, outputs: list[Buffer]) -> str:
    """Name the function for the log. A rule is not told the name of a private one."""
    names = ", ".join(dict.fromkeys(buffer.name for buffer in outputs))
    return str(func.attrs.get(compat.GLOBAL_SYMBOL, f"the function that writes {names}"))
