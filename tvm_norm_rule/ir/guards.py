"""Works out where each load is needed. Elsewhere its index may lie outside the tensor."""

from collections import defaultdict
from collections.abc import Iterable

from ..compat import LAZY_SELECT
from .graph import Branch, Load, Reduction, Value, is_call
from .index import Index, Predicate, Substitution, negated, predicate
from .norm import Output, Part

# A clause holds if all its predicates do, and a guard holds if any of its clauses does.
Clause = frozenset[Predicate]
Guard = frozenset[Clause]
ALWAYS: Guard = frozenset([frozenset()])
# Stands for a condition that cannot be tested before the load. The tensor's bounds are tested then.
_UNKNOWN = Predicate(key="unknown")
# Each choice can double the clauses. With more than these, the condition counts as unknown.
_MAX_CLAUSES = 8


def load_guards(part: Part) -> dict[Load, Guard]:
    """Return the guard of each load, by passing each value's guard on to its operands."""
    needed_where: dict[Value, set[Clause]] = defaultdict(set)
    for output in part.outputs:
        for operand in output.operands:
            needed_where[operand].add(frozenset(output.guard))
    guards = {}
    for value in reversed(part.values):
        clauses = needed_where[value]
        if isinstance(value, Reduction) or not value.per_column:  # several columns share it
            clauses = {frozenset(map(_for_any_column, clause)) for clause in clauses}
        guard = _simplified(clauses)
        if isinstance(value, Load):
            guards[value] = _with_bounds_for_unknown(guard, value)
        for at, arg in enumerate(value.args):
            needed_where[arg].update(_narrowed(guard, _conditions_on(value, at)))
    return guards


def guard_of(output: Output) -> Guard:
    return frozenset([frozenset(output.guard)])


def row_guard_of(output: Output) -> Guard:
    """Return the guard under which some column of the row may be stored."""
    tests = (test for test in output.guard if not any(axis.is_column for axis in test.axes))
    return frozenset([frozenset(tests)])


def specialised(guard: Guard, point: Substitution) -> Guard:
    """Return `guard` at `point`. It is empty if it cannot hold there."""
    clauses = set()
    for clause in guard:
        clauses.update(_narrowed(ALWAYS, [test.index.substituted(point) for test in clause]))
    return _simplified(clauses, most=None)


def _conditions_on(user: Value, at: int) -> list[Index]:
    """Return the conditions under which `user` needs its operand at that position."""
    if isinstance(user, Branch) and at == 0:
        return [user.condition.index]
    if isinstance(user, Branch) and at == 1:
        return [negated(user.condition)]
    if is_call(user, LAZY_SELECT) and at > 0:  # it chooses by data
        return [_UNKNOWN.index]
    return []


def _for_any_column(test: Predicate) -> Predicate:
    """Give up a test of the column. A test of a lookup goes too, as it might wait for this load."""
    is_unknown = test.index.lookups or any(axis.is_column for axis in test.axes)
    return _UNKNOWN if is_unknown else test


def _narrowed(clauses: Iterable[Clause], conditions: list[Index]) -> list[Clause]:
    """Return the clauses with all the conditions added to each."""
    if 0 in conditions:
        return []
    added = {condition.predicate for condition in conditions if condition.predicate}
    return [clause | added for clause in clauses]


def _with_bounds_for_unknown(guard: Guard, load: Load) -> Guard:
    """Replace the unknown condition by a test that the element lies within its tensor."""
    unknown = [clause - {_UNKNOWN} for clause in guard if _UNKNOWN in clause]
    if not unknown:
        return guard
    offset = load.access.offset - load.access.start
    is_inside = [predicate(offset), predicate(load.access.span - 1 - offset)]
    known = [clause for clause in guard if _UNKNOWN not in clause]
    return _simplified({*known, *_narrowed(unknown, is_inside)}, most=None)


def _simplified(clauses: set[Clause], most: int | None = _MAX_CLAUSES) -> Guard:
    """Apply two laws of Boolean algebra.

    Resolution:  (a and p) or (a and not p) = a
    Absorption:  a or (a and b) = a
    """
    if len(clauses) > 1:
        for clause in clauses:
            for test in clause - {_UNKNOWN}:
                rest = clause - {test}
                opposite = negated(test).predicate
                if opposite and rest | {opposite} in clauses:
                    return _simplified(clauses - {clause, rest | {opposite}} | {rest}, most)
    kept = frozenset(clause for clause in clauses if not any(other < clause for other in clauses))
    if most is not None and len(kept) > most:
        return frozenset([frozenset([_UNKNOWN])])
    return kept
