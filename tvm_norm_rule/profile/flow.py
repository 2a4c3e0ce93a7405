"""The one way to a profile: compile the kernels, export them if that is asked, and measure them.

The command line and the Python functions both take it. The compiler is imported only where it is
needed, because a machine that only replays bundles has none.
"""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..plan_file import PlanFile
from ..stored import ProfileError
from . import tuning
from .cards import CardChoice
from .interrupt import stop_if_interrupted
from .records import Case, Profile, Sweep, first_line
from .report.render import printable
from .run import bundle
from .run.bench import Bench, Settings
from .run.machine import EXPORTED, Machine, NoMachine, arch_of, find_machine, gpu_name
from .run.measure import measure

if TYPE_CHECKING:
    from .compiling.builder import Builder
    from .models.model import Model

logger = logging.getLogger("tvm_norm_rule.profile")


@dataclass(frozen=True)
class Job:
    """What the kernels are compiled for, and what becomes of them."""

    target: Any = "cuda"  # "cuda", "llvm", or a Target of either kind
    arch: str | None = None  # by default the GPU's
    card: CardChoice = field(default_factory=CardChoice)
    export: Path | None = None  # a bundle is written there, and nothing is timed
    command: str | None = None  # that has asked for it
    plan: Any = None  # as `NormRule` takes it
    tunes: bool = False  # a model's norms also get their candidates


@dataclass(frozen=True)
class Prepared:
    """A profile whose kernels are compiled, and not yet measured."""

    profile: Profile
    code: bundle.Code | Path
    machine: Machine | NoMachine
    model: "Model | None" = None  # its calls into libraries are timed by running it whole

    def measure(
        self, settings: Settings, after_each: Callable[[Profile], None] = lambda _: None
    ) -> Profile:
        from ..benchmark.bench import SweepBench

        kind = SweepBench if isinstance(self.profile, Sweep) else Bench
        measure(self.profile, self.code, self.machine, settings, after_each, kind)
        if self.model is not None and isinstance(self.machine, Machine):
            from .compiling.libraries import time_library_calls

            # Last, because it runs in this process, which a fault on the GPU can end.
            time_library_calls(self.profile, self.model, self.machine)
        return self.profile

    def tune(self, settings: Settings, path: Path) -> tuple[Profile, PlanFile]:
        """Time the norms' candidates, and add to the plan file after each kernel."""
        gpu, arch = tuning_gpu(self.machine)
        profile = tuning.to_be_timed(self.profile)
        if not profile.kernels:
            raise ProfileError(f"{profile.title} has no norm with candidates to tune")
        profile.arch = arch
        plans = [tuning.opened(path, gpu, arch)]

        def save(so_far: Profile) -> None:
            plans.append(tuning.save(path, gpu, so_far, done=len(plans)))

        measure(profile, self.code, self.machine, settings, save)
        return profile, plans[-1]


def tuning_gpu(machine: Machine | NoMachine) -> tuple[str, str]:
    """Return the GPU's name and its architecture, or refuse to tune without one."""
    if isinstance(machine, NoMachine) or not machine.is_gpu:
        why = machine.reason if isinstance(machine, NoMachine) else "the kernels are for the CPU"
        raise ProfileError(
            f"--tune needs a GPU, and {why}. To tune elsewhere, give --candidates --export DIR "
            "here, and --replay DIR --tune FILE there"
        )
    return str(machine.device.device_name), arch_of(machine)


def prepare_model(job: Job, title: str, lower: Callable[[Any], "Model"]) -> Prepared:
    """Compile the kernels of the model that `lower` returns for a target."""
    with closing(_builder_for(job)) as builder:
        from .compiling.steps import model_profile

        machine = _machine_for(job, builder)
        card = job.card.resolved(gpu_name(machine), builder.arch)
        will_run = bool(job.export) or isinstance(machine, Machine)
        builder.use_plan(job.plan)
        logger.info("lowering %s", printable(title))
        try:
            model = lower(builder.target)
            profile = model_profile(builder, model, title, will_run, job.tunes)
        except ProfileError:
            raise
        except Exception as error:  # whatever TVM or mlc-llm raises for this model
            stop_if_interrupted()
            raise ProfileError(f"TVM cannot lower {title}: {first_line(error)}") from error
        profile.card = card
        code = builder.code()
    return _exported(job, Prepared(profile, code, machine, model))


def prepare_sweep(job: Job, cases: list[Case], with_tvm_rule: bool, candidates: bool) -> Prepared:
    with closing(_builder_for(job)) as builder:
        from ..benchmark.sweep import sweep_profile

        machine = _machine_for(job, builder)
        profile = sweep_profile(builder, cases, with_tvm_rule, candidates)
        code = builder.code()
    return _exported(job, Prepared(profile, code, machine))


def _builder_for(job: Job) -> "Builder":
    try:
        import_module("tvm_norm_rule.compat")  # says clearly if this TVM will not do
        from .compiling.builder import Builder
    except ImportError as error:
        raise ProfileError(f"{error}; only --replay works here") from error
    is_kind = isinstance(job.target, str) and job.target in ("cuda", "llvm")
    return (
        Builder.for_kind(job.target, job.arch or job.card.arch) if is_kind else Builder(job.target)
    )


def _machine_for(job: Job, builder: "Builder") -> Machine | NoMachine:
    if job.export:
        bundle.check_destination(job.export)
        return EXPORTED
    return find_machine(builder.target.kind.name, builder.arch)


def _exported(job: Job, prepared: Prepared) -> Prepared:
    """Note where the profile comes from, and write its bundle if one is asked for."""
    profile = prepared.profile
    command = {"command": job.command} if job.command else {}
    profile.environment = (
        command | {"version": f"tvm_norm_rule {__version__}"} | profile.environment
    )
    if job.export:
        assert isinstance(prepared.code, bundle.Code)
        logger.info("writing %s", job.export)
        bundle.write_bundle(job.export, profile, prepared.code)
    return prepared
