"""Loads TVM's CUDA runtime, and finds the GPU. It needs only TVM's runtime."""

import contextlib
import ctypes
from pathlib import Path

import tvm

# TVM's wheels are linked against this CUDA, and that is the first driver for it.
_CUDA_OF_TVM = 13
_FIRST_RELEASE = 580


def missing_gpu() -> str | None:
    """Load TVM's CUDA runtime, and return the reason if it has no GPU to use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver (libcuda.so.1)"
    if problem := _load_runtime():
        return _too_old(driver) or f"TVM's CUDA runtime did not load ({problem})"
    if not tvm.cuda().exist:
        return _too_old(driver) or "the NVIDIA driver finds no GPU that TVM's CUDA runtime can use"
    return None


def _too_old(driver: ctypes.CDLL) -> str | None:
    version = ctypes.c_int()  # 1000 times the major version, and 10 times the minor
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if not 0 < major < _CUDA_OF_TVM:
        return None
    return (
        f"the NVIDIA driver is for CUDA {major}.{minor}, and TVM's runtime needs one for "
        f"CUDA {_CUDA_OF_TVM} (release {_FIRST_RELEASE} or newer)"
    )


def is_runtime_loaded() -> bool:
    return tvm.get_global_func("device_api.cuda", allow_missing=True) is not None


def _load_runtime() -> str | None:
    """Load TVM's CUDA runtime.

    TVM skips it silently if libcudart is only in NVIDIA's wheel, or if it has no compiler.
    """
    if is_runtime_loaded():
        return None
    with contextlib.suppress(ImportError, RuntimeError):  # the loader may still find one
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
    try:
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    except OSError as error:
        return str(error)
    return None
