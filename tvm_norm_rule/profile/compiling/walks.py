"""What a step does: its calls, and the memory that each reads and writes."""

from dataclasses import dataclass, field

from tvm import tirx

from ..records import Argument


@dataclass(frozen=True, eq=False)
class Memory:
    bytes: int
    is_given: bool = False  # an argument or a constant, which outlives the step
    origin: object = None  # of what is given: the same for every build of the model


@dataclass(frozen=True)
class Tensor:
    shape: list[int] | None
    memory: Memory
    places: tuple[str, ...] = ()  # of the weights that it is, or is made from alone
    is_weight: bool = False
    counts_from: int | None = None  # if it is known to hold positions

    def argument(self, dtype: str, role: str) -> Argument:
        assert self.shape is not None
        if self.counts_from is not None:
            return Argument(self.shape, dtype, "index", self.counts_from)
        return Argument(self.shape, dtype, role)


@dataclass
class KernelCall:
    name: str
    func: tirx.PrimFunc | None  # None for a call into a library
    arguments: list[Argument]
    places: tuple[str, ...]
    reads: list[Memory]
    writes: list[Memory]
    repeated: tuple[int, ...]  # the inputs that are given twice, as in x * x
    weights: frozenset[int] = frozenset()  # the positions of those among its arguments
    modules: list[str] = field(default_factory=list)  # it counts for the first

    @property
    def uses(self) -> list[Memory]:
        return self.reads + self.writes


@dataclass
class Walk:
    """What one step does."""

    calls: list[KernelCall] = field(default_factory=list)
    given: dict[object, Memory] = field(default_factory=dict)
    results: list[Memory] = field(default_factory=list)
    missing: dict[str, None] = field(default_factory=dict)  # sizes that it needs
    # All its symbolic sizes, each with the first input and axis that has it, if one does.
    names: dict[str, str] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)  # TVM's names, where the user has others
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def given_bytes(self) -> int:
        return sum(memory.bytes for memory in self.given.values())

    @property
    def working_bytes(self) -> int:
        """The most that its own tensors hold at once, if each is freed after its last use."""
        last = {m: at for at, call in enumerate(self.calls) for m in call.uses if not m.is_given}
        last.update(dict.fromkeys((m for m in self.results if m in last), len(self.calls)))
        live: set[Memory] = set()
        most = 0
        for at, call in enumerate(self.calls):
            live.update(memory for memory in call.uses if memory in last)
            most = max(most, sum(memory.bytes for memory in live))
            live = {memory for memory in live if last[memory] > at}
        return most
