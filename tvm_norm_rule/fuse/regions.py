"""Offers the regions that could become a norm's kernel, and keeps track of the accepted ones."""

from collections.abc import Iterator
from dataclasses import replace

from ..ir.norm import WRITE
from ..ir.refusal import Cause, Refusal
from .cost import added_launches, regrouped, rereads_too_much, trimmed
from .graph import Node, Region
from .growth import Growth, Neighbourhood, Reach
from .seeds import Seed, has_unknown_exponent

_ALONE = {"other_norms": False, "extremes": False}
_PLAIN = _ALONE | {"views_downstream": False, "views_upstream": False}
# From the most to the least, for when NormRule declines a region.
_REACHES_WITH_WRITES = (
    Reach(writes=True, beside_writes=True),
    Reach(writes=True, beside_writes=True, counters=False),
    Reach(writes=True, counters=False),
)
_REACHES = (
    Reach(short_reductions=True, next_norm=True),
    Reach(short_reductions=True),
    Reach(),
    Reach(other_norms=False),
    Reach(extremes=False),
    Reach(**_ALONE),
    Reach(**_ALONE, views_downstream=False),
    Reach(**_ALONE, views_upstream=False),
    Reach(**_PLAIN),
    Reach(**_PLAIN, upstream=False),
    Reach(**_PLAIN, downstream=False),
    Reach(**_PLAIN, upstream=False, downstream=False),
)


class Regions:
    def __init__(self, nodes: list[Node], seeds: list[Seed]) -> None:
        self._around = Neighbourhood(nodes, seeds)
        self._spans: list[tuple[int, int]] = []  # positions under accepted regions, merged

    def obstacle(self, seed: Seed) -> Refusal | None:
        """Return why the seed itself cannot be one kernel, if it cannot."""
        if any(has_unknown_exponent(node) and node.extents == seed.extents for node in seed.nodes):
            reason = "the exponent of what it sums is a parameter, not the constant 2"
            return Refusal(reason, Cause.NOT_A_NORM)
        if len({node.library_calls_before for node in seed.nodes}) > 1:
            reason = "a call into a library, which might write its input, stands between its steps"
            return Refusal(reason, Cause.IN_PIECES)
        if self._makes_cycle(Region(seed.nodes)):
            reason = "another kernel needs one of its steps and feeds a later one"
            return Refusal(reason, Cause.IN_PIECES)
        return None

    def candidates(self, seed: Seed) -> Iterator[Region]:
        """Yield regions that make no cycle, the largest first."""
        seen = []
        with_writes = _REACHES_WITH_WRITES if self._around.feeds_write else ()
        for reach in (*with_writes, *_REACHES):
            if reach.next_norm and not self._around.next_alike(seed):
                continue
            grown = Growth(seed, reach, self._around, self._makes_cycle).region
            if reach.upstream and rereads_too_much(grown, seed):
                reach = replace(reach, upstream=False)
                grown = Growth(seed, reach, self._around, self._makes_cycle).region
            region = trimmed(grown, self._is_seed)
            if reach.upstream and reach.views_upstream:
                region = self._with_copies_taken(region)
            # What it has copied may have to be read before a write that it waits for.
            if with_writes and self._makes_cycle(region):
                continue
            if (region.members, region.copies) not in seen:
                seen.append((region.members, region.copies))
                yield replace(region, kind=self._vouched_kind(region))

    def _vouched_kind(self, region: Region) -> str | None:
        if kinds := [node.vouched_kind for node in region.members if node.vouched_kind]:
            return kinds[0]
        seeds = (self._around.seed_of[node] for node in region.members if self._is_seed(node))
        return WRITE if all(seed.is_write for seed in seeds) else None

    def _is_seed(self, node: Node) -> bool:
        return node in self._around.seed_of

    def _with_copies_taken(self, region: Region) -> Region:
        """Have it write what it repeats anyway for the other users too, if that saves a launch."""
        staying = region.copies - region.removed
        taken = Region(region.members | staying, region.copies - staying)
        if not staying or self._makes_cycle(taken):
            return region
        taken = trimmed(taken, self._is_seed)
        return taken if added_launches(taken) < added_launches(region) else region

    def accept(self, region: Region) -> None:
        """Update the graph for a region that has become a kernel."""
        gone = region.removed
        for kernel in regrouped(region)[1]:
            for node in kernel:
                node.kernel = kernel
        for node in region.members:
            node.region = region
        for node in gone:
            node.kernel = None
            node.is_gone = True
        # What it reads now has the region for a user, and none of the nodes that are gone.
        for node in gone:
            for operand in node.operands:
                operand.users = [user for user in operand.users if user is not node]
        member = next(iter(region.members))
        for node in region.after:
            node.users.append(member)
        for write in region.later_writes:
            write.after = [node for node in write.after if node not in gone] + [member]
            member.overwritten_by.append(write)
        for node in (node for node in gone if node.region is None):
            for write in node.overwritten_by:
                write.after = [earlier for earlier in write.after if earlier is not node]
        positions = [node.position for node in region.members | region.later_writes]
        first = self._first_reachable(min(positions))
        last = max(positions)
        while self._spans and self._spans[-1][1] >= first:
            last = max(last, self._spans.pop()[1])
        self._spans.append((first, last))

    def _makes_cycle(self, region: Region) -> bool:
        """Return whether something that the region waits for has to wait for the region."""
        waiting = region.members | region.later_writes
        first = self._first_reachable(min(node.position for node in waiting))
        stack = region.after
        seen = set()
        while stack:
            node = stack.pop()
            if node in waiting or (node.region and not waiting.isdisjoint(node.region.members)):
                return True
            unit = node.region or node
            if node.position >= first and unit not in seen:
                seen.add(unit)
                stack += unit.after
        return False

    def _first_reachable(self, position: int) -> int:
        """Return the first position that could depend on `position`.

        An accepted region is one step, so its earliest member may depend on its latest.
        """
        for first, last in reversed(self._spans):
            if last < position:
                break
            position = min(position, first)
        return position
