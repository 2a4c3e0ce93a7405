"""Builds what tuning times: each norm's other plans, and each step with dependent launch."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...ir.norm import CONSTANTS_ATTRIBUTE
from ...plan_file import TunedNorms
from ...rule import NormRule, candidate_plans, dependent_launch_lack, plan_for
from ..records import CANDIDATE, RULE, RULE_PDL, Argument, Invocation, Kernel, Variant
from .builder import Builder

logger = logging.getLogger("tvm_norm_rule.profile")
SEQUENCE = "all kernels"


@dataclass(frozen=True)
class Tunable:
    kernel: Kernel
    func: tirx.PrimFunc
    positions: Sequence[int]  # of its arguments among the kernel's
    weights: frozenset[int] = frozenset()  # those that no kernel writes


def add_candidates(builder: Builder, norms: list[Tunable]) -> None:
    """Build each norm under every plan that is a candidate for one that will share its plan."""
    labels: dict[TunedNorms, dict[str, None]] = defaultdict(dict)
    defaults = []
    for each in norms:
        default, *others = candidate_plans(each.func, builder.target)
        each.kernel.norms = TunedNorms(*default.norms, default.dtype)
        each.kernel.label = default.label
        labels[each.kernel.norms].update(dict.fromkeys(p.label for p in (default, *others)))
        defaults.append(default)

    for index, (each, default) in enumerate(zip(norms, defaults), 1):
        kernel = each.kernel
        assert kernel.norms
        logger.info("compiling the candidates of %d/%d: %s", index, len(norms), kernel.name)
        candidates = []
        for label in (label for label in labels[kernel.norms] if label != default.label):
            # It is built from its label, as it will be from the file.
            request = default.tuned(label)
            if plan_for(each.func, builder.target, request).label == label:
                steps = [(each.func, each.positions)]
                candidates.append(builder.variant(CANDIDATE + label, steps, NormRule(request)))
        floors = sum(variant.role == "floor" for variant in kernel.variants)
        at = len(kernel.variants) - floors
        kernel.variants[at:at] = candidates


def add_dependent_launch(builder: Builder, norms: list[Tunable]) -> None:
    if dependent_launch_lack(builder.target):
        return
    for each in norms:
        func = each.func.with_attr(CONSTANTS_ATTRIBUTE, sorted(each.weights))
        rule = NormRule(dependent_launch=True)
        each.kernel.variants.insert(1, builder.variant(RULE_PDL, [(func, each.positions)], rule))


def sequence_of(phase: str, kernels: list[Kernel], order: list[int]) -> Kernel | None:
    """Return a step as one kernel that calls the others, if one of them has dependent launch.

    Each distinct kernel has tensors of its own. The gain is in the launches, whose order alone
    makes each wait for the one before. Calls into libraries are left out.
    """
    if not any(kernel.variant(RULE_PDL) for kernel in kernels):
        return None
    arguments: list[Argument] = []
    starts = []
    for kernel in kernels:
        starts.append(len(arguments))
        arguments += kernel.arguments

    def as_variant(name: str) -> Variant:
        steps = []
        for at in (at for at in order if not kernels[at].is_library_call):
            own = kernels[at].variant(name) or kernels[at].variants[0]
            if own.error:
                return Variant(name, error=f"{kernels[at].name} failed: {own.error}")
            steps += [_moved(step, starts[at]) for step in own.steps]
        return Variant(name, steps)

    size = sum(kernel.bytes for kernel in kernels)
    return Kernel(phase, SEQUENCE, 0, size, arguments, [as_variant(RULE), as_variant(RULE_PDL)])


def _moved(step: Invocation, start: int) -> Invocation:
    return replace(step, arguments=[start + at for at in step.arguments])
