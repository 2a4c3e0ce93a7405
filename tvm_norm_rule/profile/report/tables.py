"""Which tables a model's profile has, and their columns."""

from dataclasses import replace

from ..cards import describe
from ..records import COPY, EMPTY, ModelStep, Profile, Sweep
from .first_screen import declined_table, lead_of, replaced_table
from .page import SIZE, TIME, Column, Page, Table
from .rows import Row, card_of, cost_key, kernel_rows, module_rows, norm_rows, step_rows

_NAME = Column("Name", "name")
_STEP = Column("Step", "function")
_MODULE = Column("Module", "module")
_COUNT = Column("Count", "count", "d")
_PERCENT = Column("Pct (%)", "percent", ".2f")
_BOUND = Column("Bound", "bound")
# The cost of a launch is the same for every kernel, and tells people nothing about one.
_FLOOR = Column("Floor", "floor_ms", TIME, lambda row: row.get("bound") in ("launch", None))
_TOTAL_FLOOR = Column("Total floor", "total_floor_ms", TIME)
# People find the shapes in the table of grids, which has room for their types.
_SHAPE = Column("Shape", "shape", is_hidden=lambda _: True)
_TIMED = [
    _NAME,
    Column("Time (ms)", "time_ms", ".5f"),
    _COUNT,
    Column("Total time (ms)", "total_ms", ".5f"),
    _PERCENT,
    Column("Memory (MiB)", "memory_mib", ".2f"),
    Column("Bandwidth (GB/s)", "bandwidth_gbs", ".2f"),
    _SHAPE,
]
_MEMORY = Column("Memory", "memory_mib", SIZE)
_WITHOUT_FLOORS = [_NAME, _COUNT, _PERCENT, _MEMORY, _SHAPE]
_AGAINST_FLOORS = [
    _NAME,
    Column("Time (ms)", "time_ms", ".5f"),
    _FLOOR,
    _BOUND,
    Column("Floor over time (%)", "of_floor", ".1f"),
]
_GRIDS = [
    _NAME,
    _MODULE,
    Column("Blocks", "blocks", "d"),
    Column("Warps", "warps", "d"),
    Column("SMs used (%)", "of_card", ".0f"),
    Column("Shape", "typed_shape"),
]
_NORM_TIMES = [
    Column("Time (us)", "time_us", ".2f"),
    Column("IQR (%)", "spread", ".1f"),
    Column("Speed-up", "speed_up", ".2f"),
    Column("Of copy (%)", "of_copy", ".1f"),
]
CODE_COLUMNS = [
    Column("Threads", "threads", "d"),
    Column("Regs", "registers", "d"),
    Column("Access (B)", "access_bytes", "d"),
    Column("Barriers", "barriers", "d"),
    Column("Round trips", "round_trips", "d"),
    Column("Spills (B)", "spill_bytes", "d"),
]
VARIANT_COLUMN = Column("Schedule", "variant")


def _is_on_first_screen(row: Row) -> bool:
    return not row["what"].startswith("Peak")


_WHOLE_STEP = [
    Column("Step", "function", is_hidden=_is_on_first_screen),
    Column("Of", "what", is_hidden=_is_on_first_screen),
    Column("Stock", "stock", ".6g", _is_on_first_screen),
    Column("With the rule", "rule", ".6g", _is_on_first_screen),
    Column("Change (%)", "change", "+.2f", lambda _: True),
]


def model_page(profile: Profile) -> Page:
    notes = notes_of(profile)
    if not profile.kernels:
        return Page(profile.title, notes, [])
    steps = {phase: kernel_rows(profile, phase) for phase in profile.phases}
    tables = [
        *(table for phase, rows in steps.items() for table in _step_tables(profile, phase, rows)),
        *(_modules_table(profile, step) for step in profile.steps),
        *_norm_tables(profile),
        declined_table(profile),
        Table("Whole step", _WHOLE_STEP, step_rows(profile)),
        *(_grids_table(phase, rows) for phase, rows in steps.items()),
        replaced_table(profile),
    ]
    basis, *answer = lead_of(profile)
    failures = [note for note in notes if note.startswith("Failed:")]
    lead = [basis, *failures, *answer]
    return Page(profile.title, notes, [table for table in tables if table.rows], lead)


def _step_tables(profile: Profile, phase: str, rows: list[Row]) -> list[Table]:
    summed = ("count", cost_key(profile), "percent")
    total = {key: sum(row[key] or 0 for row in rows) for key in summed}
    is_whole = all(row[cost_key(profile)] is not None and not row["error"] for row in rows)
    with_total = [*rows, {"name": "Total" if is_whole else "Total (incomplete)", **total}]
    if profile.measured:
        floors = [row for row in rows if row["of_floor"]]
        against = Table(f"{phase}: against the computed floors", _AGAINST_FLOORS, floors)
        return [Table(phase, _TIMED, with_total), against]
    if not card_of(profile):
        return [Table(phase, _WITHOUT_FLOORS, with_total)]
    has_no_floor = all(map(_FLOOR.is_hidden, rows))
    total_floor = replace(_TOTAL_FLOOR, is_hidden=lambda _: has_no_floor)
    columns = [_NAME, _FLOOR, _COUNT, total_floor, _PERCENT, _MEMORY, _BOUND, _SHAPE]
    return [Table(phase, columns, with_total)]


def _modules_table(profile: Profile, step: ModelStep) -> Table:
    costs = {"total_ms": Column("Time", "total_ms", TIME), "total_floor_ms": _TOTAL_FLOOR}
    columns = [_MODULE, Column("Launches", "launches", "d"), Column("Bytes", "total_mib", SIZE)]
    columns += [cost for key, cost in costs.items() if key == cost_key(profile)]
    return Table(f"{step.name}: by module", [*columns, _PERCENT], module_rows(profile, step))


def _norm_tables(profile: Profile) -> list[Table]:
    norms = norm_rows(profile)
    names = [_STEP, _NAME, VARIANT_COLUMN]
    tables = []
    if profile.measured:
        floors = [
            {"function": k.phase, "name": k.name, "variant": name, "time_us": k.time_us(name)}
            for k in profile.kernels
            if k.is_norm
            for name in (COPY, EMPTY)
        ]
        order = [(row["function"], row["name"]) for row in norms]
        timed = sorted(norms + floors, key=lambda row: order.index((row["function"], row["name"])))
        tables.append(Table("Norm kernels: time", names + _NORM_TIMES, timed))
    if any("threads" in row for row in norms):
        title = f"Norm kernels: counted from code compiled for {profile.arch}"
        tables.append(Table(title, names + CODE_COLUMNS, norms))
    return tables


def _grids_table(phase: str, rows: list[Row]) -> Table:
    known = [column for column in _GRIDS if any(row[column.key] is not None for row in rows)]
    return Table(f"{phase}: grids", known, rows)


def notes_of(profile: Profile, has_floors: bool = True) -> list[str]:
    """Return what a reader needs in order to trust the tables."""
    notes = [
        f"{key.capitalize()}: {value}" for key, value in profile.environment.items()
    ] + profile.notes
    variants = [(kernel, variant) for kernel in profile.all_kernels for variant in kernel.variants]
    methods = dict.fromkeys(variant.timing.method for _, variant in variants if variant.timing)
    notes += [
        f"Timing: {method}; median of interleaved samples, IQR as spread." for method in methods
    ]
    if not isinstance(profile, Sweep) and has_floors:
        card = card_of(profile)
        hint = "There are no floors, as the GPU is not a known one: give --card or --bandwidth."
        notes += (
            [describe(card)]
            if card
            else [hint] * (profile.target == "cuda" and bool(profile.steps))
        )
    notes += dict.fromkeys(
        f"Not counted: {k.symbol}: {v.absent}."
        if k.is_library_call
        else f"{v.name} is absent from some cases: {v.absent}."
        for k, v in variants
        if v.absent
    )
    return notes + [
        f"Failed: {k.phase} {k.name} ({v.name}): {v.error}" for k, v in variants if v.error
    ]
