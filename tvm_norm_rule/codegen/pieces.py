"""Covers the elements of a thread's vector with as few, as wide accesses as their offsets allow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer
from ..ir.graph import Access
from ..ir.guards import Guard, specialised
from ..ir.index import Axis, Index
from ..schedule.accesses import ACCESS_BYTES, MAX_VECTOR
from ..schedule.device import Device

# TVM's conversions compile with no more lanes of an emulated bfloat16, and with no vector of fp8.
_MOST_EMULATED_LANES = 4


@dataclass(frozen=True)
class Piece:
    """One load or store."""

    buffer: Buffer
    position: Index  # its offset, divided by its lanes
    lanes: int
    guard: Guard
    elements: dict[int, int] = field(compare=False)  # the lane of each element that is in it

    @property
    def size(self) -> int:
        """The number of bytes that it moves."""
        return int(self.lanes * get_bytes(self.buffer.dtype))


def pieces_of(
    access: Access,
    guard: Guard,
    points: list[dict[Axis, Index]],
    device: Device,
    is_load: bool,
    is_of_pack: bool,
) -> list[Piece]:
    """Return the pieces that cover the elements at `points`, but for those that the guard excludes.

    Elements can share a piece if they have the same guard, and their offsets differ by constants.
    With `is_of_pack`, other loads need the elements between them, so all share whole pieces.
    """
    runs: dict[tuple[Index, Guard], dict[int, int]] = defaultdict(dict)
    for element, point in enumerate(points):
        if own := specialised(guard, point):
            offset = access.offset.substituted(point)
            runs[offset.without_constant, own][element] = offset.constant_term
    pieces = []
    for (base, own), offsets in runs.items():
        widest = math.gcd(_most_lanes(access.buffer, device), base.alignment)
        # Every second element is cheapest to get by loading all, where those are in the tensor.
        may_skip = is_load and math.gcd(access.start.alignment, access.span.alignment) % widest == 0
        used = set(offsets.values())
        for block in sorted({offset // widest * widest for offset in used}):
            is_whole = may_skip and is_of_pack
            covers = [(block, widest)] if is_whole else _cover(used, block, widest, may_skip)
            for start, lanes in covers:
                held = {e: at - start for e, at in offsets.items() if start <= at < start + lanes}
                pieces.append(Piece(access.buffer, (base + start) // lanes, lanes, own, held))
    return pieces


def _cover(used: set[int], start: int, lanes: int, may_skip: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and the lanes of each access, by halving a block until it is all used."""
    here = [at for at in range(start, start + lanes) if at in used]
    is_every_second = lanes > 2 and here in (
        list(range(start + i, start + lanes, 2)) for i in (0, 1)
    )
    if len(here) == lanes or (may_skip and is_every_second):
        yield start, lanes
    elif here:
        for half in (start, start + lanes // 2):
            yield from _cover(used, half, lanes // 2, may_skip)


def _most_lanes(buffer: Buffer, device: Device) -> int:
    dtype = str(buffer.dtype)
    if dtype == "bool" or (dtype in device.emulated_types and dtype != "bfloat16"):
        return 1
    most = _MOST_EMULATED_LANES if dtype in device.emulated_types else MAX_VECTOR
    return min(max(math.gcd(ACCESS_BYTES, buffer.data_alignment) // get_bytes(dtype), 1), most)
