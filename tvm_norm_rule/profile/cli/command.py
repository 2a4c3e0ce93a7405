"""`python -m tvm_norm_rule.profile`: build or load the kernels, time them, and report."""

import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

from ... import __version__
from ..cards import find_card, with_figures
from ..grid import REAL_SIZES, Grid
from ..interrupt import stop_if_interrupted, watching_for_interrupts
from ..models.sources import files_of, model_path
from ..output import check_writable, is_stream, real_path, write_whole
from ..records import Card, Profile, ProfileError, Sweep, first_line, read_profile
from ..report import plot
from ..report.compare import compare
from ..report.render import FORMATS, PAGE_FORMATS, printable
from ..report.trace import chrome_trace
from ..run import bundle
from ..run.bench import Settings
from ..run.machine import EXPORTED, Machine, NoMachine, arch_of, find_machine, gpu_name
from ..run.measure import measure
from .models import GeneratingRequest, Request
from .options import PROGRAM, grid_of, parse

logger = logging.getLogger("tvm_norm_rule.profile")
# What to measure, its code, where, and the model if it is at hand.
Prepared = tuple[Profile, bundle.Code | Path, Machine | NoMachine, Any]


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
    profile, code, machine, model = prepare(options, command)
    if options.plot and not profile.kernels:
        raise ProfileError(f"cannot draw {options.plot}: {options.replay} holds no kernels")
    is_timed = _is_timed(machine)
    if options.plot and not is_timed and isinstance(profile, Sweep):
        profile.notes.append("No plot was drawn, as a sweep without times has nothing to show.")
        options.plot = None

    def rendered(profile: Profile) -> bytes:
        return FORMATS[options.format](profile).encode()

    keeps_partial = options.output and not is_stream(options.output)
    partial = Path(f"{options.output}.partial")
    cold = None if options.cache is None else options.cache == "cold"

    def keep(so_far: Profile) -> None:
        if keeps_partial:
            write_whole(partial, rendered(so_far))

    flashinfer = str(options.flashinfer) if options.flashinfer else None
    measure(profile, code, machine, Settings(cold, options.peers, flashinfer), keep)
    if model is not None and isinstance(machine, Machine):
        from ..compiling.libraries import time_library_calls

        # Last, because it runs in this process, which a fault on the GPU can end.
        time_library_calls(profile, model, machine)
    stop_if_interrupted()
    _write(rendered(profile), options.output)
    if keeps_partial and isinstance(machine, Machine):
        partial.unlink(missing_ok=True)
    if options.trace:
        write_whole(options.trace, chrome_trace(profile).encode())
    if options.plot:
        write_whole(options.plot, plot.draw(profile, options.plot.suffix[1:].lower()))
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


def _card(options: Namespace, machine: Machine | NoMachine, arch: str | None) -> Card | None:
    if options.trace and not _is_timed(machine):
        why = machine.reason if isinstance(machine, NoMachine) else "the driver is a stand-in"
        raise ProfileError(f"--trace needs measured times, and {why}")
    card = find_card(options.card, gpu_name(machine), arch)
    return with_figures(card, options.bandwidth, options.tflops, options.launch_us)


def _check_outputs(options: Namespace) -> None:
    if options.plot:
        if options.plot.suffix[1:].lower() not in plot.PLOT_TYPES:
            raise ProfileError(
                f"--plot {options.plot} must end in one of {', '.join(plot.PLOT_TYPES)}"
            )
        plot.require_matplotlib()
    written = [path for path in (options.output, options.plot, options.trace) if path]
    for path in written:
        check_writable(path)
    if options.export:
        bundle.check_destination(options.export)
    if options.flashinfer:
        bundle.check_whole(options.flashinfer)
    if options.output and not is_stream(options.output):
        written.append(Path(f"{options.output}.partial"))
    # Finding a model's files means reading it, which a new file gives no reason for.
    overwrites = any(os.path.lexists(path) for path in written)
    model = files_of(options.model) if overwrites else [model_path(options.model)]
    read = [*model, options.flashinfer, *map(_stored, options.compare or ())]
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
    kind_of_request = GeneratingRequest if options.from_transformers else Request
    request = None if options.norms else kind_of_request(options)
    model = None
    try:
        import_module("tvm_norm_rule.compat")  # says clearly if this TVM will not do
        from ..compiling.builder import Builder
        from ..compiling.steps import model_profile
        from ..compiling.sweep import sweep_profile
    except ImportError as error:
        raise ProfileError(f"{error}; only --replay works here") from error
    kind = options.target or "cuda"
    machine = EXPORTED if options.export else find_machine(kind, options.arch)
    with closing(Builder.for_kind(kind, options.arch)) as builder:
        if request is None:
            with_tvm_rule = bool(options.peers or options.export)  # a replay may ask for the peers
            cases = list(REAL_SIZES) if options.real_sizes else grid_of(options, Grid()).cases
            profile: Profile = sweep_profile(builder, cases, with_tvm_rule, options.candidates)
        else:
            card = _card(options, machine, builder.arch)
            will_run = bool(options.export) or isinstance(machine, Machine)
            logger.info("lowering %s", printable(request.title))
            try:
                model = request.model(builder.target)
                profile = model_profile(builder, model, request.title, will_run)
            except ProfileError:
                raise
            except Exception as error:  # whatever TVM or mlc-llm raises for this model
                stop_if_interrupted()
                raise ProfileError(
                    f"TVM cannot lower {request.title}: {first_line(error)}"
                ) from error
            profile.card = card
        profile.environment = {
            "command": command,
            "version": f"tvm_norm_rule {__version__}",
            **profile.environment,
        }
        code = builder.code()
    if options.export:
        logger.info("writing %s", options.export)
        bundle.write_bundle(options.export, profile, code)
    return profile, code, machine, model


def _from_bundle(options: Namespace, command: str) -> Prepared:
    profile = bundle.read_bundle(options.replay)
    profile.environment["replayed by"] = command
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
    if profile.steps:
        has_own = options.card or options.bandwidth or options.tflops or options.launch_us
        card = _card(options, machine, profile.arch)
        profile.card = card if has_own or gpu_name(machine) else profile.card
    arch = arch_of(machine) if isinstance(machine, Machine) and machine.is_gpu else profile.arch
    if arch != profile.arch:
        profile.notes.append(
            f"The bundle is for {profile.arch}; NVRTC compiled it again for {arch}."
        )
    return profile, options.replay, machine, None
