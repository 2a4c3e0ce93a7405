"""Rewrites parts under assumptions on their symbolic sizes, which allow them wider accesses."""

from collections.abc import Iterator

from ..ir.index import ONE, Index, Size, Substitution, axis, predicate
from ..ir.norm import Part
from ..ir.values import Copier
from .accesses import full_vector, is_contiguous

# A symbolic size gets kernels for being a multiple of each, and others for any other value.
SYMBOLIC_MULTIPLES = (8, 4)

# Conditions for the host to test, and the parts where they hold.
Assumption = tuple[tuple[Index, ...], tuple[Part, ...]]


def assumptions(parts: tuple[Part, ...]) -> Iterator[Assumption]:
    """Yield the parts under ever weaker assumptions on their sizes, each behind its conditions."""
    widths = [size for part in parts for size in _last_sizes(part.width)]
    unit_strides = {stride: ONE for part in parts for stride in _inner_strides(part)}
    pitches = [size for part in parts for size in _pitches(_with_sizes(part, unit_strides))]
    vector = max(map(full_vector, parts))
    if widths:
        multiples = [multiple for multiple in SYMBOLIC_MULTIPLES if multiple <= vector]
    else:
        multiples = [vector] if (pitches or unit_strides) and vector > 1 else []

    for multiple in multiples:
        rounded = {size: size.index // multiple * multiple for size in widths + pitches}
        conditions = [predicate(-(size.index % multiple)) for size in rounded]
        for stride in unit_strides:
            conditions += [predicate(stride.index - 1), predicate(-stride.index + 1)]
        yield tuple(conditions), tuple(_with_sizes(part, rounded | unit_strides) for part in parts)
    yield (), parts


def _last_sizes(index: Index) -> list[Size]:
    """Return, for each term, the size that has to make it a multiple of a vector."""
    sizes = ([atom for atom in factors if isinstance(atom, Size)] for factors in index.terms)
    return [found[-1] for found in sizes if found]


def _inner_strides(part: Part) -> list[Size]:
    """Return the strides between columns that are given at run time, and will mostly be 1."""
    return [
        size
        for access in part.column_accesses
        if access.buffer.strides
        for size in _last_sizes(access.offset.where(lambda factors: part.column in factors))
        if size.expr.same_as(access.buffer.strides[-1])
    ]


def _pitches(part: Part) -> list[Size]:
    """Return the sizes on which it depends whether each row starts at a whole vector.

    The number of rows is none of them, as it must not change the order of a sum.
    """
    vector = full_vector(part)
    found = []
    for access in part.column_accesses:
        if is_contiguous(access, part.column):
            terms = access.offset.terms.items()
            found += _last_sizes(Index({factors: n for factors, n in terms if n % vector}))
    return [size for size in found if size not in part.row_count.atoms]


def _with_sizes(part: Part, sizes: Substitution) -> Part:
    if not sizes:
        return part
    old_axes = [*part.rows, *filter(None, [part.column])]
    axes = {old: axis(old.name, old.extent.substituted(sizes)) for old in old_axes}
    rows = tuple(new for old in part.rows for new in axes[old].axes)
    column = axes[part.column].axis if part.column else None
    return Part(rows, column, Copier({**sizes, **axes}).outputs(part.outputs))
