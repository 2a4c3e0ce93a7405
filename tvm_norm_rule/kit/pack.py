"""`python -m tvm_norm_rule.kit`: compiles everything here, and packs it with TVM's runtime."""

import json
import logging
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import uuid
import zipfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import __version__
from ..benchmark import cute
from ..benchmark.cases import CHAIN, QUICK, REAL_SIZES, ROW_OPS, Grid, real_size
from ..benchmark.sweep import sweep_profile
from ..cuda import nvrtc
from ..profile.cli.command import run_command
from ..profile.cli.options import Parser, architecture
from ..profile.compiling.builder import Builder
from ..profile.compiling.steps import model_profile
from ..profile.models.config import PRESETS, parse_config
from ..profile.models.decoder import decoder_model
from ..profile.output import check_writable, real_path, write_whole
from ..profile.records import Case, Profile, Sweep
from ..profile.run import bundle
from ..profile.run.machine import DEFAULT_ARCH
from ..stored import ProfileError
from . import bootstrap, contents
from .cute_library import check_linkable, export_cute_library
from .step_libraries import export_whole_step

logger = logging.getLogger("tvm_norm_rule.profile")
PROGRAM = "python -m tvm_norm_rule.kit"
_COMPILER_ONLY = ("tvm/3rdparty", "tvm/src", "tvm/web", "tvm/include", "bin")
# By the module whose absence calls for them.
_SPARES = {
    "numpy": "numpy<2.3",
    "ml_dtypes": "ml_dtypes<0.6",
    "tabulate": "tabulate>=0.9",
    "typing_extensions": "typing_extensions",
    "cuda.bindings": "cuda-bindings==13.0.*",
    "cuda.pathfinder": "cuda-pathfinder>=1.3",
}


@dataclass(frozen=True)
class _Size:
    sweep: Grid
    quick: Grid
    real: tuple[Case, ...]
    candidates: Grid
    model: tuple[str, dict[str, Any], str]  # a name, a config and a quantisation
    prefill: int
    step: tuple[str, dict[str, Any], tuple[int, ...]]  # a name, a config and contexts


_FULL = _Size(
    Grid(),
    replace(QUICK, ops=(*ROW_OPS, CHAIN)),
    REAL_SIZES,
    Grid(ROW_OPS, dtypes=("float16",), rows=(1, 32, 8192)),
    ("llama-2-7b", PRESETS["llama-2-7b"], "q4f16_1"),
    128,
    ("Qwen3-0.6B", PRESETS["qwen3"], (512, 4096)),
)
_TOY = PRESETS["smollm2-135m"] | {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 64,
}
_ONE_CASE = Grid(("rms_norm",), ("float16",), (128,), (1,))
_SMALL = _Size(
    Grid(dtypes=("float16",), widths=(128,), rows=(1, 70)),
    _ONE_CASE,
    (real_size("group_norm_nhwc", 1, 4, 4, 64),),
    _ONE_CASE,
    ("a toy", _TOY, "q0f32"),
    1,
    ("a toy", _TOY | {"model_type": "qwen3", "head_dim": 32}, (12,)),
)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog=PROGRAM, description="Packs the benchmark for an offline GPU machine.")
    add = parser.add_argument
    add("kit", type=Path, help="the file to write; run it there with python3")
    add("--arch", type=architecture, default=DEFAULT_ARCH, help="the GPU's (default: sm_90)")
    add("--python", default="3.12", metavar="VERSION", help="that machine's (default: 3.12)")
    add("--flashinfer", type=Path, metavar="FILE", help="FlashInfer's prebuilt norm library")
    add("--first", action="store_true", help="stop after the first kit, with the headline cases")
    add("--small", action="store_true", help="a few tiny cases of each stage, for a rehearsal")
    return run_command(lambda: _pack(parser.parse_args(argv), f"{PROGRAM} {shlex.join(argv)}"))


def _pack(options: Namespace, command: str) -> int:
    """Write a kit with the headline cases, and then replace it by the whole one."""
    _check(options)
    size = _SMALL if options.small else _FULL
    first_cases = [*size.quick.cases, *size.real]
    # The first kit's cases come first, as a stage resumes behind those that it has done.
    all_cases = first_cases + [case for case in size.sweep.cases if case not in first_cases]
    held = contents.Contents(
        identity=uuid.uuid4().hex,
        packed_by=f"{command} (tvm_norm_rule {__version__})",
        arch=options.arch,
        quick=size.quick.cases,
        # More than one row, and fewer than fill a block.
        sanitized=[*size.real, *replace(size.sweep, rows=size.sweep.rows[1:2]).cases],
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Builder.for_kind("cuda", options.arch)) as builder,
    ):
        folder = Path(scratch, "kit")
        with ThreadPoolExecutor(1) as beside:
            runtime = beside.submit(_install_runtime, folder, options.python)
            sweep = sweep_profile(builder, first_cases, with_tvm_rule=True, candidates=False)
            runtime.result()
        if options.flashinfer:
            shutil.copyfile(options.flashinfer, folder / contents.FLASHINFER_LIBRARY)
        _export_sweep(folder, builder, sweep)
        _write_kit(options, folder, replace(held, is_first=True))
        if options.first:
            return 0

        logger.info("packing the whole kit, which will replace it")
        sweep = sweep_profile(builder, all_cases, with_tvm_rule=True, candidates=False)
        _export_sweep(folder, builder, sweep)
        _export_other_bundles(folder, size, options.arch)
        _write_kit(options, folder, held)
    return 0


def _export_sweep(folder: Path, builder: Builder, sweep: Sweep) -> None:
    shutil.rmtree(folder / contents.SWEEP, ignore_errors=True)
    bundle.write_bundle(folder / contents.SWEEP, sweep, builder.code())
    if _has_cute_peers(str(builder.arch)):
        logger.info("compiling %s", ", ".join(cute.versions()))
        cases = [kernel.case for kernel in sweep.kernels if not kernel.case.sample]
        export_cute_library(folder / contents.CUTE_LIBRARY, cases)


def _write_kit(options: Namespace, folder: Path, held: contents.Contents) -> None:
    (folder / contents.MANIFEST).write_text(json.dumps(asdict(held)), encoding="utf-8")
    logger.info("compressing")
    payload_path = folder.with_name(bootstrap.PAYLOAD)
    kit_path = folder.with_name("kit.pyz")
    with tarfile.open(payload_path, "w:xz", preset=0 if held.is_first else 2) as payload:
        payload.add(folder, ".")
    with zipfile.ZipFile(kit_path, "w") as kit:
        kit.write(bootstrap.__file__, "__main__.py")
        kit.write(payload_path, bootstrap.PAYLOAD)
        kit.writestr(bootstrap.PYTHON, options.python)
    write_whole(options.kit, kit_path.read_bytes())
    which = "the first kit" if held.is_first else "the whole kit"
    mib = options.kit.stat().st_size / 2**20
    print(f"Wrote {which} to {options.kit}, {mib:.1f} MiB. On the GPU machine:")
    print(f"  python3 {shlex.quote(options.kit.name)} --output results --minutes 9", flush=True)


def _check(options: Namespace) -> None:
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", options.python):
        raise ProfileError(f"--python must be 3.11 or later, like 3.12, not {options.python!r}")
    check_writable(options.kit)
    if options.flashinfer:
        bundle.check_whole(options.flashinfer)
        if real_path(options.flashinfer) == real_path(options.kit):
            raise ProfileError(f"{options.kit} is also an input, and would be overwritten")
    if problem := nvrtc.unavailable():
        raise ProfileError(problem)
    if missing := next((name for name in ("torch", "transformers") if not find_spec(name)), None):
        raise ProfileError(
            f"packing needs {missing}: pip install '.[models]' in the project's folder"
        )
    if _has_cute_peers(options.arch):
        check_linkable()
    Builder.for_kind("cuda", options.arch).close()  # refuses an architecture that NVRTC lacks


def _install_runtime(folder: Path, python: str) -> None:
    def install(into: Path, *requirements: str) -> None:
        logger.info("fetching %s for Python %s", " and ".join(requirements), python)
        tags = (f"manylinux_2_{glibc}_{platform.machine()}" for glibc in (28, 27, 24, 17))
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", f"--python-version={python}", f"--target={into}"]
        command += [*(f"--platform={tag}" for tag in tags), *requirements]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
            raise ProfileError(
                f"pip could not fetch {requirements[0]}: {(errors or [done.stderr])[-1]}"
            )

    site = folder / bootstrap.SITE
    # The versions that compile the bundles.
    install(site, *(f"{n}=={metadata.version(n)}" for n in ("apache-tvm", "apache-tvm-ffi")))
    (site / "tvm/lib/libtvm_compiler.so").unlink()
    for name in _COMPILER_ONLY:
        shutil.rmtree(site / name, ignore_errors=True)
    package = Path(__file__).parents[1]
    shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for module, requirement in _SPARES.items():
        install(folder / bootstrap.SPARES / module, requirement)


def _has_cute_peers(arch: str) -> bool:
    return bool(cute.installed()) and arch.rstrip("a") == cute.ARCH


def _export_other_bundles(folder: Path, size: _Size, arch: str) -> None:
    def export(name: str, make: Callable[[Builder], Profile]) -> None:
        with closing(Builder.for_kind("cuda", arch)) as builder:
            profile = make(builder)
            code = builder.code()
        bundle.write_bundle(folder / name, profile, code)

    export(contents.CANDIDATES, lambda b: sweep_profile(b, size.candidates.cases, False, True))

    name, config, quantization = size.model
    title = f"{name}, {quantization}: batch 1, prefill {size.prefill}, context {4 * size.prefill}"

    def decoder(builder: Builder) -> Profile:
        sizes = (1, size.prefill, 4 * size.prefill)
        model = decoder_model(parse_config(config), quantization, sizes, builder.target)
        return model_profile(builder, model, title, will_run=True)

    export(contents.MODEL, decoder)

    logger.info("compiling the whole step")
    export_whole_step(folder / contents.WHOLE_STEP, *size.step, arch)
