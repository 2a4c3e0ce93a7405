"""Per-kernel time, memory and bandwidth. `python -m tvm_norm_rule.profile --help` says how."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..stored import ProfileError
from .cards import CardChoice
from .flow import Job, Prepared, prepare_model
from .formats import format_profile
from .interrupt import watching_for_interrupts
from .records import Profile, read_profile
from .report.rows import plain_rows
from .run.bench import Settings

__all__ = [
    "Profile",
    "ProfileError",
    "format_profile",
    "profile_model",
    "profile_module",
    "read_profile",
]


def profile_model(
    mod: Any,
    target: Any = "cuda",
    sizes: Mapping[str, int] | None = None,
    function: str | None = None,
    card: str | None = None,
    export: str | Path | None = None,
    plan: Any = None,
) -> Profile:
    """Return the profile that the command line makes of a module. `format_profile` prints it.

    `target` is "cuda", "llvm" or a Target of either kind, and `sizes` gives each symbolic extent
    a value, by name. With `export`, a bundle is written to that folder and nothing is timed.
    `plan` is that of `NormRule`.
    """
    job = Job(target, card=CardChoice(card), export=Path(export) if export else None, plan=plan)
    with watching_for_interrupts():
        return _prepared(job, mod, sizes, function, fuses=True).measure(Settings())


def profile_module(
    mod: Any, target: Any = "cuda", sizes: Mapping[str, int] | None = None
) -> list[dict[str, Any]]:
    """Return a row for each distinct kernel that the functions of `mod` call, without FuseNorms.

    A row has `function`, `name`, `time_ms`, `count`, `total_ms`, `percent`, `memory_mib`,
    `bandwidth_gbs`, `floor_ms`, `total_floor_ms`, `shape` and `error`. With no GPU the times are
    None. A floor here is the bytes over an H100's bandwidth.
    """
    with watching_for_interrupts():
        kernels_alone = replace(_prepared(Job(target), mod, sizes, None, fuses=False), model=None)
        return plain_rows(kernels_alone.measure(Settings()))


def _prepared(
    job: Job, mod: Any, sizes: Mapping[str, int] | None, function: str | None, fuses: bool
) -> Prepared:
    def lower(target: Any) -> Any:
        from .models.model import entries_of, from_module

        return from_module(mod, target, entries_of(mod, function, sizes or {}), fuses)

    return prepare_model(job, "module", lower)
