"""Pretrained models through get_pipeline, the Relax VM and TVM's CUDA runtime."""

from collections import OrderedDict

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Model
from support.profiling import run, run_json
from tvm import relax

from tvm_norm_rule import explain_module, from_exported_program, from_onnx

pytestmark = pytest.mark.models
PROMPT = "The capital of France is"


class Decoder:
    """The first two layers of a language model, built once for every length."""

    def __init__(self, name, dtype):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        class NextLogits(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = AutoModelForCausalLM.from_pretrained(
                    name, dtype=dtype, attn_implementation="eager", num_hidden_layers=2
                )

            def forward(self, tokens, mask):
                return self.model(
                    tokens, attention_mask=mask, use_cache=False, logits_to_keep=1
                ).logits

        self.reference, self.dtype = NextLogits().eval(), dtype
        self.prompt = AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
        n = torch.export.Dim("n", min=2, max=512)
        program = torch.export.export(
            self.reference, self._inputs(self.prompt), dynamic_shapes=({1: n}, {2: n, 3: n})
        )
        imported = from_exported_program(program, keep_params_as_input=True)
        self.mod, params = relax.frontend.detach_params(imported)
        self.weights = [tensor.copyto(tvm.cuda()) for tensor in params["main"]]

    def _inputs(self, tokens):
        import torch

        mask = np.triu(np.full((1, 1, len(tokens), len(tokens)), -6e4, self.dtype), 1)
        return torch.tensor([tokens]), torch.from_numpy(mask)

    def logits(self, built, tokens):
        """Ours, and PyTorch's."""
        inputs = self._inputs(tokens)
        (got,) = built.run(*(tensor.numpy() for tensor in inputs), *self.weights)
        return got, self.reference(*inputs).detach().numpy()


def test_smollm2_in_float16_continues_a_prompt_with_one_build():
    decoder = Decoder("HuggingFaceTB/SmolLM2-135M-Instruct", "float16")
    built, tokens = Model(decoder.mod), decoder.prompt
    for _ in range(2):
        got, want = decoder.logits(built, tokens)
        assert got.dtype == np.float16 and got.argmax() == want.argmax()
        np.testing.assert_allclose(got, want, atol=0.01 * abs(want).max())
        tokens = [*tokens, int(got.argmax())]


def test_gpt2_is_right_where_stock_has_nan_from_its_cube():
    decoder = Decoder("distilbert/distilgpt2", "float32")
    got, want = decoder.logits(Model(decoder.mod), decoder.prompt)
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max(), equal_nan=False)

    stock = Model(decoder.mod, relax.get_default_pipeline)
    assert np.isnan(decoder.logits(stock, decoder.prompt)[0]).all()


def test_minilm_from_its_onnx_file():
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    path, sentences = hf_hub_download(name, "onnx/model.onnx"), [PROMPT, "Norms are small."]
    feed = dict(AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="np"))
    session = onnxruntime.InferenceSession(path)
    mod, params = relax.frontend.detach_params(
        from_onnx(onnx.load(path), keep_params_in_input=True)
    )
    weights = [tensor.copyto(tvm.cuda()) for tensor in params["main"]]
    (got,) = Model(mod).run(*(feed[given.name] for given in session.get_inputs()), *weights)
    np.testing.assert_allclose(got, session.run(None, feed)[0], atol=1e-4, equal_nan=False)


def test_minilm_is_profiled_from_its_onnx_file(capsys, no_gpu):
    from huggingface_hub import hf_hub_download

    model = ("--model", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    status, _, err = run(capsys, *model)
    assert status == 2 and "--size batch_size=N sequence_length=N" in err
    profile = run_json(capsys, *model, "--size", "batch_size=2", "sequence_length=16")
    norms = [kernel for kernel in profile["kernels"] if kernel["reference"]]
    assert sum(kernel["count"] for kernel in norms) == 13
    assert all("LayerNorm" in kernel["name"] for kernel in norms)
    launches = next(row for row in profile["tables"]["Whole step"] if row["what"] == "Launches")
    assert launches["rule"] <= launches["stock"] - 13


def test_an_exported_program_is_profiled_from_its_file(tmp_path, capsys, no_gpu):
    import torch

    layers = {"up": torch.nn.Linear(32, 64), "q_norm": torch.nn.RMSNorm(64)}
    module, path = torch.nn.Sequential(OrderedDict(layers)), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(module, (torch.zeros(4, 32),)), path)
    assert [k["name"] for k in run_json(capsys, "--model", path)["kernels"]] == ["up", "q_norm"]
    path.write_bytes(path.read_bytes()[:500])
    status, _, err = run(capsys, "--model", path)
    assert status == 2 and "Traceback" not in err and "cannot load" in err.splitlines()[-1]


def resnet_block(torch):
    from diffusers.models.resnet import ResnetBlock2D

    block = ResnetBlock2D(in_channels=64, out_channels=96, temb_channels=32)
    return block, (torch.randn(2, 64, 8, 8), torch.randn(2, 32)), 2


def convnext(torch):
    from transformers import ConvNextConfig, ConvNextModel

    class Features(ConvNextModel):
        def forward(self, pixels):
            return super().forward(pixels).pooler_output

    config = ConvNextConfig(
        num_stages=2, depths=[1, 1], hidden_sizes=[32, 64], layer_scale_init_value=1.0
    )
    return Features(config), (torch.randn(1, 3, 32, 32),), 5


@pytest.mark.parametrize("make", [resnet_block, convnext])
def test_a_vision_block_with_seeded_weights_matches_pytorch(make):
    import torch

    torch.manual_seed(0)
    module, inputs, norms = make(torch)
    for parameter in module.eval().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    program = torch.export.export(module, inputs)
    mod = from_exported_program(program)
    verdicts = explain_module(mod, TARGET)
    assert len(verdicts) == norms and all(verdicts.values())
    (got,), want = Model(mod).run(*(x.numpy() for x in inputs)), module(*inputs).detach().numpy()
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max(), equal_nan=False)


@pytest.mark.parametrize("decomposed", [False, True])
def test_group_norm_without_weights_and_amax_from_pytorch(decomposed):
    import torch

    class Scaled(torch.nn.Module):
        def forward(self, x):
            y = torch.nn.functional.group_norm(x, 2).view(3, 2, -1)
            return y / y.abs().amax(-1, keepdim=True)

    x = 80000 + torch.arange(3 * 8 * 16.0).remainder(4).view(3, 8, 16)
    program = torch.export.export(Scaled(), (x,))
    program = program.run_decompositions() if decomposed else program
    model = Model(from_exported_program(program))
    (got,) = model.run(x.numpy())
    np.testing.assert_allclose(got, np.resize([-1, -1 / 3, 1 / 3, 1], got.shape), atol=1e-4)
    assert model.launches in (1, None)
