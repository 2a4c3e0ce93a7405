"""Shortens the import of TVM's tensor core intrinsics from half a minute to a few seconds.

dlight imports them for its first large product. TVMScript calls `inspect.stack` for each of some
250 functions, and `inspect` searches all modules anew for every frame that belongs to none.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ..patching import with_attributes


@contextmanager
def quick_parsing() -> Iterator[None]:
    """Let `inspect.getmodule` search once for each file that has a frame on the stack."""
    search = inspect.getmodule
    by_file: dict[str, ModuleType | None] = {}

    def getmodule(thing: object, filename: str | None = None) -> ModuleType | None:
        if filename is None or not inspect.isframe(thing):
            return search(thing, filename)
        if filename not in by_file:
            by_file[filename] = search(thing, filename)
        return by_file[filename]

    with with_attributes(inspect, getmodule=getmodule):
        yield
