"""The public report of how a norm runs, from which a request for another way can be made."""

import json
import re
from dataclasses import asdict, dataclass, field, replace

from .layout import VECTORS_PER_THREAD, Holding, Layout, Request

_LABEL = re.compile(
    r"(?P<threads>\d{1,4})x(?P<rows>\d{1,4}) (?P<row>early|late|staged)(?P<streams> streaming)?"
)
# A label does not tell LATE from PACKED and REREAD, as only the registers decide between them.
_LABEL_WORDS = {
    Holding.EARLY: "early",
    Holding.LATE: "late",
    Holding.PACKED: "late",
    Holding.REREAD: "late",
    Holding.SHARED: "staged",
}
_HOLDING_WORDS = {
    Holding.EARLY: "kept in registers, weights loaded early",
    Holding.LATE: "kept in registers, weights loaded late",
    Holding.PACKED: "kept in registers as it was loaded, weights loaded late",
    Holding.SHARED: "kept in shared memory, weights loaded late",
    Holding.REREAD: "read again for each sum, weights loaded late",
}


@dataclass(frozen=True)
class Plan:
    """How one norm runs. Thread t takes vectors t, t + threads_per_row, and so on, of its row.

    Nothing that fixes the order of summation depends on the number of rows. A plan only reports.
    Given to `NormRule`, it asks for what its `label` names, and its other fields are decided anew.
    """

    kind: str  # "rms_norm", "layer_norm", "global_response_norm" for either half of one, or "write"
    width: int | None  # None if it is known only at run time
    vector: int  # neighbouring elements of a row that a thread handles together
    threads_per_row: int
    rows_per_block: int
    vectors_per_thread: int = VECTORS_PER_THREAD  # held in registers at one time
    keeps_row: bool = False  # the row stays in registers
    preloads: bool = False  # weights are loaded before the first reduction
    saves_registers: bool = False  # the compiler may trade registers for more rows in flight
    across_rows: bool = False  # neighbouring threads take neighbouring rows, as for channels first
    rows_per_thread: int = 1
    blocks_per_row: int = 1  # where rows are few; it is 0 if that follows from a symbolic width
    kept_up_to: int = 0  # a symbolic width up to this is kept in registers, by another kernel
    others: tuple["Plan", ...] = ()  # for further rows of the same launch, such as k and v after q
    resident_blocks: int = 1  # the compiler has to leave registers for so many on a multiprocessor
    stages_row: bool = False  # the row waits in shared memory
    streams: bool = False  # the cache is told that the rows will not be needed again
    dependent_launch: bool = False  # it may start before the kernel in front of it has ended
    formula: str = field(default="", compare=False, repr=False)  # what was recognised, as maths
    is_request: bool = field(default=False, compare=False, repr=False)  # it comes from `tuned`
    packs_row: bool = False  # the registers have the row as loaded, and each phase converts it
    strands_per_row: int = 1  # a row is cut into these, as the channels of a channels-last group
    relays: bool = False  # rows of an odd width pass through shared memory
    slice_width: int = 0  # if the row is sliced, the threads and their vectors are a slice's
    launches: int = 1  # where rows are few

    @staticmethod
    def of(kind: str, layout: Layout) -> "Plan":
        return Plan(
            kind,
            layout.width,
            layout.vector,
            layout.threads_per_row,
            layout.rows_per_block,
            layout.vectors_per_thread,
            keeps_row=layout.holding.in_registers,
            preloads=layout.holding is Holding.EARLY,
            saves_registers=layout.resident_blocks is None,
            across_rows=layout.across_rows,
            rows_per_thread=layout.rows_per_thread,
            resident_blocks=layout.resident_blocks or 1,
            stages_row=layout.holding is Holding.SHARED,
            streams=layout.streams,
            packs_row=layout.holding is Holding.PACKED,
            strands_per_row=layout.strands.count,
            relays=layout.relays,
        )

    @property
    def threads(self) -> int:
        """The number of threads in a block."""
        strands = self.rows_per_block * self.strands_per_row
        return self.threads_per_row * strands // self.rows_per_thread

    @property
    def holding(self) -> Holding:
        if self.stages_row:
            return Holding.SHARED
        if self.preloads:
            return Holding.EARLY
        if self.packs_row:
            return Holding.PACKED
        return Holding.LATE if self.keeps_row else Holding.REREAD

    @property
    def label(self) -> str:
        """What can be tuned, as the benchmark names its candidates: "256x1 early"."""
        label = f"{self.threads_per_row}x{self.rows_per_block} {_LABEL_WORDS[self.holding]}"
        return f"{label} streaming" if self.streams else label

    def tuned(self, label: str) -> "Plan":
        """Return a request to `NormRule` for the candidate of that label, for norms like this."""
        found = _LABEL.fullmatch(label.strip())
        if not found:
            raise ValueError(
                f"{label!r} names no plan; it must read like '256x1 early', '256x1 late', "
                "'128x1 staged' or '128x1 early streaming'"
            )
        return replace(
            self,
            threads_per_row=int(found["threads"]),
            rows_per_block=int(found["rows"]),
            preloads=found["row"] == "early",
            stages_row=found["row"] == "staged",
            streams=bool(found["streams"]),
            is_request=True,
        )

    def to_request(self) -> Request:
        holding = Holding.LATE if _LABEL_WORDS[self.holding] == "late" else self.holding
        return Request(self.threads_per_row, self.threads, holding, self.streams)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Plan":
        fields = json.loads(text)
        others = tuple(Plan(**other | {"others": ()}) for other in fields.get("others", ()))
        return Plan(**fields | {"others": others})

    def __str__(self) -> str:
        width = "a symbolic width" if self.width is None else f"width {self.width}"
        if self.is_request:  # the rest is not decided until it is applied to a function
            return f"{self.kind} of {width}: a request for {self.label}"

        facts = [
            f"blocks of {self.threads // self.threads_per_row} x {self.threads_per_row} threads",
            f"{self.vectors_per_thread} x {self.vector} elements a thread",
        ]
        if self.strands_per_row > 1:
            strands = f"{self.rows_per_thread} neighbouring strands"
            facts.append(f"of {strands}, {self.strands_per_row} to a row")
        elif self.across_rows:
            facts.append(f"of {self.rows_per_thread} neighbouring rows")
        if self.relays:
            facts.append("moved as vectors through shared memory")
        if self.kept_up_to:
            facts.append(f"row kept in registers up to width {self.kept_up_to}")
        held = self._slices_in_words() if self.slice_width else _HOLDING_WORDS[self.holding]
        facts.append(f"{'else' if self.kept_up_to else 'row'} {held}")
        if self.streams:
            facts.append("streaming cache hints")
        if self.dependent_launch:
            facts.append("dependent launch")
        if self.others:
            together = "" if self.slice_width and self.width else " in one launch"
            facts.append(f"{len(self.others) + 1} kinds of row{together}")
        return f"{self.kind} of {width}: {', '.join(facts)}"

    def _slices_in_words(self) -> str:
        slices = f"in slices of {self.slice_width}"
        if self.blocks_per_row == 1:
            return f"{slices}, which one block walks"
        blocks = f"{self.blocks_per_row} blocks" if self.blocks_per_row else "a block each"
        launches = f"{self.launches} launches" if self.launches > 1 else "one launch"
        return f"{slices}, on {blocks} in {launches} where rows are few"
