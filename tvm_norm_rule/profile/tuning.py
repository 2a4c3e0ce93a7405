"""Enters the times of a profile's candidates into a plan file."""

from dataclasses import replace
from pathlib import Path

from .. import __version__
from ..plan_file import PlanFile, Time, TimedKernel, TimedStep, check_arch, read_plan_file
from ..stored import ProfileError
from .output import write_whole
from .records import CANDIDATE, RULE, RULE_PDL, Kernel, Profile, Variant
from .report.rows import shape_text

_OWN_ROLES = ("rule", "option", "candidate")


def to_be_timed(profile: Profile) -> Profile:
    """Return its norms with only their plans. Those that will share a plan follow one another."""
    norms = [kernel for kernel in profile.kernels if kernel.norms]
    groups = list(dict.fromkeys(kernel.norms for kernel in norms))
    kernels = [
        replace(kernel, variants=[v for v in kernel.variants if v.role in _OWN_ROLES])
        for kernel in sorted(norms, key=lambda kernel: groups.index(kernel.norms))
    ]
    return replace(profile, kernels=kernels, replaced=[])


def opened(path: Path, gpu: str, arch: str) -> PlanFile:
    """Return the file to add to. Refuse one whose times would not compare with this GPU's."""
    if not path.exists():
        return PlanFile(gpu, arch, __version__)
    found = read_plan_file(path)
    check_arch(path, found.arch, arch)
    if found.has_times and found.gpu != gpu:
        raise ProfileError(f"{path} has times from a {found.gpu}, not a {gpu}; give another file")
    return replace(found, gpu=gpu, version=__version__)


def save(path: Path, gpu: str, profile: Profile, done: int) -> PlanFile:
    """Add the first `done` of the profile's kernels. Another run may have written it since."""
    plans = opened(path, gpu, str(profile.arch))
    enter(plans, profile, done)
    write_whole(path, plans.to_json().encode())
    return plans


def enter(plans: PlanFile, profile: Profile, done: int) -> None:
    """Do what `save` does, in memory. A plan is chosen only once all of its kernels are timed."""
    finished = profile.all_kernels[:done]
    waiting = {kernel.norms for kernel in profile.all_kernels[done:]}
    for kernel in finished:
        name = f"{profile.title}: {kernel.phase} {kernel.name}"
        if kernel in profile.sequences:
            usual, dependent = (_time(kernel.variant(each)) for each in (RULE, RULE_PDL))
            plans.steps = [step for step in plans.steps if step.name != name]
            plans.steps.append(TimedStep(name, usual, dependent))
        if kernel.norms is None:
            continue
        entry = plans.entry_for(kernel.norms)
        timed = _timed(name, kernel)
        # Two models may have files of one name.
        others = (each for each in entry.kernels if (each.name, each.shape) != (name, timed.shape))
        entry.kernels = [*others, timed]
        if kernel.norms not in waiting and profile.measured:
            entry.plan = entry.winner()


def _timed(name: str, kernel: Kernel) -> TimedKernel:
    default = str(kernel.label)
    by_label = {
        default if variant.name == RULE else variant.name.removeprefix(CANDIDATE): variant
        for variant in kernel.variants
        if variant.role in ("rule", "candidate")
    }
    times = {label: _time(variant) for label, variant in by_label.items() if not variant.error}
    failed = {label: variant.error for label, variant in by_label.items() if variant.error}
    return TimedKernel(name, shape_text(kernel.arguments), kernel.count, default, times, failed)


def _time(variant: Variant | None) -> Time | None:
    timing = variant and variant.timing
    return Time(timing.median_us, timing.spread) if timing else None
