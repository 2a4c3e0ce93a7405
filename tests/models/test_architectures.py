"""Unlike architectures of transformers, two narrow layers each, from PyTorch to a CUDA result."""

import runpy

import numpy as np
import pytest
from support.cuda import TARGET, Model
from support.programs import ROOT
from tvm import relax

from tvm_norm_rule import explain_module, from_exported_program

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]

# Each with what sets it apart.
ARCHITECTURES = {
    "gemma3_text": "four norms a layer, norms of q and k, and a sliding mask",
    "olmo2": "norms behind the sublayers, and over all heads",
    "cohere": "a spelled-out layer norm, and a rotation of pairs",
    "phi3": "packed projections, and empty tensors",
    "deepseek_v3": "latent attention, and experts picked by an unsorted topk",
    "qwen3_next": "gated norms and L2 norms in a linear attention",
    "bamba": "a state-space layer, with negative indices",
    "t5": "an encoder and a decoder, with clamps around the norms",
    "deberta": "a layer norm that casts there and back",
    "segformer": "norms between pictures and tokens",
    "convnextv2": "channels first, and the global response norm",
    "poolformer": "a group norm with one group",
}
TOLERANCE = 0.02  # of the output's length, in float16


@pytest.fixture(scope="module")
def step_of():
    return runpy.run_path(str(ROOT / "examples/architectures.py"))["Step"]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_norm_is_taken_and_the_result_is_pytorchs(step_of, model_type):
    import torch

    torch.manual_seed(0)
    step = step_of(model_type)
    for weight in step.parameters():
        if weight.unique().numel() == 1:  # a norm's ones and zeros would hide a misplaced weight
            weight += 0.1 * torch.randn_like(weight)
    x = step.random_input()
    mod = from_exported_program(torch.export.export(step, (x,)), keep_params_as_input=True)
    mod, weights = relax.frontend.detach_params(mod)

    verdicts = explain_module(mod, TARGET)
    assert verdicts and all(verdicts.values()), verdicts

    got = Model(mod).run(x.numpy(), *(weight.numpy() for weight in weights["main"]))[0]
    want = step(x).float().numpy()
    assert np.linalg.norm(got.astype("float32") - want) < TOLERANCE * np.linalg.norm(want)
