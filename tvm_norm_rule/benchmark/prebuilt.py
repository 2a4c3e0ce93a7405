"""quack and FlashInfer as peers, from tvm-ffi libraries. These need neither a compiler nor PyTorch.

A kit's library has their CuTe DSL kernels, with a function for each operator, type and width.
FlashInfer's own library has its CUDA backend, with one function for each operator.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tvm
import tvm_ffi
from tvm.runtime import Tensor

from ..profile.records import (
    FLASHINFER,
    FLASHINFER_CUDA,
    FLASHINFER_CUDA_PDL,
    FLASHINFER_PDL,
    QUACK,
    Argument,
    Case,
    first_line,
)
from ..profile.run.machine import Machine, has_dependent_launch
from ..profile.run.runners import NotCovered, Peers, Runner, tvm_stream
from ..stored import ProfileError
from .cases import EPS, require_row_op

_CUDA_BACKEND = {
    "rms_norm": "rmsnorm",
    "layer_norm": "layernorm",
    "add_rms_norm": "fused_add_rmsnorm",
}

# From a library, a case and its tensors to the call of a peer's kernel. It may raise NotCovered.
_Binding = Callable[[tvm_ffi.Module, Case, list[Tensor]], Callable[[], object]]


def function_name(peer: str, op: str, dtype: str, width: int) -> str:
    return f"{peer.lower().replace(' ', '_')}_{op}_{dtype}_{width}"


def versions_file(library: Path) -> Path:
    return library.with_suffix(".txt")


def add_cute_library(peers: Peers, path: Path, machine: Machine) -> None:
    try:
        library = tvm_ffi.load_module(path.absolute())
    except RuntimeError as error:
        peers.notes.append(f"The compiled quack and FlashInfer did not load: {first_line(error)}.")
        return
    peers.versions.append(versions_file(path).read_text(encoding="utf-8"))
    peers.notes.append(
        f"{QUACK} and {FLASHINFER} are their CuTe DSL kernels, compiled ahead of time. Their "
        f"layer_norm has float32 weights. {FLASHINFER_PDL} has PDL on."
    )
    for peer in (QUACK, FLASHINFER, FLASHINFER_PDL):
        peers.found[peer] = partial(_runner, peer, library, machine.device)


def add_flashinfer_library(peers: Peers, path: Path, machine: Machine) -> None:
    try:
        library = tvm_ffi.load_module(path.absolute())
        for name in _CUDA_BACKEND.values():
            library.get_function(name)
    except (RuntimeError, AttributeError) as error:
        raise ProfileError(
            f"{path} is not FlashInfer's norm library: {first_line(error)}"
        ) from error
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    peers.versions.append(f"FlashInfer's library {path.name} (SHA-256 {digest})")
    peers.notes.append(f"{FLASHINFER_CUDA} is FlashInfer's CUDA backend, with PDL off.")
    found = [FLASHINFER_CUDA]
    if has_dependent_launch(machine):
        peers.notes.append(f"{FLASHINFER_CUDA_PDL} is the same with PDL on.")
        found.append(FLASHINFER_CUDA_PDL)
    else:
        peers.notes.append(f"{FLASHINFER_CUDA_PDL} was left out: PDL needs sm_90.")
    for peer in found:
        peers.found[peer] = partial(_runner, peer, library, machine.device)


def _runner(
    peer: str,
    library: tvm_ffi.Module,
    device: tvm.runtime.Device,
    case: Case,
    _: list[Argument],
    sets: list[list],
) -> Runner:
    require_row_op(case)
    calls = [_BINDINGS[peer](library, case, _as_matrices(tensors)) for tensors in sets]
    outputs = sets[0][-2:] if case.op == "add_rms_norm" else sets[0][-1:]
    return Runner(calls, lambda: outputs, partial(tvm_stream, device))


def _as_matrices(tensors: list[Tensor]) -> list[Tensor]:
    """Drop the sweep's leading axis of one sample, which the peers' kernels do not have."""
    return [t._create_view(t.shape[-2:]) if len(t.shape) > 1 else t for t in tensors]


def _in_float32(weight: Tensor) -> Tensor:
    return tvm.runtime.tensor(weight.numpy().astype("float32"), weight.device)


def _cute_kernel(peer: str, library: tvm_ffi.Module, case: Case) -> tvm_ffi.Function:
    name = function_name(peer, case.op, case.dtype, case.width)
    if not library.implements_function(name):
        raise NotCovered("it was not installed where the kit was packed")
    return library[name]


def _quack(library: tvm_ffi.Module, case: Case, tensors: list[Tensor]) -> Callable[[], object]:
    kernel = _cute_kernel(QUACK, library, case)
    bias = residual = total = rstd = mean = None
    if case.op == "rms_norm":
        x, weight, y = tensors
    elif case.op == "layer_norm":
        x, *affine, y = tensors
        weight, bias = map(_in_float32, affine)
    else:
        x, residual, weight, y, total = tensors
    return partial(kernel, x, weight, bias, residual, y, total, rstd, mean, EPS)


def _flashinfer_cute(
    peer: str, library: tvm_ffi.Module, case: Case, tensors: list[Tensor]
) -> Callable[[], object]:
    kernel = _cute_kernel(peer, library, case)
    # Only this kernel of FlashInfer's takes its output last.
    ordered = tensors if case.op == "rms_norm" else _in_flashinfers_order(case, tensors)
    return partial(kernel, *ordered, case.rows, EPS)


def _flashinfer_cuda(
    library: tvm_ffi.Module, case: Case, tensors: list[Tensor], dependent_launch: bool
) -> Callable[[], object]:
    if case.op == "layer_norm" and dependent_launch:
        raise NotCovered("its layer_norm has no PDL")
    if case.op == "layer_norm" and case.dtype != "bfloat16":
        raise NotCovered("its layer_norm takes bfloat16 only")
    if case.dtype == "float32":
        raise NotCovered("it takes 16-bit types only")
    numbers = [EPS] if case.op == "layer_norm" else [EPS, dependent_launch]
    return partial(library[_CUDA_BACKEND[case.op]], *_in_flashinfers_order(case, tensors), *numbers)


def _in_flashinfers_order(case: Case, tensors: list[Tensor]) -> list[Tensor]:
    if case.op == "rms_norm":
        x, weight, y = tensors
        return [y, x, weight]
    if case.op == "layer_norm":
        x, *affine, y = tensors
        return [y, x, *map(_in_float32, affine)]
    x, residual, weight, y, total = tensors
    return [x.copyto(y), residual.copyto(total), weight]  # it works in place


_BINDINGS: dict[str, _Binding] = {
    QUACK: _quack,
    FLASHINFER: partial(_flashinfer_cute, FLASHINFER),
    FLASHINFER_PDL: partial(_flashinfer_cute, FLASHINFER_PDL),
    FLASHINFER_CUDA: partial(_flashinfer_cuda, dependent_launch=False),
    FLASHINFER_CUDA_PDL: partial(_flashinfer_cuda, dependent_launch=True),
}
