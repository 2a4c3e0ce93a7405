"""Compiles the CuTe DSL norms of quack and FlashInfer for an H100, on a machine without a GPU.

Neither has a public way to compile without launching, so this follows quack 0.6.5 and FlashInfer
0.7.8. Both read `ENVIRONMENT` when they are imported.
"""

from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from ..patching import with_attributes

ARCH = "sm_90"
ENVIRONMENT = {
    "CUTE_DSL_ARCH": "sm_90a",
    "CUTE_DSL_NO_CACHE": "1",
    "QUACK_ARCH": "90",
    "QUACK_CACHE_ENABLED": "0",
}
PACKAGES = {"quack": "quack-kernels", "flashinfer": "flashinfer-python"}  # by their modules
_H100 = SimpleNamespace(shared_memory_per_block_optin=227 << 10)


def installed() -> list[str]:
    return [module for module in PACKAGES if find_spec(module)]


def versions() -> list[str]:
    """Return each installed peer with its version, and then their compiler's."""
    packages = [PACKAGES[module] for module in installed()]
    packages += ["nvidia-cutlass-dsl"] if packages else []
    return [f"{package} {metadata.version(package)}" for package in packages]


def compile_quack(op: str, dtype: str, width: int) -> Any:
    from cutlass import BFloat16, Float16, Float32
    from quack.rmsnorm import _compile_rmsnorm_fwd

    row = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32}[dtype]
    is_layer = op == "layer_norm"
    residual = row if op == "add_rms_norm" else None
    weight, bias = (Float32, Float32) if is_layer else (row, None)
    types = (row, row, residual, weight, bias, residual)
    return _compile_rmsnorm_fwd(*types, width, False, False, is_layer, False)


def compile_flashinfer(op: str, dtype: str, width: int, dependent_launch: bool = False) -> Any:
    from flashinfer.norm.kernels import fused_add_rmsnorm, layernorm, rmsnorm

    with as_if_on_an_h100():
        if op == "layer_norm":
            build = layernorm._get_compiled_layernorm_kernel
            return build(dtype, "float32", width, dependent_launch)
        if op == "rms_norm":
            build = rmsnorm._get_compiled_rmsnorm_kernel
        else:
            build = fused_add_rmsnorm._get_compiled_fused_add_rmsnorm_kernel
        return build(dtype, width, 0.0, dependent_launch, 90)


def as_if_on_an_h100() -> Any:
    """Return a context in which FlashInfer finds the GPU whose shared memory it asks for."""
    import torch

    return with_attributes(
        torch.cuda, current_device=lambda: 0, get_device_properties=lambda _: _H100
    )
