"""Pretrained models through get_pipeline, the Relax VM and TVM's CUDA runtime."""

import numpy as np
import pytest
import tvm
from support.cuda import Model
from tvm import relax

from tvm_norm_rule import from_onnx, pipeline, torch_convert_map

pytestmark = pytest.mark.models
PROMPT = "The capital of France is"


class Decoder:
    """The first two layers of a language model, built once for every length."""

    def __init__(self, name, dtype):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from tvm.relax.frontend.torch import from_exported_program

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
        imported = from_exported_program(
            program, keep_params_as_input=True, custom_convert_map=torch_convert_map()
        )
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


def test_gpt2_is_right_and_would_be_nan_if_its_cube_were_not_mended(monkeypatch):
    decoder = Decoder("distilbert/distilgpt2", "float32")
    got, want = decoder.logits(Model(decoder.mod), decoder.prompt)
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max(), equal_nan=False)

    monkeypatch.setattr(pipeline, "MendPowers", lambda: tvm.transform.Sequential([]))
    assert np.isnan(decoder.logits(Model(decoder.mod), decoder.prompt)[0]).all()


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
