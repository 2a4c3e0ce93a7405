"""Draws the sweep's bandwidth over its rows."""

from collections import defaultdict
from typing import Any

from ..profile.records import EMPTY, Sweep, SweepKernel


def draw_sweep(figure: Any, profile: Sweep) -> None:
    panels: dict[tuple, list[SweepKernel]] = defaultdict(list)
    for kernel in profile.kernels:
        panels[f"{kernel.case.op} {kernel.case.dtype}", kernel.case.width].append(kernel)
    kinds, widths = (list(dict.fromkeys(side)) for side in zip(*panels))
    timed = [v for kernel in profile.kernels for v in kernel.variants if v.timing]
    names = dict.fromkeys(v.name for v in timed if v.name != EMPTY and v.role != "candidate")
    figure.set_size_inches(3.5 * len(widths) + 4, 2.8 * len(kinds) + 1)
    grid = figure.subplots(len(kinds), len(widths), squeeze=False)
    for (kind, width), kernels in panels.items():
        axes = grid[kinds.index(kind)][widths.index(width)]
        for name in names:
            points = [(k.case.rows, k.bytes / us / 1e3) for k in kernels if (us := k.time_us(name))]
            axes.plot([x for x, _ in points], [y for _, y in points], marker="o", label=name)
        axes.set(title=f"{kind}, width {width}", xlabel="Rows", ylabel="GB/s", xscale="log")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside right center")
