"""The kit's stages, the most valuable first."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from ..benchmark.bench import SweepBench
from ..benchmark.cases import CHAIN
from ..benchmark.cases import QUICK as QUICK_GRID
from ..profile.records import (
    FLASHINFER,
    FLASHINFER_PDL,
    QUACK,
    TORCH,
    TORCH_COMPILE,
    Profile,
    Sweep,
    SweepKernel,
)
from ..profile.run.bench import Bench, Settings
from ..profile.run.bundle import read_bundle
from . import contents
from .whole_step import WholeStepBench

CHECKS = "checks"
QUICK = "quick"
REAL_SIZES = "real"
CANDIDATES = "candidates"
MODEL = "model"
WHOLE_STEP = "step"
SANITIZERS = ("memcheck", "racecheck")
REST = "sweep"
INDUCTOR = "inductor"
ORDER = (CHECKS, QUICK, REAL_SIZES, CANDIDATES, MODEL, WHOLE_STEP, *SANITIZERS, REST, INDUCTOR)
# A cold torch.compile takes a fraction of it. Beyond it a variant hangs, and would on every resume.
_PATIENCE_SECONDS = 180
_PATIENCE_FOR_A_MODEL_SECONDS = 360


@dataclass(frozen=True)
class Work:
    folder: Path
    profile: Profile  # with the kernels to run, in order
    settings: Settings
    bench: type[Bench] = Bench
    patience: float = _PATIENCE_SECONDS


def plan_stages(kit: Path, held: contents.Contents) -> dict[str, Work]:
    def whole(name: str) -> Work:
        return Work(kit / name, read_bundle(kit / name), Settings())

    def if_packed(name: str) -> str | None:
        return str(kit / name) if (kit / name).exists() else None

    sweep = read_bundle(kit / contents.SWEEP)
    assert isinstance(sweep, Sweep)
    peers = Settings(
        peers=True,
        flashinfer=if_packed(contents.FLASHINFER_LIBRARY),
        cute_library=if_packed(contents.CUTE_LIBRARY),
    )

    def part(kernels: list[SweepKernel], settings: Settings) -> Work:
        return Work(kit / contents.SWEEP, replace(sweep, kernels=kernels), settings, SweepBench)

    kernels = sweep.kernels
    untimed = Settings(timed=False)
    rule_alone = [
        replace(kernel, variants=[v for v in kernel.variants if v.role in ("rule", "option")])
        for kernel in kernels
    ]
    real = [kernel for kernel in kernels if kernel.case.sample]
    rest = [kernel for kernel in kernels if kernel.case not in held.quick and kernel not in real]
    random.Random(0).shuffle(rest)  # so that a sweep that is cut short is a fair sample
    # torch.compile takes seconds for each case, so it would leave the sweep no time.
    not_compiling = replace(peers, only_peers=[TORCH, FLASHINFER, FLASHINFER_PDL, QUACK])
    for_inductor = [
        replace(kernel, variants=[v for v in kernel.variants if v.role in ("rule", "floor")])
        for kernel in rest
        if kernel.case.op != CHAIN
        and kernel.case.dtype in QUICK_GRID.dtypes
        and kernel.case.rows in QUICK_GRID.rows
    ]
    first = {
        CHECKS: part(rule_alone, untimed),
        QUICK: part([kernel for kernel in kernels if kernel.case in held.quick], peers),
        REAL_SIZES: part(real, Settings(peers=True, only_peers=[TORCH, TORCH_COMPILE, FLASHINFER])),
    }
    if held.is_first:
        return first
    return first | {
        CANDIDATES: whole(contents.CANDIDATES),
        MODEL: whole(contents.MODEL),
        WHOLE_STEP: replace(
            whole(contents.WHOLE_STEP),
            settings=Settings(step_folder=str(kit / contents.WHOLE_STEP)),
            bench=WholeStepBench,
            patience=_PATIENCE_FOR_A_MODEL_SECONDS,
        ),
        **dict.fromkeys(
            SANITIZERS, part([k for k in rule_alone if k.case in held.sanitized], untimed)
        ),
        REST: part(rest, not_compiling),
        INDUCTOR: part(for_inductor, Settings(peers=True, only_peers=[TORCH_COMPILE])),
    }
