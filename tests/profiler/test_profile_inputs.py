"""The user's own model: its files, its sizes, its branches and its calls into libraries."""

import json
import sys

import numpy as np
import pytest
import tvm
from onnx import TensorProto, helper, numpy_helper
from support.norms import relax_module
from support.profiling import TINY, run, run_json
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import compat
from tvm_norm_rule.profile import format_profile, profile_model, profile_module, read_profile
from tvm_norm_rule.profile.compiling.places import place_of

ROW = 64 * 4


def two_norms(x, q_norm_weight, other):
    y = x * op.rsqrt(op.mean(x * x, [-1], keepdims=True)) * q_norm_weight
    y = op.nn.softmax(y)
    return y * op.rsqrt(op.astype(op.sum(op.square(op.astype(y, "int32")), [-1], True), "float32"))


def module():
    kinds = {"x": ("batch", "tokens", 64), "q_norm_weight": (64,), "other": (1000,)}
    return relax_module(two_norms, **{name: (shape, "float32") for name, shape in kinds.items()})


def onnx_model():
    weights = {"layers.0.q_norm.weight": np.ones(64), "layers.0.up.weight": np.ones((32, 64))}
    nodes = [
        helper.make_node("LayerNormalization", ["x", "layers.0.q_norm.weight"], ["y"]),
        helper.make_node("Transpose", ["layers.0.up.weight"], ["t"]),
        helper.make_node("MatMul", ["y", "t"], ["z"]),
    ]
    x, z = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "tokens", width])
        for name, width in (("x", 64), ("z", 32))
    )
    held = [numpy_helper.from_array(data.astype("float32"), name) for name, data in weights.items()]
    return helper.make_model(helper.make_graph(nodes, "graph", [x], [z], held))


WRITERS = {
    "model.json": lambda: tvm.ir.save_json(module()).encode(),
    "model.py": lambda: module().script(show_meta=True).encode(),
    "model.onnx": lambda: onnx_model().SerializeToString(),
}
SIZES = ("--size", "batch=2", "tokens=5")


def saved(folder, name):
    (folder / name).write_bytes(WRITERS[name]())
    return folder / name


def step(profile, phase="main"):
    rows = profile["tables"]["Whole step"]
    return {r["what"]: (r["stock"], r["rule"]) for r in rows if r["function"] == phase}


@pytest.mark.parametrize("name", ["model.json", "model.py"])
@pytest.mark.slow
def test_a_relax_module_shows_the_whole_effect_and_python_gives_the_same(
    name, tmp_path, capsys, no_gpu
):
    profile = run_json(capsys, "--model", saved(tmp_path, name), *SIZES)
    norm = next(row for row in profile["tables"]["main"] if row["name"] == "q_norm")
    assert (norm["count"], norm["memory_mib"] * 2**20) == (1, 21 * ROW)
    stock, ours = step(profile)["Launches"]
    assert ours == stock - 1
    assert np.subtract(*step(profile)["Bytes (MiB)"]) * 2**20 == 30 * ROW
    (declined,) = profile["tables"]["Declined norms"]
    assert "int32" in declined["reason"]

    same = profile_model(module(), sizes={"batch": 2, "tokens": 5})
    assert json.loads(format_profile(same, "json"))["tables"] == profile["tables"]


def test_an_onnx_file_is_named_by_its_weights_and_leaves_out_work_on_them(tmp_path, capsys, no_gpu):
    profile = run_json(capsys, "--model", saved(tmp_path, "model.onnx"), *SIZES)
    assert [kernel["name"] for kernel in profile["kernels"]] == ["q_norm", "up"]
    assert profile["kernels"][1]["operations"] == {"float32": 2 * 10 * 64 * 32}
    held = 10 * ROW + 33 * ROW  # the input and the weights
    assert step(profile)["Peak memory (MiB)"][1] * 2**20 == held + 15 * ROW


@pytest.mark.parametrize("name", WRITERS)
def test_all_missing_sizes_are_named_at_once(name, tmp_path, capsys, no_gpu):
    status, out, err = run(capsys, "--model", saved(tmp_path, name))
    assert (status, out) == (2, "") and "--size batch=N tokens=N" in err.splitlines()[-1]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("damage", ["missing", "empty", "cut off", "wrong"])
def test_a_damaged_file_gets_one_line(name, damage, tmp_path, capsys):
    whole = WRITERS[name]()
    if damage != "missing":
        data = {
            "empty": b"",
            "cut off": whole[: len(whole) // 2],
            "wrong": b"\x89PNG\r\n\x1a\n\0\xff",
        }
        (tmp_path / name).write_bytes(data[damage])
    status, out, err = run(capsys, "--model", tmp_path / name, *SIZES)
    (line,) = [line for line in err.splitlines() if not line.startswith(("lowering", "loading"))]
    assert (status, out) == (2, "") and line.startswith("error: ") and name in line


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--function other", "no function 'other'; it has main"),
        ("--prefill 3", "--prefill does not go with"),
        ("--size batch", "like NAME=8"),
        ("--size batch=0", "from 1 to"),
        ("--size batch=2 tokens=5 token=3", "no size `token`"),
    ],
)
def test_a_wrong_option_is_named(argv, words, tmp_path, capsys, no_gpu):
    status, _, err = run(capsys, "--model", saved(tmp_path, "model.json"), *argv.split())
    assert status == 2 and words in err.splitlines()[-1]


@pytest.mark.slow
def test_a_script_with_a_byte_order_mark_and_crlf(tmp_path, capsys, no_gpu):
    (tmp_path / "saved.py").write_bytes(
        b"\xef\xbb\xbf" + WRITERS["model.py"]().replace(b"\n", b"\r\n")
    )
    clean, other = (
        run_json(capsys, "--model", p, *SIZES)
        for p in (saved(tmp_path, "model.py"), tmp_path / "saved.py")
    )
    assert clean["tables"] == other["tables"]


@pytest.mark.slow
def test_an_mlc_config_without_mlc_llm_uses_the_decoder_and_says_so(
    tmp_path, capsys, monkeypatch, no_gpu
):
    monkeypatch.delitem(sys.modules, "mlc_llm", raising=False)
    monkeypatch.setattr("tvm_norm_rule.profile.cli.models.find_spec", lambda _: None)
    keys = {"model_type": "qwen3", "quantization": "q0f32", "model_config": TINY | {"head_dim": 16}}
    (tmp_path / "mlc-chat-config.json").write_text(json.dumps(keys))
    profile = run_json(capsys, "--model", tmp_path, "--function", "decode")
    assert "q0f32" in profile["title"] and any("built-in decoder" in n for n in profile["notes"])
    assert "q_norm+k_norm" in {kernel["name"] for kernel in profile["kernels"]}

    (tmp_path / "mlc-chat-config.json").write_text(json.dumps(keys | {"model_type": "mixtral"}))
    status, _, err = run(capsys, "--model", tmp_path)
    assert status == 2 and "'mixtral'" in err and "mlc-llm cannot be imported" in err


def with_branch_and_library():
    kind = compat.TensorType((4, 64), "float32")
    x, flag = relax.Var("x", kind), relax.Var("flag", compat.TensorType((), "bool"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        y = builder.emit(relax.call_dps_packed("test.library", (x,), kind))
        builder.emit_func_output(relax.If(flag, op.exp(y), op.concat([y, y, y])))
    return builder.get()


def test_a_branch_is_counted_and_a_library_call_is_listed_without_a_device(no_gpu):
    profile = profile_model(with_branch_and_library())
    assert [kernel.name for kernel in profile.kernels] == ["test.library", "concatenate"]
    text = format_profile(profile)
    assert "Not counted: test.library" in text and "side that moves more bytes" in text
    rows = profile_module(with_branch_and_library())
    assert [(row["name"], bool(row["error"])) for row in rows] == [
        ("concatenate", False),
        ("test.library", True),
    ]


def test_a_library_call_is_timed_where_there_is_a_device():
    calls = []
    tvm.register_global_func("test.library", lambda x, y: calls.append(x.shape), override=True)
    library = profile_model(with_branch_and_library(), "llvm").kernels[0].variants[0]
    assert set(calls) == {(4, 64)} and "in the VM" in library.timing.method and not library.absent


@pytest.mark.slow
def test_a_bundle_from_python_replays_with_the_kernels_of_both_builds(tmp_path, capsys):
    profile_model(module(), "llvm", {"batch": 2, "tokens": 5}, export=tmp_path / "bundle")
    path = tmp_path / "replayed.json"
    assert (
        run(capsys, "--replay", tmp_path / "bundle", "--format", "json", "--output", path)[0] == 0
    )
    profile, times = read_profile(path), step(json.loads(path.read_text()))["Time (ms)"]
    stock = sum(k.stock_count * k.time_us("stock") for k in profile.all_kernels if k.stock_count)
    ours = sum(k.count * k.variants[0].timing.median_us for k in profile.kernels)
    assert profile.replaced and times == pytest.approx((stock / 1e3, ours / 1e3))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("model_layers_0_self_attn_q_norm_weight2", "q_norm"),
        ("model_layers_31_mlp_gate_up_proj_q_weight3", "gate_up_proj"),
        ("p_model_layers_1_post_attention_layernorm_weight", "post_attention_layernorm"),
        ("encoder.layer.5.attention.output.LayerNorm.bias", "attention_output_LayerNorm"),
        ("lm_head_q_scale", "lm_head"),
        ("input_ids", None),
    ],
)
def test_the_place_in_a_weights_name(name, place):
    assert place_of(name) == ((place,) if place else ())


def test_a_chain_of_reshapes_is_no_launch(no_gpu):
    def build(x):
        return op.nn.softmax(op.reshape(op.reshape(op.nn.softmax(x), [2, 2, 64]), [8, 32]))

    profile = profile_model(relax_module(build, x=((4, 64), "float32")))
    assert [kernel.name for kernel in profile.kernels] == ["softmax", "softmax_2"]


@pytest.mark.parametrize("name", ["model.txt", "MODEL.TXT", "model.md", "model", "model.json"])
def test_a_file_that_looks_like_data_is_not_run(name, tmp_path, capsys):
    trace = tmp_path / "it ran"
    (tmp_path / name).write_text(f"import pathlib\npathlib.Path({str(trace)!r}).touch()\n")
    status, _, err = run(capsys, "--model", tmp_path / name)
    assert status and name in err and not trace.exists()
    assert "rename it to .py if you trust it" in err or not name.lower().endswith(".txt")
