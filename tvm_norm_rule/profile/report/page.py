"""What a report is made of, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .rows import Row

MIB = 1 << 20
_SIZE_UNITS = {"GiB": 1 << 30, "MiB": MIB, "KiB": 1 << 10}
_TIME_UNITS = {"s": 1e3, "ms": 1}  # in milliseconds


@dataclass(frozen=True)
class Unit:
    """The fixed unit of a column in CSV and JSON. People get one that suits each figure."""

    name: str
    text: Callable[[float], str]


@dataclass(frozen=True)
class Column:
    heading: str
    key: str
    style: str | Unit = ""  # a format for numbers; text has none
    # People see no figure in such a row. CSV has them all.
    is_hidden: Callable[[Row], bool] = lambda _: False

    @property
    def heading_with_unit(self) -> str:
        return (
            f"{self.heading} ({self.style.name})" if isinstance(self.style, Unit) else self.heading
        )


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[Row]

    @property
    def for_people(self) -> "Table":
        """The table without the rows and the columns in which every figure is hidden."""
        rows = [row for row in self.rows if not all(c.is_hidden(row) for c in self.columns)]
        columns = [column for column in self.columns if not all(map(column.is_hidden, rows))]
        return Table(self.title, columns, rows)


@dataclass(frozen=True)
class Page:
    title: str
    notes: list[str]
    tables: list[Table]
    # Sentences and tables that people see first. If there are any, the notes come last.
    lead: list[str | Table] = field(default_factory=list)

    @property
    def later_tables(self) -> list[Table]:
        """Those that people have not seen in the lead."""
        tables = (table.for_people for table in self.tables if table not in self.lead)
        return [table for table in tables if table.rows]


def size_text(mib: float, digits: int = 2) -> str:
    """Write it with so many digits behind the point, and at least two in all."""
    size = mib * MIB
    unit = next((name for name, each in _SIZE_UNITS.items() if size >= each), None)
    if unit is None:
        return f"{size:.0f} B"
    number = size / _SIZE_UNITS[unit]
    return f"{number:.{max(digits, number < 10):d}f} {unit}"


def time_text(ms: float) -> str:
    unit = next((name for name, each in _TIME_UNITS.items() if ms >= each), None)
    return f"{ms / _TIME_UNITS[unit]:.2f} {unit}" if unit else f"{ms * 1e3:.1f} us"


SIZE = Unit("MiB", size_text)
TIME = Unit("ms", time_text)
