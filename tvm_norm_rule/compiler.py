"""`tvm.compile` for CUDA that needs neither a toolkit nor a GPU in the build machine."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.support import nvcc
from tvm.target import Target

from .codegen import build_hooks
from .cuda import nvrtc
from .cuda.runtime import is_runtime_loaded, missing_gpu
from .pipeline import get_pipeline
from .progress import working_on
from .schedule.plan import Asked
from .workarounds.cross_build import cross_built

# Every architecture grants a block this much. dlight warns if it is not told.
_SHARED_BYTES = 48 << 10


@working_on("building")
def compile(
    mod: tvm.IRModule,
    target: Target | dict | str = "cuda",
    *,
    relax_pipeline: Pass | Callable | str | None = None,
    tir_pipeline: str = "default",
    plan: Asked = None,
    dependent_launch: bool = False,
) -> tvm.runtime.Executable:
    """Build `mod` as `tvm.compile` does, by default with `get_pipeline(target)`.

    The target "cuda" is this machine's GPU. For another, name its architecture:
    `{"kind": "cuda", "arch": "sm_90"}`. A toolkit is not needed if the `cuda` extra is installed.
    The result's `export_library` writes machine code, so loading it needs no compiler either.
    `plan` and `dependent_launch` are the options of `get_pipeline`.
    """
    no_gpu = missing_gpu()
    target = _completed(target, no_gpu)
    if relax_pipeline is not None and (plan is not None or dependent_launch):
        raise ValueError("give `plan` and `dependent_launch` to the rule in your `relax_pipeline`")
    pipeline = relax_pipeline
    if pipeline is None:
        pipeline = get_pipeline(target, plan=plan, dependent_launch=dependent_launch)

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
    return cross_built(build, to_cubin)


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
    """Return NVRTC, or else nvcc, as a function from source to a cubin."""
    no_nvrtc = nvrtc.unavailable()
    if no_nvrtc and not shutil.which("nvcc"):
        raise RuntimeError(f"there is no CUDA compiler: nvcc is not on the PATH, and {no_nvrtc}")

    @working_on("running nvcc")
    def with_nvcc(source: str) -> bytes:
        with Target({"kind": "cuda", "arch": arch}):
            return bytes(
                nvcc.compile_cuda(source, "cubin", arch, [nvrtc.LINE_INFO], compiler="nvcc")
            )

    @working_on("running NVRTC")
    def with_nvrtc(source: str) -> bytes:
        return nvrtc.compile_cuda(source, arch).cubin

    wants_nvcc = os.environ.get("TVM_CUDA_COMPILE_MODE", "").lower() == "nvcc"
    return with_nvcc if no_nvrtc or wants_nvcc else with_nvrtc
