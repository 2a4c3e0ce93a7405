"""What the rule needs to know of a CUDA target."""

import re
from dataclasses import dataclass

from tvm.target import Target

# The first architecture with each type. Before it, TVM converts with integer arithmetic.
_NATIVE_FROM = {"bfloat16": 80, "float8_e4m3fn": 89, "float8_e5m2": 89}
_FIRST_WITH_ASYNC_COPIES = 80
_FIRST_WITH_DEPENDENT_LAUNCH = 90
# Turing holds the fewest threads on an SM. From Ampere on, the GeForce GPUs do.
_RESIDENT_THREADS_OF_TURING = 1024
_RESIDENT_THREADS_FROM_AMPERE = 1536
_AMPERE = 80
_MOST_THREADS_IN_BLOCK = 1024
# Leaves each thread 128 registers. 1024 threads would get 64, too few beside the spare ones.
_MOST_USEFUL_THREADS = 512
# Of the largest GPU from each architecture on: V100, Quadro RTX 8000, A100, A40, L40, H100, B200
# and RTX PRO 6000. A target does not say which GPU it is, and no result depends on it.
_MULTIPROCESSORS = {0: 80, 75: 72, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 188}


@dataclass(frozen=True)
class Device:
    warp: int
    max_threads: int  # in a block
    emulated_types: frozenset[str]
    resident_threads: int  # that an SM holds at least
    copies_to_shared: bool  # it has cp.async
    has_dependent_launch: bool
    has_maximum_with_nan: bool  # it has max.NaN and min.NaN
    multiprocessors: int

    @property
    def most_threads(self) -> int:
        """The largest block that the rule makes."""
        return min(_MOST_USEFUL_THREADS, self.max_threads // self.warp * self.warp)

    @property
    def thread_counts(self) -> list[int]:
        """The counts that shuffles can reduce: a power of two within a warp, or whole warps."""
        return [1, 2, 4, 8, 16, *range(self.warp, self.most_threads + 1, self.warp)]

    @staticmethod
    def of(target: Target) -> "Device":
        given = (target.attrs.get(key) for key in ("max_num_threads", "max_threads_per_block"))
        limits = [int(limit) for limit in given if limit is not None]
        arch = int(re.sub(r"\D", "", str(target.attrs.get("arch"))) or 0)
        resident = _RESIDENT_THREADS_FROM_AMPERE if arch >= _AMPERE else _RESIDENT_THREADS_OF_TURING
        return Device(
            warp=int(target.attrs["thread_warp_size"]),
            max_threads=min(limits, default=_MOST_THREADS_IN_BLOCK),
            emulated_types=frozenset(name for name, first in _NATIVE_FROM.items() if arch < first),
            resident_threads=resident,
            copies_to_shared=arch >= _FIRST_WITH_ASYNC_COPIES,
            has_dependent_launch=arch >= _FIRST_WITH_DEPENDENT_LAUNCH,
            has_maximum_with_nan=arch >= _AMPERE,
            multiprocessors=_MULTIPROCESSORS[max(key for key in _MULTIPROCESSORS if key <= arch)],
        )
