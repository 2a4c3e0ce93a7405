"""The flag on mlc-llm's own compiler. It runs wherever mlc-llm can be imported."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tvm
from support.cuda import ARCH, TARGET, Kernel, checked, on_gpu
from support.norms import assert_close
from support.profiling import run, run_json
from tvm import relax, te, tirx, topi
from tvm.s_tir import dlight as dl

from tvm_norm_rule import standin
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.mlc import main, norm_rule
from tvm_norm_rule.plan_file import Entry, PlanFile, TunedNorms

pytest.importorskip("mlc_llm", reason="mlc-llm is not installed")

# Small enough to execute on the CPU. mlc-llm's own add + norm needs a multiple of 1024.
SMALL = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 256, "vocab_size": 256}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
GPT2 = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 256}
# The preset, its changes, the build, the shards, and the launches that a decode step saves.
MODELS = {
    "llama-2": ("llama2_7b", SMALL | HEADS, "O0", 1, 0),
    "llama-2, two shards": ("llama2_7b", SMALL | HEADS, "O2", 2, 0),
    "qwen3": ("qwen3_0.6b", SMALL | HEADS, "O0", 1, 10),
    "qwen3, two shards": ("qwen3_0.6b", SMALL | HEADS, "O2", 2, 10),
    "olmo-2": ("olmo2_7b", SMALL | HEADS | {"num_key_value_heads": 8}, "O2", 1, 11),
    "gemma-2": ("gemma2_2b", SMALL | HEADS, "O2", 1, 5),
    "gemma-3": ("gemma3_1b_it", SMALL | HEADS, "O0", 1, 9),
    "gpt2": ("gpt2", GPT2, "O0", 1, 0),
}
# The shape of the embeddings that each function takes.
CALLS = {"decode": (1, 1), "prefill": (1, 5), "batch_decode": (3, 1), "batch_prefill": (1, 5)}
CALLS |= {"batch_verify": (1, 4)}


@pytest.fixture
def runtime(monkeypatch):
    """Stands in for attention and for the other shards. Both builds get the same."""
    # mlc-llm would compile with nvcc, which leaves no PTX for the stand-in driver.
    monkeypatch.setattr("mlc_llm.support.auto_target._register_cuda_hook", lambda _: None)

    data = te.placeholder((tirx.Var("n", "int64"),), "uint8")
    with TARGET:
        func = te.create_prim_func([data, topi.identity(data)])
        copy = Kernel(
            dl.ApplyDefaultSchedule(dl.gpu.Fallback())(tvm.IRModule({"main": func}))["main"]
        ).function

    def attention(_cache, _layer, _scale, qkv, result):
        packed, heads = qkv.numpy().astype("float32"), result.shape[-2]
        q, (k, v) = packed[:, :heads], np.split(packed[:, heads:], 2, 1)
        k, v = (np.repeat(part, heads // part.shape[1], 1) for part in (k, v))
        result.copyfrom((np.tanh(q * k) + v).astype("float16"))

    def passed_on(source, *rest):
        """As a kernel, because a CUDA graph may capture it."""
        size = np.prod(source.shape) * tvm.DataType(str(source.dtype)).itemsize
        copy(*(tensor._create_view((int(size),), "uint8") for tensor in (source, rest[-1])))

    functions = {
        "vm.builtin.attention_kv_cache_attention_with_fused_qkv": attention,
        "vm.builtin.attention_kv_cache_get_query_positions": lambda _: positions[0],
        "runtime.disco.allreduce": passed_on,
        "runtime.disco.broadcast_from_worker0": passed_on,
    }
    positions = [None]
    originals = {name: tvm.get_global_func(name, allow_missing=True) for name in functions}
    for name, function in functions.items():
        tvm.register_global_func(name, function, override=True)
    yield positions
    for name, original in originals.items():
        tvm.register_global_func(name, original or functions[name], override=True)


@dataclass
class Build:
    machine: relax.VirtualMachine
    weights: list

    def run(self, function, width):
        """The logits, and on the stand-in the launches."""
        x = np.random.default_rng(1).normal(size=(*CALLS[function], width)).astype("float16")
        picked = [on_gpu(np.array([1, 4], "int32"))] if function == "batch_prefill" else []
        count = int if standin.has_real_gpu() else standin.driver().standin_launches
        for _ in range(2):  # with CUDA graphs, the first call also captures
            before, cache = count(), tvm.runtime.ShapeTuple([])
            logits, _ = checked(self.machine[function], on_gpu(x), *picked, cache, self.weights)
        return logits.numpy(), count() - before


def build(folder, preset, changes, options, shards):
    from mlc_llm.model.model_preset import MODEL_PRESETS

    config = json.loads(json.dumps(MODEL_PRESETS[preset]))
    config.get("text_config", config).update(changes)
    config["vocab_size"] = changes["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    library = folder / f"model{options[-1]}.so"
    argv = ["compile", str(folder / "config.json"), "-o", str(library), "--opt", options]
    argv += ["--quantization", "q0f16" if preset == "gpt2" else "q4f16_1"]
    argv += ["--device", json.dumps({"kind": "cuda", "arch": ARCH})]
    with nvrtc.compiling_for(ARCH):
        assert (
            main([*argv, "--overrides", f"tensor_parallel_shards={shards};max_batch_size=4"]) == 0
        )
        machine = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cuda())
    params = json.loads(machine["_metadata"]())["params"]
    return Build(machine, [on_gpu(weight(param, changes["vocab_size"])) for param in params])


def weight(param, vocabulary):
    shape = [size if isinstance(size, int) and size > 0 else vocabulary for size in param["shape"]]
    rng = np.random.default_rng(list(param["name"].encode()))
    if "int" in param["dtype"]:
        return rng.integers(0, 2**32, shape).astype(param["dtype"])
    is_matrix = len(shape) > 1
    return rng.normal(0 if is_matrix else 1, 0.01 if is_matrix else 0.2, shape).astype(
        param["dtype"]
    )


@pytest.mark.parametrize(
    ("preset", "changes", "level", "shards", "saved"), MODELS.values(), ids=MODELS
)
def test_the_same_logits_in_fewer_launches(
    preset, changes, level, shards, saved, runtime, tmp_path, capsys
):
    stock, ours = (
        build(tmp_path, preset, changes, f"{level};norm_rule={n}", shards) for n in (0, 1)
    )
    assert capsys.readouterr().err.splitlines()[-1].endswith("norm kernels taken; declined: none")
    width = changes.get("hidden_size") or changes["n_embd"]
    for function, shape in CALLS.items():
        runtime[0] = on_gpu(np.arange(shape[1], dtype="int32"))
        (want, before), (got, after) = (each.run(function, width) for each in (stock, ours))
        assert want.std() > 0
        assert_close(got, want, "float16", steps=20)
        assert standin.has_real_gpu() or after <= before - saved, function
        print(f"{function}: {before} -> {after} launches")


@pytest.mark.standin
def test_dependent_launch_reads_only_the_norms_weights_early(runtime, tmp_path, capsys):
    preset, changes, *_ = MODELS["qwen3"]
    plain, early = (
        build(tmp_path, preset, changes, f"O2;norm_rule=1;norm_dependent_launch={n}", 1)
        for n in (0, 1)
    )
    assert capsys.readouterr().err.splitlines()[-1].endswith("dependent launch on")
    for function, shape in CALLS.items():
        runtime[0] = on_gpu(np.arange(shape[1], dtype="int32"))
        (want, _), (got, _) = (each.run(function, 1024) for each in (plain, early))
        assert want.std() > 0 and got.tobytes() == want.tobytes()
    read = [standin.driver().standin_bytes_read_early(w.data_ptr()) > 0 for w in early.weights]
    assert read == [len(weight.shape) == 1 for weight in early.weights]


def test_a_plan_file_changes_the_kernels_and_keeps_the_logits(runtime, tmp_path):
    preset, changes, *_ = MODELS["qwen3"]
    entry = Entry(TunedNorms("rms_norm", 1024, False, "float16"), "128x1 early streaming")
    path = tmp_path / "plans.json"
    path.write_text(PlanFile("a GPU", ARCH, "0.2.0", [entry]).to_json())
    folders = tmp_path / "plain", tmp_path / "tuned"
    logits = []
    for folder, options in zip(folders, ("O0;norm_rule=1", f"O0;norm_plan={path};norm_rule=1")):
        folder.mkdir()
        runtime[0] = on_gpu(np.arange(5, dtype="int32"))
        logits.append(build(folder, preset, changes, options, 1).run("prefill", 1024)[0])
    assert logits[0].std() > 0
    assert_close(logits[1], logits[0], "float16", steps=20)
    streams = [b"ld.global.cs" in (folder / "model1.so").read_bytes() for folder in folders]
    assert streams == [False, True]


def chat_config(folder, preset, changes):
    """As mlc-llm's `gen_config` writes it, which needs a tokenizer and so cannot run here."""
    from mlc_llm.model.model_preset import MODEL_PRESETS
    from mlc_llm.support.auto_config import detect_model_type

    (folder / "preset.json").write_text(json.dumps(MODEL_PRESETS[preset] | changes))
    model = detect_model_type("auto", folder / "preset.json")
    inner = model.config.from_file(folder / "preset.json").asdict()
    outer = ("vocab_size", "context_window_size", "prefill_chunk_size", "tensor_parallel_shards")
    keys = {"version": "0.1.0", "model_type": model.name, "quantization": "q4f16_1"}
    keys |= {"model_config": inner, "sliding_window_size": -1, **{key: inner[key] for key in outer}}
    (folder / "mlc-chat-config.json").write_text(json.dumps(keys))
    return folder


def test_the_profiler_takes_mlc_llms_own_module(tmp_path, capsys, no_gpu):
    model = chat_config(tmp_path, "qwen3_0.6b", {"num_hidden_layers": 2})
    tables = run_json(capsys, "--model", model)["tables"]
    for phase in ("Prefill", "Decode"):
        assert [row["count"] for row in tables[phase] if row["name"] == "q_norm+k_norm"] == [2]
    steps = [row for row in tables["Whole step"] if row["what"] == "Launches"]
    assert [row["stock"] - row["rule"] for row in steps] == [10, 10]


def test_the_profiler_names_the_option_that_needs_no_cublas(tmp_path, capsys, no_gpu):
    if tvm.get_global_func("relax.ext.cublas", allow_missing=True):
        pytest.skip("this TVM has cuBLAS")
    model = chat_config(tmp_path, "qwen3_0.6b", {"num_hidden_layers": 1})
    status, _, err = run(capsys, "--model", model, "--quantization", "q0f16")
    assert status == 2 and "need cuBLAS, which this TVM lacks; give --opt O0" in err


def test_the_profiler_counts_only_the_experts_that_run(tmp_path, capsys, no_gpu):
    model = chat_config(tmp_path, "Mixtral-8x7B-v0.1", {"num_hidden_layers": 2})
    largest, *_ = run_json(capsys, "--model", model, "--function", "decode")["tables"]["decode"]
    one_expert = 2 * 14336 * 4096 * (1 / 2 + 2 / 32) / 2**20
    assert largest["memory_mib"] == pytest.approx(2 * one_expert, rel=0.01)


@pytest.mark.standin
def test_the_profiler_runs_the_kv_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("STANDIN_NAME", "Made-up GPU")
    monkeypatch.setenv("STANDIN_ALLOWS_RACES", "1")  # TVM's attention does not pass that check
    model = ("--model", chat_config(tmp_path, "qwen3_0.6b", SMALL | HEADS), "--opt", "O0")
    profile = run_json(capsys, *model, "--prefill", 3, "--context", 20, "--cache", "warm")
    calls = [kernel for kernel in profile["kernels"] if "attention_kv_cache" in kernel["name"]]
    assert len(calls) == 2 and all(call["variants"][0]["timing"] for call in calls), profile[
        "notes"
    ]


def test_mlc_llms_own_jit_keeps_a_library_with_the_rule_apart(tmp_path, monkeypatch):
    from mlc_llm.interface import jit

    monkeypatch.setattr(jit, "MLC_LLM_HOME", tmp_path)
    (tmp_path / "model_lib").mkdir()
    model = chat_config(tmp_path, "qwen3_0.6b", SMALL | HEADS)
    device = json.dumps({"kind": "cuda", "arch": ARCH})

    def library():
        return Path(jit.jit(model, {"opt": "O0", "max_batch_size": 4}, device).model_lib_path)

    stock = library()
    with norm_rule():
        ours = library()
        monkeypatch.setattr(jit, "MLC_JIT_POLICY", "READONLY")
        assert library() == ours
    assert library() == stock != ours
    assert b"fused_rms_norm" in ours.read_bytes() and b"fused_rms_norm" not in stock.read_bytes()
