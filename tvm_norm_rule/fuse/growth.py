"""Grows a norm's seed through everything around it that could share its kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from tvm import relax

from ..analysis.needs import MAX_PARTS
from ..compat import tensor_dtype
from .graph import RESHAPES, Node, Region, in_order
from .seeds import Seed
from .tensor_scales import EXTREMES

# Room for a norm and a conversion to 4 bits that is spelled out. It bounds the work for each norm.
_MAX_NODES = 128
# More readers than this share a tensor across layers, and are no parts of one packed tensor. Every
# norm would try them all.
_MAX_SIBLINGS = 16
# Up to here a row loads its weights early with any threads, so it loses nothing beside another.
_WIDEST_PAIRED_ROW = 4096
# A row gets the wider one's threads, unless it is within one warp.
_WIDEST_ROW_IN_WARP = 1024
_VECTOR = 8
_REPEATS = ("broadcast_to", "tile", "repeat")
_JOINS = ("concat", "stack")
_SLICES = ("split", "item", "strided_slice", "take")


@dataclass(frozen=True)
class Reach:
    """What a region may take in. Conversions and small operands join in any case."""

    downstream: bool = True
    upstream: bool = True
    views_downstream: bool = True
    views_upstream: bool = True
    extremes: bool = True  # the maximum of dynamic quantisation
    other_norms: bool = True
    short_reductions: bool = False  # over a few streams or experts, or of integers that are packed
    next_norm: bool = False  # of the same rows, although it has nothing else in common
    writes: bool = False  # assignments in place
    counters: bool = True  # such assignments to a length, which all rows may have to read first
    beside_writes: bool = False  # independent work that shares an input with what is written


class Neighbourhood:
    """What is known of one block: its norms, and who reads each tensor."""

    def __init__(self, nodes: list[Node], seeds: list[Seed]) -> None:
        self.seed_of = {node: seed for seed in seeds for node in seed.nodes}
        norms = [seed for seed in seeds if not seed.is_write]
        self._next_norm = dict(pairwise(norms))
        self.readers: dict[relax.Expr, list[Node]] = defaultdict(list)
        for node in (node for node in nodes if node.is_view or node.op == "astype"):
            self.readers[node.args[0]].append(node)
        for source in [source for source, of in self.readers.items() if len(of) > _MAX_SIBLINGS]:
            del self.readers[source]
        writes = (seed.root for seed in seeds if seed.is_write)
        self.feeds_write = {node for write in writes for node in self.in_front_of(write)}
        self._neighbours: dict[Node, list[Node]] = defaultdict(list)
        if self.feeds_write:
            self._find_neighbours(nodes)

    def next_alike(self, seed: Seed) -> Seed | None:
        """Return the next norm, if it has the same rows and the two lose nothing in one launch."""
        other = self._next_norm.get(seed)
        widths = [each.last_width for each in (seed, other) if each]
        if other is None or seed.extents[:-1] != other.extents[:-1] or None in widths:
            return None
        narrow, wide = sorted(filter(None, widths))
        fills_its_threads = narrow <= _WIDEST_ROW_IN_WARP or 2 * narrow >= wide
        has_vectors = narrow % _VECTOR == 0 and wide % _VECTOR == 0
        return other if fills_its_threads and has_vectors and wide <= _WIDEST_PAIRED_ROW else None

    def beside(self, node: Node) -> list[Node]:
        """Return the nodes that read one of its operands just before it or just after it."""
        return self._neighbours.get(node, [])

    def in_front_of(self, last: Node) -> list[Node]:
        """Return the node and the work before it that could share its kernel, back to any seed."""
        found = [last]
        for node in (node for node in found if node is last or node not in self.seed_of):
            for operand in (each for each in node.operands if each not in found):
                may_join = operand.elementwise or operand.is_view or operand in self.seed_of
                if may_join and len(found) < _MAX_NODES:
                    found.append(operand)
        return found

    def _find_neighbours(self, nodes: list[Node]) -> None:
        # Every layer reads the rotation's table and the position, so only the nearest can count.
        last_reader: dict[relax.Expr, Node] = {}
        for node in (n for n in nodes if n.elementwise or n.assigns_to is not None):
            for operand in (arg for arg in node.args if isinstance(arg, relax.Var)):
                if earlier := last_reader.get(operand):
                    self._neighbours[earlier].append(node)
                    self._neighbours[node].append(earlier)
                last_reader[operand] = node


class Growth:
    """Grows one seed as far as `reach` allows. `region` is the result."""

    def __init__(
        self, seed: Seed, reach: Reach, around: Neighbourhood, makes_cycle: Callable[[Region], bool]
    ) -> None:
        self.region = Region(set(seed.nodes))
        self._seed = seed
        self._reach = reach
        self._around = around
        self._makes_cycle = makes_cycle
        self._size = seed.size
        if reach.next_norm and (other := around.next_alike(seed)):
            self._add_seed(other.root)
        # One step can remove the cycle that stood in the way of another.
        before = None
        while before != (self.region.members, self.region.copies):
            before = set(self.region.members), set(self.region.copies)
            if reach.downstream:
                self._grow_downstream()
            self._grow_upstream()
            if reach.downstream:
                self._grow_sideways()
            if reach.beside_writes:
                self._grow_beside_writes()

    def _grow_downstream(self) -> None:
        queue = in_order(self.region.members)
        for node in queue:
            for user in in_order({each for each in node.users if _can_follow(each, node)}):
                is_extreme = user.op in EXTREMES and self._reach.extremes
                is_packing = self._is_short(user) and "int" in tensor_dtype(user.binding.var)
                is_small = user.size <= max(node.size, self._size)
                fits = user.is_view or is_small or user.assigns_to is not None
                if user in self._around.seed_of:
                    queue += self._add_seed(user) if fits else []
                elif fits and self._is_free(
                    user, self._reach.views_downstream, is_extreme or is_packing
                ):
                    queue += self._add([user])

    def _grow_upstream(self) -> None:
        """Make a member of what a member reads whole. Repeat anything else, as a copy."""
        region = self.region
        queue = in_order(region.members | region.copies)
        for user in queue:
            for node in (n for n in user.operands if n not in region.members | region.copies):
                is_whole = user in region.members and _reads_whole(user, node)
                if node.assigns_to is not None:
                    queue += self._add_seed(node) if _can_follow(user, node) else []
                elif node in self._around.seed_of:
                    queue += self._add_seed(node) if is_whole else []
                elif not self._is_free(node, self._reach.views_upstream, self._is_short(node)):
                    continue
                elif is_whole and self._reach.upstream and self._needs_own_kernel(node):
                    queue += self._add([node])
                elif len(queue) < _MAX_NODES and self._is_worth_repeating(node, is_whole):
                    region.copies.add(node)
                    queue.append(node)

    def _grow_sideways(self) -> None:
        """Add the other slices of a packed tensor, and conversions of what is loaded anyway."""
        for node in self.region.nodes:
            for source in (arg for arg in node.args if arg in self._around.readers):
                for reader in self._around.readers[source]:
                    is_sibling = node.op in _SLICES and reader.op in _SLICES
                    is_cast = reader.op == "astype" and reader.size == self._size
                    is_new = reader not in self.region.copies and reader not in self._around.seed_of
                    views = self._reach.views_downstream and self._reach.views_upstream
                    if (is_sibling or is_cast) and is_new and self._is_free(reader, views):
                        self._add([reader])

    def _grow_beside_writes(self) -> None:
        """Add the queries beside the keys that are written, and the write of the values."""
        around = self._around
        is_writing = not around.feeds_write.isdisjoint(self.region.members)
        for other in [other for node in self.region.nodes for other in around.beside(node)]:
            is_new = other not in self.region.members | self.region.copies
            if not is_new or not (is_writing or other in around.feeds_write):
                continue
            # From its own seed, the usual growth reaches it with all that lies between.
            seeds = [node for node in around.in_front_of(other) if node in around.seed_of]
            if seeds:
                self._add_seed(seeds[0])
            elif self._is_free(other, views=False):
                self._add([other])

    def _is_worth_repeating(self, node: Node, is_whole: bool) -> bool:
        """Return whether a copy saves bytes read or a launch, and leaves what is shared fused."""
        if node.widens or node.op in (*RESHAPES, "broadcast_to"):
            return True
        if is_whole or not self._needs_own_kernel(node):
            return False
        if node.is_view or (self.region.members | self.region.copies).issuperset(node.users):
            return True
        return node.size < self._size and all(o.kernel is not node.kernel for o in node.operands)

    def _needs_own_kernel(self, node: Node) -> bool:
        """Return False if it fuses for free into what produces its input, such as a matmul."""
        stack = [node]
        seen = {node} | self.region.members
        while stack:
            for operand in stack.pop().operands:
                is_new = operand not in seen and operand not in self._around.seed_of
                if is_new and operand.kernel is node.kernel:
                    if not (operand.elementwise or operand.is_view or self._is_short(operand)):
                        return False
                    seen.add(operand)
                    stack.append(operand)
        return True

    def _is_short(self, node: Node) -> bool:
        return self._reach.short_reductions and node.is_short_reduction

    def _is_free(self, node: Node, views: bool, may_reduce: bool = False) -> bool:
        # Someone's own TIR joins only where the norm cannot do without it.
        is_plain = (node.elementwise and node.is_operator) or (views and node.is_view)
        return (is_plain or may_reduce) and self._is_available(node)

    def _is_available(self, node: Node) -> bool:
        crosses_library = node.library_calls_before != self._seed.root.library_calls_before
        return not (node.is_gone or node.constant or crosses_library)

    def _add_seed(self, node: Node) -> list[Node]:
        seed = self._around.seed_of[node]
        is_in_reach = self._reach.other_norms
        if seed.is_write:
            is_in_reach = self._reach.writes and (
                self._reach.counters or not _is_counter(seed.root)
            )
        if seed.is_tensor_scale or self._seed.is_tensor_scale:  # it waits for all rows
            return []
        may_join = is_in_reach and all(map(self._is_available, seed.nodes))
        return self._add(seed.nodes) if may_join else []

    def _add(self, nodes: Iterable[Node]) -> list[Node]:
        """Make them all members, or none of them, and return those that are new."""
        region = self.region
        new = in_order(set(nodes) - region.members)
        larger = Region(region.members.union(new), region.copies.difference(new))
        if not new or len(larger.members) > _MAX_NODES or self._has_too_many_pieces(larger):
            return []
        if self._makes_cycle(larger):
            return []
        region.members = larger.members
        region.copies = larger.copies
        return new

    def _has_too_many_pieces(self, region: Region) -> bool:
        """Return whether it joins more results than the rule takes, which is slow to find out."""
        behind = {node for node in region.members if node in self._around.seed_of}
        pieces = 1
        for node in in_order(region.members):
            if not behind.isdisjoint(node.operands):
                behind.add(node)
                pieces += len(node.args) - 1 if node.op in _JOINS else 0
        return pieces > MAX_PARTS


def _is_counter(write: Node) -> bool:
    return not write.assigns_a_part and "int" in tensor_dtype(write.binding.var)


def _can_follow(user: Node, operand: Node) -> bool:
    """Return False if `user` reads a tensor of which `operand` has written only a part."""
    return not operand.assigns_a_part or operand.binding.var.same_as(user.assigns_to)


def _reads_whole(user: Node, operand: Node) -> bool:
    """Return whether each element of `operand` goes into just one element of `user`."""
    if user.op in _REPEATS or user.op in _SLICES or operand.op == "broadcast_to":
        return user.op == "split"
    return user.is_view or operand.size >= user.size
