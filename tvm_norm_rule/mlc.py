"""NormRule for mlc-llm builds, without editing mlc-llm.

    python -m tvm_norm_rule.mlc compile ./mlc-chat-config.json --opt "norm_rule=1" -o model.so

From Python, run the build inside `with norm_rule():`.
"""

import importlib
import importlib.util
import itertools
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import tvm
import tvm_ffi

if TYPE_CHECKING:
    from .rule import NormRule
    from .schedule.plan import Plan

__all__ = ["MlcError", "main", "norm_rule"]

FLAG, DEPENDENT_FLAG = "norm_rule", "norm_dependent_launch"
PIPELINE = "mlc_llm"
# It makes scalar kernels that are already scheduled, so no rule sees them. FuseNorms replaces it.
REPLACED_PASS = "FuseAddRMSNorm"
# The first to schedule anything. ApplyDefaultSchedule is no anchor, as it runs once a function.
FIRST_SCHEDULING_PASS = "LowBatchGemvSpecialize"
_BUILD_ELSEWHERE = ("chat", "serve", "router", "calibrate")
_MOVED = "this mlc-llm is not one that tvm_norm_rule can hook into"


@tvm_ffi.register_error  # or it leaves a pass as a plain RuntimeError
class MlcError(RuntimeError):
    """The rule cannot be applied to this build."""


@contextmanager
def norm_rule(
    *, plan: "Plan | Iterable[Plan] | None" = None, dependent_launch: bool = False
) -> Iterator[None]:
    """Within it, mlc-llm's CUDA builds use the rule. At the end it prints a line for each.

    The options are those of `NormRule`.
    """
    pipelines = _pipelines()
    from .rule import NormRule

    outer, rule = pipelines[PIPELINE], NormRule(plan, dependent_launch=dependent_launch)
    # Within another one, it takes that one's place and leaves the report to it.
    original, reports = getattr(outer, "norm_rule", (outer, list[str]()))

    def hooked(*args: Any, **kwargs: Any) -> tvm.transform.Pass:
        target = kwargs.get("target", args[0] if args else None)
        return with_rule(original(*args, **kwargs), target, reports.append, rule)

    hooked.norm_rule = original, reports  # type: ignore[attr-defined]
    pipelines[PIPELINE] = hooked
    try:
        yield
    finally:
        pipelines[PIPELINE] = outer
    if outer is not original:
        return
    for report in reports or ["not applied, as mlc-llm built nothing in this process"]:
        print(f"{FLAG}: {report}", file=sys.stderr)


def _pipelines() -> dict[str, Callable]:
    from .compat import relax

    pipelines = relax.pipeline.PIPELINE_MAP
    if PIPELINE not in pipelines:
        _require_mlc_llm()
        try:
            importlib.import_module("mlc_llm.compiler_pass")
        except ImportError as error:
            raise MlcError(f"{_MOVED}: {error}") from error
    if PIPELINE not in pipelines:
        raise MlcError(f"{_MOVED}: it registers no Relax pipeline named {PIPELINE!r}")
    return pipelines


def _require_mlc_llm() -> None:
    if "mlc_llm" not in sys.modules and importlib.util.find_spec("mlc_llm") is None:
        raise MlcError("mlc-llm is not installed; see https://llm.mlc.ai/docs/install/mlc_llm")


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
        # mlc-llm opens a PassContext of its own, and an outer one's instruments are never called.
        seen: list[str] = []
        instruments = list(context.instruments)
        context.override_instruments([*instruments, _hook(device, seen, report, rule)])
        try:
            mod = pipeline(mod.clone())
        finally:
            context.override_instruments(instruments)
        _require_seen(FIRST_SCHEDULING_PASS, seen)
        return mod

    return run


def _hook(
    target: tvm.target.Target,
    seen: list[str],
    report: Callable[[str], None],
    rule: "NormRule | None",
) -> Any:
    from .census import explain_kernels
    from .fuse import fuse_norms
    from .pipeline import scheduling
    from .rule import NormRule, dependent_launch_lack

    used, launch = rule or NormRule(), ""
    if used.dependent_launch and (lack := dependent_launch_lack(target) or _older_arch()):
        used, launch = NormRule(used.plans), f"; launched as usual, as {lack}"
    elif used.dependent_launch:
        launch = "; dependent launch on"
    left: dict[Any, str] = {}

    @tvm.ir.instrument.pass_instrument
    class Hook:
        """An instrument cannot return a module, so it changes the one in flight."""

        def should_run(self, mod: tvm.IRModule, info: Any) -> bool:
            seen.append(info.name)
            if info.name == REPLACED_PASS:
                mod.update(fuse_norms(mod, left))
            elif info.name == FIRST_SCHEDULING_PASS:
                _require_seen(REPLACED_PASS, seen)
                report(_summary(explain_kernels(mod, target, left)) + launch)
                with target:
                    for step in scheduling(used):
                        mod.update(step(mod))
            return bool(info.name != REPLACED_PASS)

    return Hook()


def _older_arch() -> str | None:
    """mlc-llm compiles one source for all the architectures in MLC_MULTI_ARCH."""
    oldest = min(map(int, re.findall(r"\d+", os.environ.get("MLC_MULTI_ARCH", ""))), default=90)
    return f"MLC_MULTI_ARCH has {oldest}, and dependent launch needs 90" if oldest < 90 else None


def _require_seen(name: str, seen: list[str]) -> None:
    if name not in seen:
        raise MlcError(f"{_MOVED}: its pipeline did not run a pass named {name} where expected")


def _summary(verdicts: dict[str, Any]) -> str:
    declined = [f"{name} ({verdict})" for name, verdict in verdicts.items() if not verdict]
    taken = len(verdicts) - len(declined)
    kernels = "kernel" if taken == 1 else "kernels"
    return f"{taken} norm {kernels} taken; declined: {', '.join(declined) or 'none'}"


def _split_flag(argv: list[str]) -> tuple[dict[str, bool], list[str]]:
    """The settings that are ours, and mlc-llm's own arguments."""
    enabled, rest, words = {FLAG: False, DEPENDENT_FLAG: False}, [], iter(argv)
    for word in words:
        option, equals, value = word.partition("=")
        if option not in ("--opt", "--op"):  # argparse takes any unambiguous prefix
            rest.append(word)
            continue
        given = [word] if equals else [word, *itertools.islice(words, 1)]
        items = (value if equals else "".join(given[1:])).split(";")
        ours = [item for item in items if item.partition("=")[0].strip() in enabled]
        for item in ours:
            name, _, setting = map(str.strip, item.partition("="))
            if setting not in ("0", "1"):
                raise MlcError(f"--opt takes {name}=0 or {name}=1, not {item.strip()!r}")
            enabled[name] = setting == "1"
        others = ";".join(item.strip() for item in items if item.strip() and item not in ours)
        # Even an empty --opt turns mlc-llm's default optimisations off, so a lone flag leaves none.
        rest += given if not ours else [option, others] if others else []
    if enabled[DEPENDENT_FLAG] and not enabled[FLAG]:
        raise MlcError(f"{DEPENDENT_FLAG}=1 is for the rule's kernels, so add {FLAG}=1")
    return enabled, rest


def main(argv: list[str] | None = None) -> int:
    """mlc-llm's command line, with `norm_rule` and `norm_dependent_launch` as `--opt` settings."""
    own_argv = sys.argv
    try:
        enabled, rest = _split_flag(sys.argv[1:] if argv is None else argv)
        if enabled[FLAG] and (command := next(iter(rest), None)) in _BUILD_ELSEWHERE:
            raise MlcError(
                f"`{command}` builds in another process, where {FLAG} has no effect; first run "
                f"`compile --opt {FLAG}=1 -o model.so`, then pass `--model-lib model.so` without it"
            )
        _require_mlc_llm()
        sys.argv = ["mlc_llm", *rest]
        hooked = norm_rule(dependent_launch=enabled[DEPENDENT_FLAG])
        with hooked if enabled[FLAG] else nullcontext():
            _run_mlc_llm()
    except MlcError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        sys.argv = own_argv
    return 0


def _run_mlc_llm() -> None:
    try:
        runpy.run_module("mlc_llm", run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:  # after a clean exit there is still the report to print
            raise


if __name__ == "__main__":
    sys.exit(main())
