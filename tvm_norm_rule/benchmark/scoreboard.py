"""The norm sweep's results against the speed targets, and the best plan for each width."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import geometric_mean

from ..profile import records
from ..profile.records import CANDIDATE, COPY, RULE, RULE_PDL, STOCK, Case, Sweep, SweepKernel
from ..profile.report.rows import Row, ratio
from ..stored import encode
from .cases import CHAIN, ROW_OPS

_FLASHINFER = (
    records.FLASHINFER,
    records.FLASHINFER_PDL,
    records.FLASHINFER_CUDA,
    records.FLASHINFER_CUDA_PDL,
)
_WITH_PDL = (records.FLASHINFER_PDL, records.FLASHINFER_CUDA_PDL)
# The target against peers is contested only if one of these has run.
_HAND_WRITTEN = (*_FLASHINFER, records.QUACK)
_PEERS = (records.TVM_RMS_NORM, records.TORCH, records.TORCH_COMPILE, *_HAND_WRITTEN)


def _has_many_rows(case: Case) -> bool:
    return case.rows >= 8192 and not case.sample


def _has_few_rows(case: Case) -> bool:
    return case.rows <= 32 and not case.sample


def _fastest_peer(kernel: SweepKernel) -> float | None:
    """Return the best time of a peer that is launched as the rule's default is, without PDL."""
    peers = (v for v in kernel.variants if v.role == "peer" and v.name not in _WITH_PDL)
    return min((peer.timing.median_us for peer in peers if peer.timing), default=None)


def _speed_ups(
    kernels: list[SweepKernel], other: Callable[[SweepKernel], float | None]
) -> list[float]:
    """Return the other's time over the rule's, for each case that has both."""
    return [r for kernel in kernels if (r := ratio(other(kernel), kernel.time_us(RULE)))]


def peer_rows(profile: Sweep) -> list[Row]:
    """Return a row for every peer that the benchmark knows, whether it ran or not.

    A peer with PDL is set against the rule with PDL.
    """
    rows = []
    for name in _PEERS:
        ours = RULE_PDL if name in _WITH_PDL else RULE
        gains = [r for k in profile.kernels if (r := ratio(k.time_us(name), k.time_us(ours)))]
        variants = [v for kernel in profile.kernels if (v := kernel.variant(name))]
        rows.append(
            {
                "peer": name,
                "ran": "yes" if gains else "no",
                "cases": len(gains),
                "failed": sum(bool(variant.error) for variant in variants),
                "worst": min(gains, default=None),
                "mean": geometric_mean(gains) if gains else None,
            }
        )
    return rows


def target_rows(profile: Sweep) -> list[Row]:
    ran = [name for name in _PEERS if any(kernel.time_us(name) for kernel in profile.kernels)]
    ran_alike = [name for name in ran if name not in _WITH_PDL]

    def row(
        what: str,
        rival: str | None,  # None for the fastest peer
        summary: Callable[[Iterable[float]], float],
        least: float,
        where: Callable[[Case], bool] = bool,
    ) -> Row:
        kernels = [k for k in profile.kernels if k.case.op != CHAIN and where(k.case)]
        values = _speed_ups(kernels, (lambda k: k.time_us(rival)) if rival else _fastest_peer)
        value = summary(values) if values else None
        is_contested = values and (rival or set(ran_alike) & set(_HAND_WRITTEN))
        # A case in which the rule failed has no time, and must not count in its favour.
        is_lost = any(k.variants[0].error for k in kernels) or (value and value < least)
        return {
            "what": what,
            "against": rival or ", ".join(ran_alike) or "nobody",
            "cases": len(values),
            "value": value,
            "target": least,
            "met": "no" if is_lost else "yes" if is_contested else "not contested",
        }

    return [
        row("copy, 8192 rows or more: worst", COPY, min, 0.95, _has_many_rows),
        row("copy, 1 to 32 rows: worst", COPY, min, 1 / 1.15, _has_few_rows),
        row("stock: worst", STOCK, min, 1),
        row("stock: geometric mean", STOCK, geometric_mean, 1.5),
        row("fastest other peer: worst", None, min, 1 / 1.03),
        row("fastest other peer: geometric mean", None, geometric_mean, 1.05),
        *_dependent_launch_target(profile, ran),
    ]


def _dependent_launch_target(profile: Sweep, ran: list[str]) -> list[Row]:
    """Compare dependent launch with the fastest of FlashInfer's variants in each case."""
    few = [k for k in profile.kernels if k.case.op != CHAIN and _has_few_rows(k.case)]
    ours = [variant for k in few if (variant := k.variant(RULE_PDL)) and not variant.absent]
    theirs = (min(filter(None, map(k.time_us, _FLASHINFER)), default=None) for k in few)
    values = [r for k, time in zip(few, theirs) if (r := ratio(time, k.time_us(RULE_PDL)))]
    value = geometric_mean(values) if values else None
    least = 1.15
    is_lost = any(variant.error for variant in ours) or (value and value < least)
    row = {
        "what": "FlashInfer, 1 to 32 rows, with PDL: geometric mean",
        "against": ", ".join(name for name in ran if name in _FLASHINFER) or "nobody",
        "cases": len(values),
        "value": value,
        "target": least,
        "met": "no" if is_lost else "yes" if values else "not contested",
    }
    return [row] if ours else []


def dependent_launch_rows(profile: Sweep) -> list[Row]:
    """Return the time that it saves a norm of one row: among its like, and between two products."""

    def saved(op: str, case: Case) -> float | None:
        kernels = (k for k in profile.kernels if k.case == replace(case, op=op))
        times = next(((k.time_us(RULE), k.time_us(RULE_PDL)) for k in kernels), (None, None))
        return times[0] - times[1] if times[0] and times[1] else None

    cases = (k.case for k in profile.kernels if k.case.op == CHAIN)
    rows = (
        {**encode(case), "alone": saved("rms_norm", case), "chained": saved(CHAIN, case)}
        for case in cases
    )
    return [row for row in rows if row["chained"] is not None]


def winner_rows(profile: Sweep) -> list[Row]:
    """Return each width's best plan over all row counts, as a plan may not depend on those."""
    gains: dict[tuple, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for kernel in profile.kernels:
        for variant in kernel.variants:
            gain = ratio(kernel.time_us(RULE), kernel.time_us(variant.name))
            if gain and variant.role == "candidate":
                bits = 32 if kernel.case.dtype == "float32" else 16
                ops = "rows" if kernel.case.op in ROW_OPS else kernel.case.op
                gains[ops, kernel.case.width, bits][variant.name.removeprefix(CANDIDATE)].append(
                    gain
                )
    rows = []
    for (ops, width, bits), plans in sorted(gains.items()):
        best = max(plans, key=lambda name: geometric_mean(plans[name]))
        gain = geometric_mean(plans[best])
        rows.append(
            {
                "ops": ops,
                "width": width,
                "bits": bits,
                "winner": best if gain > 1 else "default",
                "other": best,
                "gain": gain,
                "worst": min(plans[best]),
            }
        )
    return rows
