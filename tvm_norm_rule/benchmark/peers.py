"""Other libraries' norms, called through PyTorch on the sweep's own tensors."""

from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import tvm

from ..profile.records import (
    FLASHINFER,
    FLASHINFER_PDL,
    QUACK,
    TORCH,
    TORCH_COMPILE,
    Argument,
    Case,
)
from ..profile.run.bench import Settings
from ..profile.run.machine import Machine, has_dependent_launch
from ..profile.run.runners import NotCovered, Peers, Runner
from .cases import EPS, NVFP4, NVFP4_GROUP, require_row_op
from .formulas import formula
from .prebuilt import add_cute_library, add_flashinfer_library

# From the input tensors to a function that gives the outputs. It raises NotCovered for other cases.
TorchPeer = Callable[[Case, list], Callable[[], tuple]]
_BLACKWELL = (10, 0)


def available_peers(machine: Machine, settings: Settings) -> Peers:
    """Return the prebuilt peers and the installed ones that can run, and note the others."""
    peers = Peers()
    only = settings.only_peers
    if settings.cute_library:
        add_cute_library(peers, Path(settings.cute_library), machine)
    for name, (package, needs_gpu, peer) in _PEERS.items() if settings.peers else ():
        if name in peers.found or (only is not None and name not in only):
            continue
        if missing := next((p for p in ("torch", package) if find_spec(p) is None), None):
            peers.notes.append(f"{name} was left out: {missing} is not installed.")
        elif needs_gpu and not machine.is_gpu:
            peers.notes.append(f"{name} was left out: it needs a GPU.")
        elif machine.is_gpu and not _torch_sees_gpu():
            peers.notes.append(f"{name} was left out: this PyTorch cannot use the GPU.")
        elif name == FLASHINFER_PDL and not has_dependent_launch(machine):
            peers.notes.append(f"{name} was left out: PDL needs sm_90.")
        else:
            peers.found[name] = partial(_runner, peer)
    if peers.found:
        known = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
        packages = ("torch", "triton", "flashinfer-python", "quack-kernels")
        peers.versions += [f"{name} {known[name]}" for name in packages if name in known]
    if settings.flashinfer:
        add_flashinfer_library(peers, Path(settings.flashinfer), machine)
    return peers


def _torch_sees_gpu() -> bool:
    import torch

    return bool(torch.cuda.is_available())


def _runner(peer: TorchPeer, case: Case, arguments: list[Argument], sets: list[list]) -> Runner:
    import torch

    # PyTorch keeps freed memory for each stream, and every capture has a new one.
    torch.cuda.empty_cache()
    input_sets = [[v for v, a in zip(values, arguments) if a.role == "input"] for values in sets]
    _compiled.cache_clear()
    # Each set keeps its latest result, or PyTorch would write all of them to one warm buffer.
    results: dict[int, tuple] = {}

    def call_on(index: int, inputs: list) -> Callable[[], None]:
        flat = [t[0] if t.dim() > 1 else t for t in map(torch.from_dlpack, inputs)]
        run = peer(case, flat)

        def call() -> None:
            results.pop(index, None)
            results[index] = run()

        return call

    return Runner(
        calls=[call_on(index, inputs) for index, inputs in enumerate(input_sets)],
        outputs=lambda: [tvm.runtime.from_dlpack(result) for result in results[0]],
        on_stream=lambda stream: torch.cuda.stream(torch.cuda.ExternalStream(stream)),
    )


def _of_one_type(inputs: list) -> list:
    """Give the weights the row's type. They are float32 only where TVM needs that."""
    return [tensor.to(inputs[0].dtype) for tensor in inputs]


def _eager(case: Case, inputs: list) -> Callable[[], tuple]:
    return partial(formula(case.op), *_of_one_type(inputs))


@cache
def _compiled(op: str) -> Callable[..., tuple]:
    import torch

    # After a few shapes, dynamo would silently run the function eagerly.
    torch.compiler.reset()
    return torch.compile(formula(op), dynamic=False, fullgraph=True)


def _torch_compile(case: Case, inputs: list) -> Callable[[], tuple]:
    return partial(_compiled(case.op), *_of_one_type(inputs))


def _flashinfer(case: Case, inputs: list, has_pdl: bool) -> Callable[[], tuple]:
    """Say whether it has PDL, as FlashInfer would otherwise turn that on wherever it can."""
    from flashinfer import norm

    if case.op == NVFP4:
        return _flashinfer_nvfp4(inputs, has_pdl)
    require_row_op(case)
    if case.op == "rms_norm":
        return lambda: (norm.rmsnorm(*inputs, EPS, enable_pdl=has_pdl),)
    if case.op == "layer_norm":
        if has_pdl:
            raise NotCovered("its layer_norm has no PDL")
        if case.dtype != "bfloat16":
            raise NotCovered("its layer_norm takes bfloat16 only")
        weight, bias = (tensor.float() for tensor in inputs[1:])
        return lambda: (norm.layernorm(inputs[0], weight, bias, EPS),)
    x, residual = (tensor.clone() for tensor in inputs[:2])  # it works in place

    def run() -> tuple:
        norm.fused_add_rmsnorm(x, residual, inputs[2], EPS, enable_pdl=has_pdl)
        return x, residual

    return run


def _flashinfer_nvfp4(inputs: list, has_pdl: bool) -> Callable[[], tuple]:
    import torch

    if torch.cuda.get_device_capability() < _BLACKWELL:
        raise NotCovered("its rmsnorm_fp4quant needs sm_100")
    from flashinfer.cute_dsl import rmsnorm_fp4quant

    def run() -> tuple:
        codes, scale = rmsnorm_fp4quant(
            *inputs, eps=EPS, block_size=NVFP4_GROUP, enable_pdl=has_pdl
        )
        return scale, codes.view(torch.uint8)

    return run


def _quack(case: Case, inputs: list) -> Callable[[], tuple]:
    from quack.rmsnorm import layernorm_fwd, rmsnorm_fwd

    require_row_op(case)
    if case.op == "rms_norm":
        return lambda: rmsnorm_fwd(*inputs, eps=EPS)[:1]
    if case.op == "layer_norm":
        weight, bias = (tensor.float() for tensor in inputs[1:])  # it takes no other type
        return lambda: (layernorm_fwd(inputs[0], weight, bias, eps=EPS),)
    return lambda: rmsnorm_fwd(inputs[0], inputs[2], residual=inputs[1], eps=EPS)[:2]


_PEERS: dict[str, tuple[str, bool, TorchPeer]] = {
    TORCH: ("torch", False, _eager),
    TORCH_COMPILE: ("torch", False, _torch_compile),
    FLASHINFER: ("flashinfer", True, partial(_flashinfer, has_pdl=False)),
    FLASHINFER_PDL: ("flashinfer", True, partial(_flashinfer, has_pdl=True)),
    QUACK: ("quack", True, _quack),
}
