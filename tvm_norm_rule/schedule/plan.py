"""The public report of how a norm runs."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..ir.norm import ColumnGroups
from .layout import Holding, Layout
from .request import Norms, Request, label_of

_HOLDING_WORDS = {
    Holding.EARLY: "kept in registers, weights loaded early",
    Holding.LATE: "kept in registers, weights loaded late",
    Holding.PACKED: "kept in registers as it was loaded, weights loaded late",
    Holding.SHARED: "kept in shared memory, weights loaded late",
    Holding.REREAD: "read again for each sum, weights loaded late",
}


@dataclass(frozen=True)
class Plan:
    """How one norm runs. The rule makes it, and `tuned` asks for another.

    Given to `NormRule`, it stands for the request that its `label` names.
    """

    kind: str  # "rms_norm", "layer_norm", "global_response_norm" for either half of one, or "write"
    width: int | None  # None if it is known only at run time
    # One for each kind of row, such as q, k and v. That of a long row is the layout of a slice.
    layouts: tuple[Layout, ...]
    # These two hold where rows are few. The blocks are None if they follow from a symbolic width.
    blocks_per_row: int | None = 1
    launches: int = 1
    kept_up_to: int = 0  # a symbolic width up to this is kept in registers, by another kernel
    dependent_launch: bool = False  # it may start before the kernel in front of it has ended
    dtype: str = field(default="", compare=False, repr=False)  # of the rows, as they are loaded
    source: str | None = field(default=None, compare=False)  # the plan file that asked for it
    formula: str = field(default="", compare=False, repr=False)  # what was recognised, as maths

    @property
    def layout(self) -> Layout:
        """The layout of the first kind of row, which is the one that can be tuned."""
        return self.layouts[0]

    @property
    def is_sliced(self) -> bool:
        return self.layout.width != self.width

    @property
    def norms(self) -> Norms:
        return Norms(self.kind, self.width, self.layout.is_strided)

    @property
    def label(self) -> str:
        """What can be tuned, as the benchmark names its candidates: "256x1 early"."""
        return label_of(self.layout)

    def tuned(self, label: str) -> Request:
        """Return a request to `NormRule` for the candidate of that label, for norms like this."""
        return Request.of(self.norms, label)

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=lambda holding: holding.name)

    @staticmethod
    def from_json(text: str) -> "Plan":
        fields = json.loads(text)
        return Plan(**fields | {"layouts": tuple(map(_layout_from, fields["layouts"]))})

    def __str__(self) -> str:
        layout = self.layout
        facts = [
            f"blocks of {layout.side_by_side} x {layout.threads_per_row} threads",
            f"{layout.vectors_per_thread} x {layout.vector} elements a thread",
        ]
        if layout.column_groups.count > 1:
            groups = f"{layout.rows_per_thread} interleaved column groups"
            facts.append(f"of {groups}, {layout.column_groups.count} to a row")
        elif layout.is_strided:
            facts.append(f"of {layout.rows_per_thread} neighbouring rows in a strided reduction")
        if layout.stages_odd_rows:
            facts.append("staged as vectors through shared memory")
        if self.kept_up_to:
            facts.append(f"row kept in registers up to width {self.kept_up_to}")
        held = self._slices_in_words() if self.is_sliced else _HOLDING_WORDS[layout.holding]
        facts.append(f"{'else' if self.kept_up_to else 'row'} {held}")
        if layout.streams:
            facts.append("streaming cache hints")
        if self.dependent_launch:
            facts.append("programmatic dependent launch")
        if len(self.layouts) > 1:
            together = "" if self.is_sliced and self.width else " in one launch"
            facts.append(f"{len(self.layouts)} kinds of row{together}")
        if self.source:
            facts.append(f"as tuned in {self.source}")
        return f"{self.norms}: {', '.join(facts)}"

    def _slices_in_words(self) -> str:
        slices = f"in slices of {self.layout.width}"
        if self.blocks_per_row == 1:
            return f"{slices}, over which one block loops"
        blocks = f"{self.blocks_per_row} blocks" if self.blocks_per_row else "a block each"
        launches = f"{self.launches} launches" if self.launches > 1 else "one launch"
        return f"{slices}, a split reduction on {blocks} in {launches} where rows are few"


# What `NormRule` takes as its `plan`. A path is that of a plan file.
Asked = Plan | Request | Iterable[Plan | Request] | str | os.PathLike | None


def _layout_from(fields: dict[str, Any]) -> Layout:
    fields["holding"] = Holding[fields["holding"]]
    fields["column_groups"] = ColumnGroups(**fields["column_groups"])
    return Layout(**fields)
