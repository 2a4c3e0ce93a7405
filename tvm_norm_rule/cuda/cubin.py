"""Counts what a cubin holds. It must be compiled with `-lineinfo`, which leaves its PTX in it."""

import re
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from . import sass

_GLOBAL_ACCESS = re.compile(
    r"\b(?:ld|st)\.global(?:\.[a-zA-Z][\w:]*?)*?(?:\.v(\d))?\.[a-z]+(\d+)\s"
)
_PTX_KERNEL = re.compile(r"\.entry\s+(\w+).*?(?=\.entry\s|\Z)", re.DOTALL)
# The fields of 64-bit ELF that are needed here.
_ELF_HEADER = struct.Struct("<40xQ12xHH")  # where the sections are, how many, and which has names
_SECTION = struct.Struct("<I20xQQ24x")  # where its name is, its offset, and its size
_SYMBOL = struct.Struct("<I20x")  # where its name is
# The section `.nv.info` is a run of attributes. One that has a size is followed by so many bytes.
_ATTRIBUTE = struct.Struct("<BBH")  # its format, its kind, and its size
_HAS_SIZE = 4
# These kinds have a kernel's symbol and a number.
_REGISTERS = 0x2F
_STACK_BYTES = 0x11


@dataclass(frozen=True)
class CodeCounts:
    """Counted from compiled code, over all kernels of one function."""

    launches: int
    threads: int  # in the largest block
    registers: int
    access_bytes: int  # the width that moves the most bytes among the global loads and stores
    barriers: int
    spill_bytes: int  # all use of local memory


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    names: frozenset[str] | None = None  # of the kernels that count, if not all do

    def only(self, names: Iterable[str]) -> "Compiled":
        """Return what counts for some of its kernels, such as those that run at given sizes."""
        return replace(self, names=frozenset(names))

    @cached_property
    def ptx(self) -> str:
        text = self._sections[".nv_debug_ptx_txt"].replace(b"\0", b"\n").decode()
        if self.names is None:
            return text
        return "".join(found[0] for found in _PTX_KERNEL.finditer(text) if found[1] in self.names)

    @property
    def accesses(self) -> Counter[int]:
        """How many global load and store instructions there are of each width in bytes."""
        found = _GLOBAL_ACCESS.findall(self.ptx)
        widths = Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in found)
        return widths + Counter({16: self.ptx.count("cp.async.cg")})

    @cached_property
    def kernels(self) -> list[list[sass.Instruction]]:
        """Their machine code. It needs the disassembler."""
        return sass.kernels_in(self.cubin, self.names)

    @property
    def round_trips(self) -> int | None:
        """The most that a kernel makes. None if one of them loads in a loop."""
        trips = [sass.round_trips(kernel) for kernel in self.kernels]
        return None if None in trips else max(filter(None, trips), default=0)

    @property
    def counts(self) -> CodeCounts:
        accesses = self.accesses
        return CodeCounts(
            launches=len(re.findall(r"\.entry\s", self.ptx)),
            threads=max(map(int, re.findall(r"\.maxntid (\d+)", self.ptx)), default=0),
            registers=self._largest(_REGISTERS),
            access_bytes=max(accesses, key=lambda width: width * accesses[width], default=0),
            barriers=len(re.findall(r"\bbar(?:rier)?\.sync", self.ptx)),
            spill_bytes=self._largest(_STACK_BYTES),
        )

    @cached_property
    def _sections(self) -> dict[str, bytes]:
        start, count, with_names = _ELF_HEADER.unpack_from(self.cubin)
        headers = list(_SECTION.iter_unpack(self.cubin[start : start + count * _SECTION.size]))
        contents = [self.cubin[offset : offset + size] for _, offset, size in headers]
        names = (_string_at(contents[with_names], name_at) for name_at, _, _ in headers)
        return dict(zip(names, contents))

    def _largest(self, wanted_kind: int) -> int:
        """Return the largest value that a kernel has for that kind of attribute."""
        info, strings = self._sections[".nv.info"], self._sections[".strtab"]
        symbols = [
            _string_at(strings, at) for (at,) in _SYMBOL.iter_unpack(self._sections[".symtab"])
        ]
        largest = at = 0
        while at < len(info):
            form, kind, size = _ATTRIBUTE.unpack_from(info, at)
            at += _ATTRIBUTE.size
            if kind == wanted_kind:
                symbol, value = struct.unpack_from("<II", info, at)
                if self.names is None or symbols[symbol] in self.names:
                    largest = max(largest, value)
            at += size if form == _HAS_SIZE else 0
        return largest


def _string_at(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()
