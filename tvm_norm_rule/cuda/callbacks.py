"""Replaces one of TVM's global functions for the current thread alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi


@dataclass
class _Override:
    original: Callable | None
    # By thread. The last of its functions is the one in force.
    functions: dict[int, list[Callable]] = field(default_factory=dict)


_OVERRIDES: dict[str, _Override] = {}
_LOCK = threading.Lock()


@contextmanager
def overriding(name: str, function: Callable, default: Callable | None = None) -> Iterator[None]:
    """Have TVM call `function(original, *args)`. It is as it was once the last thread has left.

    `default` stands for the original if nothing is registered under that name.
    """
    thread = threading.get_ident()
    with _LOCK:
        if name not in _OVERRIDES:
            _OVERRIDES[name] = _Override(tvm.get_global_func(name, allow_missing=True))
            tvm.register_global_func(name, _dispatcher(_OVERRIDES[name], default), override=True)
        override = _OVERRIDES[name]
        override.functions.setdefault(thread, []).append(function)
    try:
        yield
    finally:
        with _LOCK:
            override.functions[thread].pop()
            if not any(override.functions.values()):
                del _OVERRIDES[name]
                tvm_ffi.remove_global_func(name)
                if override.original is not None:
                    tvm.register_global_func(name, override.original)


def _dispatcher(override: _Override, default: Callable | None) -> Callable:
    original: Any = default if override.original is None else override.original

    def dispatch(*args: Any) -> Any:
        own = override.functions.get(threading.get_ident())
        return own[-1](original, *args) if own else original(*args)

    return dispatch
