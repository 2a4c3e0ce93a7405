"""Finds the device to measure on, or says why there is none."""

import ctypes
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import tvm

from ...cuda.runtime import missing_gpu

DEFAULT_ARCH = "sm_90"


@dataclass(frozen=True)
class Machine:
    device: tvm.runtime.Device
    description: str
    cache_bytes: int  # of the last level
    memory_bytes: int  # that one kernel's tensors may take

    @property
    def is_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def is_stand_in(self) -> bool:
        """The tests' driver, which executes kernels on the CPU. Its clock is not reported."""
        return self.description.startswith("Stand-in")


@dataclass(frozen=True)
class NoMachine:
    """Why nothing can be timed."""

    reason: str


EXPORTED = NoMachine("the kernels were exported, for --replay to time")


def find_machine(target: str, arch: str | None = None) -> Machine | NoMachine:
    """Return the machine for "cuda" or "llvm".

    A GPU of another architecture than `arch` is none.
    """
    found = _gpu() if target == "cuda" else _cpu()
    if arch and isinstance(found, Machine) and arch.rstrip("af") != arch_of(found):
        return NoMachine(f"the kernels are for {arch} and the GPU is {arch_of(found)}")
    return found


def gpu_name(machine: Machine | NoMachine) -> str | None:
    """Return the GPU's name, if its times are reported."""
    is_real = isinstance(machine, Machine) and machine.is_gpu and not machine.is_stand_in
    return machine.description if isinstance(machine, Machine) and is_real else None


def default_arch() -> str:
    gpu = _gpu()
    return DEFAULT_ARCH if isinstance(gpu, NoMachine) else arch_of(gpu)


def arch_of(gpu: Machine) -> str:
    return "sm_" + gpu.device.compute_version.replace(".", "")


def _gpu() -> Machine | NoMachine:
    if reason := missing_gpu():
        return NoMachine(reason)
    driver = ctypes.CDLL("libcuda.so.1")
    device = tvm.cuda()
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    release = re.search(r"\d+\.\d+[.\d]*", _read("/proc/driver/nvidia/version"))
    description = (
        f"{device.device_name}, driver {release[0] if release else 'of unknown release'} "
        f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    )
    return Machine(
        device, description, device.l2_cache_size_bytes, device.total_global_memory * 3 // 4
    )


def _cpu() -> Machine:
    name = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(size[1]) << 10 for path in caches if (size := re.match(r"(\d+)K", _read(path)))]
    return Machine(
        tvm.cpu(),
        f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores",
        cache_bytes=max(sizes, default=32 << 20),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4,
    )


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def has_dependent_launch(machine: Machine) -> bool:
    return int(arch_of(machine).removeprefix("sm_")) >= 90
