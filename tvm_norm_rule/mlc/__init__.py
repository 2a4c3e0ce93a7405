"""NormRule for mlc-llm builds, without editing mlc-llm.

    python -m tvm_norm_rule.mlc compile ./mlc-chat-config.json --opt "norm_rule=1" -o model.so
    python -m tvm_norm_rule.mlc chat ./model --opt "norm_rule=1"

From Python, run the build, or make the engine, inside `with norm_rule():`.
"""

import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import tvm

from .errors import MOVED, MlcError
from .hook import with_rule
from .jit import inherited_requests, just_in_time
from .settings import FLAG, Settings, split_arguments

if TYPE_CHECKING:
    from ..schedule.plan import Asked

__all__ = ["MlcError", "main", "norm_rule"]

PIPELINE = "mlc_llm"
# These have no `--opt` of their own, and compile on first use.
_JUST_IN_TIME_COMMANDS = ("chat", "serve", "calibrate")


@contextmanager
def norm_rule(*, plan: "Asked" = None, dependent_launch: bool = False) -> Iterator[None]:
    """Have mlc-llm's CUDA builds within it use the rule, and print a line for each at the end.

    That includes the library that an `MLCEngine` compiles on first use. The options are those of
    `NormRule`.
    """
    pipelines = _pipelines()
    from ..rule import NormRule

    outer = pipelines[PIPELINE]
    rule = NormRule(plan, dependent_launch=dependent_launch)
    # Within another one, it takes that one's place and leaves the report to it.
    original, reports = getattr(outer, "norm_rule", (outer, list[str]()))

    def hooked(*args: Any, **kwargs: Any) -> tvm.transform.Pass:
        target = kwargs.get("target", args[0] if args else None)
        return with_rule(original(*args, **kwargs), target, reports.append, rule)

    hooked.norm_rule = original, reports  # type: ignore[attr-defined]
    pipelines[PIPELINE] = hooked
    try:
        with just_in_time(Settings(True, dependent_launch, rule.requests), reports.append):
            yield
    finally:
        pipelines[PIPELINE] = outer
    if outer is not original:
        return
    for report in reports or ["not applied, as mlc-llm built nothing in this process"]:
        _print_report(report)


def _pipelines() -> dict[str, Callable]:
    from ..compat import relax

    pipelines = relax.pipeline.PIPELINE_MAP
    if PIPELINE not in pipelines:
        _require_mlc_llm()
        try:
            importlib.import_module("mlc_llm.compiler_pass")
        except ImportError as error:
            raise MlcError(f"{MOVED}: {error}") from error
    if PIPELINE not in pipelines:
        raise MlcError(f"{MOVED}: it registers no Relax pipeline named {PIPELINE!r}")
    return pipelines


def _require_mlc_llm() -> None:
    if "mlc_llm" not in sys.modules and importlib.util.find_spec("mlc_llm") is None:
        raise MlcError("mlc-llm is not installed; see https://llm.mlc.ai/docs/install/mlc_llm")


def main(argv: list[str] | None = None) -> int:
    """Run mlc-llm's command line, with this package's settings in `--opt`."""
    own_argv = sys.argv
    try:
        _run_command(sys.argv[1:] if argv is None else argv)
    except MlcError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        sys.argv = own_argv
    return 0


def _run_command(argv: list[str]) -> None:
    command = next(iter(argv), None)
    builds_just_in_time = command in _JUST_IN_TIME_COMMANDS
    settings, rest, their_opt = split_arguments(argv, keeps_opt=not builds_just_in_time)
    if settings.enabled and command == "router":
        raise MlcError(
            f"`router` starts servers in other processes, where {FLAG} has no effect; first run "
            f"`compile --opt {FLAG}=1 -o model.so`, then pass `--model-lib model.so` without it"
        )
    if settings.enabled and builds_just_in_time and any(w.startswith("--model-lib") for w in rest):
        raise MlcError(
            f"with --model-lib nothing is compiled, so {FLAG} has no effect; leave one of them out"
        )
    _require_mlc_llm()
    sys.argv = ["mlc_llm", *rest]
    with ExitStack() as hooks:
        if builds_just_in_time:  # also without the flag, which `--overrides` may still give
            hooks.enter_context(just_in_time(settings, _print_report, their_opt))
        elif settings.enabled:
            plans = settings.plan_file or inherited_requests()
            hooks.enter_context(norm_rule(plan=plans, dependent_launch=settings.dependent_launch))
        _run_mlc_llm()


def _print_report(report: str) -> None:
    print(f"{FLAG}: {report}", file=sys.stderr)


def _run_mlc_llm() -> None:
    try:
        runpy.run_module("mlc_llm", run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:  # after a clean exit there is still the report to print
            raise
