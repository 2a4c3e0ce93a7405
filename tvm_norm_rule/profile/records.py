"""A profile as data. The same JSON is the `--format json` output and a bundle's manifest."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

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
# Fifty times the largest sweep. It keeps a file of weights from being read into memory.
MAX_JSON_BYTES = 256 << 20
# Marks a field that older files lack. It is not written while it is empty.
_ADDED = {"added": True}


class ProfileError(ValueError):
    """Bad input. The message is one line that names the cause."""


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
    sample: list[int] = field(default_factory=list, metadata=_ADDED)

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
    symbol: str | None = field(default=None, metadata=_ADDED)  # TVM's name for it
    operations: dict[str, int] = field(default_factory=dict, metadata=_ADDED)  # by type
    launches: int | None = field(default=None, metadata=_ADDED)  # of one call
    stock_count: int | None = field(
        default=None, metadata=_ADDED
    )  # calls in the stock build, where that was counted
    stock_launches: int | None = field(default=None, metadata=_ADDED)
    declined: str | None = field(default=None, metadata=_ADDED)  # why the rule left the norm in it
    grid: LaunchGrid | None = field(default=None, metadata=_ADDED)  # of its largest launch
    stock_grid: LaunchGrid | None = field(default=None, metadata=_ADDED)
    # For a norm, the calls in a step of each kernel that does its work in the stock build, by name.
    replaces: dict[str, int] = field(default_factory=dict, metadata=_ADDED)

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


@dataclass
class Card:
    name: str
    bandwidth_gbs: float
    tflops: dict[str, float]  # by type
    source: str
    launch_us: float = 1.0
    multiprocessors: int | None = field(default=None, metadata=_ADDED)
    clock_ghz: float | None = field(default=None, metadata=_ADDED)
    resident_threads: int | None = field(default=None, metadata=_ADDED)  # on a multiprocessor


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
        default_factory=list, metadata=_ADDED
    )  # those that only the stock build has
    steps: list[ModelStep] = field(default_factory=list, metadata=_ADDED)
    card: Card | None = field(default=None, metadata=_ADDED)  # that the floors are for

    @property
    def all_kernels(self) -> list[Kernel]:
        return [*self.kernels, *self.replaced]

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


def encode(value: Any) -> Any:
    """Return a record as JSON data."""
    if isinstance(value, list):
        return [encode(item) for item in value]
    if not is_dataclass(value):
        return value
    held = ((f, getattr(value, f.name)) for f in fields(value))
    return {f.name: encode(v) for f, v in held if not f.metadata or v not in (None, [], {})}


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from error
    if len(text) > MAX_JSON_BYTES:
        raise ProfileError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a text input")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, whatever its Unicode encoding and line ends."""
    text = read_bytes(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ProfileError(f"{path} holds a JSON {type(data).__name__}, not an object")
    return data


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


def decode(kind: Any, data: Any) -> Any:
    """Return JSON data as a value of that type, or raise a TypeError."""
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is UnionType:
        return None if data is None else decode(args[0], data)
    stored: Any = dict if is_dataclass(kind) else (int, float) if kind is float else origin or kind
    if not isinstance(data, stored):
        raise TypeError(f"found {str(data)[:40]!r} in place of a {kind.__name__}")
    if origin is list:
        return [decode(args[0], item) for item in data]
    if origin is dict:
        return {key: decode(args[1], value) for key, value in data.items()}
    if kind is Profile and _is_stored_sweep(data):
        kind = Sweep
    if kind is Kernel and data.get("case"):
        kind = SweepKernel
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(
            **{f.name: decode(hints[f.name], data[f.name]) for f in fields(kind) if f.name in data}
        )
    return data


def _is_stored_sweep(data: dict[str, Any]) -> bool:
    kernels = data.get("kernels")
    return isinstance(kernels, list) and any(isinstance(k, dict) and k.get("case") for k in kernels)
