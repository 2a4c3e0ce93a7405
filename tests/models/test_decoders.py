"""Decoders of transformers, two narrow layers each, from `from_transformers` to logits on CUDA."""

import importlib
import sys
from functools import cache

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, checked
from support.programs import ROOT

import tvm_norm_rule
from tvm_norm_rule import from_transformers, get_pipeline, standin
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.rule import dependent_launch_lack

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]
CONTEXT = 64
# Each with the most kernels that a layer may have.
ON_TVMS_KERNEL = {"qwen3": 10, "llama": 10, "gemma3_text": 10, "olmo2": 10, "gpt2": 10}
KERNELS_BESIDE_THE_LAYERS = 6
# Each with the fields that make it so, and the reason that is logged.
ON_THEIR_OWN = {
    "gemma2": ({"attn_logit_softcapping": 2.0}, "a soft cap"),
    "gpt_oss": ({}, "sinks"),
    "bloom": ({}, "attention interface"),
    "llama": (
        {"num_attention_heads": 71, "num_key_value_heads": 1, "head_dim": 64, "hidden_size": 142},
        "71 heads to one key",
    ),
}


@cache
def example():
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module("decoders")


def build(model, context=CONTEXT, **options):
    mod, weights = from_transformers(model, context)
    with nvrtc.compiling_for(str(TARGET.attrs["arch"])):
        built = tvm.compile(mod, TARGET, relax_pipeline=get_pipeline(TARGET, **options))
    return built, weights


def loaded(built, weights):
    machine = tvm.relax.VirtualMachine(built, tvm.cuda())
    machine["load"](weights)
    return machine


def assert_right(machine, model, **options):
    ours, pytorchs = checked(lambda: example().errors(machine, model, **options))
    assert ours <= max(2 * pytorchs, 1e-4)


def prompt(*tokens):
    return tvm.runtime.tensor(np.array(tokens, "int64"))


def cost_of_a_token(machine):
    """Return what the stand-in counts for the third token that is decoded."""
    names = ("launches", "graph_launches", "dependent_launches", "allocations", "bytes_moved")

    def counts():
        return np.array([getattr(standin.driver(), f"standin_{name}")() for name in names])

    for _ in range(3):
        before = counts()
        logits = machine["decode"](5)  # held while the next is made, as a program would
    del logits
    return dict(zip(names, counts() - before))


@pytest.mark.parametrize("model_type", ON_TVMS_KERNEL)
def test_a_token_is_one_graph_and_pytorchs_logits_also_beyond_a_window(model_type):
    model = example().small_decoder(model_type)
    machine = loaded(*build(model))
    assert_right(machine, model)
    if not standin.has_real_gpu():
        cost = cost_of_a_token(machine)
        assert (cost["graph_launches"], cost["allocations"]) == (1, 0)
        assert cost["launches"] <= 2 * ON_TVMS_KERNEL[model_type] + KERNELS_BESIDE_THE_LAYERS


@pytest.mark.parametrize("model_type", ON_THEIR_OWN)
def test_what_tvms_kernel_lacks_takes_the_models_own_attention(model_type, caplog):
    import torch

    fields, reason = ON_THEIR_OWN[model_type]
    model = example().small_decoder(model_type, torch.float32, **fields)
    with caplog.at_level("INFO", "tvm_norm_rule"):
        machine = loaded(*build(model))
    assert any("the model's own" in line and reason in line for line in caplog.messages)
    assert_right(machine, model)
    if not standin.has_real_gpu():
        cost = cost_of_a_token(machine)
        graphs = 2 if model_type == "bloom" else 1  # TVM's cumsum ends one
        assert (cost["graph_launches"], cost["allocations"]) == (graphs, 0)


@pytest.fixture(scope="module")
def long_qwen():
    """One layer in float16, whose context is longer than a chunk, with dependent launch."""
    import torch

    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = example().small_decoder("qwen3", torch.float16, **one_layer)
    return model, *build(model, 600, dependent_launch=not dependent_launch_lack(TARGET))


def test_a_prompt_of_several_chunks_and_two_machines_with_a_text_each(long_qwen):
    model, built, weights = long_qwen
    first, second = loaded(built, weights), loaded(built, weights)
    text = example().random_text(8)
    alone = example().logits_of(second, text, 5)
    second["prefill"](prompt(*text[:5]))
    assert_right(first, model, prompts=[520])
    np.testing.assert_array_equal([second["decode"](int(t)).numpy() for t in text[5:]], alone[1:])


@pytest.mark.standin
def test_prompts_of_any_length_need_no_more_memory_and_norms_start_early(long_qwen):
    machine = loaded(*long_qwen[1:])
    for _ in range(2):  # a VM holds its last result while it makes the next
        machine["prefill"](prompt(3))
    before = standin.driver().standin_allocations()
    for length in (2, 3, 17, 9, 40):
        machine["prefill"](prompt(*range(length)))
    assert standin.driver().standin_allocations() == before
    cost = cost_of_a_token(machine)
    assert cost["graph_launches"] == 1 and cost["dependent_launches"] >= 3


def test_new_weights_reach_the_graph(long_qwen):
    _, built, weights = long_qwen
    doubled = {name: tvm.runtime.tensor(2 * w.numpy()) for name, w in weights.items()}
    machine, text = loaded(built, weights), example().random_text(6)
    old = example().logits_of(machine, text, 2)
    machine["load"](doubled)
    new = example().logits_of(machine, text, 2)
    np.testing.assert_array_equal(new, example().logits_of(loaded(built, doubled), text, 2))
    assert not np.allclose(old, new)


def test_a_wrong_call_is_named_and_loses_no_text(long_qwen):
    _, built, weights = long_qwen
    machine = tvm.relax.VirtualMachine(built, tvm.cuda())
    name = next(iter(weights))
    for wrong in ({}, weights | {name: tvm.runtime.tensor(np.zeros(3, "float16"))}):
        with pytest.raises(Exception, match=name):
            machine["load"](wrong)
        with pytest.raises(ValueError, match="call `load` first"):
            machine["prefill"](prompt(1))
    machine["load"](weights)
    with pytest.raises(ValueError, match="call `prefill` first"):
        machine["decode"](1)

    wanted = example().logits_of(machine, example().random_text(3), 2)[-1]
    machine["prefill"](prompt(*example().random_text(3)[:2]))
    for function, argument, cause in [
        ("prefill", prompt(), "is empty"),
        ("prefill", prompt(*[1] * 601), "longer than the context of 600"),
        ("prefill", prompt(1, 512), "not among the 512"),
        ("decode", -1, "not among the 512"),
        ("load", wrong, name),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            machine[function](argument)
    last = int(example().random_text(3)[-1])
    np.testing.assert_array_equal(machine["decode"](last).numpy(), wanted)


def test_a_full_context_is_an_error_and_a_saved_folder_has_its_end_tokens(tmp_path):
    model = example().small_decoder("gpt2", n_layer=1)
    model.generation_config.eos_token_id = [7, 9]
    model.save_pretrained(tmp_path)
    machine = loaded(*build(tmp_path, 8))
    assert list(machine["end_tokens"]()) == [7, 9]
    assert_right(machine, model, prompts=[5])
    with pytest.raises(ValueError, match="the context of 8 tokens is full"):
        machine["decode"](1)


@pytest.mark.parametrize(
    ("model_type", "context", "cause"),
    [
        ("gpt2", 2000, "it has 1024 positions"),
        ("gpt2", 2.5, "context must be a whole number"),
        ("qwen3_next", 64, "linear_attention layers have a state"),
        ("trocr", 64, "cannot tell the shapes"),
        ("roberta", 64, "cannot take this roberta"),
    ],
)
def test_what_would_be_wrong_is_refused(model_type, context, cause):
    with pytest.raises(ValueError, match=cause):
        from_transformers(example().small_decoder(model_type), context)


def test_the_given_model_is_left_as_it_is_and_every_norm_is_taken():
    model = example().small_decoder("qwen3")
    before = repr(model), model.config._attn_implementation
    verdicts = tvm_norm_rule.explain_module(from_transformers(model, CONTEXT)[0], TARGET)
    assert verdicts and all(verdicts.values())
    assert (repr(model), model.config._attn_implementation) == before
