"""The flag on mlc-llm's own compiler. It runs wherever mlc-llm can be imported."""

import json
import re
from dataclasses import dataclass

import pytest
import tvm
import tvm_ffi
from tvm import relax

from tvm_norm_rule import nvrtc
from tvm_norm_rule.fuse.stock import op_name
from tvm_norm_rule.mlc import main
from tvm_norm_rule.pipeline import explain_kernels

pytest.importorskip("mlc_llm", reason="mlc-llm is not installed")

DEVICE = {"kind": "cuda", "arch": "sm_90"}
MODELS = {
    "llama-2": ("llama2_7b", "q4f16_1", ""),
    "llama-2, two shards": ("llama2_7b", "q4f16_1", "tensor_parallel_shards=2"),
    "qwen3": ("qwen3_0.6b", "q4f16_1", ""),
    "gemma-3": ("gemma3_1b_it", "q4f16_1", ""),
    "gpt2": ("gpt2", "q0f16", ""),
}


@dataclass
class Build:
    mod: tvm.IRModule = None  # with every kernel scheduled
    source: str = ""

    def kernels_of(self, name):
        pattern = rf'^extern "C" __global__ [^;\n]* {name}_kernel(?:_\d+)?\([^;\n]*\{{\n.*?^\}}'
        return re.findall(pattern, self.source, re.M | re.S)

    def launches(self, function):
        values = [b.value for block in self.mod[function].body.blocks for b in block.bindings]
        own = [
            len(self.kernels_of(v.args[0].name_hint)) for v in values if op_name(v) == "call_tir"
        ]
        assert all(own)
        return sum(own) + sum(op_name(value) == "call_dps_packed" for value in values)


def build(folder, preset, quantization, overrides, flag, monkeypatch):
    import mlc_llm.compiler_pass  # noqa: F401
    from mlc_llm.model.model_preset import MODEL_PRESETS

    config = json.loads(json.dumps(MODEL_PRESETS[preset]))
    text = config.get("text_config", config)
    text["n_layer" if "n_layer" in text else "num_hidden_layers"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    result, original = Build(), relax.pipeline.PIPELINE_MAP["mlc_llm"]

    @tvm.ir.instrument.pass_instrument
    class Spy:
        def run_after_pass(self, mod, info):
            if info.name == "RewriteDataflowReshape":
                result.mod = mod.clone()

    def spied(**options):
        context = tvm.transform.PassContext.current()
        context.override_instruments([Spy()])
        return original(**options)

    def keep_source(source, _):
        result.source += str(source)
        return source

    output = folder / f"model{flag}.so"
    argv = [
        "compile",
        str(folder / "config.json"),
        "--quantization",
        quantization,
        "-o",
        str(output),
    ]
    argv += [
        "--device",
        json.dumps(DEVICE),
        "--overrides",
        overrides,
        "--opt",
        f"O0;norm_rule={flag}",
    ]
    tvm.register_global_func("tvm_callback_cuda_postproc", keep_source, override=True)
    try:
        with monkeypatch.context() as patch:
            patch.setitem(relax.pipeline.PIPELINE_MAP, "mlc_llm", spied)
            assert main(argv) == 0
    finally:
        tvm_ffi.remove_global_func("tvm_callback_cuda_postproc")
    assert output.stat().st_size
    return result


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_every_norm_is_ours_and_no_launch_is_added(model, tmp_path, monkeypatch, capsys):
    stock, ours = (build(tmp_path, *model, flag, monkeypatch) for flag in (0, 1))
    report = capsys.readouterr().err.splitlines()[-1]
    norms = list(explain_kernels(ours.mod, tvm.target.Target(DEVICE)))
    assert norms and report == f"norm_rule: {len(norms)} norm kernels taken; declined: none"

    kernels = [kernel for name in norms for kernel in ours.kernels_of(name)]
    assert len(kernels) == len(norms) and all("__shfl_xor_sync" in kernel for kernel in kernels)
    header = ours.source[: ours.source.index('extern "C" __global__')]
    code = nvrtc.compile_cuda(header + "\n".join(kernels), DEVICE["arch"])
    assert set(code.accesses) == {16} and code.counts.spill_bytes == 0

    for function in ("prefill", "decode", "batch_decode"):
        assert ours.launches(function) <= stock.launches(function)
    print(
        report, "| launches a decode step:", stock.launches("decode"), "->", ours.launches("decode")
    )
