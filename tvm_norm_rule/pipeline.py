"""TVM's default pipeline with the rule's passes, for `tvm.compile` and `explain_module`."""

import logging
from collections.abc import Callable

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.backend.cpu_generic import pipeline as cpu_passes
from tvm.relax.backend.cuda import pipeline as cuda_passes
from tvm.target import Target

from .compat import LEGALIZER
from .fuse.prepare import fix_other_operators
from .ir.refusal import Refusal
from .lowering import kernel_passes, operator_passes, scheduling_passes
from .progress import working_on
from .rule import NormRule
from .schedule.plan import Asked, Plan
from .verdicts import Verdicts, explain_kernels
from .workarounds.algebra import with_zeros_in_memory
from .workarounds.allocations import RoundDynamicAllocations
from .workarounds.fall_through import falling_through
from .workarounds.graphs import capturing_graphs, planning_for_graphs
from .workarounds.half_sums import scan_in_float32, sum_in_float32
from .workarounds.kernels import RepairKernels, is_reshape, prepare_for_repairs
from .workarounds.noise import legalize_quietly
from .workarounds.ordering import sort_by_keys, with_ordered_extremes
from .workarounds.rewriting import as_pass
from .workarounds.scalar_parameters import PassScalarsAsShapes
from .workarounds.weights import ReadWeightsInPlace
from .writes.order import DropKeepAlives

logger = logging.getLogger("tvm_norm_rule")
# The passes of TVM's that ours are placed by.
_LEGALIZE = "LegalizeOps"
_FUSE_TIR = "FuseTIR"
_SCHEDULE = "ApplyDefaultSchedule"
_FLATTEN = "ToNonDataflow"
_CAPTURE = "RewriteCUDAGraph"
_KILL = "KillAfterLastUse"
_SUM_IN_FLOAT32 = sum_in_float32.info.name
# These have no legalizer, as DispatchSortScan and DispatchSampling lower them.
_DISPATCHED = (
    "argsort",
    "bucketize",
    "cumprod",
    "cumsum",
    "multinomial_from_uniform",
    "sort",
    "topk",
)


def get_pipeline(
    target: Target | dict | str,
    *,
    plan: Asked = None,
    dependent_launch: bool = False,
) -> Pass:
    """Return TVM's default pipeline; on CUDA, with FuseNorms, NormRule and a safe `power`.

        tvm.compile(mod, target, relax_pipeline=get_pipeline(target))

    No step transposes a weight. If one of dlight's rules raises, the kernel goes to the next.
    On CUDA and on the CPU, dynamic sizes share a few buffers.
    It logs what it takes, and a warning with the reason for each norm that it leaves to stock.
    The options are those of `NormRule`.
    """
    target = Target(target)
    rule = NormRule(plan, dependent_launch=dependent_launch)
    rule.check_target(target)
    if target.kind.name == "llvm":
        return _under_target(
            target, [*stock_passes_to_kernels(target), *passes_to_executable(target)]
        )
    if target.kind.name != "cuda":
        return relax.get_default_pipeline(target)
    passes = [
        *passes_to_kernels(target, _log),
        *scheduling_passes(rule),
        *stock_scheduling(target),
        *passes_to_executable(target),
    ]
    return _under_target(target, passes)


def explain_module(
    mod: tvm.IRModule | tvm.runtime.Executable, target: Target | dict | str, *, plan: Asked = None
) -> dict[str, Plan | Refusal]:
    """Return NormRule's plan or its reason for declining for each norm, by the name of its kernel.

    A module that still has Relax operators is first lowered as `get_pipeline` would lower it,
    with that `plan`.
    For what `compile` has returned, they are those of that build.
    """
    target = Target(target)
    if hasattr(mod, "lowered"):
        return explain_kernels(mod.lowered, target)
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(
            "explain_module takes an IRModule, or what tvm_norm_rule.compile returns, "
            f"not a {type(mod).__name__}"
        )
    mod = to_kernels(mod, target, passes_to_kernels(target))
    if plan is not None:
        mod = _under_target(target, scheduling_passes(NormRule(plan)))(mod)
    return explain_kernels(mod, target)


def passes_to_kernels(
    target: Target, report: Callable[[Verdicts], None] = lambda _: None
) -> list[Pass]:
    """Return the passes of `get_pipeline` from operators to unscheduled kernels."""
    passes = _inserted(stock_passes_to_kernels(target), operator_passes(), before=_SUM_IN_FLOAT32)
    return passes + kernel_passes(target, report) if target.kind.name == "cuda" else passes


def stock_passes_to_kernels(target: Target, reads_weights_in_place: bool = True) -> list[Pass]:
    """Return the same without the rule's passes. Those for other kernels stay."""
    stock = [step for step in _stock_passes(target) if step.info.name != _SCHEDULE]
    on_operators = [
        sum_in_float32,
        as_pass(with_ordered_extremes, "OrderExtremes"),
        as_pass(with_zeros_in_memory, "LoadZeros"),
    ]
    passes = [
        scan_in_float32,
        *_inserted(stock, on_operators, before=_LEGALIZE),
        prepare_for_repairs,
    ]
    if target.kind.name != "cuda":
        return [sort_by_keys, as_pass(fix_other_operators, "FixOperators"), *passes]
    if reads_weights_in_place:
        passes = _inserted(passes, [ReadWeightsInPlace()], before=_SUM_IN_FLOAT32)
    return _inserted(passes, [PassScalarsAsShapes()], before=_FUSE_TIR)


def stock_scheduling(target: Target, falls_through: bool = True) -> list[Pass]:
    """Return the passes that apply dlight's own rules. On CUDA, one that raises may be skipped."""
    passes = [step for step in _stock_passes(target) if step.info.name == _SCHEDULE]
    if falls_through and target.kind.name == "cuda":
        return [falling_through(step.rules) for step in passes]
    return passes


def passes_to_executable(target: Target) -> list[Pass]:
    """Return the passes of `get_pipeline` behind the scheduling."""
    stock = cuda_passes if target.kind.name == "cuda" else cpu_passes
    final = _inserted(stock.finalize_passes(target), [RoundDynamicAllocations()], before=_KILL)
    # TVM would not know a repaired reshape of fp8 for a view, so reshapes wait until it has looked.
    reshapes = RepairKernels(where=is_reshape)
    passes: list[Pass] = [
        RepairKernels(where=lambda func: not is_reshape(func)),
        DropKeepAlives(),
        *_inserted(stock.dataflow_lower_passes(target), [reshapes], before=_FLATTEN),
        *final,
    ]
    if target.kind.name != "cuda":
        return passes
    passes = [capturing_graphs() if step.info.name == _CAPTURE else step for step in passes]
    return [planning_for_graphs(), *passes]


def to_kernels(mod: tvm.IRModule, target: Target, passes: list[Pass]) -> tvm.IRModule:
    """Run the passes, unless the module has no operators left."""
    return _under_target(target, passes)(mod) if has_operators(mod) else mod


def has_operators(mod: tvm.IRModule) -> bool:
    """Return whether anything is left for LegalizeOps, or for the passes in front, to lower."""
    found = []

    def visit(expr: relax.Expr) -> None:
        if isinstance(expr, tvm.ir.Op) and expr.name.removeprefix("relax.") in _DISPATCHED:
            found.append(True)
        elif isinstance(expr, tvm.ir.Op) and expr.has_attr(LEGALIZER):
            found.append(expr.get_attr(LEGALIZER) is not None)

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, visit)
    return any(found)


def _stock_passes(target: Target) -> list[Pass]:
    stock = relax.pipeline.library_dispatch_passes(target) + relax.pipeline.legalize_passes(target)
    return [legalize_quietly() if step.info.name == _LEGALIZE else step for step in stock]


def _log(verdicts: Verdicts) -> None:
    taken = [name for name, verdict in verdicts.items() if verdict]
    logger.info("get_pipeline: norm kernels taken: %s", ", ".join(taken) or "none")
    for name, verdict in verdicts.items():
        if not verdict:
            logger.warning("NormRule leaves the norm in %s to TVM's own rules: %s", name, verdict)


def _inserted(passes: list[Pass], added: list[Pass], before: str) -> list[Pass]:
    at = [step.info.name for step in passes].index(before)
    return [*passes[:at], *added, *passes[at:]]


def _under_target(target: Target, passes: list[Pass]) -> Pass:
    @tvm.transform.module_pass(opt_level=0, name="NormRulePipeline")
    def pipeline(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with target, working_on("fusing and scheduling"):
            return tvm.transform.Sequential(passes)(mod)

    return pipeline
