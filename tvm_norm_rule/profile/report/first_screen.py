"""What the rule changes for a model, and what is slow next."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..records import STOCK, Kernel, Profile
from .page import MIB, SIZE, TIME, Column, Table, Unit, size_text, time_text
from .rows import Row, card_of, cost_key, kernel_rows, ratio, step_rows

# Of each step. The tables further down have them all.
_MOST_NORM_ROWS = 5
_COSTLIEST = 3
# No measurement resolves less, so a smaller change is shown as none.
_LEAST_CHANGE_PERCENT = 0.05
_STEP = Column("Step", "function")


def lead_of(profile: Profile) -> list[str | Table]:
    steps = _figures_of_steps(profile)
    parts: list[str | Table] = [_basis(profile), _steps_table(profile, steps)]
    norms = [kernel for kernel in profile.kernels if kernel.is_norm]
    unchanged = [phase for phase, figures in steps.items() if _is_unchanged(figures)]
    if any(norm.came_scheduled for norm in norms):
        parts.append(
            "The module came with the rule applied, so both sides are the same. For stock's "
            "figures, profile it unscheduled, or --compare it with a build without the rule."
        )
    elif norms and unchanged and profile.target == "cuda":
        parts.append(
            f"In {' and '.join(unchanged)} the rule saves no launch and no byte: each norm that "
            "it takes is one kernel already. It changes how those kernels run."
        )
    parts += [_norms_table(profile), _declined(profile), _costliest_table(profile)]
    return [part for part in parts if isinstance(part, str) or part.rows]


def replaced_table(profile: Profile) -> Table:
    """Return a row for each norm's kernel, and below it one for each kernel that it replaces."""
    rows = []
    for norm in (kernel for kernel in profile.kernels if kernel.is_norm):
        rows.append({"function": norm.phase, "build": "ours", **_figures(norm, norm.count)})
        rows += [{"build": STOCK, **_figures(*each)} for each in _replaced_by(norm, profile)]
    counted = [Column("Access", "access"), Column("Barriers", "barriers", "d")]
    counted += [Column("Round trips", "trips", "d")]
    columns = [_STEP, Column("Build", "build"), Column("Kernel", "name")]
    columns += [Column("Launches", "launches", "d"), Column("Bytes", "mib", SIZE)]
    columns += [Column("Time", "ms", TIME), Column("Blocks", "blocks", "d"), *counted]
    title = "What each norm's kernel replaces; launches, bytes and time are a step's"
    return Table(title, _with_values(columns, rows), rows)


def _basis(profile: Profile) -> str:
    if profile.measured:
        return f"Measured on {profile.environment.get('measured on', 'an unnamed machine')}."
    untimed = next((n for n in profile.notes if n.startswith("Nothing was timed")), "")
    card = card_of(profile)
    floors = f", and floors are computed for the {card.name}" if card else ""
    return f"{untimed} Figures are counted{floors}.".strip()


def _figures_of_steps(profile: Profile) -> dict[str, dict[str, Row]]:
    steps: dict[str, dict[str, Row]] = {}
    for row in step_rows(profile):
        steps.setdefault(row["function"], {})[row["what"]] = row
    return steps


def _is_unchanged(figures: dict[str, Row]) -> bool:
    counts = [figures.get(what) for what in ("Launches", "Bytes (MiB)")]
    return all(row and row["stock"] == row["rule"] for row in counts)


def _steps_table(profile: Profile, steps: dict[str, dict[str, Row]]) -> Table:
    cost = "Time" if profile.measured else "Floor"
    kinds: dict[str, tuple[str, str | Unit]] = {
        "Launches": ("Launches", ".0f"),
        "Bytes (MiB)": ("Bytes", SIZE),
    }
    kinds[f"{cost} (ms)"] = (cost, TIME)
    columns = [_STEP]
    for what, (heading, style) in kinds.items():
        columns.append(Column(f"{heading}: stock", f"stock {what}", style))
        columns.append(Column("ours", f"rule {what}", style))
    columns.append(Column("Change (%)", "change", "+.1f"))

    rows = []
    for phase, figures in steps.items():
        sides = {f"{s} {what}": row[s] for what, row in figures.items() for s in ("stock", "rule")}
        change = figures.get("Time (ms)", {}).get("change")
        if change is not None and abs(change) < _LEAST_CHANGE_PERCENT:
            change = 0
        kernels = kernel_rows(profile, phase)
        if all(row["bound"] in ("launch", None) for row in kernels):  # it repeats the launches
            sides |= {"stock Floor (ms)": None, "rule Floor (ms)": None}
        rows.append({"function": phase, **sides, "change": change})
    return Table("A step, stock against ours", _with_values(columns, rows), rows)


def _replaced_by(norm: Kernel, profile: Profile) -> list[tuple[Kernel, int]]:
    """Return the stock build's kernels that do its work, each with so many of its calls."""
    if norm.came_scheduled:
        return []
    if not norm.replaces:  # a stored profile may not say
        return [(norm.as_stock, norm.as_stock.count)] if norm.variant(STOCK) else []
    named = {kernel.name: kernel for kernel in profile.all_kernels if kernel.phase == norm.phase}
    return [(named[name].as_stock, calls) for name, calls in norm.replaces.items() if name in named]


def _figures(kernel: Kernel, calls: int) -> Row:
    variant = kernel.variants[0]
    code = variant.code or {}
    return {
        "name": kernel.name,
        "calls": calls,
        "launches": calls * (kernel.launches or 1),
        "mib": calls * kernel.bytes / MIB,
        "ms": ratio(kernel.time_us(variant.name), 1e3, calls),
        "blocks": kernel.grid and kernel.grid.blocks,
        "access_bytes": code.get("access_bytes"),
        "access": code.get("access_bytes") and f"{code['access_bytes']} B",
        "barriers": code.get("barriers"),
        "trips": code.get("round_trips"),
    }


def _norms_table(profile: Profile) -> Table:
    rows: list[Row] = []
    for phase in profile.phases:
        norms = [k for k in profile.kernels if k.phase == phase and k.is_norm]
        norms.sort(key=lambda kernel: (-kernel.count, -kernel.bytes))
        shown = len(norms) if len(norms) <= _MOST_NORM_ROWS else _MOST_NORM_ROWS - 1
        rows += [_change_of(norm, profile) for norm in norms[:shown]]
        if rest := norms[shown:]:
            rows.append({"function": phase, "name": f"({len(rest)} more below)"})
    columns = [_STEP, Column("Kernel", "name"), Column("Calls", "calls", "d")]
    columns += [Column("Launches", "launches"), Column("Bytes", "bytes")]
    if profile.measured:
        columns.append(Column("Time", "time"))
    else:
        columns += [Column("Access (B)", "access"), Column("Barriers", "barriers")]
        columns.append(Column("Round trips", "trips"))
    return Table("Norms taken: one call, stock -> ours", _with_values(columns, rows), rows)


def _change_of(norm: Kernel, profile: Profile) -> Row:
    """Compare one call of it with all that stock runs in its place."""
    ours = _figures(norm, 1)
    stock = [_figures(kernel, calls) for kernel, calls in _replaced_by(norm, profile)]

    def total(key: str, is_for_one_call: bool = False) -> float | None:
        if not stock or any(row[key] is None for row in stock):
            return None
        amounts = (row[key] * (row["calls"] if is_for_one_call else 1) for row in stock)
        return ratio(sum(amounts), norm.count)

    def change(old: Any, new: Any, text: Callable[[float], str] = _count_text) -> str | None:
        return from_to(new if norm.came_scheduled else old, new, text)

    narrowest = min(filter(None, (row["access_bytes"] for row in stock)), default=None)
    return {
        "function": norm.phase,
        "name": norm.name,
        "calls": norm.count,
        "launches": change(total("launches"), ours["launches"]),
        "bytes": change(total("mib"), ours["mib"], partial(size_text, digits=0)),
        "time": change(total("ms"), ours["ms"], time_text),
        "access": change(narrowest, ours["access_bytes"]),
        "barriers": change(total("barriers", is_for_one_call=True), ours["barriers"]),
        "trips": change(total("trips", is_for_one_call=True), ours["trips"]),
    }


def _count_text(count: float) -> str:
    """Write a count for one call, which is a mean where the calls differ."""
    return f"{round(count, 1):g}"


def from_to(old: Any, new: Any, text: Callable[[float], str] = _count_text) -> str | None:
    """Write a change. What stays the same is written once, and what is not known as "?"."""
    if old is None and new is None:
        return None
    return " -> ".join(dict.fromkeys("?" if side is None else text(side) for side in (old, new)))


def _declined(profile: Profile) -> str | Table:
    if any(kernel.declined for kernel in profile.kernels):
        return declined_table(profile)
    has_norms = any(kernel.is_norm for kernel in profile.kernels)
    return "No norm is left to TVM." if has_norms else "No norm was found."


def declined_table(profile: Profile) -> Table:
    rows = [
        {"function": kernel.phase, "name": kernel.name, "reason": kernel.declined}
        for kernel in profile.kernels
        if kernel.declined
    ]
    columns = [_STEP, Column("Name", "name"), Column("Why", "reason")]
    return Table("Declined norms", columns, rows)


def _costliest_table(profile: Profile) -> Table:
    key = cost_key(profile)
    rows = []
    for phase in profile.phases:
        # Kernels that are bound by their launch have equal floors, so their bytes decide.
        own = kernel_rows(profile, phase)
        own.sort(key=lambda row: (-(row[key] or 0), -(row["total_mib"] or 0)))
        rows += own[:_COSTLIEST]
    if key == "total_floor_ms" and all(row["bound"] in ("launch", None) for row in rows):
        cost = [Column("Bytes", "total_mib", SIZE)]
    else:
        heading = {"total_ms": "Time", "total_floor_ms": "Floor", "total_mib": "Bytes"}[key]
        cost = [Column(heading, key, SIZE if key == "total_mib" else TIME)]
        cost.append(Column("Of step (%)", "percent", ".1f"))
    columns = [_STEP, Column("Kernel", "name"), Column("Module", "module")]
    columns += [Column("Calls", "count", "d"), *cost]
    columns.append(Column("Bound", "bound"))
    if not any(row["module"] for row in rows):  # or a terminal has no room for it
        columns.append(Column("Blocks", "blocks", "d"))
    columns.append(Column("SMs used (%)", "of_card", ".0f"))
    return Table("Costliest kernels, with the rule", _with_values(columns, rows), rows)


def _with_values(columns: list[Column], rows: list[Row]) -> list[Column]:
    return [column for column in columns if any(row.get(column.key) is not None for row in rows)]
