"""Orders a part's work into phases, with the reductions of the row finished between them."""

from dataclasses import dataclass, replace

from .graph import Access, Load, Reduction, Value, ancestry, loads_in, reductions_in
from .index import Index
from .norm import Output, Part


@dataclass(frozen=True)
class ColumnLoop:
    """One loop of a thread over its columns."""

    loads: tuple[Load, ...]
    values: tuple[Value, ...]  # computed here, each behind its operands
    reductions: tuple[Reduction, ...]  # those that it adds terms to
    outputs: tuple[Output, ...]
    kept: tuple[Value, ...] = ()  # those of `values` that a later loop uses

    @property
    def operands(self) -> list[Value]:
        """What it reads, once for each use."""
        operands = [arg for value in (*self.values, *self.reductions) for arg in value.args]
        return [*operands, *self.kept, *(output.value for output in self.outputs)]


# The last loop adds to the reductions of the row. Each earlier one adds to reductions of groups.
Phase = list[ColumnLoop]


def split_into_phases(part: Part, keep_row: bool) -> list[Phase]:
    """Return the part's phases in order.

    With `keep_row`, nothing is loaded or computed twice. Without it, every phase starts afresh.
    """
    totals = [total for total in part.reductions if total.reduces_row]
    last = max((total.phase for total in totals), default=0)
    stored_in = _phases_of_outputs(part, totals, last, keep_row)
    known: set[Value] = set()
    reused: set[Value] = set()

    def next_loop(reductions: list[Reduction], outputs: list[Output]) -> ColumnLoop:
        needed = _needed(_results(reductions, outputs), known)
        new = [value for value in needed if value not in known]
        reused.update(known.intersection(needed))
        known.update(new)
        computed = tuple(value for value in new if not isinstance(value, Load))
        return ColumnLoop(tuple(loads_in(new)), computed, tuple(reductions), tuple(outputs))

    phases: list[Phase] = []
    for number in range(last + 1):
        if not keep_row:
            known.clear()
        ending = [total for total in totals if total.phase == number + 1]
        outputs = [output for output, at in stored_in.items() if at == number]
        phase = []
        while groups := _next_groups(_results(ending, outputs), known):
            phase.append(next_loop(groups, []))
            known.update(groups)
        phases.append([*phase, next_loop(ending, outputs)])

    def with_kept(loop: ColumnLoop) -> ColumnLoop:
        return replace(loop, kept=tuple(value for value in loop.values if value in reused))

    return [list(map(with_kept, phase)) for phase in phases]


def loads_of(phases: list[Phase]) -> list[Load]:
    """Return the loads of these phases in order. One that several phases make is repeated."""
    return [load for phase in phases for loop in phase for load in loop.loads]


def _results(reductions: list[Reduction], outputs: list[Output]) -> list[Value]:
    return [total.term for total in reductions] + [output.value for output in outputs]


def _needed(results: list[Value], known: set[Value]) -> list[Value]:
    """Return the values for each column that `results` need, back to those that are known."""
    used = ancestry(results, stop=lambda value: value in known or not value.per_column)
    return [value for value in used if value.per_column]


def _next_groups(results: list[Value], known: set[Value]) -> list[Reduction]:
    """Return the reductions of groups that `results` need, and that wait for no other."""

    def awaited(values: list[Value]) -> list[Reduction]:
        return [group for group in reductions_in(_needed(values, known)) if group not in known]

    return [group for group in awaited(results) if not awaited([group.term])]


def _phases_of_outputs(
    part: Part, totals: list[Reduction], last: int, keep_row: bool
) -> dict[Output, int]:
    """Return the phase in which each output with columns is stored.

    That is as soon as its value is known, unless it could overwrite an input that is yet to be
    loaded: the caller may pass one tensor as an input and as an output.
    """
    in_first_phase = set(ancestry(total for total in totals if total.phase == 1))
    loaded_later = {_tensor_kind(load.access) for load in part.loads if load not in in_first_phase}
    phases = {}
    for output in part.outputs:
        if output.per_column:
            is_safe_early = keep_row and _tensor_kind(output.access) not in loaded_later
            phases[output] = output.value.phase if is_safe_early else last
    return phases


def _tensor_kind(access: Access) -> tuple[Index, int, str]:
    """Return what two tensors have in common if a launcher takes one for the other."""
    return access.span, len(access.buffer.shape), str(access.buffer.dtype)
