"""Adds FuseNorms and NormRule to mlc-llm's pipeline while it runs."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tvm

from .errors import MOVED, MlcError

if TYPE_CHECKING:
    from ..rule import NormRule
    from ..verdicts import Verdicts

# It makes scalar kernels that are already scheduled, so no rule sees them. FuseNorms replaces it.
REPLACED_PASS = "FuseAddRMSNorm"
# The first to schedule anything. ApplyDefaultSchedule is no anchor, as it runs once a function.
FIRST_SCHEDULING_PASS = "LowBatchGemvSpecialize"


def with_rule(
    pipeline: tvm.transform.Pass,
    target: Any,
    report: Callable[[str], None],
    rule: "NormRule | None" = None,
) -> tvm.transform.Pass:
    @tvm.transform.module_pass(opt_level=0, name="MlcPipelineWithNormRule")
    def run(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        device = target or tvm.target.Target.current(allow_none=False)
        if device.kind.name != "cuda":
            report(f"not applied, as the target is {device.kind.name} and the rule is for CUDA")
            return pipeline(mod)
        from ..workarounds.kernels import repair_accesses

        # mlc-llm opens a PassContext of its own, and an outer one's instruments are never called.
        seen: list[str] = []
        instruments = list(context.instruments)
        context.override_instruments([*instruments, _hook(device, seen, report, rule)])
        try:
            mod = pipeline(mod.clone())
        finally:
            context.override_instruments(instruments)
        _require_seen(FIRST_SCHEDULING_PASS, seen)
        return repair_accesses(mod)

    return run


def _hook(
    target: tvm.target.Target,
    seen: list[str],
    report: Callable[[str], None],
    rule: "NormRule | None",
) -> Any:
    from ..rule import NormRule, dependent_launch_lack

    rule = rule or NormRule()
    try:
        rule.check_target(target)
    except ValueError as error:
        raise MlcError(str(error)) from error
    launch = ""
    if rule.dependent_launch:
        lack = dependent_launch_lack(target) or _older_arch()
        launch = f"; launched as usual, as {lack}" if lack else "; dependent launch on"
        rule = NormRule(rule.requests) if lack else rule
    return inserting_passes(target, rule, seen, lambda found: report(_summary(found) + launch))


def inserting_passes(
    target: tvm.target.Target,
    rule: "NormRule | None",
    seen: list[str],
    report: "Callable[[Verdicts], None]" = lambda _: None,
) -> Any:
    """Return an instrument that runs the rule's passes within mlc-llm's, whose names go to `seen`.

    Without a rule, the norms are left unscheduled.
    """
    from ..lowering import kernel_passes, operator_passes, scheduling_passes

    scheduling = [] if rule is None else scheduling_passes(rule)
    in_front_of = {
        REPLACED_PASS: operator_passes(),
        FIRST_SCHEDULING_PASS: kernel_passes(target, report) + scheduling,
    }

    @tvm.ir.instrument.pass_instrument
    class Hook:
        """An instrument cannot return a module, so it changes the one in flight."""

        def should_run(self, mod: tvm.IRModule, info: Any) -> bool:
            seen.append(info.name)
            if info.name == FIRST_SCHEDULING_PASS:
                _require_seen(REPLACED_PASS, seen)
            for step in in_front_of.get(info.name, ()):
                with target:
                    mod.update(step(mod))
            return bool(info.name != REPLACED_PASS)

    return Hook()


def _older_arch() -> str | None:
    """Return why MLC_MULTI_ARCH rules out dependent launch. One source serves all that it lists."""
    oldest = min(map(int, re.findall(r"\d+", os.environ.get("MLC_MULTI_ARCH", ""))), default=90)
    return f"MLC_MULTI_ARCH has {oldest}, and dependent launch needs 90" if oldest < 90 else None


def _require_seen(name: str, seen: list[str]) -> None:
    if name not in seen:
        raise MlcError(f"{MOVED}: its pipeline did not run a pass named {name} where expected")


def _summary(verdicts: "Verdicts") -> str:
    declined = [f"{name} ({verdict})" for name, verdict in verdicts.items() if not verdict]
    taken = len(verdicts) - len(declined)
    kernels = "kernel" if taken == 1 else "kernels"
    return f"{taken} norm {kernels} taken; declined: {', '.join(declined) or 'none'}"
