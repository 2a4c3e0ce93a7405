"""What a card can do at best, and the least time that this leaves a kernel."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..stored import ProfileError
from .records import Card, Kernel

# A sum of float16 products in float32. The GeForce cards do it at half their float16 rate.
FLOAT16_INTO_FLOAT32 = "float16 into float32"
RATES = ("float16", "bfloat16", "float32", "float64", "int8", "float8")
# The rates that an operation may count against. It takes the first that the card has.
_RATES_OF = {
    "bfloat16": ("bfloat16", "float16"),
    FLOAT16_INTO_FLOAT32: ("bfloat16", "float16"),
    "uint8": ("int8",),
    "float8_e4m3fn": ("float8", "int8"),
    "float8_e5m2": ("float8", "int8"),
}
# What a multiprocessor can fetch from the L2 cache in a cycle. It is assumed for every card.
BYTES_PER_CYCLE = 64
_WARP_THREADS = 32
_REGISTERS = 65536  # of a multiprocessor
_MOST_RESIDENT_BLOCKS = 32


class KnownCard(NamedTuple):
    arch: str
    driver_name: str
    card: Card


def _card(
    name: str, source: str, gbs: float, rates: tuple[float | None, ...], *size: float
) -> Card:
    tflops = {dtype: rate for dtype, rate in zip(RATES, rates, strict=True) if rate}
    multiprocessors, clock_ghz, resident_threads = size
    return Card(
        name,
        gbs,
        tflops,
        f"NVIDIA's {source}",
        multiprocessors=int(multiprocessors),
        clock_ghz=clock_ghz,
        resident_threads=int(resident_threads),
    )


# Each has its GB/s, its TFLOP/s in the order of RATES, and then its multiprocessors, their boost
# clock in GHz and their resident threads. Rates are dense, and those of the tensor cores where they
# take the type. bfloat16 and float8 are summed in float32.
_RTX_WHITEPAPER = "RTX Blackwell architecture whitepaper, table 3"
_T4 = _card("T4", "T4 datasheet", 320, (65, None, 8.1, 0.25, 130, None), 40, 1.59, 1024)
_A100 = _card(
    "A100 SXM 80 GB", "A100 datasheet", 2039, (312, 312, 19.5, 19.5, 624, None), 108, 1.41, 2048
)
_RTX3090 = _card(
    "RTX 3090", _RTX_WHITEPAPER, 936, (142.3, 71.2, 35.6, 0.56, 284.7, None), 82, 1.695, 1536
)
_RTX4090 = _card(
    "RTX 4090", _RTX_WHITEPAPER, 1008, (330.3, 165.2, 82.6, 1.3, 660.6, 330.3), 128, 2.52, 1536
)
_RTX5090 = _card(
    "RTX 5090", _RTX_WHITEPAPER, 1792, (419, 209.5, 104.8, 1.64, 838, 419), 170, 2.407, 1536
)
_H100 = _card("H100 SXM", "H100 datasheet", 3350, (989, 989, 67, 67, 1979, 1979), 132, 1.98, 2048)
_H200 = _card("H200 SXM", "H200 datasheet", 4800, (989, 989, 67, 67, 1979, 1979), 132, 1.98, 2048)
_B200 = _card(
    "B200",
    "Blackwell datasheet, HGX B200",
    7700,
    (2250, 2250, 75, 37, 4500, 4500),
    148,
    1.965,
    2048,
)

# By option. An architecture's first card stands for it.
CARDS = {
    "t4": KnownCard("sm_75", "Tesla T4", _T4),
    "a100": KnownCard("sm_80", "A100-SXM4-80GB", _A100),
    "rtx3090": KnownCard("sm_86", "GeForce RTX 3090", _RTX3090),
    "rtx4090": KnownCard("sm_89", "GeForce RTX 4090", _RTX4090),
    "h100": KnownCard("sm_90", "H100 80GB HBM3", _H100),
    "h200": KnownCard("sm_90", "H200", _H200),
    "b200": KnownCard("sm_100", "B200", _B200),
    "rtx5090": KnownCard("sm_120", "GeForce RTX 5090", _RTX5090),
}


def find_card(named: str | None, gpu: str | None, arch: str | None) -> Card | None:
    """Return the named card, or else the GPU that runs, or else the architecture's usual one."""
    if named is not None:
        return CARDS[named].card
    for own_arch, driver_name, card in CARDS.values():
        is_running = gpu is not None and re.match(rf"(NVIDIA )?{driver_name},", gpu)
        if is_running or (gpu is None and own_arch == (arch or "").rstrip("af")):
            return card
    return None


@dataclass(frozen=True)
class CardChoice:
    """What the user has said of the GPU that floors are computed for."""

    name: str | None = None
    bandwidth: float | None = None
    rates: dict[str, float] = field(default_factory=dict)
    launch_us: float | None = None

    def __post_init__(self) -> None:
        if self.name is not None and self.name not in CARDS:
            raise ProfileError(f"unknown card {self.name!r}; known: {', '.join(CARDS)}")

    @property
    def arch(self) -> str | None:
        return CARDS[self.name].arch if self.name else None

    def resolved(self, gpu: str | None, arch: str | None) -> Card | None:
        """Return the GPU's figures, with the user's in their place where there are any."""
        card = find_card(self.name, gpu, arch)
        if not (self.bandwidth or self.rates or self.launch_us):
            return card
        if card is None and not self.bandwidth:
            raise ProfileError("this GPU is not a known one, so its figures need --bandwidth too")
        source = f"{card.source}, and the options" if card else "the options"
        card = card or Card("GPU of your own", 0, {}, source)
        # A rate that is given also stands for the types that fall back on it.
        overruled = {own for own, *others in _RATES_OF.values() if self.rates.keys() & others}
        kept = {dtype: rate for dtype, rate in card.tflops.items() if dtype not in overruled}
        return replace(
            card,
            bandwidth_gbs=self.bandwidth or card.bandwidth_gbs,
            tflops=kept | self.rates,
            source=source,
            launch_us=self.launch_us or card.launch_us,
        )


def floor_of(kernel: Kernel, card: Card) -> tuple[float, str]:
    """Return the floor in microseconds, and the bound that sets it."""
    seconds_by_rate: dict[str, float] = {}
    for dtype, count in kernel.operations.items():
        rate = next((name for name in _RATES_OF.get(dtype, [dtype]) if name in card.tflops), None)
        if rate:
            seconds_by_rate[rate] = seconds_by_rate.get(rate, 0) + count / card.tflops[rate] / 1e12
    # Different types may run side by side, so only the slowest one is sure to be waited for.
    computing = 1e6 * max(seconds_by_rate.values(), default=0)
    bounds = [
        (kernel.bytes / card.bandwidth_gbs / 1e3, "memory"),
        (computing, "compute"),
        (card.launch_us * (kernel.launches or 1), "launch"),
    ]
    share = share_of_card(kernel, card)
    if share and share < 1 and card.multiprocessors and card.clock_ghz:
        gbs = share * card.multiprocessors * card.clock_ghz * BYTES_PER_CYCLE
        bounds.append((max(kernel.bytes / gbs / 1e3, computing / share), "grid"))
    return max(bounds, key=lambda bound: bound[0])


def share_of_card(kernel: Kernel, card: Card) -> float | None:
    """Return the share of the multiprocessors that its grid has a block for."""
    if not kernel.grid or not card.multiprocessors:
        return None
    return min(kernel.grid.blocks / card.multiprocessors, 1)


def resident_warps(kernel: Kernel, card: Card) -> int | None:
    """Return the most warps that a multiprocessor has of it at one time.

    Its registers count only if it was compiled. Its shared memory never does.
    """
    if not kernel.grid or not card.multiprocessors or not card.resident_threads:
        return None
    warps = math.ceil(kernel.grid.threads / _WARP_THREADS)
    registers = (kernel.variants[0].code or {}).get("registers") or 1
    threads = min(card.resident_threads, _REGISTERS // (math.ceil(registers / 8) * 8))
    fitting = max(threads // (warps * _WARP_THREADS), 1)
    given = math.ceil(kernel.grid.blocks / card.multiprocessors)
    return warps * min(fitting, given, _MOST_RESIDENT_BLOCKS)


def describe(card: Card) -> str:
    rates = "".join(f", {rate:g} TFLOP/s in {dtype}" for dtype, rate in card.tflops.items())
    grid = "the same on the SMs that its grid can use, " if card.multiprocessors else ""
    size = f", {card.multiprocessors} SMs" if card.multiprocessors else ""
    return (
        "A floor is computed, not measured: the largest of bytes over bandwidth, operations over "
        f"the peak rate, {grid}and {card.launch_us:g} us for each launch, which is assumed. "
        f"{card.name}: {card.bandwidth_gbs:g} GB/s{rates}{size}; from {card.source}."
    )
