"""What a profile says first: what the rule changes, and what is slow next."""

import csv
import inspect
import io
import json
import re

import matplotlib.image
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.cuda import cuda_target
from support.graphs import lower
from support.norms import relax_module
from support.profiling import run, run_json, write_config
from support.views import Graph
from tvm.relax import op
from tvm.s_tir import dlight as dl

from tvm_norm_rule import NormRule
from tvm_norm_rule.profile import format_profile, profile_model
from tvm_norm_rule.profile.cards import CARDS, CardChoice, floor_of, resident_warps
from tvm_norm_rule.profile.formats import image_of
from tvm_norm_rule.profile.records import Argument, Kernel, LaunchGrid, Profile, Variant
from tvm_norm_rule.profile.report.render import wrapped
from tvm_norm_rule.workarounds.quick_parsing import quick_parsing

pytestmark = pytest.mark.usefixtures("no_gpu")
SCREEN_LINES = 35


def two_heads(x, q_norm_weight, k_norm_weight):
    """Norms of two parts of one tensor, whose sums only their readers tell apart."""

    def norm(part, weight):
        wide = op.astype(part, "float32")
        scaled = wide * op.rsqrt(op.mean(wide * wide, [-1], keepdims=True))
        return op.nn.softmax(op.astype(scaled, "float16") * weight)

    return norm(x, q_norm_weight), norm(op.strided_slice(x, [0, 1], [0, 0], [2, 32]), k_norm_weight)


def test_each_norm_is_shown_with_the_stock_kernels_that_it_replaces():
    shapes = {"x": (4, 64), "q_norm_weight": (64,), "k_norm_weight": (32,)}
    profile = profile_model(
        relax_module(two_heads, **{k: (v, "float16") for k, v in shapes.items()})
    )
    widths = {kernel.name: kernel.arguments[-1].shape[1] for kernel in profile.all_kernels}
    norms = {kernel.name: kernel.replaces for kernel in profile.kernels if kernel.reference}
    assert {name: {widths[old] for old in olds} for name, olds in norms.items()} == {
        "q_norm": {64},
        "k_norm": {32},
    }
    assert sum(sum(olds.values()) for olds in norms.values()) == sum(
        kernel.stock_count for kernel in profile.replaced if "softmax" not in kernel.symbol
    )

    text = format_profile(profile)
    screen = "\n".join(text.splitlines()[:SCREEN_LINES])
    launches = sum(norms["q_norm"].values())
    assert re.search(rf"q_norm +1 +{launches} -> 1 +\S+ .?i?B -> ", screen) and launches > 1
    assert "No norm is left" in screen and "Costliest kernels" in screen
    assert "f16[4x64] f16[64] -> f16[4x64]" in text
    # Every kernel here is bound by its launch, so a floor would say nothing.
    assert "Floor" not in text and "saves no launch" not in text


@pytest.mark.slow
def test_a_step_that_keeps_its_launches_says_what_changes(tmp_path, capsys):
    model = ("--model", write_config(tmp_path, hidden_size=2048), "--prefill", 2)
    status, out, _ = run(capsys, *model)
    screen = " ".join(" ".join(out.splitlines()[:SCREEN_LINES]).split())
    assert status == 0 and "In Prefill and Decode the rule saves no launch and no byte" in screen
    assert "2 -> 16 3 -> 1" in screen and "Decode" in screen.partition("Costliest")[2]
    assert max(map(len, out.splitlines())) <= 100 and "+0.00" not in out and "0.001000" not in out


def test_the_released_columns_keep_their_places_and_no_floor_is_a_gain():
    profile = profile_model(Graph(lambda g: g.input(4, 64).norm()).mod)
    rows = list(csv.DictReader(io.StringIO(format_profile(profile, "csv"))))
    assert list(rows[0])[:9] == [
        *("Table", "Name", "Floor (ms)", "Count", "Total floor (ms)", "Pct (%)", "Memory (MiB)"),
        *("Bound", "Shape"),
    ]
    changes = {row["Of"]: row["Change (%)"] for row in rows if row["Table"] == "Whole step"}
    assert changes["Floor (ms)"] == "" and float(changes["Launches"]) < 0


@pytest.mark.parametrize(("rows", "launches", "blocks"), [(2, 2, 16), (300, 1, 300)])
def test_what_is_counted_is_what_runs_at_those_sizes(rows, launches, blocks):
    mod = Graph(lambda g: g.input(g.n, 65536).rms_norm()).mod
    (kernel,) = profile_model(mod, sizes={"n": rows}).kernels
    assert (kernel.launches, kernel.grid) == (launches, LaunchGrid(blocks, 256))
    assert kernel.variants[0].code["launches"] == launches
    assert kernel.stock_grid.blocks == rows


@pytest.mark.parametrize(("count", "last_row"), [(5, "norm4"), (6, "(2 more below)")])
def test_the_first_screen_has_five_rows_of_norms(count, last_row):
    norms = [made_up(f"norm{at}", reference="library") for at in range(count)]
    text = format_profile(Profile("title", "cuda", "sm_90", norms))
    _, _, _, *rows = text.partition("Norms taken")[2].partition("\n\n")[0].splitlines()
    assert len(rows) == 5 and last_row in rows[-1]


def test_a_small_grid_is_a_bound_for_any_kernel():
    mod = relax_module(op.nn.softmax, x=((2, 2**20), "float32"))
    row, _ = json.loads(format_profile(profile_model(mod), "json"))["tables"]["main"]
    assert (row["blocks"], row["bound"]) == (2, "grid")
    assert row["of_card"] == pytest.approx(100 * 2 / 132)
    assert row["floor_ms"] == pytest.approx(2**24 / (2 * 64 * 1.98e9) * 1e3)


def made_up(name="k", **fields):
    return Kernel(
        "step", name, 1, 0, [Argument([1], "float16", "input")], [Variant("stock")], **fields
    )


@pytest.mark.parametrize(
    ("blocks", "registers", "warps"),
    [(2, None, 8), (264, None, 16), (9999, None, 64), (9999, 128, 16)],
)
def test_resident_warps(blocks, registers, warps):
    kernel = made_up(grid=LaunchGrid(blocks, 256))
    kernel.variants[0].code = registers and {"registers": registers}
    assert resident_warps(kernel, CARDS["h100"].card) == warps


@pytest.mark.parametrize(
    ("dtype", "total", "tflops"),
    [("float16", "float16", 330.3), ("float16", "float32", 165.2), ("bfloat16", "float32", 165.2)],
)
def test_a_geforce_card_sums_in_float32_at_half_the_rate(dtype, total, tflops):
    kinds = {"a": ((8, 4096), dtype), "b": ((4096, 4096), dtype)}
    mod = relax_module(lambda a, b: op.matmul(a, b, out_dtype=total), **kinds)
    (counted,) = profile_model(mod, "cuda", card="rtx4090").kernels
    kernel = made_up(operations={name: 1000 * n for name, n in counted.operations.items()})
    card = CARDS["rtx4090"].card
    assert floor_of(kernel, card) == (pytest.approx(16 * 4096**2 / tflops / 1e3), "compute")
    own = CardChoice("rtx4090", rates={"float16": 10}).resolved(None, None)
    assert floor_of(kernel, own)[0] == pytest.approx(16 * 4096**2 / 10 / 1e3)


def test_a_tied_weight_is_named_by_its_use():
    def build(ids, embed_tokens_weight):
        rows = op.nn.softmax(op.take(embed_tokens_weight, ids, axis=0))
        return op.matmul(rows, op.permute_dims(embed_tokens_weight))

    mod = relax_module(build, ids=((3,), "int32"), embed_tokens_weight=((50, 8), "float32"))
    names = [kernel.name for kernel in profile_model(mod).kernels]
    assert (names[0], names[-1]) == ("embed_tokens", "lm_head")


def test_a_norm_is_not_named_after_the_table_that_it_looks_up():
    def build(ids, words_weight, first_norm_weight):
        return op.nn.rms_norm(op.take(words_weight, ids, axis=0), first_norm_weight, [-1])

    weights = {"words_weight": ((50, 8), "float32"), "first_norm_weight": ((8,), "float32")}
    (kernel,) = profile_model(relax_module(build, ids=((3,), "int32"), **weights)).kernels
    assert kernel.name == "first_norm" and "words" in kernel.replaces


def test_quick_parsing_gives_the_same_stack_for_one_search_of_each_file(monkeypatch):
    searched = []
    search = inspect.getmodule
    monkeypatch.setattr(
        inspect, "getmodule", lambda *args: searched.append(args[-1]) or search(*args)
    )

    def stack():
        frames = eval(compile("inspect.stack()", "<no file>", "eval"))[:2]
        return [(frame.filename, frame.lineno, frame.code_context) for frame in frames]

    usual = stack()
    searched.clear()
    with quick_parsing():
        assert stack() == stack() == usual
    assert searched.count("<no file>") == 1


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("post_attention_layernorm+q_norm", ["post_attention_", "layernorm+q_norm"]),
        ("k_proj+value_proj+q", ["k_proj+", "value_proj+q"]),
        ("a_verylongwordwithnomarks", ["a_", "verylongwordwithnomarks"]),
    ],
)
def test_no_name_is_broken_within_a_word(text, lines):
    assert wrapped(text, 16).split("\n") == lines


def test_a_plot_with_long_names_keeps_its_bars_and_its_edges():
    kernels = [made_up("reshape_transpose_" * 9 + str(at), launches=at) for at in range(1, 30)]
    profile = Profile("long " * 50, "cuda", "sm_90", kernels, card=CARDS["h100"].card)
    pixels = matplotlib.image.imread(io.BytesIO(image_of(profile, "png")))[..., :3]
    is_bar = abs(pixels - matplotlib.colors.to_rgb("tab:blue")).max(-1) < 0.01
    assert is_bar.mean(1).max() > 0.5
    assert pixels[:, -2:].min() == pixels[:, :2].min() == 1


def saved_onnx(folder, batch, **options):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 64]) for name in "xy")
    weight = numpy_helper.from_array(np.ones(64, "float32"), "w")
    nodes = [helper.make_node("LayerNormalization", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "g", [x], [y], [weight])
    onnx.save(helper.make_model(graph), folder / "model.onnx", **options)
    return folder / "model.onnx"


@pytest.mark.parametrize("batch", [None, "?", -1])
def test_a_dimension_without_a_name_gets_one(batch, tmp_path, capsys):
    model = ("--model", saved_onnx(tmp_path, batch))
    assert "--size x_0=N" in run(capsys, *model)[2]
    status, _, err = run(capsys, *model, "--size", "batch=2")
    assert status == 2 and "no size `batch`, only: `x_0` (input `x`, axis 0)" in err
    assert (
        run_json(capsys, *model, "--size", "x_0=2")["kernels"][0]["arguments"][0]["shape"][0] == 2
    )


@pytest.mark.parametrize(
    ("option", "location", "name"),
    [("--output", "data", "data"), ("--output", "a.partial", "a"), ("--plot", "w.png", "w.png")],
)
def test_no_output_overwrites_external_weights(option, location, name, tmp_path, capsys):
    model = saved_onnx(tmp_path, 2, save_as_external_data=True, location=location, size_threshold=0)
    before = (tmp_path / location).read_bytes()
    status, _, err = run(capsys, "--model", model, option, tmp_path / name)
    assert status == 2 and "would be overwritten" in err
    assert (tmp_path / location).read_bytes() == before


SCRIPT = """import tvm
from tvm.script import relax as R

WIDTH = 64
print("loading")


@tvm.script.ir_module
class Norm:
    @R.function
    def main(x: R.Tensor((2, WIDTH), "float32"), w: R.Tensor((WIDTH,), "float32")):
        return R.nn.rms_norm(x, w, axes=[-1])


if __name__ == "__main__":
    raise SystemExit("not for the profiler")
"""


def test_a_script_may_be_a_python_program(tmp_path, capsys):
    path = tmp_path / "model.py"
    path.write_bytes(b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode())
    assert [kernel["name"] for kernel in run_json(capsys, "--model", path)["kernels"]] == [
        "rms_norm"
    ]
    path.write_text("import tvm\n")
    status, _, err = run(capsys, "--model", path)
    assert status == 2 and "must define one IRModule" in err


def test_a_norm_replaces_the_sum_that_stock_runs_behind_a_product():
    def build(x, matrix, w):
        wide = op.astype(x + op.matmul(x, matrix), "float32")
        return op.astype(wide / op.sqrt(op.sum(wide * wide, [-1], True)), "float16") * w

    shapes = {"x": (16, 128), "matrix": (128, 128), "w": (128,)}
    profile = profile_model(relax_module(build, **{k: (v, "float16") for k, v in shapes.items()}))
    (norm,) = [kernel for kernel in profile.kernels if kernel.is_norm]
    saved = sum(kernel.stock_count - kernel.count for kernel in profile.all_kernels)
    assert sum(norm.replaces.values()) - 1 == saved > 0


def test_a_module_that_came_scheduled_shows_what_the_rule_did(tmp_path, capsys):
    mod = lower(
        relax_module(
            lambda x, w: op.nn.rms_norm(x, w), x=((4, 512), "float16"), w=((512,), "float16")
        )
    )
    reports = {}
    for name, rules in (("old", []), ("new", [NormRule()])):
        with cuda_target():
            schedule = dl.ApplyDefaultSchedule(*rules, dl.gpu.GeneralReduction())
            profile = profile_model(schedule(mod.clone()))
        (tmp_path / f"{name}.json").write_text(format_profile(profile, "json"))
        reports[name] = format_profile(profile)
    assert "Norms taken" not in reports["old"]
    assert re.search(
        r"Norms taken.*\n.*\n.*\nmain +rms_norm +1 +1 +9.0 KiB +16 +0 +1\n", reports["new"]
    )
    _, out, _ = run(capsys, "--compare", tmp_path / "old.json", tmp_path / "new.json")
    assert re.search(r"rms_norm +2 -> 16 +\d -> 0", out)
