"""`tvm.compile` for CUDA that needs neither a toolkit nor a GPU in the build machine."""

import mmap
import os
import shutil
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.support import nvcc
from tvm.target import Target

from .codegen import build_hooks
from .cuda import nvrtc
from .cuda.callbacks import overriding
from .cuda.runtime import is_runtime_loaded, missing_gpu
from .pipeline import get_pipeline

# TVM calls it with the CUDA source that it has generated, and goes on with what it returns.
_SOURCE_HOOK = "tvm_callback_cuda_postproc"
# Every architecture grants a block this much. dlight warns if it is not told.
_SHARED_BYTES = 48 << 10
# Held while os.environ is changed, as two threads would each put the other's change back.
_ENVIRONMENT = threading.Lock()


def compile(
    mod: tvm.IRModule,
    target: Target | dict | str = "cuda",
    *,
    relax_pipeline: Pass | Callable | str | None = None,
    tir_pipeline: str = "default",
) -> tvm.runtime.Executable:
    """Build `mod` as `tvm.compile` does, by default with `get_pipeline(target)`.

    The target "cuda" is this machine's GPU. For another, name its architecture:
    `{"kind": "cuda", "arch": "sm_90"}`. A toolkit is not needed if the `cuda` extra is installed.
    The result's `export_library` writes machine code, so loading it needs no compiler either.
    """
    no_gpu = missing_gpu()
    target = _completed(target, no_gpu)
    pipeline = get_pipeline(target) if relax_pipeline is None else relax_pipeline

    build_hooks.install()  # the module may come from another process
    lowered = [mod]

    def noting(mod: tvm.IRModule) -> tvm.IRModule:
        lowered.append((_named(pipeline, target) if isinstance(pipeline, str) else pipeline)(mod))
        return lowered[-1]

    def build() -> tvm.runtime.Executable:
        return tvm.compile(mod, target, relax_pipeline=noting, tir_pipeline=tir_pipeline)

    executable = _with_machine_code(build, target) if target.kind.name == "cuda" else build()
    if isinstance(mod, tvm.IRModule):
        executable.lowered = lowered[-1]  # for explain_module
    return executable


def _named(pipeline: str, target: Target) -> Pass:
    """Return the Relax pipeline that `tvm.compile` takes that name for."""
    if pipeline == "default" and "gpu" in target.keys:
        with suppress(ValueError):  # TVM has none for that kind of GPU
            return relax.get_default_pipeline(target)
    return relax.get_pipeline(pipeline)


def _with_machine_code(
    build: Callable[[], tvm.runtime.Executable], target: Target
) -> tvm.runtime.Executable:
    arch = str(target.attrs["arch"])
    to_cubin = _cuda_compiler(arch)
    if is_runtime_loaded():
        with nvrtc.compiling_for(arch, to_cubin):
            return build()
    with _compiling_aside(to_cubin) as programs:
        built = build()
    kind = _CrossBuiltModel if isinstance(built, relax.VMExecutable) else _CrossBuilt
    executable = kind(built.mod)
    executable.programs = programs
    return executable


def _completed(target: Target | dict | str, no_gpu: str | None) -> Target:
    """Give a CUDA target the GPU's architecture if it names none. TVM would assume sm_50."""
    config = {"kind": "cuda"} if isinstance(target, str) and target == "cuda" else target
    if not isinstance(config, dict) or config.get("kind") != "cuda":
        return Target(target)
    if "arch" in config:
        return Target({"max_shared_memory_per_block": _SHARED_BYTES} | config)
    if no_gpu:
        raise ValueError(
            f"the target names no architecture, and {no_gpu}; "
            'give one such as {"kind": "cuda", "arch": "sm_90"}'
        )
    arch = "sm_" + tvm.cuda().compute_version.replace(".", "")
    return _completed(config | {"arch": arch}, no_gpu)


def _cuda_compiler(arch: str) -> Callable[[str], bytes]:
    """Return TVM's own call of NVRTC, or else of nvcc, as a function from source to a cubin."""
    # It changes no instruction. Nsight and the stand-in driver read the PTX that it leaves.
    line_info = "-lineinfo"
    no_nvrtc = nvrtc.unavailable()
    if no_nvrtc and not shutil.which("nvcc"):
        raise RuntimeError(f"there is no CUDA compiler: nvcc is not on the PATH, and {no_nvrtc}")

    def with_nvcc(source: str) -> bytes:
        with Target({"kind": "cuda", "arch": arch}):
            return bytes(nvcc.compile_cuda(source, "cubin", arch, [line_info], compiler="nvcc"))

    def with_nvrtc(source: str) -> bytes:
        headers = nvrtc.include_dirs()
        options = [line_info, *(f"-I{folder}" for folder in headers)]
        # TVM looks for the headers in a toolkit only, and NVIDIA's wheels are laid out like one.
        with _ENVIRONMENT, patch.dict(os.environ, CUDA_PATH=str(headers[0].parent)):
            return bytes(nvcc.compile_cuda(source, "cubin", arch, options, compiler="nvrtc"))

    wants_nvcc = os.environ.get("TVM_CUDA_COMPILE_MODE", "").lower() == "nvcc"
    return with_nvcc if no_nvrtc or wants_nvcc else with_nvrtc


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
