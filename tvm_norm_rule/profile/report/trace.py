"""Writes a measured step in Chrome's trace format, which Perfetto opens."""

import json
from itertools import zip_longest
from typing import Any

from ..records import Profile
from .rows import shape_text


def chrome_trace(profile: Profile) -> str:
    """Return a track for each step, with its calls in order, each at its median time."""
    events: list[dict[str, Any]] = [
        _name("process_name", 0, f"{profile.title}: medians, end to end")
    ]
    for track, step in enumerate(profile.steps, 1):
        events.append(_name("thread_name", track, step.name))
        kernels = [kernel for kernel in profile.kernels if kernel.phase == step.name]
        start = 0
        for at, module in zip_longest(step.order, step.modules):
            kernel = kernels[at]
            variant = kernel.variants[0]
            # In whole nanoseconds, or rounding would make neighbours overlap.
            length = round(1e3 * (kernel.time_us(variant.name) or 0))
            facts = {
                "shape": shape_text(kernel.arguments),
                "bytes": kernel.bytes,
                "TVM's name": kernel.symbol,
                **({"module": module} if module else {}),
            }
            event = {
                "name": kernel.name,
                "cat": variant.name,
                "pid": 1,
                "tid": track,
                "ts": start / 1e3,
            }
            if variant.timing:
                events.append(event | {"ph": "X", "dur": length / 1e3, "args": facts})
            else:
                why = {"not timed": variant.error or variant.absent}
                events.append(event | {"ph": "i", "s": "t", "args": facts | why})
            start += length
    return json.dumps(
        {"traceEvents": events, "displayTimeUnit": "ns", "otherData": profile.environment}
    )


def _name(what: str, track: int, name: str) -> dict[str, Any]:
    return {"name": what, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}
