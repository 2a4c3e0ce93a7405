"""What a user asks of the scheduler, and the label that names it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..plan_file import read_plan_file
from ..stored import ProfileError
from .device import Device
from .layout import Choices, Holding, Layout

_LABEL = re.compile(
    r"(?P<threads>\d{1,4})x(?P<rows>\d{1,4}) (?P<row>early|late|staged)(?P<streams> streaming)?"
)
_HOLDING_OF = {"early": Holding.EARLY, "late": Holding.LATE, "staged": Holding.SHARED}
_WORD_OF = {holding: word for word, holding in _HOLDING_OF.items()}


class Norms(NamedTuple):
    """The norms that a plan or a request is for."""

    kind: str
    width: int | None
    is_strided: bool

    def __str__(self) -> str:
        width = "a symbolic width" if self.width is None else f"width {self.width}"
        return f"{self.kind} of {width}"


def is_label(text: object) -> bool:
    return isinstance(text, str) and _LABEL.fullmatch(text.strip()) is not None


def label_of(settings: "Layout | Request") -> str:
    """Name what can be tuned, as in "256x1 early"."""
    # PACKED and REREAD count as late, as only the registers decide between those three.
    word = _WORD_OF.get(settings.holding, "late")
    label = f"{settings.threads_per_row}x{settings.rows_per_block} {word}"
    return f"{label} streaming" if settings.streams else label


@dataclass(frozen=True)
class Request:
    """Asks `NormRule` for another plan than its default. `Plan.tuned` makes one."""

    norms: Norms
    threads_per_row: int
    rows_per_block: int
    holding: Holding
    streams: bool
    # One from a plan file is for rows of one type, and for the architecture that it was tuned on.
    dtype: str | None = None
    arch: str | None = None
    source: str | None = None

    @staticmethod
    def of(norms: Norms, label: str) -> "Request":
        found = _LABEL.fullmatch(label.strip())
        if not found:
            raise ValueError(
                f"{label!r} names no plan; it must read like '256x1 early', '256x1 late', "
                "'128x1 staged' or '128x1 early streaming'"
            )
        threads, rows = int(found["threads"]), int(found["rows"])
        return Request(norms, threads, rows, _HOLDING_OF[found["row"]], bool(found["streams"]))

    @property
    def label(self) -> str:
        return label_of(self)

    def choices(self, default: Layout, device: Device) -> Choices:
        """Return what it asks of a norm with that default layout, if a block can have it."""
        groups = self.rows_per_block * default.column_groups.count
        block_threads = self.threads_per_row * groups // default.rows_per_thread
        counts = device.thread_counts
        is_possible = (
            self.threads_per_row in counts
            and block_threads in counts
            and block_threads % device.warp == 0
        )
        # Column groups decide their own threads, whatever is asked.
        if not is_possible and default.column_groups.count == 1:
            raise ValueError(
                f"a plan cannot have {self.rows_per_block} rows of {self.threads_per_row} threads: "
                f"a row takes a power of two or whole warps, and a block whole warps, up to "
                f"{counts[-1]}"
            )
        return Choices(self.threads_per_row, block_threads, self.holding, self.streams)

    def to_json(self) -> str:
        return json.dumps([self.norms, self.label, self.dtype, self.arch, self.source])

    @staticmethod
    def from_json(text: str) -> "Request":
        norms, label, dtype, arch, source = json.loads(text)
        return replace(Request.of(Norms(*norms), label), dtype=dtype, arch=arch, source=source)

    def __str__(self) -> str:
        return f"{self.norms}: a request for {self.label}"


def requests_in(path: Path) -> tuple[list[Request], str]:
    """Return the requests of a plan file, and the architecture that it was tuned on."""
    plans = read_plan_file(path)
    requests = []
    for entry in (entry for entry in plans.entries if entry.plan is not None):
        tuned = entry.norms
        try:
            request = Request.of(Norms(tuned.kind, tuned.width, tuned.is_strided), str(entry.plan))
        except ValueError as error:
            raise ProfileError(f"{path} is damaged: {error}") from error
        requests.append(replace(request, dtype=tuned.dtype, arch=plans.arch, source=str(path)))
    return requests, plans.arch
