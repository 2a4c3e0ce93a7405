"""Finds, for each call in the stock build, the call in the shipped build that does its work.

Lowering keeps no trace of the operators, so the two are matched by what they depend on. The
*sources* of a call are the inputs, weights and unchanged calls from which its operands come. A call
that does another's work has all of that one's sources.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from .walks import KernelCall, Memory

# A call, with what is the same for all calls of the same kernel on the same shapes.
Keyed = tuple[object, KernelCall]


def successors(stock: Sequence[Keyed], shipped: Sequence[Keyed]) -> dict[int, int]:
    """Return the position in `shipped` for each position in `stock` that has a successor there."""
    counts = [Counter(key for key, _ in calls) for calls in (stock, shipped)]
    unchanged = {key for key, count in counts[0].items() if counts[1][key] == count}
    # Each build folds constants of its own, which the other cannot depend on.
    old, new = ({m.origin for _, call in calls for m in call.reads} for calls in (stock, shipped))
    bits: dict[object, int] = {("given", origin): 0 for origin in old ^ new}
    old_sources, new_sources = (_sources(calls, unchanged, bits) for calls in (stock, shipped))

    same: dict[object, list[int]] = defaultdict(list)
    for at, (key, _) in enumerate(shipped):
        same[key].append(at)
    changed = [at for at, (key, _) in enumerate(shipped) if key not in unchanged]
    changed.sort(key=lambda at: new_sources[at].bit_count())

    first_with = {old_sources[at]: at for at in reversed(range(len(stock)))}
    found: dict[int, int] = {}
    readers: dict[Memory, list[int]] = defaultdict(list)
    for at, (key, call) in reversed(list(enumerate(stock))):
        if key in unchanged:
            found[at] = same[key].pop()
        else:
            candidates = [new for new in changed if old_sources[at] & ~new_sources[new] == 0]
            of_readers = {found.get(reader) for memory in call.writes for reader in readers[memory]}
            if candidates:
                own = old_sources[at] if first_with[old_sources[at]] == at else None
                found[at] = _best(candidates, of_readers, own, new_sources)
        for memory in call.reads:
            readers[memory].append(at)
    return found


def _best(
    candidates: list[int], of_readers: set[int | None], own: int | None, sources: list[int]
) -> int:
    """Return the candidate with the fewest sources, unless a call belongs with its readers.

    The sums of q's norm and of k's have the same sources. Only the kernels that read them differ.
    `own` has the call's sources if it is the first with those. A sum behind a product is not.
    """
    closest = candidates[0]
    shared = next((at for at in candidates if of_readers == {at}), None)
    if shared is None:
        return closest
    return closest if sources[closest] == own != sources[shared] else shared


def _sources(calls: Sequence[Keyed], unchanged: set[object], bits: dict[object, int]) -> list[int]:
    """Return each call's sources, as a set of bits. Both builds share `bits`."""

    def bit(source: object) -> int:
        return bits.setdefault(source, 1 << len(bits))

    of_memory: dict[Memory, int] = {}
    seen: Counter[object] = Counter()
    found = []
    for key, call in calls:
        sources = 0
        for memory in call.reads:
            sources |= (
                bit(("given", memory.origin)) if memory.is_given else of_memory.get(memory, 0)
            )
        if key in unchanged:
            seen[key] += 1
            sources |= bit((key, seen[key]))
        of_memory.update(dict.fromkeys(call.writes, sources))
        found.append(sources)
    return found
