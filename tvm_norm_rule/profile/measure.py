"""Checks and times each kernel of a profile. It needs only TVM's runtime."""

import logging
from collections.abc import Callable
from importlib import metadata

import tvm

from . import tensors
from .check import checker
from .machine import Machine
from .peers import NotCovered, Peer, available_peers, peer_runner
from .records import Argument, Kernel, Profile, Variant, first_line
from .runners import Runner, library_runner
from .timing import Stopwatch

logger = logging.getLogger(__package__)
Loader = Callable[[str], tvm.runtime.Module]


def measure(
    profile: Profile,
    load: Loader,
    machine: Machine | str,
    cold: bool | None = None,
    with_peers: bool = False,
    after_each: Callable[[Profile], None] = lambda _: None,
) -> None:
    """Fills in the timings. `machine` may be the reason that there is none."""
    if isinstance(machine, str):
        profile.notes.insert(0, f"Nothing was timed: {machine}.")
        return
    profile.measured = True
    profile.environment["measured on"] = f"{machine.description}, TVM runtime {tvm.__version__}"
    peers, notes = available_peers(machine.is_gpu) if with_peers else ({}, [])
    profile.notes += notes
    if peers:
        profile.environment["peers"] = _versions("torch", "flashinfer-python", "quack-kernels")
    stopwatch = Stopwatch(machine, machine.is_gpu if cold is None else cold)
    for index, kernel in enumerate(profile.kernels, 1):
        try:
            _measure_kernel(kernel, load, machine, stopwatch, peers if kernel.case else {})
        except Exception as error:  # one kernel's failure must not lose the others
            for variant in kernel.variants:
                variant.error = variant.error or (None if variant.absent else first_line(error))
        times = (f"{v.name} {v.timing.median_us:.2f} us" for v in kernel.variants if v.timing)
        logger.info(
            "timed %d/%d: %s: %s",
            index,
            len(profile.kernels),
            kernel.name,
            ", ".join(times) or "failed",
        )
        after_each(profile)


def _measure_kernel(
    kernel: Kernel, load: Loader, machine: Machine, stopwatch: Stopwatch, peers: dict[str, Peer]
) -> None:
    def allocate(arguments: list[Argument]) -> list[list]:
        size = tensors.size_in_bytes(arguments)
        if size > machine.memory_bytes:
            raise MemoryError(f"its tensors take {size / 2**30:.1f} GiB, too much for this device")
        return [
            tensors.allocate(arguments, machine.device) for _ in range(stopwatch.sets_for(size))
        ]

    sets = allocate(kernel.arguments)
    check = checker(kernel, load(kernel.reference)["main"], sets[0]) if kernel.reference else None

    def checked_runner(variant: Variant) -> Runner:
        if variant.arguments is not None:
            runner = library_runner(
                variant, load, variant.arguments, allocate(variant.arguments), machine.device
            )
        elif kernel.case and variant.name in peers:
            inputs = [
                [v for v, a in zip(values, kernel.arguments) if a.role == "input"]
                for values in sets
            ]
            runner = peer_runner(peers[variant.name], kernel.case, inputs)
        else:
            runner = library_runner(variant, load, kernel.arguments, sets, machine.device)
            for value, argument in zip(sets[0], kernel.arguments):
                if check and argument.role == "output":
                    tensors.fill(value, argument)  # or the last variant's result would pass for it
        runner.calls[0]()
        machine.device.sync()
        if check and variant.arguments is None:
            check(runner.outputs())
        return runner

    floors = [variant for variant in kernel.variants if variant.arguments is not None]
    kernel.variants[len(kernel.variants) - len(floors) :] = [*map(Variant, peers), *floors]
    runners = {}
    for variant in (v for v in kernel.variants if not v.error and not v.absent):
        try:
            runners[variant.name] = checked_runner(variant)
        except NotCovered as reason:
            variant.absent = str(reason)
        except Exception as error:  # a wrong or failing variant is reported, and not timed
            variant.error = first_line(error)
    timings = stopwatch.compare(
        runners, rotates=2 * kernel.bytes >= tensors.size_in_bytes(kernel.arguments)
    )
    for variant in kernel.variants:
        variant.timing = timings.get(variant.name)


def _versions(*packages: str) -> str:
    installed = {
        dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()
    }
    return ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
