"""The decoder, its configs, and the figures in the tables."""

import json

import numpy as np
import pytest
from support.norms import relax_module
from support.profiling import TINY, run, run_json, write_config
from tvm.relax import op

from tvm_norm_rule.profile import ProfileError, profile_module
from tvm_norm_rule.profile.models.config import PRESETS, load_config


@pytest.mark.slow
def test_llama_2_has_the_published_counts_and_memory(capsys, no_gpu):
    profile = run_json(capsys, "--model", "llama-2-7b", "--quantization", "q4f16_1", "--prefill", 6)
    rows = {
        r["name"]: (r["count"], round(r.get("memory_mib", 0), 2))
        for r in profile["tables"]["Prefill"]
    }
    published = {
        "rms_norm": (65, 0.10),
        "gate_up_proj": (32, 48.67),
        "down_proj_add": (32, 24.41),
        "qkv_proj": (32, 27.19),
        "o_proj_add": (32, 9.14),
        "lm_head_cast": (1, 70.44),
    }
    assert {name: rows[name] for name in published} == published
    assert rows["embed"] == (1, 0.06)
    stock, ours = profile["tables"][
        f"Norm kernels: counted from code compiled for {profile['arch']}"
    ][:2]
    assert [(r["access_bytes"], r["barriers"]) for r in (stock, ours)] == [(2, 3), (16, 1)]
    assert not profile["measured"] and not any(
        k["variants"][0]["timing"] for k in profile["kernels"]
    )


@pytest.mark.slow
def test_tensors_of_two_to_the_31_elements_and_more(tmp_path, capsys, no_gpu):
    model = ("--model", write_config(tmp_path), "--batch", 1024, "--prefill", 32768)
    rows = run_json(capsys, *model, "--context", 2**20)["tables"]["Prefill"]
    assert [row["memory_mib"] for row in rows if row["name"] == "rms_norm"] == [pytest.approx(8192)]


def test_sizes_that_tvm_cannot_count_get_one_line(tmp_path, capsys, no_gpu):
    sizes = dict.fromkeys(("hidden_size", "num_attention_heads", "head_dim"), 2**21)
    model = ("--model", write_config(tmp_path, **sizes), "--batch", 1024, "--prefill", 32768)
    status, _, err = run(capsys, *model)
    assert status == 2 and err.splitlines()[-1].startswith("error: TVM cannot lower")


@pytest.mark.parametrize(
    ("changes", "quantization", "norms"),
    [
        ({"model_type": "qwen3", "head_dim": 32}, "q4f16_1", 7),
        ({"model_type": "gemma3_text", "head_dim": 32, "sliding_window": 4}, "q0bf16", 13),
        ({"model_type": "gemma2", "head_dim": 32}, "q0f16", 9),
        ({"model_type": "gpt2", "num_key_value_heads": 4}, "q0bf16", 5),
        ({"model_type": "qwen2"}, "q0f32", 5),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_each_family_is_measured_on_the_cpu_with_all_its_norms(
    changes, quantization, norms, tmp_path, capsys
):
    model = ("--model", write_config(tmp_path, **changes), "--quantization", quantization)
    profile = run_json(capsys, *model, "--target", "llvm", "--batch", 2, "--context", 8)
    for phase in ("Prefill", "Decode"):
        assert (
            sum(k["count"] for k in profile["kernels"] if k["phase"] == phase and k["reference"])
            == norms
        )
        *rows, total = profile["tables"][phase]
        totals = [row["total_ms"] for row in rows]
        assert totals == sorted(totals, reverse=True)
        assert totals == pytest.approx([row["time_ms"] * row["count"] for row in rows])
        assert (total["total_ms"], total["percent"]) == pytest.approx((sum(totals), 100))
        first = rows[0]
        assert first["bandwidth_gbs"] == pytest.approx(
            first["memory_mib"] * 2**20 / first["time_ms"] / 1e6
        )


def test_every_preset_loads():
    widths = [load_config(name).hidden for name in PRESETS]
    assert widths == [4096, 4096, 1024, 2304, 768, 576]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding, tmp_path):
    (tmp_path / "saved.json").write_bytes(
        json.dumps(TINY, indent=2).replace("\n", "\r\n").encode(encoding)
    )
    assert load_config(str(tmp_path / "saved.json")) == load_config(
        str(write_config(tmp_path).parent)
    )


def test_an_mlc_config_with_a_nested_text_config(tmp_path):
    text = {key: value for key, value in TINY.items() if key not in ("model_type", "vocab_size")}
    inner = {"text_config": text | {"head_dim": 16}, "vocab_size": 100, "sliding_window_size": 8}
    keys = {"model_type": "gemma3_text", "model_config": inner}
    (tmp_path / "mlc-chat-config.json").write_text(json.dumps(keys))
    config = load_config(str(tmp_path))
    assert (config.vocab, config.head_dim, config.windows) == (100, 16, (8, 8))


def test_gpt2s_own_key_names(tmp_path):
    keys = {
        "model_type": "gpt2",
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "vocab_size": 50257,
    }
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert load_config(str(tmp_path)) == load_config("gpt2")


def test_a_nested_text_config_takes_its_classs_defaults(tmp_path):
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    config = load_config(str(tmp_path))
    assert (config.hidden, config.heads, config.kv_heads, config.head_dim) == (2560, 8, 4, 256)
    assert config.windows[:6] == (1024,) * 5 + (None,)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mixtral"}, "architecture 'mixtral'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"hidden_size": None}, "hidden_size (or n_embd) is missing"),
        ({"hidden_size": "64"}, "whole number"),
        ({"vocab_size": 0}, "vocab_size must be"),
        ({"num_hidden_layers": 10**6}, "to 512"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "gpt2", "n_positions": 16}, "16 positions"),
    ],
)
def test_a_config_that_cannot_be_profiled_is_named_and_refused(changes, words, tmp_path, capsys):
    status, out, err = run(capsys, "--model", write_config(tmp_path, **changes))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def any_module():
    def build(ids, table, w):
        rows = op.nn.softmax(op.take(table, ids, axis=0))
        y = op.nn.rms_norm(op.nn.rms_norm(rows, w, [-1]), w, [-1])
        return op.nn.softmax(op.expand_dims(y, 0)), op.strided_slice(op.exp(table), [0], [3], [5])

    return relax_module(
        build, ids=(("n",), "int32"), table=((5000, 64), "float32"), w=((64,), "float32")
    )


def test_any_module_gives_rows_as_data():
    rows = profile_module(any_module(), "llvm", sizes={"n": 7})
    row = 64 * 4
    assert {r["name"]: (r["count"], r["memory_mib"] * 2**20) for r in rows} == {
        "take": (1, 7 * (4 + 2 * row)),
        "softmax": (1, 14 * row),
        "softmax1": (1, 14 * row),
        "rms_norm": (2, 15 * row),
        "fused_tir_exp_strided_slice": (1, 4 * row),
    }
    assert all(r["error"] is None and np.isfinite(r["time_ms"]) for r in rows)


def test_a_symbolic_extent_needs_a_size():
    with pytest.raises(ProfileError, match="`n` needs a positive size"):
        profile_module(any_module(), "llvm")
