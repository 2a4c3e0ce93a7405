"""Compares two stored profiles kernel by kernel."""

import math
from dataclasses import dataclass

from ...stored import ProfileError
from ..records import COLD_CACHE, Kernel, Profile, SweepKernel
from .first_screen import from_to
from .page import Column, Page, Table
from .rows import Row, ratio


@dataclass(frozen=True)
class Comparison:
    page: Page
    regressions: list[str]


def compare(old: Profile, new: Profile, names: tuple[str, str], limit: float | None) -> Comparison:
    """Compare two profiles.

    `limit` is in percent: of times, or unless both have those, of bytes and launches.
    """
    is_timed = old.measured and new.measured
    if not set(old.phases) & set(new.phases):
        raise ProfileError(f"{names[0]} and {names[1]} have no step in common")
    obstacle = _obstacle(old, new, names)
    if obstacle and limit is not None:
        raise ProfileError(f"--max-regression cannot judge these two: {obstacle}")
    tables = []
    totals = []
    codes = []
    for phase in dict.fromkeys(old.phases + new.phases):
        sides = [[kernel for kernel in p.kernels if kernel.phase == phase] for p in (old, new)]
        rows = [_row(*pair, is_timed) for pair in _pairs(*sides)]
        codes += [row for pair in _pairs(*sides) if (row := _code_row(*pair))]
        rows.sort(key=lambda row: -abs(row["change"] or 0))
        tables.append(Table(phase, _TIMED if is_timed else _COUNTED, rows))
        totals += _totals(phase, sides, is_timed) if all(sides) else []
    regressions = [
        f"{table.title} {row['name']}: {row['remark'] if row['change'] is None else _percent(row)}"
        for table in (*tables, Table("Whole step,", [], totals))
        for row in table.rows
        if limit is not None and (row.get("remark") == _FAILS or (row["change"] or 0) > limit)
    ]
    notes = [_origin(side, name, p) for side, name, p in zip(("Old", "New"), names, (old, new))]
    if obstacle:
        notes.append(f"They are not like for like: {obstacle}.")
    if not is_timed:
        notes.append("Not both were measured, so what is compared is counted: bytes and launches.")
    notes += [f"Beyond {limit:g}%: {regression}" for regression in regressions]
    tables += [Table("Norm kernels: counted, old -> new", _CODE, codes)] if codes else []
    tables.append(Table("Whole step", _TOTAL, totals))
    return Comparison(Page("Two profiles compared", notes, tables), regressions)


_FAILS = "fails now"
_NAME = Column("Name", "name")
_CHANGE = Column("Change (%)", "change", "+.1f")
_CALLS = [Column("Old count", "old_count", "d"), Column("New count", "new_count", "d")]
_TIMED = [
    _NAME,
    *_CALLS,
    Column("Old (us)", "old", ".2f"),
    Column("IQR (%)", "old_spread", ".1f"),
    Column("New (us)", "new", ".2f"),
    Column("New IQR (%)", "new_spread", ".1f"),
    _CHANGE,
    Column("Remark", "remark"),
]
_COUNTED = [
    _NAME,
    *_CALLS,
    Column("Old (MiB)", "old", ".3f"),
    Column("New (MiB)", "new", ".3f"),
    _CHANGE,
    Column("Remark", "remark"),
]
_CODE = [
    Column("Step", "function"),
    _NAME,
    Column("Access (B)", "access_bytes"),
    Column("Barriers", "barriers"),
    Column("Round trips", "round_trips"),
    Column("Spills (B)", "spill_bytes"),
]
_TOTAL = [Column("Of", "name"), Column("Old", "old", ".6g"), Column("New", "new", ".6g"), _CHANGE]


def _obstacle(old: Profile, new: Profile, names: tuple[str, str]) -> str | None:
    """Return why a change between the two would not show that one is worse, if it would not."""
    if old.target != new.target:
        return f"{names[0]} is for {old.target}, and {names[1]} for {new.target}"
    if old.measured != new.measured:
        timed, counted = names if old.measured else names[::-1]
        return f"{timed} has measured times, and {counted} only counts and floors"
    if lost := [phase for phase in old.phases if phase not in new.phases]:
        return f"{names[1]} lacks the step {lost[0]}"
    for name, profile in zip(names, (old, new)):
        for kernel in profile.kernels if profile.measured else ():
            variant = kernel.variants[0]
            if variant.timing and not 0 < variant.timing.median_us < math.inf:
                return f"in {name}, the time of {kernel.name} is {variant.timing.median_us}"
            if not (variant.timing or variant.error or variant.absent):
                return f"{name} is unfinished: {kernel.name} has no time"
    if _device(old) != _device(new):
        return f"{names[0]} was measured on {_device(old)}, and {names[1]} on {_device(new)}"
    if _is_cold(old) != _is_cold(new):
        cold, warm = names if _is_cold(old) else names[::-1]
        return f"{cold} was measured with a cold cache, and {warm} with a warm one"
    return None


def _device(profile: Profile) -> str:
    """Return the GPU's or the CPU's name, without the versions that a change may be about."""
    return profile.environment.get("measured on", "an unnamed device").split(",")[0]


def _is_cold(profile: Profile) -> bool:
    timings = (kernel.variants[0].timing for kernel in profile.kernels)
    return any(timing and COLD_CACHE in timing.method for timing in timings)


def _percent(row: Row) -> str:
    return f"{row['change']:+.1f}%"


def _origin(side: str, name: str, profile: Profile) -> str:
    where = profile.environment.get("measured on", "not measured")
    return f"{side}: {name}; {profile.title}; {where}"


def _pairs(old: list[Kernel], new: list[Kernel]) -> list[tuple[Kernel | None, Kernel | None]]:
    """Pair kernels by name, and the rest by their arguments if just one on each side has them."""
    waiting = {kernel.name: kernel for kernel in old}
    partners = [waiting.pop(kernel.name, None) for kernel in new]
    unmatched = [kernel for kernel, partner in zip(new, partners) if partner is None]
    for at, kernel in enumerate(new):
        alike = [
            [k for k in side if k.arguments == kernel.arguments]
            for side in (waiting.values(), unmatched)
        ]
        if partners[at] is None and kernel.arguments and list(map(len, alike)) == [1, 1]:
            partners[at] = waiting.pop(alike[0][0].name)
    return [*zip(partners, new), *((kernel, None) for kernel in waiting.values())]


def _cost(kernel: Kernel, is_timed: bool) -> float | None:
    return kernel.time_us(kernel.variants[0].name) if is_timed else kernel.bytes / 2**20


def _change(old: float | None, new: float | None) -> float | None:
    return None if old is None or new is None else ratio(new - old, old, 100)


def _row(old: Kernel | None, new: Kernel | None, is_timed: bool) -> Row:
    row: Row = {}
    for side, kernel in (("old", old), ("new", new)):
        timing = kernel and kernel.variants[0].timing
        row |= {side: kernel and _cost(kernel, is_timed), f"{side}_count": kernel and kernel.count}
        row[f"{side}_spread"] = 100 * timing.spread if timing else None
        row["name"] = kernel.name if kernel else row.get("name")
    row["change"] = change = _change(row["old"], row["new"])
    if new and new.variants[0].error and not (old and old.variants[0].error):
        row["remark"] = _FAILS
    elif old is None or new is None:
        row["remark"] = "added" if old is None else "gone"
    elif is_timed and change and abs(change) <= max(row["old_spread"], row["new_spread"]):
        row["remark"] = "within the spread"
    return row


def _code_row(old: Kernel | None, new: Kernel | None) -> Row | None:
    """Compare the code of a norm. Its bytes and launches are the same under any schedule."""
    if not (old and new and (old.is_norm or new.is_norm)):
        return None
    before, after = (kernel.variants[0].code for kernel in (old, new))
    if not before or not after:
        return None
    changes = {c.key: from_to(before.get(c.key), after.get(c.key)) for c in _CODE[2:]}
    return {"function": new.phase, "name": new.name, **changes}


def _totals(phase: str, sides: list[list[Kernel]], is_timed: bool) -> list[Row]:
    if any(isinstance(kernel, SweepKernel) for kernel in sides[0]):  # its cases are no step
        return []
    if is_timed and any(kernel.variants[0].error for side in sides for kernel in side):
        return []  # a kernel that failed would count as taking no time
    costs = [sum((_cost(k, is_timed) or 0) * k.count for k in side) for side in sides]
    amounts = {"time (us)" if is_timed else "bytes (MiB)": costs}
    if not is_timed and all(any(kernel.launches for kernel in side) for side in sides):
        amounts["launches"] = [sum((k.launches or 1) * k.count for k in side) for side in sides]
    return [
        {"name": f"{phase} {what}", "old": old, "new": new, "change": _change(old, new)}
        for what, (old, new) in amounts.items()
    ]
