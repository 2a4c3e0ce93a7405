"""Writes a model's profile or a sweep as text, or draws it.

The benchmark imports this package, so the benchmark is imported only where it is needed.
"""

from ..stored import ProfileError
from .records import Profile, Sweep
from .report import plot
from .report.page import Page
from .report.render import PAGE_FORMATS, rows_by_title
from .report.tables import model_page


def format_profile(profile: Profile, style: str = "table") -> str:
    """Format it as the command line does. `style` is "table", "markdown", "csv" or "json"."""
    if style not in PAGE_FORMATS:
        raise ProfileError(f"the style must be one of {', '.join(PAGE_FORMATS)}, not {style!r}")
    page = page_of(profile)
    if style == "json":
        return profile.to_json(tables=rows_by_title(page))
    return PAGE_FORMATS[style](page)


def page_of(profile: Profile) -> Page:
    from ..benchmark.tables import sweep_page

    return sweep_page(profile) if isinstance(profile, Sweep) else model_page(profile)


def image_of(profile: Profile, file_type: str) -> bytes:
    from ..benchmark.plot import draw_sweep

    return plot.draw(
        profile, file_type, draw_sweep if isinstance(profile, Sweep) else plot.draw_steps
    )
