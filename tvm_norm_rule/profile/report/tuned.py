"""What tuning has changed, and by how much."""

from pathlib import Path

from ...plan_file import LEAST_GAIN, Entry, PlanFile
from ..records import CANDIDATE, RULE, RULE_PDL, Kernel, Profile
from .page import Column, Page, Table
from .rows import Row, ratio
from .tables import notes_of

_CHANGE = Column("Change (%)", "change", "+.1f")
_PLANS = [
    Column("Kernel", "name"),
    Column("Calls", "calls", "d"),
    Column("Default", "default"),
    Column("Plan", "plan"),
    Column("Default (us)", "old", ".2f"),
    Column("Plan (us)", "new", ".2f"),
    _CHANGE,
]
_STEPS = [
    Column("Step", "name"),
    Column("Usual (us)", "old", ".1f"),
    Column("With PDL (us)", "new", ".1f"),
    _CHANGE,
    Column("Faster", "faster"),
]


def tuned_page(profile: Profile, plans: PlanFile, path: Path) -> Page:
    rows = [_plan_row(k, plans.entry_for(k.norms)) for k in profile.kernels if k.norms]
    changed = sum(row["plan"] != "the same" for row in rows)
    if profile.measured:
        lead = f"Measured on {plans.gpu}. {changed} of {len(rows)} norm kernels get another plan."
    else:
        lead = "Each plan was checked. Nothing was timed, so none was chosen."
    tables = [
        Table("Plans: one call of each norm's kernel", _PLANS, rows),
        Table("A step's kernels in a row, with the default plans", _STEPS, _step_rows(profile)),
    ]
    tables = [table for table in tables if table.rows]
    usage = f"Build with them by compile(mod, target, plan={str(path)!r})."
    notes = notes_of(profile, has_floors=False)
    failures = [note for note in notes if note.startswith("Failed:")]
    return Page(f"Tuning {profile.title}", notes, tables, [lead, *failures, *tables, usage])


def _plan_row(kernel: Kernel, entry: Entry) -> Row:
    label = entry.plan or kernel.label
    old = kernel.time_us(RULE)
    new = old if label == kernel.label else kernel.time_us(f"{CANDIDATE}{label}")
    return {
        "name": f"{kernel.phase} {kernel.name}",
        "calls": kernel.count,
        "default": kernel.label,
        "plan": "the same" if label == kernel.label else label,
        "old": old,
        "new": new,
        "change": ratio(new - old, old, 100) if old and new else None,
    }


def _step_rows(profile: Profile) -> list[Row]:
    rows = []
    for step in profile.sequences:
        old, new = ((variant and variant.timing) for variant in map(step.variant, (RULE, RULE_PDL)))
        if not (old and new):
            continue
        change = new.median_us / old.median_us - 1
        is_noise = abs(change) <= max(old.spread + new.spread, LEAST_GAIN)
        faster = "neither" if is_noise else "dependent_launch=True" if change < 0 else "usual"
        times = {"old": old.median_us, "new": new.median_us, "change": 100 * change}
        rows.append({"name": step.phase, **times, "faster": faster})
    return rows
