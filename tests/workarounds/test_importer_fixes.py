"""Each fix in docs/tvm-faults.md works, and TVM still needs it.

A failure of `test_tvm_still_needs_the_fix` means that TVM is fixed, and that the fix can go.
"""

import logging
import re

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Model
from support.graphs import launches, lower
from support.norms import numpy_type
from support.programs import ROOT
from tvm import relax
from tvm.s_tir import dlight as dl

from tvm_norm_rule import NormRule, explain, explain_module, from_exported_program
from tvm_norm_rule.fuse.stock import ops_in
from tvm_norm_rule.profile.compiling.calls import walk
from tvm_norm_rule.profile.compiling.views import with_reshapes_as_views
from tvm_norm_rule.profile.models.model import from_module

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, forward):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, x: forward(x)})()


def as_numpy(tensor):
    dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
    return tensor.detach().double().numpy().astype(dtype)


def memory_mapped(torch):
    """As `from_pretrained` leaves a weight: at any offset into a file."""
    norm = torch.nn.RMSNorm(64, dtype=torch.bfloat16)
    norm.weight.data = torch.randn(68).bfloat16()[4:]
    return norm, torch.randn(2, 64).bfloat16()


def first_positions(torch):
    table = torch.randn(1, 512)
    return module_of(torch, lambda x: (x + table[:, : x.shape[1]]).view(-1)), torch.randn(2, 6)


def batch_norm(torch):
    norm = torch.nn.BatchNorm1d(8).eval()
    norm.running_mean.normal_()
    return norm.half(), torch.randn(2, 8, 4).half()


def formula(make, dtype="float32"):
    def case(torch):
        x = (3 * torch.randn(2, 8, 4)).to(getattr(torch, dtype))
        return module_of(torch, lambda x: make(torch, x)), x

    return case


# By the row of the docs' table.
FIXES = {
    "bfloat16 weights": memory_mapped,
    "`linear`": lambda torch: (torch.nn.Linear(4, 3).half(), torch.randn(2, 4).half()),
    "`native_layer_norm`": formula(lambda t, x: t.native_layer_norm(x, [4], None, None, 1e-5)[2]),
    "`group_norm`": formula(lambda t, x: t.nn.functional.group_norm(x, 2)),
    "`amax`": formula(lambda _, x: x.amax(-1) - x.amin(-1)),
    "`any`": formula(lambda t, x: t.stack([(x > 100).any(), (x > 1).any()])),
    "`cat`": formula(lambda t, x: t.cat([t.tensor([]), x], -2)),
    "`clamp`": formula(lambda t, x: x.clamp(-x.float().max() / 2, x.float().max() / 3), "float16"),
    "`cumsum`": formula(lambda _, x: (x > 0).cumsum(-1)),
    "`slice`": first_positions,
    "`narrow`": formula(lambda _, x: x.narrow(-1, 1, 2)),
    "`index_put`": formula(lambda t, x: x.index_copy(1, t.tensor([5]), x[:, :1] * 2)),
    "`select`": formula(lambda _, x: x[:, -1] + x[:, -3, -2:-1]),
    "`div` of integers": formula(lambda _, x: (x.long() / 4 + x.long() / (x.long() + 99)).float()),
    "`div` with rounding": formula(
        lambda t, x: t.stack([t.div(x.long(), 2, rounding_mode=m) for m in ("floor", "trunc")])
    ),
    "`batch_norm`": batch_norm,
    "`var_mean`": formula(lambda t, x: t.stack(t.var_mean(x, -1))),
    "`topk`": formula(lambda _, x: x.topk(2, sorted=False)[0].sum(-1)),
    "`empty`": formula(lambda t, x: t.empty_like(x).copy_(x * 2)),
    "`copy`": formula(lambda t, x: t.ops.aten.copy(x, x * 2) + x),
    "fp8": formula(lambda t, x: x.to(t.float8_e4m3fn).float()),
}
# How TVM's own importer fails on each.
FAULTS = {
    "bfloat16 weights": "unsupported ScalarType BFloat16",
    "`linear`": "must have the same datatype.*R.add",
    "`native_layer_norm`": r"the shape is \(2, 8, 4\)",
    "`group_norm`": "null pointer node",
    "`amax`": "Unsupported function types .*amax",
    "`any`": "Unsupported function types .*any",
    "`cat`": "same ndim",
    "`clamp`": "must have the same datatype.*R.maximum",
    "`cumsum`": "a bool sum",
    "`slice`": "Reshape expects the input tensor to have known shape",
    "`narrow`": "axis < src_tensor_dim",
    "`index_put`": "IndexPut requires the number of index tensors",
    "`select`": "a negative index",
    "`div` of integers": "the type is int64",
    "`div` with rounding": "must have the same datatype.*R.floor_divide",
    "`batch_norm`": "the type is float32",
    "`var_mean`": "Unsupported function types .*var_mean",
    "`topk`": "only sorted output",
    "`empty`": "Mismatched type.*relax.ShapeExpr",
    "`copy`": "Not equal to tolerance",
    "fp8": "float8_e4m3fn is not handled",
}
DYNAMIC = ("`slice`", "`empty`", "`narrow`")


def matches_pytorch(torch, name, importer):
    module, x = FIXES[name](torch)
    shapes = ({1: torch.export.Dim("n", max=256)},) if name in DYNAMIC else None
    program = torch.export.export(module, (x,), dynamic_shapes=shapes)
    (got,), want = Model(importer(program)).run(as_numpy(x)), as_numpy(module(x))
    assert got.dtype == want.dtype, f"the type is {got.dtype}"
    assert got.shape == want.shape, f"the shape is {got.shape}"
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", FIXES)
def test_the_fix_gives_pytorchs_result(torch, name):
    matches_pytorch(torch, name, from_exported_program)
    assert f"| {name}" in (ROOT / "docs/tvm-faults.md").read_text()


@pytest.mark.parametrize("name", FIXES)
def test_tvm_still_needs_the_fix(torch, name):
    from tvm.relax.frontend.torch import from_exported_program as stock

    def checked_import(program):
        """Two of the faults could take a real GPU down, so they are seen in the module."""
        mod = stock(program)
        assert name != "`cumsum`" or str(mod["main"].ret_ty.fields[0].dtype) != "bool", "a bool sum"
        assert name != "`select`" or "R.const(-1" not in mod.script(), "a negative index"
        return mod

    with pytest.raises(Exception, match=FAULTS[name]):
        matches_pytorch(torch, name, checked_import)


@pytest.mark.parametrize(
    "forward",
    [lambda x: x[:, -1], lambda x: (9 * x).long() / x.shape[1]],
    ids=["select", "div"],
)
def test_a_dynamic_length_as_an_operand(torch, forward):
    module, shapes = module_of(torch, forward), ({1: torch.export.Dim("n")},)
    program = torch.export.export(module, (torch.ones(2, 8, 4),), dynamic_shapes=shapes)
    x = torch.randn(2, 5, 4)
    (got,) = Model(from_exported_program(program)).run(x.numpy())
    np.testing.assert_allclose(got, forward(x), rtol=1e-6)


def test_tvm_still_cuts_an_rms_norm_into_pieces(torch):
    from tvm.relax.frontend.torch import from_exported_program as stock

    program = torch.export.export(torch.nn.RMSNorm(8), (torch.randn(2, 8),))
    assert not any(explain(func, TARGET) for func in launches(lower(stock(program))))


def test_tvm_still_sorts_for_a_maximum(torch):
    from tvm.relax.frontend.torch import from_exported_program as stock

    program = torch.export.export(module_of(torch, lambda x: x.max(-1)[0]), (torch.randn(2, 8),))
    assert "topk" in ops_in(stock(program)["main"])
    assert "topk" not in ops_in(from_exported_program(program)["main"])


@pytest.mark.parametrize(
    "index",
    [
        lambda n: slice(-1, None),
        lambda n: slice(1, -1),
        lambda n: slice(None, n - 2),
        lambda n: slice(n // 2, None),
        lambda n: slice(None, 5),
        lambda n: slice(None, None, 2),
    ],
    ids=["last", "inner", "all but two", "second half", "may be clamped", "every second"],
)
def test_slices_of_a_dynamic_length(torch, index):
    module = module_of(torch, lambda x: x[..., index(x.shape[1])] + 1)
    axes = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (torch.randn(2, 8),), dynamic_shapes=(axes,))
    model = Model(from_exported_program(program))
    for x in (torch.randn(2, 8), torch.randn(2, 13)):
        np.testing.assert_array_equal(model.run(x.numpy())[0], module(x).numpy(), strict=True)


def with_the_rule_list(mod):
    with TARGET:
        rules = NormRule(), dl.gpu.Matmul(), dl.gpu.GeneralReduction(), dl.gpu.Fallback()
        return dl.ApplyDefaultSchedule(*rules)(lower(mod))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("layer", "arguments"),
    [
        ("LayerNorm", (32,)),
        ("LayerNorm", ((8, 32), 1e-3, False)),
        ("RMSNorm", (32,)),
        ("GroupNorm", (2, 8)),
    ],
)
def test_a_whole_operator_reaches_the_rule_in_tvms_own_pipeline(
    torch, layer, arguments, dtype, caplog
):
    module = getattr(torch.nn, layer)(*arguments).to(getattr(torch, dtype))
    for weight in module.parameters():
        weight.data.normal_()
    x = torch.randn(3, 8, 32).to(getattr(torch, dtype)) / 1000  # so that epsilon counts
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    mod = with_the_rule_list(from_exported_program(program))
    assert [bool(explain(func, TARGET)) for func in launches(mod)] == [True]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    for model in (mod, from_exported_program(program)):
        (got,) = Model(model, relax.get_default_pipeline).run(as_numpy(x))
        np.testing.assert_allclose(got.astype(float), as_numpy(module(x)).astype(float), 1e-2, 1e-3)


def test_a_spelled_out_norm_gets_a_warning_that_names_fuse_norms(torch, caplog):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    program = torch.export.export(LlamaRMSNorm(64).half(), (torch.randn(2, 64).half(),))
    with_the_rule_list(from_exported_program(program))
    assert [message for message in caplog.messages if "FuseNorms" in message]


def test_what_does_not_import_is_named_with_its_place(torch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = module_of(torch, lambda x: x.lgamma().digamma())

        def forward(self, x):
            return self.head(x)

    program = torch.export.export(Model(), (torch.rand(4),))
    words = "`lgamma.default` in head, `digamma.default` in head. The limit is TVM's"
    with pytest.raises(NotImplementedError, match=re.escape(words)):
        from_exported_program(program)
    own = dict.fromkeys(("lgamma.default", "digamma.default"), lambda n, i: i.env[n.args[0]])
    assert isinstance(from_exported_program(program, custom_convert_map=own), tvm.IRModule)

    with pytest.raises(TypeError, match=r"torch\.export\.export returns, not a Model"):
        from_exported_program(Model())


SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 1, "vocab_size": 64}
GROUPED = SMALL | {"head_dim": 32, "num_key_value_heads": 1, "pad_token_id": 0}
CONFIGS = {
    "bert": SMALL,
    "llama": SMALL,
    "t5": {"vocab_size": 64, "d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 1},
    "gemma3_text": GROUPED,
    "gpt_oss": GROUPED | {"num_local_experts": 4, "experts_implementation": "batched_mm"},
}


@pytest.mark.parametrize(
    ("family", "dtype", "has_mask"),
    [
        ("bert", "float16", True),
        ("llama", "bfloat16", False),
        ("t5", "float16", True),
        ("gemma3_text", "bfloat16", True),
        ("gpt_oss", "bfloat16", False),
    ],
)
def test_a_saved_checkpoint_with_a_dynamic_batch_and_length(
    torch, family, dtype, has_mask, tmp_path
):
    import transformers

    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(tmp_path)

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            experts = {"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}
            self.model = transformers.AutoModel.from_pretrained(tmp_path, **experts)

        def forward(self, tokens, mask=None):
            more = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
            return self.model(tokens, attention_mask=mask, use_cache=False, **more)[0]

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[-1, length // 2 + 1 :] = 0
        return (torch.randint(3, 60, (batch, length)), mask)[: 1 + has_mask]

    module, axes = Hidden(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, inputs(2, 6), dynamic_shapes=(axes,) * (1 + has_mask))
    mod = from_exported_program(program, keep_params_as_input=True)
    mod, weights = relax.frontend.detach_params(mod)
    verdicts = explain_module(mod, TARGET)
    assert verdicts and all(verdicts.values())
    model, weights = Model(mod), [weight.copyto(tvm.cuda()) for weight in weights["main"]]
    for given in (inputs(1, 1), inputs(3, 19)):
        (got,) = model.run(*(tensor.numpy() for tensor in given), *weights)
        want = module(*given).detach().float().numpy()
        assert np.linalg.norm(got.astype("float32") - want) < 0.02 * np.linalg.norm(want)


def test_no_kernel_of_a_step_copies_a_weight(torch):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv1d(5, 5, 1), torch.nn.Linear(16, 7)
            self.attention = torch.nn.MultiheadAttention(16, 2, bias=False, batch_first=True)

        def forward(self, x):
            y = self.conv(x)
            return self.head(self.attention(x, y, y)[0][:, -1:])

    module, x = Layers().half().eval().requires_grad_(False), torch.randn(2, 5, 16).half()
    mod = from_exported_program(torch.export.export(module, (x,)), keep_params_as_input=True)
    mod, weights = relax.frontend.detach_params(mod)
    step = walk(with_reshapes_as_views(from_module(mod, TARGET, []).shipped, TARGET), "main", {})
    (given, *_), computed = step.given, set()
    for call in step.calls:
        assert given in call.uses or computed.intersection(call.uses), call.name
        computed.add(call.uses[-1])
    (got,) = Model(mod).run(x.numpy(), *(weight.numpy() for weight in weights["main"]))
    np.testing.assert_allclose(got, module(x).numpy(), atol=2e-3)


def test_a_slice_up_to_another_tensors_length_is_cut_short(torch):
    """PyTorch gives it the length min(n, m), so it proves nothing about the bound."""
    module = type(
        "Module", (torch.nn.Module,), {"forward": lambda _, x, y: x[:, : y.shape[0]] + 1}
    )()
    shapes = {1: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        example = torch.ones(2, 8), torch.ones(5)
        program = torch.export.export(module, example, dynamic_shapes=shapes)
    model, x = Model(from_exported_program(program)), torch.randn(2, 6)
    for y in (torch.ones(4), torch.ones(9)):
        np.testing.assert_array_equal(model.run(x.numpy(), y.numpy())[0], module(x, y), strict=True)
