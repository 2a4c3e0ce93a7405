"""The sweep's tables."""

from ..profile.records import COPY, EMPTY, RULE, RULE_PDL, STOCK, Sweep, SweepKernel
from ..profile.report.page import Column, Page, Table
from ..profile.report.rows import Row, ratio
from ..profile.report.tables import CODE_COLUMNS, VARIANT_COLUMN, notes_of
from ..stored import encode
from .cases import CHAIN
from .scoreboard import dependent_launch_rows, peer_rows, target_rows, winner_rows

_OP = Column("Op", "op")
_TYPE = Column("Type", "dtype")
_ROWS = Column("Rows", "rows", "d")
_WIDTH = Column("Width", "width", "d")
_CASES = Column("Cases", "cases", "d")
_TARGETS = [
    Column("NormRule's speed over that of", "what"),
    Column("Who ran", "against"),
    _CASES,
    Column("Measured", "value", ".3f"),
    Column("At least", "target", ".3f"),
    Column("Met", "met"),
]
_PEERS = [
    Column("Peer", "peer"),
    Column("Ran", "ran"),
    _CASES,
    Column("Failed", "failed", "d"),
    Column("Worst", "worst", ".3f"),
    Column("Geometric mean", "mean", ".3f"),
]
_SAVED = [
    _TYPE,
    _ROWS,
    _WIDTH,
    Column("Back to back", "alone", ".2f"),
    Column(f"In {CHAIN}", "chained", ".2f"),
]
_WINNERS = [
    Column("Ops", "ops"),
    _WIDTH,
    Column("Bits", "bits", "d"),
    Column("Winner", "winner"),
    Column("Best other plan", "other"),
    Column("Its mean gain", "gain", ".3f"),
    Column("Its worst gain", "worst", ".3f"),
]


def sweep_page(sweep: Sweep) -> Page:
    times = _times_table(sweep)
    tables = [times]
    if times.rows:
        title = "Against the targets, which are set for an H100 with a cold cache"
        tables.append(Table(title, _TARGETS, target_rows(sweep)))
        tables.append(Table("NormRule's speed over each peer's", _PEERS, peer_rows(sweep)))
    title = "Time that dependent launch saves an rms_norm (us)"
    tables.append(Table(title, _SAVED, dependent_launch_rows(sweep)))
    title = "Best plan for each width (threads a row x rows a block), for Plan.tuned"
    tables.append(Table(title, _WINNERS, winner_rows(sweep)))
    tables.append(_code_table(sweep))
    return Page(sweep.title, notes_of(sweep), [table for table in tables if table.rows])


def _case_of(kernel: SweepKernel) -> Row:
    case: Row = encode(kernel.case)
    if kernel.case.sample:
        case["op"] = f"{kernel.case.op} {kernel.case.size}"
    return case


def _times_table(sweep: Sweep) -> Table:
    names: dict[str, None] = {}
    rows = []
    for kernel in sweep.kernels:
        shown = [variant for variant in kernel.variants if variant.role != "candidate"]
        names |= dict.fromkeys(variant.name for variant in shown)
        spreads = [100 * variant.timing.spread for variant in shown if variant.timing]
        if spreads or (sweep.measured and kernel.variants[0].error):
            row = _case_of(kernel)
            row |= {v.name: "failed" if v.error else kernel.time_us(v.name) for v in shown}
            row["of_copy"] = ratio(kernel.time_us(COPY), kernel.time_us(RULE), 100)
            row["spread"] = max(spreads, default=None)
            rows.append(row)

    # Ours and stock come first, then the peers, and the floors last.
    order = sorted(names, key=lambda n: (n in (COPY, EMPTY), n not in (RULE, RULE_PDL, STOCK)))
    columns = [_OP, _TYPE, _ROWS, _WIDTH, *(Column(name, name, ".2f") for name in order)]
    columns.append(Column("IQR%", "spread", ".0f"))
    return Table("Norm sweep: median time (us), and the widest spread in the row", columns, rows)


def _code_table(sweep: Sweep) -> Table:
    """Return one row for all numbers of rows, as those share their code."""
    rows = {}
    for kernel in sweep.kernels:
        case = _case_of(kernel)
        for variant in kernel.variants:
            if variant.code and not variant.arguments:
                key = (case["op"], kernel.case.dtype, kernel.case.width, variant.name)
                rows[key] = {**case, "variant": variant.name, **variant.code}
    columns = [_OP, _TYPE, _WIDTH, VARIANT_COLUMN, Column("Launches", "launches", "d")]
    title = f"Counted from code compiled for {sweep.arch}"
    return Table(title, columns + CODE_COLUMNS, list(rows.values()))
