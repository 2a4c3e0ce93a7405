"""Compiles generated CUDA by TVM's own call of NVRTC. It needs no toolkit and no GPU.

`compile`, the profiler, the kit and the tests all come here, so what is tested and timed is what
ships, and is what `tvm.compile` makes where there is a toolkit.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ..patching import with_environment
from ..workarounds.unused_headers import WITHOUT_LIMITS, without_type_traits
from .callbacks import overriding
from .cubin import Compiled

INSTALL_HINT = "install the `cuda` extra: pip install '.[cuda]' in the project's folder"
# It changes no instruction. Nsight, the counts and the stand-in driver read the PTX that it leaves.
LINE_INFO = "-lineinfo"
_COMPILE_CALLBACK = "tvm_callback_cuda_compile"
# Held while os.environ is changed, as two threads would each put the other's change back.
_ENVIRONMENT = threading.Lock()


class NvrtcUnavailable(RuntimeError):
    pass


class CompileError(RuntimeError):
    pass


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


def compile_cuda(source: str, arch: str) -> Compiled:
    """Compile TVM's CUDA `source` for an architecture such as "sm_90"."""
    try:
        return _by_tvm(without_type_traits(source), arch, [WITHOUT_LIMITS])
    except CompileError:  # it may need those headers after all
        return _by_tvm(source, arch, [])


def _by_tvm(source: str, arch: str, options: list[str]) -> Compiled:
    from tvm.support import nvcc

    headers = include_dirs()
    options = [*options, LINE_INFO, *(f"-I{folder}" for folder in headers)]
    try:
        # TVM looks for the headers in a toolkit only, and NVIDIA's wheels are laid out like one.
        with _ENVIRONMENT, with_environment(CUDA_PATH=str(headers[0].parent)):
            return Compiled(
                bytes(nvcc.compile_cuda(source, "cubin", arch, options, compiler="nvrtc"))
            )
    except RuntimeError as error:
        causes = [line for line in str(error).splitlines() if "error" in line]
        raise CompileError(f"NVRTC: {causes[0] if causes else error}") from error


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
