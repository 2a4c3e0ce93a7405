"""Checks and times one kernel's variants in this process. It needs only TVM's runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import tvm

from ..interrupt import stop_if_interrupted
from ..records import RULE_PDL, Argument, Kernel, SweepKernel, Variant, first_line
from . import tensors
from .check import checker
from .clocks import Reading, read_clocks
from .machine import Machine, has_dependent_launch
from .runners import NotCovered, Peers, Runner, library_runner
from .timing import Stopwatch

Loader = Callable[[str], tvm.runtime.Module]
Made = TypeVar("Made")


@dataclass(frozen=True)
class Settings:
    cold: bool | None = None  # by default, on a GPU
    peers: bool = False
    flashinfer: str | None = None  # the path of its prebuilt library
    timed: bool = True  # or results are only checked
    cute_library: str | None = None  # the path of a kit's compiled quack and FlashInfer
    step_folder: str | None = None  # the path of a kit's whole step
    only_peers: list[str] | None = None  # of those that are installed


class DeviceLost(Exception):
    """An error such as an illegal address, after which no CUDA call in this process works."""


class Bench:
    """`at` is told of each variant before it runs, so that a crash can be put down to it."""

    def __init__(
        self,
        load: Loader,
        machine: Machine,
        settings: Settings,
        at: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._load = load
        self._machine = machine
        self._timed = settings.timed
        self._at = at
        self._peers = self._find_peers(settings)
        self._stopwatch = Stopwatch(
            machine, machine.is_gpu if settings.cold is None else settings.cold, at
        )
        self.notes = self._peers.notes
        self.environment = (
            {"peers": ", ".join(self._peers.versions)} if self._peers.versions else {}
        )

    def run(self, kernel: Kernel, failed: Mapping[str, str] | None = None) -> Reading | None:
        """Fill in each variant's timing or error, but for those that `failed` before."""
        peers = self._peers if self._has_peers(kernel) else Peers()
        floors = [variant for variant in kernel.variants if variant.arguments is not None]
        kernel.variants[len(kernel.variants) - len(floors) :] = [
            *map(Variant, peers.found),
            *floors,
        ]
        for variant in kernel.variants:
            variant.error = (failed or {}).get(variant.name, variant.error)
        try:
            runners, rotates = self._checked_runners(kernel, peers)
            timings = self._stopwatch.compare(runners, rotates) if self._timed else {}
        except DeviceLost:
            raise
        except Exception as error:  # one kernel's failure must not lose the others
            kernel.fail(self._survived(error))
            return None
        for variant in kernel.variants:
            variant.timing = None if self._machine.is_stand_in else timings.get(variant.name)
        return read_clocks() if self._machine.is_gpu and timings else None

    def _find_peers(self, settings: Settings) -> Peers:
        """Return the other libraries to time. Only the benchmark has any."""
        return Peers()

    def _has_peers(self, kernel: Kernel) -> bool:
        return False

    def _checked_runners(self, kernel: Kernel, peers: Peers) -> tuple[dict[str, Runner], bool]:
        """Return the variants that are right, and whether they touch most of their tensors."""
        device = self._machine.device
        sets = self._allocate(kernel.arguments, periodic=isinstance(kernel, SweepKernel))
        reference = self._load(kernel.reference)["main"] if kernel.reference else None
        check = checker(kernel, reference, sets[0]) if reference else None

        def checked_runner(variant: Variant) -> Runner:
            if variant.name == RULE_PDL and not has_dependent_launch(self._machine):
                raise NotCovered("PDL needs sm_90 or later")
            is_checked = check and variant.arguments is None
            for value, argument in zip(sets[0], kernel.arguments):
                if is_checked and (argument.is_result or argument.role == "scratch"):
                    tensors.fill(value, argument)  # or the last variant's result would pass for it
            if variant.arguments is not None:
                own = self._allocate(variant.arguments)
                runner = library_runner(variant, self._load, variant.arguments, own, device)
            elif isinstance(kernel, SweepKernel) and variant.name in peers.found:
                runner = peers.found[variant.name](kernel.case, kernel.arguments, sets)
            else:
                runner = library_runner(variant, self._load, kernel.arguments, sets, device)
            runner.calls[0]()
            device.sync()
            if check and is_checked:
                check(runner.outputs())
            return runner

        runners = self._each_variant(kernel, checked_runner)
        return runners, 2 * kernel.bytes >= tensors.size_in_bytes(kernel.arguments)

    def _each_variant(self, kernel: Kernel, make: Callable[[Variant], Made]) -> dict[str, Made]:
        runners = {}
        for variant in (v for v in kernel.variants if not v.error and not v.absent):
            self._at(variant.name)
            try:
                runners[variant.name] = make(variant)
            except NotCovered as reason:
                variant.absent = str(reason)
            except Exception as error:  # a wrong or failing variant is reported, and not timed
                variant.error = self._survived(error)
        return runners

    def _allocate(self, arguments: list[Argument], periodic: bool = False) -> list[list]:
        size = tensors.size_in_bytes(arguments)
        if size > self._machine.memory_bytes:
            raise MemoryError(f"its tensors take {size / 2**30:.1f} GiB, too much for this device")
        count = self._stopwatch.sets_for(size) if self._timed else 1
        return [tensors.allocate(arguments, self._machine.device, periodic) for _ in range(count)]

    def _survived(self, error: Exception) -> str:
        """Return the error in one line, or raise if it has taken the device with it."""
        stop_if_interrupted()
        try:
            self._machine.device.sync()
        except RuntimeError as sticky:
            raise DeviceLost(first_line(sticky)) from error
        return first_line(error)
