"""`python -m tvm_norm_rule.profile`: checks its files, calls the flow, and writes the report."""

import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...benchmark.cases import REAL_SIZES, Grid
from ...stored import ProfileError
from ..cards import CardChoice
from ..flow import Job, Prepared, prepare_model, prepare_sweep, tuning_gpu
from ..formats import format_profile, image_of
from ..interrupt import stop_if_interrupted, watching_for_interrupts
from ..models.sources import files_of, model_path
from ..output import check_writable, is_stream, real_path, write_whole
from ..records import Profile, Sweep, read_profile
from ..report import plot
from ..report.compare import compare
from ..report.render import PAGE_FORMATS, printable
from ..report.trace import chrome_trace
from ..report.tuned import tuned_page
from ..run import bundle
from ..run.bench import Settings
from ..run.machine import Machine, NoMachine, arch_of, find_machine, gpu_name
from ..tuning import opened
from .models import GeneratingRequest, Request
from .options import PROGRAM, grid_of, parse

logger = logging.getLogger("tvm_norm_rule.profile")


def main(argv: list[str] | None = None) -> int:
    """Return 0, or 1 for a failure or a regression, 2 for bad input, and 130 if interrupted."""
    argv = sys.argv[1:] if argv is None else argv
    return run_command(lambda: _run(parse(argv), f"{PROGRAM} {shlex.join(argv)}".strip()))


def run_command(command: Callable[[], int]) -> int:
    """Run it with progress on stderr and bad input as one line, and return its exit status."""
    progress = logging.StreamHandler()
    logger.addHandler(progress)
    logger.setLevel(logging.INFO)
    try:
        with watching_for_interrupts():
            return command()
    except (ProfileError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(progress)


def _run(options: Namespace, command: str) -> int:
    _check_outputs(options)
    if options.compare:
        return _compare(options)
    prepare = _from_bundle if options.replay else _from_source
    prepared = prepare(options, command)
    profile, machine = prepared.profile, prepared.machine
    cold = None if options.cache is None else options.cache == "cold"
    if options.tune:
        profile, plans = prepared.tune(Settings(cold), options.tune)
        page = tuned_page(profile, plans, options.tune)
        _write(PAGE_FORMATS[options.format](page).encode(), options.output)
        return _status_of(profile)
    profile.sequences = []  # only tuning times them
    if options.plot and not profile.kernels:
        raise ProfileError(f"cannot draw {options.plot}: {options.replay} holds no kernels")
    is_timed = _is_timed(machine)
    if options.plot and not is_timed and isinstance(profile, Sweep):
        profile.notes.append("No plot was drawn, as a sweep without times has nothing to show.")
        options.plot = None

    def rendered(profile: Profile) -> bytes:
        return format_profile(profile, options.format).encode()

    keeps_partial = options.output and not is_stream(options.output)
    partial = Path(f"{options.output}.partial")

    def keep(so_far: Profile) -> None:
        if keeps_partial:
            write_whole(partial, rendered(so_far))

    flashinfer = str(options.flashinfer) if options.flashinfer else None
    prepared.measure(Settings(cold, options.peers, flashinfer), keep)
    stop_if_interrupted()
    _write(rendered(profile), options.output)
    if keeps_partial and isinstance(machine, Machine):
        partial.unlink(missing_ok=True)
    if options.trace:
        write_whole(options.trace, chrome_trace(profile).encode())
    if options.plot:
        write_whole(options.plot, image_of(profile, options.plot.suffix[1:].lower()))
    return _status_of(profile)


def _status_of(profile: Profile) -> int:
    return int(any(variant.error for kernel in profile.all_kernels for variant in kernel.variants))


def _is_timed(machine: Machine | NoMachine) -> bool:
    return isinstance(machine, Machine) and not machine.is_stand_in


def _write(text: bytes, output: Path | None) -> None:
    if output:
        write_whole(output, text)
    else:
        sys.stdout.write(text.decode())


def _compare(options: Namespace) -> int:
    old, new = (read_profile(_stored(path)) for path in options.compare)
    found = compare(
        old, new, (str(options.compare[0]), str(options.compare[1])), options.max_regression
    )
    _write(PAGE_FORMATS[options.format](found.page).encode(), options.output)
    return int(bool(found.regressions))


def _stored(path: Path) -> Path:
    return path / bundle.MANIFEST if path.is_dir() else path


def _card_of(options: Namespace) -> CardChoice:
    return CardChoice(options.card, options.bandwidth, options.tflops, options.launch_us)


def _require_times(machine: Machine | NoMachine) -> None:
    if not _is_timed(machine):
        why = machine.reason if isinstance(machine, NoMachine) else "the driver is a stand-in"
        raise ProfileError(f"--trace needs measured times, and {why}")


def _check_outputs(options: Namespace) -> None:
    if options.plot:
        if options.plot.suffix[1:].lower() not in plot.PLOT_TYPES:
            raise ProfileError(
                f"--plot {options.plot} must end in one of {', '.join(plot.PLOT_TYPES)}"
            )
        plot.require_matplotlib()
    written = [path for path in (options.output, options.plot, options.trace, options.tune) if path]
    for path in written:
        check_writable(path)
    if options.tune and is_stream(options.tune):
        raise ProfileError(f"--tune adds to {options.tune}, so that must be a regular file")
    if options.export:
        bundle.check_destination(options.export)
    if options.flashinfer:
        bundle.check_whole(options.flashinfer)
    if options.output and not is_stream(options.output):
        written.append(Path(f"{options.output}.partial"))
    # Finding a model's files means reading it, which a new file gives no reason for.
    overwrites = any(os.path.lexists(path) for path in written)
    model = files_of(options.model) if overwrites else [model_path(options.model)]
    read = [*model, options.flashinfer, options.plan, *map(_stored, options.compare or ())]
    for folder in filter(None, (options.replay, options.export)):
        names = [file.name for file in (*folder.glob("*"), *map(real_path, written))]
        read += [folder / name for name in names if bundle.is_bundle_name(name)]
    taken = {real_path(path) for path in read if path}
    for path in filter(None, (*written, options.export)):
        if real_path(path) in taken:
            raise ProfileError(
                f"{path} is also an input or another output, and would be overwritten"
            )
        taken.add(real_path(path))


def _from_source(options: Namespace, command: str) -> Prepared:
    job = Job(options.target or "cuda", options.arch, _card_of(options), options.export, command)
    job = replace(job, plan=options.plan, tunes=bool(options.candidates or options.tune))
    if options.tune:  # before the long work
        opened(options.tune, *tuning_gpu(find_machine(job.target, job.arch or job.card.arch)))
    if options.norms:
        cases = list(REAL_SIZES) if options.real_sizes else grid_of(options, Grid()).cases
        with_tvm_rule = bool(options.peers or options.export)  # a replay may ask for the peers
        return prepare_sweep(job, cases, with_tvm_rule, job.tunes)
    request = GeneratingRequest(options) if options.from_transformers else Request(options)
    if options.trace:
        _require_times(find_machine(job.target, job.arch))
    return prepare_model(job, request.title, request.model)


def _from_bundle(options: Namespace, command: str) -> Prepared:
    profile = bundle.read_bundle(options.replay)
    profile.environment["replayed by"] = command
    if options.tune and not any(kernel.norms for kernel in profile.kernels):
        raise ProfileError(f"{options.replay} has no plans to time; export it with --candidates")
    if isinstance(profile, Sweep):
        cases = [kernel.case for kernel in profile.kernels]
        held = Grid(
            *(tuple({getattr(c, key) for c in cases}) for key in ("op", "dtype", "width", "rows"))
        )
        wanted = grid_of(options, held).cases
        if options.real_sizes or grid_of(options, Grid()) == Grid():
            wanted = [case for case in cases if case.sample or not options.real_sizes]
        profile.kernels = [kernel for kernel in profile.kernels if kernel.case in wanted]
        if not profile.kernels:
            raise ProfileError(f"{options.replay} holds none of the cases that were asked for")
    elif (
        options.norms
        or options.real_sizes
        or options.peers
        or options.flashinfer
        or grid_of(options, Grid()) != Grid()
    ):
        raise ProfileError(
            f"{options.replay} holds a model, and the sweep's options need a --norms bundle"
        )
    if options.flashinfer and profile.target != "cuda":
        raise ProfileError(f"{options.replay} is for the CPU, and --flashinfer needs a GPU")
    machine = find_machine(profile.target)
    if options.trace and not profile.steps:
        raise ProfileError(
            f"{options.replay} does not hold the order of a step, which --trace needs"
        )
    if options.trace:
        _require_times(machine)
    card = _card_of(options)
    if profile.steps and (card != CardChoice() or gpu_name(machine)):
        profile.card = card.resolved(gpu_name(machine), profile.arch)
    arch = arch_of(machine) if isinstance(machine, Machine) and machine.is_gpu else profile.arch
    if arch != profile.arch:
        profile.notes.append(
            f"The bundle is for {profile.arch}; NVRTC compiled it again for {arch}."
        )
    return Prepared(profile, options.replay, machine)
