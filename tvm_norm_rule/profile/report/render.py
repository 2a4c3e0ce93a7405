"""Writes a profile as text. Names and paths come from users, so each format keeps them as text."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Callable

import tabulate

from ...patching import with_attributes
from .page import Column, Page, Table, Unit
from .rows import Row

TERMINAL_WIDTH = 100
_GAP = 2  # between two columns
# A column of text is not wrapped to less.
_NARROWEST = 18


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cell(row: Row, column: Column, escape: Callable[[str], str]) -> str:
    if column.is_hidden(row):
        return ""
    value = row.get(column.key)
    if value is None:
        return "failed" if row.get("error") and column.key.startswith("time") else ""
    if isinstance(value, str):
        return escape(value)
    if isinstance(column.style, Unit):
        return column.style.text(value)
    text = format(value, column.style)
    return f"{value:.2g}" if value and not float(text) else text  # a small figure is not zero


def wrapped(text: str, width: int) -> str:
    """Break it between names, or else between the words of a name. A word stays whole."""
    pieces = []
    for name in re.findall(r"[^ +]*[ +]*", text):
        is_too_long = len(name.rstrip()) > width
        pieces += re.findall(r"[^_./]*[_./]*", name) if is_too_long else [name]
    lines = [""]
    for piece in filter(None, pieces):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def _fitted(cells: list[list[str]], columns: list[Column]) -> list[list[str]]:
    """Wrap the widest columns of text until the table fits a terminal, if it can."""
    widths = [max(map(len, texts)) for texts in zip(*cells, [c.heading for c in columns])]
    texts = [at for at, column in enumerate(columns) if not column.style]
    for _ in range(sum(widths) + _GAP * (len(columns) - 1) - TERMINAL_WIDTH):
        widest = max(texts, key=widths.__getitem__, default=None)
        if widest is not None and widths[widest] > _NARROWEST:
            widths[widest] -= 1
    return [[wrapped(text, width) for text, width in zip(row, widths)] for row in cells]


def _grid(table: Table, style: str, escape: Callable[[str], str]) -> str:
    columns = table.columns
    cells = [[_cell(row, column, escape) for column in columns] for row in table.rows]
    # Its two spare columns beside each heading would leave the names no room.
    with with_attributes(tabulate, MIN_PADDING=0):
        return tabulate.tabulate(
            _fitted(cells, columns) if style == "simple" else cells,
            [column.heading for column in columns],
            tablefmt=style,
            disable_numparse=True,
            colalign=["right" if column.style else "left" for column in columns],
        )


def _as_table(page: Page) -> str:
    wrap = textwrap.TextWrapper(TERMINAL_WIDTH, subsequent_indent="  ", break_on_hyphens=False)

    def text(part: str | Table) -> str:
        if isinstance(part, str):
            return wrap.fill(printable(part))
        return f"{printable(part.title)}\n{_grid(part, 'simple', printable)}"

    notes = "\n".join(map(text, page.notes))
    tables = list(map(text, page.later_tables))
    first, *rest = [*map(text, page.lead), *tables, notes] if page.lead else [notes, *tables]
    return "\n\n".join([f"{text(page.title)}\n{first}".rstrip(), *rest]).rstrip() + "\n"


def _markdown_text(text: str) -> str:
    # An underscore between two letters marks nothing, and kernel names are full of them.
    return re.sub(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def markdown(page: Page, level: int = 1) -> str:
    heading = "#" * level

    def text(part: str | Table) -> str:
        if isinstance(part, str):
            return _markdown_text(part)
        return f"{heading}# {_markdown_text(part.title)}\n\n{_grid(part, 'pipe', _markdown_text)}"

    notes = "\n".join(f"- {text(note)}" for note in page.notes)
    tables = list(map(text, page.later_tables))
    parts = [notes, *tables]
    if page.lead:
        parts = [*map(text, page.lead), *tables, f"{heading}# Notes", notes]
    return "\n\n".join(filter(None, [f"{heading} {text(page.title)}", *parts])) + "\n"


def _as_csv(page: Page) -> str:
    """Write one sheet, in which `Table` says where a row belongs and numbers keep all digits."""
    records = [
        {
            "Table": table.title,
            **{c.heading_with_unit: row.get(c.key) for c in table.columns},
            "Note": row.get("error"),
        }
        for table in page.tables
        for row in table.rows
    ]
    records += [{"Table": "Notes", "Note": note} for note in (page.title, *page.notes)]
    headings = dict.fromkeys(key for record in records for key in record if key != "Note")
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, [*headings, "Note"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _csv_text(value) for key, value in record.items()} for record in records)
    return sheet.getvalue()


def _csv_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def _as_json(page: Page) -> str:
    return (
        json.dumps(
            {"title": page.title, "notes": page.notes, "tables": rows_by_title(page)}, indent=1
        )
        + "\n"
    )


def rows_by_title(page: Page) -> dict[str, list[Row]]:
    return {table.title: table.rows for table in page.tables}


PAGE_FORMATS = {"table": _as_table, "markdown": markdown, "csv": _as_csv, "json": _as_json}
