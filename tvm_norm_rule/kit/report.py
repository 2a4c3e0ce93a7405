"""A kit's results as one Markdown page."""

from dataclasses import astuple, replace

from ..profile.formats import page_of
from ..profile.records import STOCK, Profile
from ..profile.report.page import Column, Page, Table
from ..profile.report.render import markdown
from ..profile.report.rows import Row, ratio
from ..profile.report.tables import notes_of
from ..profile.run.clocks import describe_clocks
from . import stages
from .results import Results, Stage

_DESCRIPTIONS = {
    stages.CHECKS: "NormRule's results, in every row of the sweep",
    stages.QUICK: "The quick benchmark",
    stages.REAL_SIZES: "Feature maps, long rows and fused neighbours at their real sizes",
    stages.CANDIDATES: "The rule's other plans",
    stages.MODEL: "A model's profile",
    stages.WHOLE_STEP: "A whole step, against stock and PyTorch",
    **{tool: f"compute-sanitizer's {tool}" for tool in stages.SANITIZERS},
    stages.REST: "The rest of the sweep",
    stages.INDUCTOR: "More cases against torch.compile",
}


def failures(stage: Stage) -> list[str]:
    return (stage.findings or []) + [
        f"{kernel.name} ({variant.name}): {variant.error}"
        for kernel in stage.profile.kernels
        for variant in kernel.variants
        if variant.error
    ]


def summary(results: Results) -> str:
    rows = [
        {
            "stage": name,
            "what": _DESCRIPTIONS[name],
            "done": len(stage.profile.kernels),
            "total": stage.total,
            "failed": len(failures(stage)),
        }
        for name, stage in results.stages.items()
    ]
    columns = [Column("Stage", "stage"), Column("What", "what")]
    columns += [Column(key.capitalize(), key, "d") for key in ("done", "total", "failed")]
    notes = [f"Packed by: {results.packed_by}", *(f"Run: {run}" for run in results.runs)]
    for name, stage in results.stages.items():
        notes += stage.profile.notes
        notes += [f"Failed in {name}: {failure}" for failure in failures(stage)[:10]]
    title = f"The benchmark on: {results.card}"
    return markdown(Page(title, list(dict.fromkeys(notes)), [Table("Stages", columns, rows)]))


def report(results: Results) -> str:
    def sweep(*names: str) -> Profile | None:
        found = [results.stages[name] for name in names if name in results.stages]
        return _sweep(*found) if found else None

    profiles = {name: stage.profile for name, stage in results.stages.items()}
    model = profiles.get(stages.MODEL)
    sections = [
        ("Norm kernels against peers", sweep(stages.QUICK, stages.REST)),
        (_DESCRIPTIONS[stages.REAL_SIZES], sweep(stages.REAL_SIZES)),
        (_DESCRIPTIONS[stages.INDUCTOR], sweep(stages.INDUCTOR)),
        (_DESCRIPTIONS[stages.CANDIDATES], profiles.get(stages.CANDIDATES)),
        (model.title if model else "", model),
    ]
    parts = [
        markdown(replace(page_of(profile), title=title), level=2)
        for title, profile in sections
        if profile and profile.kernels
    ]
    if (step := profiles.get(stages.WHOLE_STEP)) and step.kernels:
        parts.append(_whole_step(step))
    return "\n".join([summary(results), *parts])


def _sweep(*parts: Stage) -> Profile:
    """Join stages of the sweep into one profile, with its cases in order."""
    kernels = [kernel for part in parts for kernel in part.profile.kernels]
    first = next((part for part in parts if part.profile.kernels), parts[0]).profile
    readings = [reading for part in parts for reading in part.clocks]
    clocks = {"clocks": describe_clocks(readings)} if first.measured else {}
    return replace(
        first,
        kernels=sorted(kernels, key=lambda kernel: astuple(kernel.case) if kernel.case else ()),
        environment=first.environment | clocks,
        notes=list(dict.fromkeys(note for part in parts for note in part.profile.notes)),
    )


def _whole_step(profile: Profile) -> str:
    rows: list[Row] = [
        {
            "input": kernel.name,
            "variant": variant.name,
            "calls": (variant.code or {}).get("launches"),
            "result": variant.error or "matches PyTorch",
            "us": kernel.time_us(variant.name),
            "spread": 100 * variant.timing.spread if variant.timing else None,
            "speed_up": ratio(kernel.time_us(STOCK), kernel.time_us(variant.name)),
        }
        for kernel in profile.kernels
        for variant in kernel.variants
    ]
    columns = [Column("Input", "input"), Column("Variant", "variant")]
    columns += [Column("Kernel calls (counted)", "calls", "d"), Column("Result", "result")]
    if profile.measured:
        columns += [Column("Time (us)", "us", ".1f"), Column("IQR (%)", "spread", ".1f")]
        columns.append(Column("Speed-up over stock", "speed_up", ".3f"))
    notes = [note for note in notes_of(profile) if not note.startswith(("Failed:", "A floor"))]
    tables = [Table(profile.title, columns, rows)]
    return markdown(Page(_DESCRIPTIONS[stages.WHOLE_STEP], notes, tables), level=2)
