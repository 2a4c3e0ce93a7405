"""The file that tuning writes and a build reads: the times of each norm's plans, and the winner.

A plan is for all norms of one kind, width, layout and type. The number of rows is no part of that,
as the threads fix the order of a sum, and a row has the same bits in any batch.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .stored import ProfileError, decode, read_json

FORMAT_VERSION = 1
_VERSION_KEY = "plan_format_version"
# A gain that is smaller than this counts as noise, however steady the samples were.
LEAST_GAIN = 0.02


@dataclass(frozen=True)
class TunedNorms:
    """The norms that share a plan."""

    kind: str
    width: int | None  # None if it is symbolic
    is_strided: bool
    dtype: str  # of the rows, as they are loaded

    def __str__(self) -> str:
        width = "a symbolic width" if self.width is None else f"width {self.width}"
        return f"{self.kind} of {width}, {self.dtype}" + ", strided" * self.is_strided


@dataclass
class Time:
    median_us: float
    spread: float  # the interquartile range, as a share of the median

    @property
    def spread_us(self) -> float:
        return self.spread * self.median_us


@dataclass
class TimedKernel:
    """One distinct kernel of a model, under each plan that gave the right result."""

    name: str  # with its model and its step
    shape: str
    calls: int  # in one step
    default: str  # the label of the plan that it has without tuning
    times: dict[str, Time | None]  # by label; None where a plan was checked and not timed
    failed: dict[str, str] = field(default_factory=dict)


@dataclass
class Entry:
    norms: TunedNorms
    plan: str | None = None  # a label, or None for each kernel's default
    kernels: list[TimedKernel] = field(default_factory=list)

    def total_us(self, label: str | None) -> float | None:
        """Return the time of all calls under that plan or the default, if each was timed so."""
        times = self._times(label)
        return sum(calls * time.median_us for calls, time in times) if times else None

    def winner(self) -> str | None:
        """Return the fastest plan that gains beyond the noise, and slows no kernel beyond it."""
        labels = dict.fromkeys(label for kernel in self.kernels for label in kernel.times)
        return min(
            filter(self._wins, labels), key=lambda each: self.total_us(each) or 0, default=None
        )

    def _times(self, label: str | None) -> list[tuple[int, Time]]:
        found = [(each.calls, each.times.get(label or each.default)) for each in self.kernels]
        known = [(calls, time) for calls, time in found if time]
        return known if len(known) == len(found) else []

    def _wins(self, label: str) -> bool:
        gain = noise = 0.0
        for (calls, old), (_, new) in zip(self._times(None), self._times(label)):
            own_noise = max(old.spread_us + new.spread_us, LEAST_GAIN * old.median_us)
            if new.median_us - old.median_us > own_noise:
                return False
            gain += calls * (old.median_us - new.median_us)
            noise += calls * own_noise
        return gain > noise


@dataclass
class TimedStep:
    """All kernels of a step in their order, with the default plans."""

    name: str  # with its model
    usual: Time | None
    dependent_launch: Time | None


@dataclass
class PlanFile:
    gpu: str
    arch: str
    version: str  # of the package that last wrote it
    entries: list[Entry] = field(default_factory=list)
    steps: list[TimedStep] = field(default_factory=list)

    @property
    def has_times(self) -> bool:
        kernels = (kernel for entry in self.entries for kernel in entry.kernels)
        return any(any(kernel.times.values()) for kernel in kernels)

    def entry_for(self, norms: TunedNorms) -> Entry:
        """Return the entry of these norms, which is added if there is none."""
        if not any(entry.norms == norms for entry in self.entries):
            self.entries.append(Entry(norms))
        return next(entry for entry in self.entries if entry.norms == norms)

    def to_json(self) -> str:
        return json.dumps({_VERSION_KEY: FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"


def read_plan_file(path: Path) -> PlanFile:
    data = read_json(path)
    version = data.get(_VERSION_KEY)
    if type(version) is not int or version < 1:
        raise ProfileError(f"{path} is not a plan file: it has no valid {_VERSION_KEY}")
    if version > FORMAT_VERSION:
        raise ProfileError(
            f"{path} has plan format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade tvm_norm_rule"
        )
    try:
        found: PlanFile = decode(PlanFile, data)
    except TypeError as error:
        raise ProfileError(f"{path} is damaged: {error}") from error
    if len({entry.norms for entry in found.entries}) < len(found.entries):
        raise ProfileError(f"{path} is damaged: it has two entries for the same norms")
    kernels = (kernel for entry in found.entries for kernel in entry.kernels)
    times = (time for kernel in kernels for time in kernel.times.values() if time)
    if not all(time.median_us > 0 and time.spread >= 0 for time in times):
        raise ProfileError(f"{path} is damaged: a time is not positive")
    return found


def check_arch(path: str | Path, tuned_for: str, arch: str) -> None:
    """Refuse a file for another architecture. The suffix of sm_90a changes no kernel."""
    if tuned_for.rstrip("af") != arch.rstrip("af"):
        raise ProfileError(
            f"{path} was tuned on {tuned_for}, and its plans say nothing about {arch}; "
            "tune on that GPU into another file"
        )
