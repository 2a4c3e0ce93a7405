"""`python -m tvm_norm_rule.profile`: build or load the kernels, time them, and report."""

import logging
import shlex
import sys
from argparse import Namespace
from contextlib import closing
from importlib import import_module
from pathlib import Path

from .. import __version__
from . import bundle, plot
from .config import load_config
from .grid import Grid
from .machine import Machine, arch_of, find_machine
from .measure import Loader, measure
from .options import PROGRAM, grid_of, parse
from .output import check_writable, is_stream, write_whole
from .records import Profile, ProfileError
from .render import FORMATS, printable

logger = logging.getLogger(__package__)


def main(argv: list[str] | None = None) -> int:
    """0 if all went well, 1 if a kernel failed, 2 for bad input and 130 if interrupted."""
    argv = sys.argv[1:] if argv is None else argv
    progress = logging.StreamHandler()
    logger.addHandler(progress)
    logger.setLevel(logging.INFO)
    try:
        return _run(parse(argv), f"{PROGRAM} {shlex.join(argv)}".strip())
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
    profile, load, machine = (_from_bundle if options.replay else _from_source)(options, command)
    if options.plot and isinstance(machine, str) and any(kernel.case for kernel in profile.kernels):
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

    measure(profile, load, machine, cold, options.peers, keep)
    if options.output:
        write_whole(options.output, rendered(profile))
        if keeps_partial and profile.measured:
            partial.unlink(missing_ok=True)
    else:
        sys.stdout.write(rendered(profile).decode())
    if options.plot:
        write_whole(options.plot, plot.draw(profile, options.plot.suffix[1:].lower()))
    return int(any(variant.error for kernel in profile.kernels for variant in kernel.variants))


def _check_outputs(options: Namespace) -> None:
    if options.plot:
        if options.plot.suffix[1:].lower() not in plot.PLOT_TYPES:
            raise ProfileError(
                f"--plot {options.plot} must end in one of {', '.join(plot.PLOT_TYPES)}"
            )
        plot.require_matplotlib()
    written = [path for path in (options.output, options.plot) if path]
    for path in written:
        check_writable(path)
    if options.export:
        bundle.check_destination(options.export)
    read = options.replay / bundle.MANIFEST if options.replay else Path(options.model)
    paths = [
        path.resolve() for path in (*written, options.export, read, read / "config.json") if path
    ]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise ProfileError(f"{twice} is named twice, and would be overwritten")


def _from_source(options: Namespace, command: str) -> tuple[Profile, Loader, Machine | str]:
    config = None if options.norms else load_config(options.model)
    if (
        config
        and (most := config.learned_positions)
        and max(options.prefill, options.context) > most
    ):
        raise ProfileError(f"the model has {most} positions, fewer than --prefill or --context")
    try:
        import_module("tvm_norm_rule.compat")  # says clearly if this TVM will not do
        from .build import Builder
        from .decoder import build_decoder, tidy
        from .sweep import sweep_profile
    except ImportError as error:
        raise ProfileError(f"{error}; only --replay works here") from error
    kind = options.target or "cuda"
    machine = (
        "the kernels were exported, for --replay to time" if options.export else find_machine(kind)
    )
    if not isinstance(machine, str) and options.arch and options.arch != arch_of(machine):
        machine = f"the kernels are for {options.arch} and the GPU is {arch_of(machine)}"
    with closing(Builder.for_kind(kind, options.arch)) as builder:
        if config is None:
            with_tvm_rule = bool(options.peers or options.export)  # a replay may ask for the peers
            profile = sweep_profile(
                builder, grid_of(options, Grid()).cases, with_tvm_rule, options.candidates
            )
        else:
            sizes = (options.batch, options.prefill, options.context)
            title = "{}, {}: batch {}, prefill {}, context {}".format(
                options.model, options.quantization, *sizes
            )
            will_run = bool(options.export) or not isinstance(machine, str)
            logger.info("lowering %s", printable(title))
            kernels = builder.module_kernels(
                build_decoder(config, options.quantization, *sizes), {}, will_run
            )
            profile = builder.profile(title, tidy(kernels))
        profile.environment = {
            "command": command,
            "version": f"tvm_norm_rule {__version__}",
            **profile.environment,
        }
        if options.export:
            logger.info("writing %s", options.export)
            bundle.write_bundle(options.export, profile, builder.libraries, builder.cubins())
    return profile, builder.libraries.__getitem__, machine


def _from_bundle(options: Namespace, command: str) -> tuple[Profile, Loader, Machine | str]:
    profile = bundle.read_bundle(options.replay)
    profile.environment["replayed by"] = command
    if cases := [kernel.case for kernel in profile.kernels if kernel.case]:
        held = Grid(
            *(tuple({getattr(c, key) for c in cases}) for key in ("op", "dtype", "width", "rows"))
        )
        wanted = grid_of(options, held).cases
        profile.kernels = [kernel for kernel in profile.kernels if kernel.case in wanted]
        if not profile.kernels:
            raise ProfileError(f"{options.replay} holds none of the cases that were asked for")
    elif options.norms or options.peers or grid_of(options, Grid()) != Grid():
        raise ProfileError(
            f"{options.replay} holds a model, and the sweep's options need a --norms bundle"
        )
    machine = find_machine(profile.target)
    arch = arch_of(machine) if not isinstance(machine, str) and machine.is_gpu else profile.arch
    if arch != profile.arch:
        profile.notes.append(
            f"The bundle is for {profile.arch}; NVRTC compiled it again for {arch}."
        )
    return profile, bundle.loader(options.replay, arch), machine
