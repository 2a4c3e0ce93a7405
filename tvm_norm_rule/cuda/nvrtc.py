"""Compiles generated CUDA with NVRTC and counts what came out. It needs no toolkit and no GPU.

TVM's own NVRTC path looks for a toolkit on disk and drops the compiler's report.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from . import sass
from .callbacks import overriding

INSTALL_HINT = "install the `cuda` extra: pip install '.[cuda]' in the project's folder"
# As in tvm.support.nvcc, so that the code counted here is the code that TVM would run.
_OPTIONS = ("-default-device", "--use_fast_math", "--ptxas-options=--register-usage-level=10")
_PREAMBLE = "#include <cuda/std/cstdint>\n" + "".join(
    f"using cuda::std::{sign}int{bits}_t;\n" for sign in ("", "u") for bits in (8, 16, 32, 64)
)
_COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_GLOBAL_ACCESS = re.compile(
    r"\b(?:ld|st)\.global(?:\.[a-zA-Z][\w:]*?)*?(?:\.v(\d))?\.[a-z]+(\d+)\s"
)


class NvrtcUnavailable(RuntimeError):
    pass


class CompileError(RuntimeError):
    pass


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
    ptx: str
    cubin: bytes
    report: str
    names: frozenset[str] | None = None  # of the kernels that count, if not all do

    def only(self, names: Iterable[str]) -> "Compiled":
        """Return what counts for some of its kernels, such as those that run at given sizes."""
        wanted = frozenset(names)

        def kept(text: str, start: str) -> str:
            parts = re.finditer(rf"{start}(\w+).*?(?={start}|\Z)", text, re.DOTALL)
            return "".join(part[0] for part in parts if part[1] in wanted)

        report = kept(self.report, "Compiling entry function '")
        return Compiled(kept(self.ptx, r"\.entry\s+"), self.cubin, report, wanted)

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
        def largest(pattern: str, text: str) -> int:
            return max(map(int, re.findall(pattern, text)), default=0)

        accesses = self.accesses
        return CodeCounts(
            launches=len(re.findall(r"\.entry\s", self.ptx)),
            threads=largest(r"\.maxntid (\d+)", self.ptx),
            registers=largest(r"Used (\d+) registers", self.report),
            access_bytes=max(accesses, key=lambda width: width * accesses[width], default=0),
            barriers=len(re.findall(r"\bbar(?:rier)?\.sync", self.ptx)),
            spill_bytes=largest(r"(\d+) bytes stack frame", self.report),
        )


@cache
def include_dirs() -> tuple[Path, ...]:
    """Return where CUDA's headers are: in NVIDIA's wheels, or else in a toolkit."""
    _bindings()
    from cuda.pathfinder import find_nvidia_header_directory

    found = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if None in found:
        raise NvrtcUnavailable(f"CUDA's headers were not found; {INSTALL_HINT}")
    return tuple(Path(folder) for folder in dict.fromkeys(found) if folder)


def unavailable() -> str | None:
    """Return what is missing for `compile_cuda` to work, if anything."""
    try:
        include_dirs()
    except NvrtcUnavailable as error:
        return str(error)
    return None


def version() -> str:
    return "{}.{}".format(*_checked(_bindings().nvrtcVersion()))


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _checked(_bindings().nvrtcGetSupportedArchs())[0]]


@lru_cache(maxsize=32)
def compile_cuda(source: str, arch: str) -> Compiled:
    """Compile TVM's CUDA `source` for an architecture such as "sm_90"."""
    nvrtc = _bindings()
    options = [f"--gpu-architecture={arch}", *_OPTIONS, "--ptxas-options=-v"]
    # Changes no instruction. compute-sanitizer then names lines, and the cubin carries its PTX.
    options.append("-lineinfo")
    options += [f"-I{folder}" for folder in include_dirs()]
    text = _PREAMBLE + source.replace("#include <cuda.h>", "")
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        data = bytearray(size)
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        report = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            errors = [line for line in report.splitlines() if "error" in line]
            raise CompileError(f"NVRTC: {errors[0] if errors else status.name}")
        return Compiled(fetch("PTX").rstrip(b"\0").decode(), fetch("CUBIN"), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextmanager
def compiling_for(
    arch: str, compiled: Callable[[str], bytes | None] = lambda _: None
) -> Iterator[None]:
    """Have TVM use this compiler. Where there is a GPU, it compiles as it builds or loads.

    `compiled` may give a cubin that was made earlier for that source.
    """

    def to_cubin(source: str) -> bytearray:
        return bytearray(compiled(str(source)) or compile_cuda(str(source), arch).cubin)

    with overriding(_COMPILE_CALLBACK, lambda _, source: to_cubin(source)):
        yield


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library is loaded on first use
    except (ImportError, RuntimeError) as error:
        raise NvrtcUnavailable(f"NVRTC is not installed; {INSTALL_HINT}") from error
    return nvrtc


def _checked(result: tuple) -> tuple:
    if result[0]:
        raise CompileError(f"NVRTC: {result[0].name}")
    return result[1:]
