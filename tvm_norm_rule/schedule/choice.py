"""Chooses the kind of kernel for a part, by the direction in which its tensors are contiguous."""

from ..ir.norm import Part
from .accesses import contiguous_digit, large_accesses, lies_along, stride_of
from .contiguous import Contiguous, transposed, vector_along, with_groups
from .interleaved import interleaved
from .padding import in_long_runs
from .strided import strided
from .tiling import Tiling


def tiling_of(part: Part, is_alone: bool) -> Tiling:
    """Return vectors along the row, or in whatever direction a large tensor is contiguous.

    Column groups set the size of a block, so only a part that is alone in its launch can have them.
    """
    if part.group_sizes:
        return with_groups(part)
    part = in_long_runs(part)
    large = large_accesses(part)
    for access in large if is_alone else ():
        if found := interleaved(part, access):
            return found

    along = [access for access in large if lies_along(access, part)]
    vector = vector_along(part, along)
    for access in (access for access in large if access not in along):
        if digit := contiguous_digit(access, part):
            return transposed(part, digit, has_both=bool(along))
        for row in part.rows:
            if stride_of(access, row) == 1:
                return strided(part, access, row, vector if along else 1)
    return Contiguous(part, vector)
