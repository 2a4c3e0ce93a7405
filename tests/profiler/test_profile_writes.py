"""The profiler on kernels that write in place, and on the steps of `from_transformers`."""

import pytest
from on_cuda.test_writes import HEADS, KV_HEADS, WIDTH, attention_front
from support.profiling import run, run_json, write_config
from support.writes import assign, writing_module
from tvm.relax import op

from tvm_norm_rule import from_transformers
from tvm_norm_rule.profile import ProfileError, profile_model


def test_a_writing_norm_is_checked_at_distinct_places_and_counts_only_its_rows():
    (kernel,) = profile_model(attention_front("n"), sizes={"n": 3}).kernels
    assert [variant.error for variant in kernel.variants] == [None] * len(kernel.variants)
    assert [(a.role, a.value) for a in kernel.arguments if a.dtype == "int64"] == [("index", 0)]
    rows = 3 * (2 * (HEADS + 2 * KV_HEADS) + 2) + 2  # in and out, the rotation, and two weights
    assert kernel.bytes == rows * WIDTH * 2 + 3 * 8


def test_what_is_updated_counts_as_read_and_as_written():
    def build(x, residual, weight):
        return op.nn.rms_norm(assign(residual, x + residual), weight, [-1])

    row = ((2, 64), "float32")
    mod = writing_module(build, x=row, residual=row, weight=((64,), "float32"))
    (kernel,) = profile_model(mod).kernels
    assert not any(variant.error for variant in kernel.variants)
    assert kernel.bytes == (4 * 2 + 1) * 64 * 4


@pytest.mark.models
@pytest.mark.standin
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_tokens_launches_and_bytes_are_those_that_run_and_the_least_that_can(no_gpu):
    from models.test_decoders import build, cost_of_a_token, example, loaded, prompt

    shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    model = example().small_decoder("qwen3", **shape)
    machine = loaded(*build(model, 512))
    machine["prefill"](prompt(*range(37)))
    ran = cost_of_a_token(machine)  # at position 39

    mod = from_transformers(model, 512)[0]
    kernels = profile_model(mod, sizes={"position": 39}, function="decode").kernels
    assert sum(kernel.count * kernel.launches for kernel in kernels) == ran["launches"]
    read = sum(w.nbytes for name, w in model.named_parameters() if "embed_tokens" not in name)
    least = read + 2 * 2 * model.config.num_key_value_heads * 40 * 128 * 2
    assert least <= sum(kernel.count * kernel.bytes for kernel in kernels) <= 1.05 * least
    with pytest.raises(ProfileError, match="`position` from 1 to 511"):
        profile_model(mod, sizes={"position": 512})


@pytest.mark.models
def test_the_command_line_checks_both_steps_of_a_config(tmp_path, capsys):
    options = ("--model", write_config(tmp_path, num_hidden_layers=1), "--from-transformers")
    profile = run_json(capsys, *options, "--context", 32, "--prefill", 5)
    attention = [k for k in profile["kernels"] if k["name"] == "attention"]
    assert [(k["phase"], k["arguments"][3]["value"]) for k in attention] == [
        ("Prefill", 0),
        ("Decode", 31),
    ]
    for more, words in [
        (("--batch", 2), "--batch does not go"),
        (("--model", tmp_path / "no"), "no"),
    ]:
        status, _, err = run(capsys, *options, *more)
        assert status == 2 and words in err.splitlines()[-1]
