"""The GPU's clocks, from the NVML library that comes with the driver."""

import ctypes
from collections.abc import Sequence

Reading = list[int]  # in MHz: multiprocessors, their maximum, memory, its maximum
_MULTIPROCESSORS = 1
_MEMORY = 2


def read_clocks() -> Reading | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    # NVML numbers the cards in its own way.
    bus = ctypes.create_string_buffer(32)
    card = ctypes.c_void_p()
    mhz = ctypes.c_uint()
    if (
        driver.cuDeviceGetPCIBusId(bus, len(bus), 0)
        or nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(card))
    ):
        return None
    reading = []
    for clock in (_MULTIPROCESSORS, _MEMORY):
        for query in (nvml.nvmlDeviceGetClockInfo, nvml.nvmlDeviceGetMaxClockInfo):
            if query(card, clock, ctypes.byref(mhz)):
                return None
            reading.append(mhz.value)
    return reading


def describe_clocks(readings: Sequence[Reading | None]) -> str:
    if not any(readings):
        return "unknown, as NVML gave none"
    sm, most_sm, memory, most_memory = (
        " to ".join(map(str, sorted({min(values), max(values)})))
        for values in zip(*filter(None, readings))
    )
    return (
        f"SMs at {sm} of {most_sm} MHz, memory at {memory} of {most_memory} MHz, "
        "read after each kernel's samples"
    )
