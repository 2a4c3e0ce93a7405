"""Builds a decoder's library with stock's kernels and with ours, for the `step` stage."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.ir.transform import Pass
from tvm.target import Target

from .. import compat
from ..cuda import nvrtc
from ..decoder import from_transformers
from ..decoder.marks import STEP_ATTRIBUTE
from ..pipeline import get_pipeline, passes_to_executable, stock_passes_to_kernels, stock_scheduling
from ..profile.compiling.builder import Builder
from ..profile.records import STOCK, Argument, Invocation, Kernel, Profile, Variant
from ..profile.run.bundle import Code, write_bundle
from ..rule import dependent_launch_lack
from ..workarounds.power import with_safe_powers
from ..writes.bindings import outermost_bindings
from . import contents
from .step_recipe import DTYPE, Recipe, Weight, random_decoder, text_of

# So many first elements tell the weights apart.
_TELLING_ELEMENTS = 16


def export_whole_step(
    folder: Path, name: str, config: dict[str, Any], contexts: tuple[int, ...], arch: str
) -> None:
    target = Builder.for_kind("cuda", arch).target
    model, drawn = random_decoder(config)
    mod, weights = from_transformers(model, max(contexts))
    recipe = Recipe(config, _runs_of(weights, drawn))
    del weights

    pipelines = {contents.PIPELINE: get_pipeline(target), STOCK: _stock_pipeline(target)}
    if not dependent_launch_lack(target):
        pipelines[f"{contents.PIPELINE} PDL"] = get_pipeline(target, dependent_launch=True)
    libraries, cubins, variants = {}, {}, []
    for variant, pipeline in pipelines.items():
        counter = _KernelCalls()
        library = variant.replace(" ", "_")
        with tvm.transform.PassContext(instruments=[counter]), target, nvrtc.compiling_for(arch):
            libraries[library] = tvm.compile(mod, target, relax_pipeline=pipeline)
        source = libraries[library].mod.imports[0].imports[0].inspect_source("cuda")
        cubins[source] = nvrtc.compile_cuda(source, arch).cubin
        variants.append(
            Variant(variant, [Invocation(library, [])], code={"launches": counter.count})
        )

    kernels = [
        Kernel(
            "Decode", f"context {context}", 1, 0, [Argument([context], "int64", "input")], variants
        )
        for context in contexts
    ]
    title = f"One token of a decoder with the shape of {name}, {DTYPE}, random weights"
    environment = {"compiled with": f"TVM {tvm.__version__} and NVRTC {nvrtc.version()} for {arch}"}
    write_bundle(
        folder, Profile(title, "cuda", arch, kernels, environment), Code(libraries, cubins)
    )
    (folder / contents.RECIPE).write_text(json.dumps(asdict(recipe)), encoding="utf-8")
    model.float()
    for context in contexts:
        np.save(folder / contents.LOGITS.format(context), _logits(model, config, context))


def _stock_pipeline(target: Target) -> Pass:
    """Return `get_pipeline` without FuseNorms and the rule, so that only those are credited."""

    @tirx.transform.prim_func_pass(opt_level=0, name="SafePowers")
    def safe_powers(func: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
        return with_safe_powers(func)  # or fast math would make the squares NaN

    passes = [*stock_passes_to_kernels(target), safe_powers, *stock_scheduling(target)]
    return tvm.transform.Sequential([*passes, *passes_to_executable(target)])


def _runs_of(weights: dict[str, tvm.runtime.Tensor], drawn: list[Weight]) -> dict[str, Weight]:
    """Return where each of the library's weights starts among the random numbers."""

    def beginning(values: np.ndarray) -> bytes:
        return values.flat[:_TELLING_ELEMENTS].tobytes()

    starts = {beginning(weight.values()): weight.start for weight in drawn}
    return {
        name: Weight(list(tensor.shape), starts[beginning(tensor.numpy())])
        for name, tensor in weights.items()
    }


def _logits(model: Any, config: dict[str, Any], context: int) -> np.ndarray:
    import torch

    prompt, warm_up, _ = text_of(config, context)
    output = model(torch.tensor([prompt + warm_up]), use_cache=False, logits_to_keep=1)
    return np.asarray(output.logits.flatten())


@tvm.ir.instrument.pass_instrument
class _KernelCalls:
    """Counts those of a token, once reshapes have become views."""

    count = 0

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        if info.name == "RewriteDataflowReshape":
            (step,) = (f for f in mod.functions.values() if f.attrs.get(STEP_ATTRIBUTE) == "decode")
            operators = (compat.op_name(binding.value) for binding in outermost_bindings(step))
            self.count = sum(name in compat.TIR_CALLS for name in operators)
