"""What a region does to the number of launches, and which of its nodes are better left out."""

from collections.abc import Callable
from typing import NamedTuple

from .graph import RESHAPES, Node, Region, bytes_of, in_order
from .seeds import Seed

Kernel = list[Node]

# No block keeps a row in registers whose inputs are several tensors of more than so many elements.
_TWICE_READ_WIDTH = 16384
# What a GPU moves in the time that a launch costs.
_BYTES_OF_A_LAUNCH = 4 << 20


class _Cost(NamedTuple):
    """Costs compare by their launches first."""

    launches: int
    bytes_written: int


def added_launches(region: Region) -> int:
    """Return how many more launches there are with the region as a kernel. It may be negative."""
    before, after = regrouped(region)
    return 1 + sum(map(_is_launched, after)) - sum(map(_is_launched, before))


def rereads_too_much(region: Region, seed: Seed) -> bool:
    """Return whether the work in front of a long row is quicker in a kernel of its own.

    Such a row is read twice. Fused, so is all that it is computed from. Apart, that is read once,
    and the row is written and then read twice.
    """
    if seed.width <= _TWICE_READ_WIDTH:
        return False
    in_front = set(seed.nodes)
    for node in reversed(region.nodes):
        if any(user in in_front for user in node.users):
            in_front.add(node)
    bound = {node.binding.var for node in region.nodes}
    inputs = {arg for node in in_front - seed.nodes for arg in node.args if arg not in bound}
    # Of a larger tensor it reads a slice.
    sizes = [bytes_of(arg, most_elements=seed.size) for arg in inputs]
    row_bytes = max(sizes, default=0)
    is_written_anyway = any(node in in_front - seed.nodes for node in region.outputs)
    saved = (2 if is_written_anyway else 3) * row_bytes
    return sum(sizes) - saved > _BYTES_OF_A_LAUNCH


def regrouped(region: Region) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that the region cuts into, and the kernels that are left of them."""
    gone = region.removed
    needed = set(region.after)
    touched = gone | region.copies
    before = list({id(node.kernel): node.kernel for node in touched if node.kernel}.values())
    after: dict[Node, Kernel] = {}
    for kernel in before:
        # A node fuses into its users only if they all end in the same result.
        ends_in: dict[Node, Node] = {}
        for node in reversed(in_order(set(kernel) - gone)):
            ends = {ends_in.get(user) for user in node.users if user not in gone}
            fuses = len(ends) == 1 and not node.leaves_block and node not in needed
            ends_in[node] = (ends.pop() if fuses else None) or node
            after.setdefault(ends_in[node], []).append(node)
    return before, list(after.values())


def _is_launched(kernel: Kernel) -> bool:
    """Return whether it does any work. A reshape is free, unless it is a result of the block."""
    return any(node.op != "item" and not _is_free_reshape(node) for node in kernel)


def _is_free_reshape(node: Node) -> bool:
    return node.op in RESHAPES and not node.leaves_block


def trimmed(region: Region, is_seed: Callable[[Node], bool]) -> Region:
    """Return the region without the nodes that save no launch, and only add to what it writes."""
    best = _tidied(region, is_seed)
    best_cost = _cost(best)
    candidates = [node for node in reversed(best.nodes) if not is_seed(node)]
    for node in candidates:
        if node not in best.members | best.copies:  # it went with an earlier candidate
            continue
        dropped = _dropped_with(node, best)
        if any(map(is_seed, dropped)):
            continue
        smaller = _tidied(Region(best.members - dropped, best.copies - dropped), is_seed)
        cost = _cost(smaller)

        if len(dropped) == 1 and _is_for_another_norm(node, best, is_seed):
            drops = True
        elif node in best.copies:
            drops = cost.launches < best_cost.launches
        elif cost == best_cost:
            drops = node.is_view  # on a tie, arithmetic joins the norm and a view stays outside
        else:
            drops = cost < best_cost
        if drops:
            best = smaller
            best_cost = cost
    return best


def _cost(region: Region) -> _Cost:
    return _Cost(added_launches(region), sum(node.bytes for node in region.outputs))


def _dropped_with(node: Node, region: Region) -> set[Node]:
    """Return the node and all that needs it. A copy of inputs goes alone, and becomes an input."""
    inside = region.members | region.copies
    if node in region.copies and inside.isdisjoint(node.operands):
        return {node}
    found = {node}
    for later in region.nodes:
        if not found.isdisjoint(later.operands):
            found.add(later)
    return found


def _is_for_another_norm(node: Node, region: Region, is_seed: Callable[[Node], bool]) -> bool:
    """Return whether it is a conversion that leads into another norm, which is to take it."""
    return node.widens and any(is_seed(u) and u not in region.members for u in node.users)


def _tidied(region: Region, is_seed: Callable[[Node], bool]) -> Region:
    """Drop the copies that nothing in it reads, and write nothing that is free outside."""
    members = set(region.members)
    copies = set(region.copies)
    # A kernel takes tensors, so an item whose split stays outside is an input.
    inside = members | copies
    strays = {node for node in inside if node.op == "item" and not inside.issuperset(node.operands)}
    members = members - strays
    copies = copies - strays
    for node in reversed(region.nodes):
        is_read = any(user in members or user in copies for user in node.users)
        is_free = _is_free_reshape(node) or _is_for_another_norm(node, region, is_seed)
        if node in members and not is_seed(node) and (node.op == "split" or (is_free and is_read)):
            members.remove(node)
            copies.add(node)
        if node in copies and not is_read:
            copies.remove(node)
    return Region(members, copies)
