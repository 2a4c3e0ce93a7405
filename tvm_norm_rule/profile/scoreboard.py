"""The norm sweep's results against the speed targets, and the best plan for each width."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from .records import CANDIDATE, COPY, EMPTY, RULE, STOCK, Case, Kernel, Profile
from .rows import Row, ratio


def _is_peer(name: str) -> bool:
    return name not in (RULE, STOCK, COPY, EMPTY) and not name.startswith(CANDIDATE)


def _fastest_peer(kernel: Kernel) -> float | None:
    return min(
        (v.timing.median_us for v in kernel.variants if v.timing and _is_peer(v.name)), default=None
    )


def target_rows(profile: Profile) -> list[Row]:
    def against(
        other: Callable[[Kernel], float | None], where: Callable[[Case], bool] = bool
    ) -> list[float]:
        """The other's time over the rule's, for each case that has both."""
        kernels = (k for k in profile.kernels if k.case and where(k.case))
        return [r for k in kernels if (r := ratio(other(k), k.time_us(RULE)))]

    def row(
        what: str, values: list[float], summary: Callable[[Iterable[float]], float], least: float
    ) -> Row:
        value = summary(values) if values else None
        met = None if value is None else "yes" if value >= least else "no"
        return {"what": what, "cases": len(values), "value": value, "target": least, "met": met}

    many = against(lambda k: k.time_us(COPY), lambda case: case.rows >= 8192)
    few = against(lambda k: k.time_us(COPY), lambda case: case.rows <= 32)
    stock, peer = against(lambda k: k.time_us(STOCK)), against(_fastest_peer)
    return [
        row("copy, 8192 rows or more: worst", many, min, 0.95),
        row("copy, 1 to 32 rows: worst", few, min, 1 / 1.15),
        row("stock: worst", stock, min, 1),
        row("stock: geometric mean", stock, geometric_mean, 1.5),
        row("fastest other peer: worst", peer, min, 1 / 1.03),
        row("fastest other peer: geometric mean", peer, geometric_mean, 1.05),
    ]


def winner_rows(profile: Profile) -> list[Row]:
    """A plan may not depend on the number of rows, so the winner is by the mean over them."""
    gains: dict[tuple[int, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for kernel in profile.kernels:
        for variant in kernel.variants:
            gain = ratio(kernel.time_us(RULE), kernel.time_us(variant.name))
            if kernel.case and gain and variant.name.startswith(CANDIDATE):
                bits = 32 if kernel.case.dtype == "float32" else 16
                gains[kernel.case.width, bits][variant.name.removeprefix(CANDIDATE)].append(gain)
    rows = []
    for (width, bits), plans in sorted(gains.items()):
        best = max(plans, key=lambda name: geometric_mean(plans[name]))
        gain = geometric_mean(plans[best])
        rows.append(
            {
                "width": width,
                "bits": bits,
                "winner": best if gain > 1 else "default",
                "other": best,
                "gain": gain,
                "worst": min(plans[best]),
            }
        )
    return rows
