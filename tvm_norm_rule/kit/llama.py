"""Builds transformers' Llama with TVM's pipeline and with ours, for the whole step's bundle."""

from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from .. import nvrtc
from ..compat import op_name
from ..frontend.torch_import import from_exported_program
from ..pipeline import get_pipeline
from ..profile.compiling.builder import HOST, Builder
from ..profile.records import STOCK, Argument, Invocation, Kernel, Profile, Variant
from ..profile.run.bundle import Code, write_bundle
from ..rule import dependent_launch_lack
from .contents import PIPELINE
from .whole_step import draw_arguments


def export_whole_step(
    folder: Path, title: str, config: dict[str, Any], lengths: tuple[int, ...], arch: str
) -> None:
    target = Builder.for_kind("cuda", arch).target
    kernels = []
    libraries = {}
    cubins = {}
    pipelines: dict[str, Any] = {PIPELINE: get_pipeline, STOCK: relax.get_default_pipeline}
    if not dependent_launch_lack(target):
        pipelines[f"{PIPELINE} PDL"] = partial(get_pipeline, dependent_launch=True)
    for length in lengths:
        mod, arguments, logits = _imported(config, length)
        variants = []
        for name, pipeline in pipelines.items():
            counter = _KernelCalls()
            library = f"{name}_{length}".replace(" ", "_")
            with tvm.transform.PassContext(instruments=[counter]), nvrtc.compiling_for(arch):
                libraries[library] = tvm.compile(mod, target, relax_pipeline=pipeline(target))
            source = libraries[library].mod.imports[0].imports[0].inspect_source("cuda")
            cubins[source] = nvrtc.compile_cuda(source, arch).cubin
            variants.append(
                Variant(name, [Invocation(library, [])], code={"launches": counter.count})
            )
        libraries[f"logits_{length}"] = _constant(logits)
        name = f"{length} tokens" if length > 1 else "1 token"
        kernels.append(Kernel("Step", name, 1, 0, arguments, variants, f"logits_{length}"))
    environment = {"compiled with": f"TVM {tvm.__version__} and NVRTC {nvrtc.version()} for {arch}"}
    profile = Profile(title, "cuda", arch, kernels, environment)
    write_bundle(folder, profile, Code(libraries, cubins))


def _imported(config: dict[str, Any], length: int) -> tuple[tvm.IRModule, list[Argument], Any]:
    """Return the float16 model, its arguments, and PyTorch's float32 logits for their values."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # The importer gives a tied weight an argument for each of its names.
    config = config | {"tie_word_embeddings": False}

    class NextLogits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config), attn_implementation="eager"
            )

        def forward(self, tokens: Any, mask: Any) -> Any:
            return self.model(tokens, attention_mask=mask, use_cache=False, logits_to_keep=1).logits

    model = NextLogits().eval().requires_grad_(False)
    arguments = [
        Argument([1, length], "int64", "input"),
        Argument([1, 1, length, length], "float16", "input"),
        *(Argument(list(weight.shape), "float16", "input") for weight in model.parameters()),
    ]
    tokens, mask, *weights = map(torch.from_numpy, draw_arguments(arguments))
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.copy_(weight)
    logits = model(tokens, mask.float()).numpy()
    for parameter in model.parameters():  # `half()` would also round the rotary frequencies
        parameter.data = parameter.data.half()
    mod = from_exported_program(
        torch.export.export(model, (tokens, mask)), keep_params_as_input=True
    )
    return relax.frontend.detach_params(mod)[0], arguments, logits


def _constant(array: Any) -> Any:
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        builder.emit_func_output(relax.const(array))
    return tvm.compile(builder.get(), HOST)


@tvm.ir.instrument.pass_instrument
class _KernelCalls:
    """Counts them once reshapes have become views."""

    count = 0

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        if info.name == "RewriteDataflowReshape":
            bindings = (binding for block in mod["main"].body.blocks for binding in block.bindings)
            self.count = sum(op_name(binding.value) == "call_tir" for binding in bindings)
