"""The kit's stages, the most valuable first."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from ..profile.records import Kernel, Profile
from ..profile.run.bench import Bench, Settings
from ..profile.run.bundle import read_bundle
from . import contents
from .whole_step import WholeStepBench

CHECKS, QUICK, CANDIDATES, MODEL, WHOLE_STEP = "checks", "quick", "candidates", "model", "step"
SANITIZERS = ("memcheck", "racecheck")
REST = "sweep"
ORDER = (CHECKS, QUICK, CANDIDATES, MODEL, WHOLE_STEP, *SANITIZERS, REST)


@dataclass(frozen=True)
class Work:
    folder: Path
    profile: Profile  # with the kernels to run, in order
    settings: Settings
    bench: type[Bench] = Bench


def plan_stages(kit: Path, held: contents.Contents) -> dict[str, Work]:
    def whole(name: str, bench: type[Bench] = Bench) -> Work:
        return Work(kit / name, read_bundle(kit / name), Settings(), bench)

    sweep, library = whole(contents.SWEEP), kit / contents.FLASHINFER_LIBRARY
    peers = Settings(peers=True, flashinfer=str(library) if library.exists() else None)

    def part(kernels: list[Kernel], settings: Settings) -> Work:
        return Work(sweep.folder, replace(sweep.profile, kernels=kernels), settings)

    kernels, untimed = sweep.profile.kernels, Settings(timed=False)
    rule_alone = [
        replace(kernel, variants=[v for v in kernel.variants if v.role in ("rule", "option")])
        for kernel in kernels
    ]
    rest = [kernel for kernel in kernels if kernel.case not in held.quick]
    random.Random(0).shuffle(rest)  # so that a sweep that is cut short is a fair sample
    return {
        CHECKS: part(rule_alone, untimed),
        QUICK: part([kernel for kernel in kernels if kernel.case in held.quick], peers),
        CANDIDATES: whole(contents.CANDIDATES),
        MODEL: whole(contents.MODEL),
        WHOLE_STEP: whole(contents.WHOLE_STEP, WholeStepBench),
        **dict.fromkeys(
            SANITIZERS, part([k for k in rule_alone if k.case in held.sanitized], untimed)
        ),
        REST: part(rest, peers),
    }
