"""What the rule needs to know of a CUDA target."""

import re
from dataclasses import dataclass

from tvm.target import Target

# The first architecture with each type. Before it, TVM converts with integer arithmetic.
_NATIVE_FROM = {"bfloat16": 80, "float8_e4m3fn": 89, "float8_e5m2": 89}


@dataclass(frozen=True)
class Device:
    warp: int
    max_threads: int
    emulated_types: frozenset[str]
    resident_threads: int = 1024  # that a multiprocessor holds at least
    copies_to_shared: bool = False  # it has cp.async
    has_dependent_launch: bool = False

    @staticmethod
    def of(target: Target) -> "Device":
        limits = (target.attrs.get(key) for key in ("max_num_threads", "max_threads_per_block"))
        arch = int(re.sub(r"\D", "", str(target.attrs.get("arch"))) or 0)
        return Device(
            warp=int(target.attrs["thread_warp_size"]),
            max_threads=min((int(limit) for limit in limits if limit is not None), default=1024),
            emulated_types=frozenset(name for name, first in _NATIVE_FROM.items() if arch < first),
            resident_threads=1536 if arch >= 80 else 1024,
            copies_to_shared=arch >= 80,
            has_dependent_launch=arch >= 90,
        )
