"""Refuses an argument that TVM's converter ignores, such as the `alpha` of `add`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..frontend.limits import Mistranslated
from ..frontend.torch_norms import arguments_of

# These change no value of a forward pass. A `dtype` is seen in the type of the result.
_WITHOUT_EFFECT = {
    "device",
    "dtype",
    "implicit",
    "layout",
    "memory_format",
    "momentum",
    "non_blocking",
    "padding_idx",
    "pin_memory",
    "scale_grad_by_freq",
    "sparse",
    "sparse_grad",
    "stable",
}


def by_tvm(node: Any, importer: Any) -> Any:
    """Convert the node with TVM's own converter, unless that ignores one of its arguments."""
    convert = importer.stock_converters[node.target.__name__]
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.returns:  # arithmetic on sizes, a branch, or an assertion
        return convert(node)
    watched = _WatchedNode(node)
    result = convert(watched)
    given = arguments_of(node)
    for argument in schema.arguments:
        name = argument.name
        is_ignored = name not in watched.read and name not in _WITHOUT_EFFECT
        if is_ignored and _asks_for_something(argument, given[name]):
            raise Mistranslated(f"Its converter ignores {name}={given[name]}.")
    return result


def _asks_for_something(argument: Any, value: Any) -> bool:
    if argument.has_default_value():
        return bool(value != argument.default_value)
    if hasattr(value, "meta"):  # a tensor that is not read gives only its shape or its type
        return False
    return any(value) if isinstance(value, (list, tuple)) else bool(value)


class _WatchedNode:
    """Stands for an fx node, and notes the names of the arguments that are read."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.read: set[str] = set()
        names = [argument.name for argument in node.target._schema.arguments]
        self.args = WatchedArguments(node.args, lambda at: self.read.add(names[at]))
        self.kwargs = WatchedMapping(node.kwargs, self.read.add)

    def normalized_arguments(self, _: Any) -> tuple[Sequence, Mapping]:
        return self.args, self.kwargs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


class WatchedArguments(Sequence):
    """Tells `note` the position of each item that is read."""

    def __init__(self, items: Sequence, note: Callable[[int], None]) -> None:
        self._items = items
        self._note = note

    def converted(self, convert: Callable[[Sequence], Sequence]) -> "WatchedArguments":
        """Convert all items, which does not count as reading them."""
        return WatchedArguments(convert(self._items), self._note)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        positions = range(len(self))[at]
        for position in positions if isinstance(positions, range) else [positions]:
            self._note(position)
        return self._items[at]


class WatchedMapping(Mapping):
    """Tells `note` each name that is looked up."""

    def __init__(self, items: Mapping, note: Callable[[str], None]) -> None:
        self._items = items
        self._note = note

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __getitem__(self, name: str) -> Any:
        self._note(name)
        return self._items[name]
