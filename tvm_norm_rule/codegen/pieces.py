"""Covers the elements of a thread's vector with as few, as wide accesses as their offsets allow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer
from ..ir.guards import Guard, specialised
from ..ir.index import Atom, Index
from ..ir.norm import Access
from ..schedule.device import Device
from ..schedule.tiling import ACCESS_BYTES, MAX_VECTOR


@dataclass(frozen=True)
class Piece:
    """One load or store."""

    buffer: Buffer
    number: Index  # its offset, divided by its lanes
    lanes: int
    guard: Guard
    elements: dict[int, int] = field(compare=False)  # the lane of each element that is in it

    @property
    def size(self) -> int:
        """In bytes."""
        return int(self.lanes * get_bytes(self.buffer.dtype))


def pieces_of(
    access: Access, guard: Guard, points: list[dict[Atom, Index]], device: Device, is_load: bool
) -> list[Piece]:
    """`points` has the place of each element. One whose guard cannot hold is left out."""
    runs: dict[tuple[Index, Guard], dict[int, int]] = defaultdict(dict)
    for element, point in enumerate(points):
        if own := specialised(guard, point):
            offset = access.offset.substituted(point)
            runs[offset.where(bool), own][element] = offset.terms.get((), 0)
    pieces = []
    for (base, own), offsets in runs.items():
        widest = math.gcd(_most_lanes(access.buffer, device), base.alignment)
        # Every second element is cheapest to get by loading all, where those are in the tensor.
        may_skip = is_load and math.gcd(access.start.alignment, access.span.alignment) % widest == 0
        used = set(offsets.values())
        for block in sorted({offset // widest * widest for offset in used}):
            for start, lanes in _cover(used, block, widest, may_skip):
                held = {e: at - start for e, at in offsets.items() if start <= at < start + lanes}
                pieces.append(Piece(access.buffer, (base + start) // lanes, lanes, own, held))
    return pieces


def _cover(used: set[int], start: int, lanes: int, may_skip: bool) -> Iterator[tuple[int, int]]:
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
    # TVM's conversions compile with up to 4 lanes of bfloat16, and with no vector of fp8.
    if dtype == "bool" or (dtype in device.emulated_types and dtype != "bfloat16"):
        return 1
    most = 4 if dtype in device.emulated_types else MAX_VECTOR
    return min(max(math.gcd(ACCESS_BYTES, buffer.data_alignment) // get_bytes(dtype), 1), most)
