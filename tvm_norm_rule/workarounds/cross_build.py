"""Puts machine code into a library that is built without a GPU's driver.

Only TVM's CUDA runtime can make a module of a cubin, and it does not load without a driver. TVM
then stores the CUDA source, which the machine that loads the library must compile with a toolkit.
No function of TVM's stores a cubin, so the exported file's bytes are rewritten.
"""

import mmap
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..cuda.callbacks import overriding

# TVM calls it with the CUDA source that it has generated, and goes on with what it returns.
_SOURCE_HOOK = "tvm_callback_cuda_postproc"


def cross_built(
    build: Callable[[], tvm.runtime.Executable], to_cubin: Callable[[str], bytes]
) -> tvm.runtime.Executable:
    """Return what `build` returns, with an `export_library` that writes machine code."""
    with _compiling_aside(to_cubin) as programs:
        built = build()
    kind = _CrossBuiltModel if isinstance(built, relax.VMExecutable) else _CrossBuilt
    executable = kind(built.mod)
    executable.programs = programs
    return executable


@dataclass(frozen=True)
class _Program:
    source: bytes  # as TVM stores it, padded to be longer than the cubin
    cubin: bytes


@contextmanager
def _compiling_aside(to_cubin: Callable[[str], bytes]) -> Iterator[list[_Program]]:
    """Compile each CUDA source that TVM generates. Without its CUDA runtime, TVM only stores it."""
    programs: list[_Program] = []

    def hook(users_own: Callable, source: str, target: Target) -> str:
        source = str(users_own(source, target))
        cubin = to_cubin(source)
        padded = source.ljust(len(cubin) + 1)
        programs.append(_Program(padded.encode(), cubin))
        return padded

    with overriding(_SOURCE_HOOK, hook, default=lambda source, _: source):
        yield programs


class _CrossBuilt(tvm.runtime.Executable):
    """What was built without TVM's CUDA runtime, which alone can make a module of a cubin."""

    programs: list[_Program]

    def export_library(self, file_name: Any, **options: Any) -> Any:
        """Export as TVM does, and then put each cubin in the place of its source."""
        result = super().export_library(file_name, **options)
        with open(file_name, "r+b") as file, mmap.mmap(file.fileno(), 0) as library:
            replaced = [_replace_source(library, program) for program in self.programs]
        if not all(replaced):  # as in a compressed archive
            warnings.warn(
                f"{file_name} holds CUDA source, so loading it needs a CUDA toolkit", stacklevel=2
            )
        return result


class _CrossBuiltModel(_CrossBuilt, relax.VMExecutable):
    pass


def _replace_source(library: mmap.mmap, program: _Program) -> bool:
    """Rewrite a stored CUDA module within its own bytes, and return whether it was found.

    TVM stores the module's kind, its size, and then its format, its table of kernels and its code.
    """
    source = _stored(program.source)
    source_format = _stored(b"cuda")
    code_at = library.find(source)
    format_at = library.rfind(source_format, 0, code_at) if code_at >= 0 else -1
    if format_at < 0:
        return False
    table = library[format_at + len(source_format) : code_at]
    # The format's name grows by one byte, so the code shrinks by one.
    cubin = program.cubin.ljust(len(program.source) - 1, b"\0")
    library[format_at : code_at + len(source)] = _stored(b"cubin") + table + _stored(cubin)
    return True


def _stored(text: bytes) -> bytes:
    """Return a string as TVM serialises it, behind its length."""
    return struct.pack("<Q", len(text)) + text
