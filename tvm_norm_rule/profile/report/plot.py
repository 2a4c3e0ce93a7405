"""Draws each step's costliest kernels."""

import io
import textwrap
from collections.abc import Callable
from typing import Any

from ...stored import ProfileError
from ..records import Profile
from .page import size_text, time_text
from .render import printable, wrapped
from .rows import Row, card_of, cost_key, kernel_rows

PLOT_TYPES = ("png", "svg", "pdf")
_BARS = 12
_BAR_INCHES = 0.38  # enough for a name on two lines
_WIDTH_INCHES = 11
# In letters.
_LABEL_WIDTH = 36
_TITLE_WIDTH = 90


def require_matplotlib() -> Any:
    try:
        import matplotlib.figure
    except ImportError as error:
        raise ProfileError(
            "--plot needs matplotlib: pip install '.[plot]' in the project's folder"
        ) from error
    return matplotlib


def draw(profile: Profile, file_type: str, fill: Callable[[Any, Any], None]) -> bytes:
    """Return an image file, whose figure `fill(figure, profile)` draws."""
    matplotlib = require_matplotlib()
    figure = matplotlib.figure.Figure(layout="constrained")
    image = io.BytesIO()
    fill(figure, profile)
    where = profile.environment.get("measured on", "nothing was timed")
    lines = (textwrap.fill(printable(line), _TITLE_WIDTH) for line in (profile.title, where))
    figure.suptitle("\n".join(lines), parse_math=False)
    figure.savefig(image, format=file_type)
    return image.getvalue()


def draw_steps(figure: Any, profile: Profile) -> None:
    """Draw the steps one above the other, so that each has the whole width for its names."""
    norms = {(kernel.phase, kernel.name) for kernel in profile.kernels if kernel.is_norm}
    shown = {}
    for phase in profile.phases:
        ranked = list(enumerate(kernel_rows(profile, phase)))
        later_norms = [
            row for rank, row in ranked if rank >= _BARS and (phase, row["name"]) in norms
        ]
        shown[phase] = [row for _, row in ranked[:_BARS]] + later_norms[:_BARS]
    heights = [_BAR_INCHES * len(rows) + 1 for rows in shown.values()]
    figure.set_size_inches(_WIDTH_INCHES, sum(heights) + 1)
    panels = figure.subplots(len(shown), 1, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (phase, rows) in zip(panels, shown.items()):
        _draw_bars(axes, profile, rows, [(phase, row["name"]) in norms for row in rows])
        count = sum(kernel.phase == phase for kernel in profile.kernels)
        title = f"{_label(phase)}: {len(rows)} of {count} kernels, the costliest first"
        axes.set_title(title, parse_math=False)


def _draw_bars(axes: Any, profile: Profile, rows: list[Row], is_norm: list[bool]) -> None:
    cost = cost_key(profile)
    card = card_of(profile)
    if profile.measured:
        meaning = "Time in a step"
    else:
        meaning = f"Computed floor in a step, {card.name}" if card else "Bytes in a step"
    text = time_text if profile.measured or card else size_text

    for name, colour, wanted in (("Norms", "tab:orange", True), ("Others", "tab:blue", False)):
        if own := [at for at, flag in enumerate(is_norm) if flag == wanted]:
            amounts = [rows[at][cost] for at in own]
            bars = axes.barh(own, [each or 0 for each in amounts], color=colour, label=name)
            labels = ["not counted" if each is None else text(each) for each in amounts]
            axes.bar_label(bars, labels, padding=3)
    names = [f"{_label(row['name'])} (x{row['count']})" for row in rows]
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(lambda amount, _: text(amount) if amount else "0")
    axes.locator_params(axis="x", nbins=6)
    axes.set_xlabel(printable(meaning), parse_math=False)
    axes.legend(loc="lower right")


def _label(name: str) -> str:
    """Return a name on at most two lines. A longer one loses its middle."""
    lines = wrapped(printable(name), _LABEL_WIDTH).split("\n")
    lines = [f"{lines[0]}...", lines[-1]] if len(lines) > 2 else lines
    return "\n".join(line[: _LABEL_WIDTH + 3] for line in lines)
