"""Norms from torch.export, run as generated CUDA against PyTorch's own results."""

import copy

import numpy as np
import pytest
from support.cuda import Kernel, Model, scheduled
from support.graphs import launches, lower
from support.norms import assert_close, numpy_type
from tvm import relax

from tvm_norm_rule import FuseNorms, compat, from_exported_program

pytestmark = pytest.mark.models


def as_cuda(module, x):
    """Imports `module`, which must become one kernel, and gives a function that runs it."""
    import torch

    imported = from_exported_program(torch.export.export(module, (x,)), keep_params_as_input=True)
    mod = lower(FuseNorms()(relax.frontend.detach_params(imported)[0]))
    (func,) = launches(mod)
    kernel, call = Kernel(scheduled(func)), mod["main"].body.blocks[0].bindings[0].value
    names = [arg.name.removeprefix("p_") for arg in call.args[1].fields]

    def run(layer, x):
        weights = dict(layer.named_parameters())
        inputs = [weights.get(name, x).detach().contiguous().numpy() for name in names]
        results = compat.buffer_params(func)[len(inputs) :]
        outputs = [np.full([int(s) for s in b.shape], np.nan, str(b.dtype)) for b in results]
        kernel.run(*inputs, *outputs)
        return outputs

    return run


@pytest.mark.parametrize(
    ("name", "count"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 61), ("openai-community/gpt2", 25)]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_real_activations(name, count, dtype):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, seen = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), []
    for layer in model.modules():
        if type(layer).__name__.endswith("Norm"):
            layer.register_forward_pre_hook(lambda layer, args: seen.append((layer, args[0])))
    with torch.no_grad():
        model(
            **AutoTokenizer.from_pretrained(name)(
                "The quick brown fox jumps over", return_tensors="pt"
            )
        )
        cases = [
            (copy.deepcopy(layer).to(getattr(torch, dtype)), x.to(getattr(torch, dtype)))
            for layer, x in seen
        ]
        assert len(cases) == count
        for layer, _ in cases:
            layer._forward_pre_hooks.clear()
        run = as_cuda(*cases[0])
        for layer, x in cases:
            assert_close(run(layer, x)[0], layer(x).numpy(), dtype, steps=4)


def module_of(forward, dtype):
    import torch

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = (
                torch.nn.Parameter(torch.randn(320, dtype=dtype)) for _ in "wb"
            )

        def forward(self, x):
            return forward(x, self.weight, self.bias)

    torch.manual_seed(0)
    return Module()


@pytest.mark.parametrize("affine", [True, False])
def test_native_layer_norm_gives_its_real_statistics_in_float32(affine):
    import torch

    def forward(x, weight, bias):
        return torch.native_layer_norm(
            x, [320], *((weight, bias) if affine else (None, None)), 1e-5
        )

    module, x = module_of(forward, torch.float16), torch.randn(2, 5, 320).half() + 1
    mean, rstd, y = as_cuda(module, x)(module, x)
    assert [str(array.dtype) for array in (y, mean, rstd)] == ["float16", "float32", "float32"]
    with torch.no_grad():
        for got, want in zip((y, mean, rstd), module.double()(x.double()), strict=True):
            assert_close(got, want.numpy(), str(got.dtype))


@pytest.mark.parametrize("with_rstd", [False, True])
def test_torchs_own_rms_norm(with_rstd):
    import torch

    def forward(x, weight, _):
        if with_rstd:
            return torch.ops.aten._fused_rms_norm(x, [320], weight, 1e-5)
        return torch.nn.functional.rms_norm(x, [320], weight, 1e-5)

    module, x = module_of(forward, torch.float16), torch.randn(2, 5, 320).half()
    *rstd, y = as_cuda(module, x)(module, x)
    want = torch.rsqrt(x.double().square().mean(-1, keepdim=True) + 1e-5)
    assert_close(y, (x * want * module.weight).detach().numpy(), "float16")
    assert len(rstd) == with_rstd
    for got in rstd:
        assert_close(got, want.numpy(), "float32")


def built_and_run(module, x):
    import torch

    program = torch.export.export(module, (x,))
    (got,) = Model(from_exported_program(program)).run(as_numpy(x))
    return got


def as_numpy(tensor):
    return (
        tensor.detach().float().numpy().astype(numpy_type(str(tensor.dtype).removeprefix("torch.")))
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("layer", "arguments", "shape"),
    [
        ("Linear", (8, 6), (2, 3, 8)),
        ("Linear", (8, 6, False), (3, 8)),
        ("Conv1d", (4, 6, 3), (2, 4, 9)),
        ("Conv2d", (4, 6, 3), (1, 4, 5, 5)),
        ("Conv3d", (2, 3, 2), (1, 2, 3, 3, 3)),
        ("ConvTranspose2d", (4, 6, 2), (1, 4, 3, 3)),
    ],
)
def test_16_bit_layers_keep_their_type(layer, arguments, shape, dtype):
    import torch

    torch.manual_seed(0)
    module = getattr(torch.nn, layer)(*arguments).to(getattr(torch, dtype))
    x = torch.randn(shape).to(getattr(torch, dtype))
    got = built_and_run(module, x)
    assert str(got.dtype) == dtype
    assert_close(got, as_numpy(module.double()(x.double())), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_normalize_of_a_row_whose_sum_of_squares_is_no_float16(dtype):
    import torch

    module = module_of(lambda x, *_: torch.nn.functional.normalize(x, dim=-1), torch.float16)
    x = 100 * torch.randn(2, 320).to(getattr(torch, dtype))
    assert_close(built_and_run(module, x), as_numpy(module(x.double())), dtype)
