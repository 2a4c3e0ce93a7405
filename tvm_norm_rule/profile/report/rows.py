"""The figures of a profile, worked out from its timings and counts."""

import re
from dataclasses import replace
from typing import Any

from ..cards import floor_of, resident_warps, share_of_card
from ..records import COPY, NOT_COUNTED, RULE, STOCK, Argument, Card, Kernel, ModelStep, Profile

Row = dict[str, Any]
# Profiles without steps were made with the bytes over this card's bandwidth as each floor.
_FIRST_CARD = Card("H100 SXM", 3350, {}, "NVIDIA's H100 datasheet", launch_us=0)


def card_of(profile: Profile) -> Card | None:
    is_from_before = not profile.steps and not profile.measured
    return profile.card or (_FIRST_CARD if is_from_before else None)


def ratio(top: float | None, bottom: float | None, scale: float = 1) -> float | None:
    return scale * top / bottom if top is not None and bottom else None


def shape_text(arguments: list[Argument], has_types: bool = False) -> str:
    """Return "1x6x4096 4096 -> 1x6x4096". With types, each shape reads like "f16[4096]"."""

    def one(tensor: Argument) -> str:
        shape = "x".join(map(str, tensor.shape)) or "1"
        short = re.sub(r"^(b?f|[iu])(?:loat|nt|int)", r"\1", tensor.dtype)
        return f"{short}[{shape}]" if has_types else shape

    def side(is_output: bool) -> str:
        tensors = (a for a in arguments if a.role != "scalar" and (a.role == "output") == is_output)
        return " ".join(map(one, tensors))

    return f"{side(False)} -> {side(True)}".strip() if arguments else ""


def cost_key(profile: Profile) -> str:
    """Return the key that kernels are ranked by."""
    return "total_ms" if profile.measured else "total_floor_ms" if card_of(profile) else "total_mib"


def kernel_rows(profile: Profile, phase: str) -> list[Row]:
    """Return a phase's kernels, the costliest first."""
    card = card_of(profile)
    cost = cost_key(profile)
    rows = [_kernel_row(kernel, card) for kernel in profile.kernels if kernel.phase == phase]
    total = sum(row[cost] or 0 for row in rows)
    for row in rows:
        row["percent"] = ratio(row[cost], total, 100)
    return sorted(rows, key=lambda row: -(row[cost] or 0))


def plain_rows(profile: Profile) -> list[Row]:
    """Return the rows of `profile_module`, with TVM's names and the first format's floors."""
    kernels = [replace(kernel, name=kernel.symbol or kernel.name) for kernel in profile.kernels]
    plain = replace(profile, kernels=kernels, card=_FIRST_CARD)
    rows = [row for phase in plain.phases for row in kernel_rows(plain, phase)]
    for row in (row for row in rows if row["memory_mib"] is None):
        nothing = dict.fromkeys(("memory_mib", "floor_ms", "total_floor_ms"), 0.0)
        row.update(nothing, shape="", error=NOT_COUNTED, percent=None if plain.measured else 0.0)
    added = (
        "module",
        "total_mib",
        "bound",
        "of_floor",
        "typed_shape",
        "blocks",
        "warps",
        "of_card",
    )
    return [{key: value for key, value in row.items() if key not in added} for row in rows]


def _kernel_row(kernel: Kernel, card: Card | None) -> Row:
    variant = kernel.variants[0]
    is_known = not kernel.is_library_call
    time_us = kernel.time_us(variant.name)
    size = kernel.bytes if is_known else None
    floor_us, bound = floor_of(kernel, card) if card and is_known else (None, None)
    unknown = "library" if time_us else "not counted"
    return {
        "function": kernel.phase,
        "name": kernel.name,
        "time_ms": ratio(time_us, 1e3),
        "count": kernel.count,
        "total_ms": ratio(time_us, 1e3, kernel.count),
        "percent": None,
        "memory_mib": ratio(size, 2**20),
        "total_mib": ratio(size, 2**20, kernel.count),
        "bandwidth_gbs": ratio(size, time_us, 1e-3),
        "floor_ms": ratio(floor_us, 1e3),
        "total_floor_ms": ratio(floor_us, 1e3, kernel.count),
        "bound": bound,
        "of_floor": ratio(floor_us, time_us, 100),
        "shape": shape_text(kernel.arguments) or unknown,
        "error": variant.error,
        "module": module_text(kernel.modules),
        "typed_shape": shape_text(kernel.arguments, has_types=True) or unknown,
        "blocks": kernel.grid and kernel.grid.blocks,
        "warps": card and resident_warps(kernel, card),
        "of_card": ratio(share_of_card(kernel, card), 0.01) if card else None,
    }


def pattern_of(module: str) -> str:
    """Return `layers.*.mlp` for `layers.3.mlp`, so that all layers have one row."""
    return re.sub(r"(?<=[./_])\d+(?=[./]|$)", "*", module)


def module_text(modules: list[str]) -> str | None:
    first, *others = dict.fromkeys(map(pattern_of, modules)) or [None]
    return f"{first} and {len(others)} more" if others else first


def module_rows(profile: Profile, step: ModelStep) -> list[Row]:
    """Return what each module's calls cost together, the costliest first."""
    card = card_of(profile)
    cost = cost_key(profile)
    kernels = [kernel for kernel in profile.kernels if kernel.phase == step.name]
    of_one_call = [_kernel_row(replace(kernel, count=1), card) for kernel in kernels]
    rows: dict[str, Row] = {}
    for at, module in zip(step.order, step.modules):
        name = pattern_of(module) or "(unknown)"
        row = rows.setdefault(name, {"module": name, "launches": 0, "total_mib": 0, cost: 0})
        row["launches"] += kernels[at].launches or 1
        for key in {"total_mib", cost}:
            row[key] += of_one_call[at][key] or 0
    total = sum(row[cost] for row in rows.values())
    shares = (row | {"percent": ratio(row[cost], total, 100)} for row in rows.values())
    return sorted(shares, key=lambda row: -row[cost])


def norm_rows(profile: Profile) -> list[Row]:
    """Return each norm kernel with the stock list and with the rule."""
    return [
        {
            "function": kernel.phase,
            "name": kernel.name,
            "variant": variant.name,
            "time_us": kernel.time_us(variant.name),
            "spread": 100 * variant.timing.spread if variant.timing else None,
            "speed_up": ratio(kernel.time_us(STOCK), kernel.time_us(variant.name)),
            "of_copy": ratio(kernel.time_us(COPY), kernel.time_us(variant.name), 100),
            "error": variant.error,
            **(variant.code or {}),
        }
        for kernel in profile.kernels
        if kernel.is_norm
        for variant in map(kernel.variant, (STOCK, RULE))
        if variant
    ]


def step_rows(profile: Profile) -> list[Row]:
    """Return each step as stock builds it and as it is shipped with the rule, fusion included."""
    rows = []
    card = card_of(profile)
    steps = {step.name: step for step in profile.steps}
    for phase in profile.phases:
        kernels = [kernel for kernel in profile.all_kernels if kernel.phase == phase]
        stock, ours = (_totals(kernels, card, is_stock) for is_stock in (True, False))
        if step := steps.get(phase):
            stock["Peak memory (MiB)"] = (step.given_bytes + step.stock_working_bytes) / 2**20
            ours["Peak memory (MiB)"] = (step.given_bytes + step.working_bytes) / 2**20
            stock["Peak without weights and inputs (MiB)"] = step.stock_working_bytes / 2**20
            ours["Peak without weights and inputs (MiB)"] = step.working_bytes / 2**20
        for what in (what for what in ours if what in stock and (step or what.startswith("Time"))):
            if profile.measured or not what.startswith("Time"):
                # Two floors say nothing about the difference between two times.
                is_floor = what.startswith("Floor")
                change = None if is_floor else ratio(ours[what] - stock[what], stock[what], 100)
                figures = {"stock": stock[what], "rule": ours[what], "change": change}
                rows.append({"function": phase, "what": what, **figures})
    return rows


def _totals(kernels: list[Kernel], card: Card | None, is_stock: bool) -> dict[str, float]:
    totals = dict.fromkeys(("Launches", "Bytes (MiB)", "Floor (ms)", "Time (ms)"), 0.0)
    for kernel in kernels:
        has_failed = any(own.error for own in kernel.variants if own.role in ("rule", "stock"))
        kernel = kernel.as_stock if is_stock and not kernel.came_scheduled else kernel
        count = kernel.count
        totals["Launches"] += count * (kernel.launches or 1)
        totals["Bytes (MiB)"] += count * kernel.bytes / 2**20
        if card and not kernel.is_library_call:
            totals["Floor (ms)"] += count * floor_of(kernel, card)[0] / 1e3
        # A kernel that failed in either build is left out of both, where both have it.
        if not has_failed:
            totals["Time (ms)"] += count * (kernel.time_us(kernel.variants[0].name) or 0) / 1e3
    return {what: total for what, total in totals.items() if card or what != "Floor (ms)"}
