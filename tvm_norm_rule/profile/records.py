"""A profile as data. The same JSON is the `--format json` output and a bundle's manifest."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..plan_file import TunedNorms
from ..stored import ADDED, ProfileError, decode, encode, read_json

FORMAT_VERSION = 1
RULE = "NormRule"
STOCK = "stock"
COPY = "copy"
EMPTY = "empty"
RULE_PDL = "NormRule PDL"  # with dependent launch
CANDIDATE = "candidate "  # starts the name of each of the rule's other plans
TVM_RMS_NORM = "dl.RMSNorm"
TORCH = "torch"
TORCH_COMPILE = "torch.compile"
FLASHINFER = "FlashInfer"
QUACK = "quack"
FLASHINFER_PDL = "FlashInfer PDL"
FLASHINFER_CUDA = "FlashInfer CUDA"
FLASHINFER_CUDA_PDL = "FlashInfer CUDA PDL"
NOT_COUNTED = "a call into a library, which is not profiled"
_ROLES = {RULE: "rule", RULE_PDL: "option", STOCK: "stock", COPY: "floor", EMPTY: "floor"}


@dataclass
class Argument:
    shape: list[int]
    dtype: str
    role: str  # "input", "output", "updated" (in place), "scratch", "index" or "scalar"
    # Of a scalar. An index counts up from it along its last axis, and is otherwise all zeros.
    value: float | None = None

    @property
    def is_result(self) -> bool:
        return self.role in ("output", "updated")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Invocation:
    """One call of a compiled function. The stored format calls these a variant's steps."""

    library: str
    arguments: list[int]  # positions in the variant's arguments


# A timing's method has these words if each call found none of its data in the cache.
COLD_CACHE = "cold cache"


@dataclass
class Timing:
    median_us: float
    spread: float  # the interquartile range, as a share of the median
    method: str


@dataclass
class Variant:
    """One way to do a kernel's work, or a floor to hold it against."""

    name: str
    steps: list[Invocation] = field(default_factory=list)
    arguments: list[Argument] | None = None  # if not the kernel's own
    code: dict[str, int] | None = None  # cubin.CodeCounts, and round_trips where those are known
    timing: Timing | None = None
    error: str | None = None  # it failed
    absent: str | None = None  # why a peer does not cover this case

    @property
    def role(self) -> str:
        """One of rule, option, stock, floor, candidate and peer. It is stored in the name."""
        return _ROLES.get(self.name, "candidate" if self.name.startswith(CANDIDATE) else "peer")


@dataclass
class Case:
    """A point of the norm sweep."""

    op: str
    dtype: str
    rows: int
    width: int
    # At a real size, the shape of one picture or sequence. `rows` counts those.
    sample: list[int] = field(default_factory=list, metadata=ADDED)

    @property
    def size(self) -> str:
        return "x".join(map(str, [self.rows, *(self.sample or [self.width])]))


@dataclass
class LaunchGrid:
    blocks: int
    threads: int  # of a block


@dataclass
class Kernel:
    """One distinct kernel of a model's step."""

    phase: str
    name: str
    count: int
    bytes: int
    arguments: list[Argument]
    variants: list[Variant]  # the first is the one that the model would run
    reference: str | None = None  # for a norm, the library of the unscheduled function on the CPU
    case: Case | None = None  # only a SweepKernel has one
    symbol: str | None = field(default=None, metadata=ADDED)  # TVM's name for it
    operations: dict[str, int] = field(default_factory=dict, metadata=ADDED)  # by type
    launches: int | None = field(default=None, metadata=ADDED)  # of one call
    stock_count: int | None = field(
        default=None, metadata=ADDED
    )  # calls in the stock build, where that was counted
    stock_launches: int | None = field(default=None, metadata=ADDED)
    declined: str | None = field(default=None, metadata=ADDED)  # why the rule left the norm in it
    grid: LaunchGrid | None = field(default=None, metadata=ADDED)  # of its largest launch
    stock_grid: LaunchGrid | None = field(default=None, metadata=ADDED)
    # For a norm, the calls in a step of each kernel that does its work in the stock build, by name.
    replaces: dict[str, int] = field(default_factory=dict, metadata=ADDED)
    modules: list[str] = field(default_factory=list, metadata=ADDED)  # whose work its calls do
    plan: str | None = field(default=None, metadata=ADDED)  # in words, if the rule has scheduled it
    # For a norm with candidates: the norms that would share its plan, and its default's label.
    norms: TunedNorms | None = field(default=None, metadata=ADDED)
    label: str | None = field(default=None, metadata=ADDED)

    @classmethod
    def kind_of_stored(cls, data: dict[str, Any]) -> type:
        return SweepKernel if data.get("case") else cls

    @property
    def is_norm(self) -> bool:
        """Whether the rule takes it. One that came scheduled has no reference to be checked by."""
        return bool(self.reference or self.plan)

    @property
    def came_scheduled(self) -> bool:
        """Whether the module had the rule's kernel already, so that stock's is not known."""
        return bool(self.plan and not self.reference and self.stock_count)

    @property
    def is_library_call(self) -> bool:
        return not self.arguments

    @property
    def as_stock(self) -> "Kernel":
        """The kernel as the stock build has it. If that lacks it, its count is 0."""
        count = self.count if self.stock_count is None else self.stock_count
        stock = self.variant(STOCK) or Variant(STOCK)
        return replace(
            self, count=count, launches=self.stock_launches, grid=self.stock_grid, variants=[stock]
        )

    def variant(self, name: str) -> Variant | None:
        return next((variant for variant in self.variants if variant.name == name), None)

    def fail(self, error: str) -> None:
        for variant in self.variants:
            variant.error = variant.error or (None if variant.absent else error)

    def time_us(self, name: str) -> float | None:
        variant = self.variant(name)
        return variant.timing.median_us if variant and variant.timing else None


@dataclass
class SweepKernel(Kernel):
    """One case of the norm sweep."""

    case: Case = field(kw_only=True)

    @property
    def is_library_call(self) -> bool:
        return False


@dataclass
class ModelStep:
    """One step of a model. Memory is in bytes, computed from its tensors' sizes and last uses."""

    name: str
    order: list[int]  # each call, as a position among the kernels of this phase
    given_bytes: int  # weights and inputs
    working_bytes: int  # the most that it holds besides
    stock_working_bytes: int
    modules: list[str] = field(default_factory=list, metadata=ADDED)  # that each call counts for


@dataclass
class Card:
    name: str
    bandwidth_gbs: float
    tflops: dict[str, float]  # by type
    source: str
    launch_us: float = 1.0
    multiprocessors: int | None = field(default=None, metadata=ADDED)
    clock_ghz: float | None = field(default=None, metadata=ADDED)
    resident_threads: int | None = field(default=None, metadata=ADDED)  # on a multiprocessor


@dataclass
class Profile:
    """The kernels of a model's steps."""

    title: str
    target: str  # "cuda" or "llvm"
    arch: str | None
    kernels: list[Kernel]
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    measured: bool = False
    replaced: list[Kernel] = field(
        default_factory=list, metadata=ADDED
    )  # those that only the stock build has
    steps: list[ModelStep] = field(default_factory=list, metadata=ADDED)
    card: Card | None = field(default=None, metadata=ADDED)  # that the floors are for
    # For tuning: all of a step's kernels in their order, with dependent launch and without.
    sequences: list[Kernel] = field(default_factory=list, metadata=ADDED)

    @classmethod
    def kind_of_stored(cls, data: dict[str, Any]) -> type:
        kernels = data.get("kernels")
        listed = kernels if isinstance(kernels, list) else []
        return Sweep if any(isinstance(each, dict) and each.get("case") for each in listed) else cls

    @property
    def all_kernels(self) -> list[Kernel]:
        return [*self.kernels, *self.replaced, *self.sequences]

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(kernel.phase for kernel in self.kernels))

    def to_json(self, **extra: Any) -> str:
        stored = {"format_version": FORMAT_VERSION, **encode(self), **extra}
        return json.dumps(stored, indent=1) + "\n"


@dataclass
class Sweep(Profile):
    """The cases of the norm sweep. It is stored as a profile whose kernels each have a case."""

    kernels: list[SweepKernel]  # type: ignore[assignment]


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def read_profile(path: str | Path) -> Profile:
    """Open the output of `--format json`, or a bundle's manifest."""
    data = read_json(Path(path))
    version = data.get("format_version")
    if type(version) is not int or version < 1:
        raise ProfileError(f"{path} is not a profile: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise ProfileError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade tvm_norm_rule"
        )
    try:
        profile: Profile = decode(Profile, data)
    except TypeError as error:
        raise ProfileError(f"{path} is damaged: {error}") from error
    counts = Counter(kernel.phase for kernel in profile.kernels)
    if not all(0 <= at < counts[step.name] for step in profile.steps for at in step.order):
        raise ProfileError(f"{path} is damaged: a step calls a kernel that it does not list")
    if any(len(step.modules) not in (0, len(step.order)) for step in profile.steps):
        raise ProfileError(f"{path} is damaged: a step's modules do not match its calls")
    if not all(kernel.variants for kernel in profile.all_kernels):
        raise ProfileError(f"{path} is damaged: a kernel's variants are missing")
    if card := profile.card:
        sizes = (card.multiprocessors, card.clock_ghz, card.resident_threads)
        figures = (card.bandwidth_gbs, *card.tflops.values(), *(n for n in sizes if n is not None))
        if not all(figure > 0 for figure in figures):
            raise ProfileError(f"{path} is damaged: its card has a rate that is not positive")
    grids = [grid for k in profile.all_kernels for grid in (k.grid, k.stock_grid) if grid]
    if not all(grid.blocks > 0 and grid.threads > 0 for grid in grids):
        raise ProfileError(f"{path} is damaged: a kernel's grid is empty")
    return profile
