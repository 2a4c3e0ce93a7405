"""Checks and times each kernel of a profile. It needs only TVM's runtime."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import tvm

from ..interrupt import stop_if_interrupted
from ..records import Kernel, Profile
from . import bundle
from .bench import Bench, Settings
from .clocks import Reading, describe_clocks
from .isolation import IsolatedBench
from .machine import Machine, NoMachine

logger = logging.getLogger("tvm_norm_rule.profile")


def measure(
    profile: Profile,
    code: bundle.Code | Path,
    machine: Machine | NoMachine,
    settings: Settings,
    after_each: Callable[[Profile], None] = lambda _: None,
    kind: type[Bench] = Bench,
) -> None:
    """Fill in the timings. `code` may be a bundle."""
    if isinstance(machine, NoMachine):
        profile.notes.insert(0, f"Nothing was timed: {machine.reason}.")
        return
    with ExitStack() as cleanup:
        bench: Bench | IsolatedBench
        if not machine.is_gpu:
            load = (
                bundle.loader(code, None) if isinstance(code, Path) else code.libraries.__getitem__
            )
            bench = kind(load, machine, settings)
        else:
            if not isinstance(code, Path):
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                bundle.write_bundle(folder, profile, code)
                code = folder
            bench = cleanup.enter_context(closing(IsolatedBench(code, settings, kind)))
        readings = []
        for index, kernel in enumerate(profile.all_kernels, 1):
            readings += [] if kernel.is_library_call else [bench.run(kernel)]
            stop_if_interrupted()
            describe_run(profile, machine, bench, readings)
            logger.info("timed %d/%d: %s", index, len(profile.all_kernels), outcome(kernel))
            after_each(profile)


def describe_run(
    profile: Profile,
    machine: Machine,
    bench: Bench | IsolatedBench,
    readings: Sequence[Reading | None],
) -> None:
    profile.measured = not machine.is_stand_in
    notes = bench.notes
    where = f"{machine.description}, TVM runtime {tvm.__version__}"
    profile.environment["measured on" if profile.measured else "executed on"] = where
    if machine.is_stand_in:
        notes = ["Nothing was timed: the kernels ran on the CPU, under a stand-in driver.", *notes]
    elif machine.is_gpu:
        profile.environment["clocks"] = describe_clocks(readings)
    profile.environment.update(bench.environment)
    profile.notes += [note for note in notes if note not in profile.notes]


def outcome(kernel: Kernel) -> str:
    parts = [
        f"{v.name} {v.timing.median_us:.2f} us" if v.timing else f"{v.name} failed"
        for v in kernel.variants
        if v.timing or v.error
    ]
    return f"{kernel.name}: {', '.join(parts) or 'ran'}"
