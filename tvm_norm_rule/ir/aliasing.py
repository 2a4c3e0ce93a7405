"""Works out which inputs of a kernel the caller may also pass as an output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm.s_tir.dlight.base import get_bytes

from ..compat import Buffer
from .graph import Access, Load, ancestry, loads_in
from .guards import load_guards
from .index import Index
from .norm import Output, Part


@dataclass(frozen=True)
class Pair:
    """An input and an output of the same size in bytes, so that one tensor could be both.

    They are one buffer if the function updates that in place.
    """

    source: Buffer
    result: Buffer
    is_direct: bool  # each element is computed from the input's element at the same place
    is_safe: bool  # each element is loaded only by the threads that store it, and before that
    is_ordered: bool  # each store needs that load, so no compiler can put it first


def pairs_in(parts: Sequence[Part]) -> Iterator[Pair]:
    loads = [(part, load) for part in parts for load in part.loads]
    all_outputs = [output for part in parts for output in part.outputs]
    sources = {load.access.buffer: _bytes(load.access) for _, load in loads}
    results = {output.access.buffer: _bytes(output.access) for output in all_outputs}
    for result, size in results.items():
        outputs = [output for output in all_outputs if output.access.buffer.same_as(result)]
        for source in (buffer for buffer in sources if sources[buffer] == size):
            own = [(part, load) for part, load in loads if load.access.buffer.same_as(source)]
            yield Pair(
                source,
                result,
                is_direct=all(_is_direct(output, source) for output in outputs),
                is_safe=all(_is_stored_by_its_loader(load, part, outputs) for part, load in own),
                is_ordered=all(_needs(output, source) for output in outputs),
            )


def updates_row_value(part: Part) -> bool:
    """Return whether a value for each row could be stored over one that the row's threads load."""

    def overwrites(output: Output, load: Load) -> bool:
        is_same_size = _bytes(load.access) == _bytes(output.access)
        is_related = load.access.buffer.same_as(output.access.buffer) or load in _loads_of(output)
        return is_same_size and is_related and _is_same_place(load.access, output.access)

    row_outputs = (output for output in part.outputs if not output.per_column)
    return any(overwrites(output, load) for output in row_outputs for load in part.loads)


def _bytes(access: Access) -> Index:
    return access.span * int(get_bytes(access.buffer.dtype))


def _loads_of(output: Output) -> list[Load]:
    return loads_in(ancestry([output.value]))


def _is_same_place(load: Access, store: Access) -> bool:
    return load.offset == store.offset and load.span == store.span


def _needs(output: Output, source: Buffer) -> bool:
    return any(load.access.buffer.same_as(source) for load in _loads_of(output))


def _is_direct(output: Output, source: Buffer) -> bool:
    loads = [load.access for load in _loads_of(output) if load.access.buffer.same_as(source)]
    return bool(loads) and all(_is_same_place(load, output.access) for load in loads)


def _is_stored_by_its_loader(load: Load, part: Part, outputs: list[Output]) -> bool:
    guard = load_guards(part)[load]
    for output in (output for output in part.outputs if output in outputs):
        is_stored = all(clause.issuperset(output.guard) for clause in guard)
        # Of two tensors, a compiler keeps only the order of a store and the loads that it needs.
        is_in_order = load.access.buffer.same_as(output.access.buffer) or load in _loads_of(output)
        if _is_same_place(load.access, output.access) and is_stored and is_in_order:
            return True
    return False
