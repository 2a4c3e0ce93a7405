"""What keeps the benchmark fair, with the stand-in driver as the GPU."""

import json
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import tvm
import tvm_ffi.libinfo
from support.cuda import ARCH, TARGET, scheduled
from support.profiling import run, run_json
from tvm import te, tirx, topi

from tvm_norm_rule import standin
from tvm_norm_rule.benchmark.bench import SweepBench
from tvm_norm_rule.benchmark.cases import CHAIN, OPS, ROW_OPS
from tvm_norm_rule.benchmark.prebuilt import versions_file
from tvm_norm_rule.cuda import nvrtc, sass
from tvm_norm_rule.profile import read_profile
from tvm_norm_rule.profile.cli.command import main
from tvm_norm_rule.profile.records import (
    RULE_PDL,
)
from tvm_norm_rule.profile.run import bundle, tensors
from tvm_norm_rule.profile.run.bench import Bench, Settings
from tvm_norm_rule.profile.run.check import WrongResult, checker
from tvm_norm_rule.profile.run.machine import find_machine
from tvm_norm_rule.profile.run.runners import Runner
from tvm_norm_rule.profile.run.timing import Stopwatch

ROWS, WIDTH = 130, 64


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    options = f"--norms --widths {WIDTH} --rows 2 {ROWS} --dtypes bfloat16".split()
    options += ["--ops", *ROW_OPS]
    assert main([*options, "--export", str(folder), "--output", "/dev/null"]) == 0
    return folder


@pytest.fixture
def named_gpu(monkeypatch):
    """Under another name, the stand-in's count of work is taken for a time."""
    monkeypatch.setenv("STANDIN_NAME", "Made-up GPU")


@pytest.mark.standin
def test_the_stated_bytes_are_those_that_the_rule_and_the_copy_move(sweep):
    load = bundle.loader(sweep, ARCH)
    for kernel in bundle.read_bundle(sweep).kernels:
        rows, weights = {"rms_norm": (2, 1), "layer_norm": (2, 2), "add_rms_norm": (4, 1)}[
            kernel.case.op
        ]
        assert kernel.bytes == (rows * kernel.case.rows + weights) * WIDTH * 2
        copy = kernel.variant("copy")
        source, result = tensors.allocate(copy.arguments, tvm.cuda())
        load(copy.steps[0].library)["main"](source, result)
        moved = [
            standin.driver().standin_bytes(t.data_ptr(), t is result) for t in (source, result)
        ]
        assert moved == [kernel.bytes / 2] * 2
        np.testing.assert_array_equal(result.numpy(), source.numpy())


@pytest.mark.standin
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.slow
def test_all_variants_take_turns_with_one_count_and_cold_samples_follow_a_flush(
    cache, sweep, tmp_path, capsys, monkeypatch, named_gpu
):
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "log"))
    profile = run_json(
        capsys, "--replay", sweep, "--ops", "rms_norm", "--rows", 2, "--cache", cache
    )
    events = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    flush = ["copy", str(3 * find_machine("cuda").cache_bytes // 2)]  # read and written
    count = events[-1][1]
    sample = [flush, ["graph", count]] if cache == "cold" else [["graph", count]]
    assert int(count) > 1 and events[-75 * len(sample) :] == sample * 75  # 15 each of 5 variants
    assert (flush in events) == (cache == "cold")
    assert "SMs at 1 of 10 MHz, memory at 2 of 20" in profile["environment"]["clocks"]
    # The stand-in counts 2 for a launch and 1 for each instruction, so this is for one call.
    assert 2 < profile["kernels"][0]["variants"][-1]["timing"]["median_us"] < 12


def test_the_count_does_not_depend_on_what_a_call_costs_the_host(monkeypatch):
    batches, stopwatch = {}, Stopwatch(find_machine("cuda"), False, lambda _: None)

    def capture(batch, name, _):
        batches[name] = len(batch)
        return lambda: 1e-5 + 2e-6 * len(batch)  # a replay has a fixed cost

    monkeypatch.setattr("tvm_norm_rule.profile.run.cuda_graph.capture", capture)
    costs = {"ours": 1, "peer": 50_000}
    times = stopwatch.compare(
        {n: Runner([lambda c=c: sum(range(c))], list, n) for n, c in costs.items()}
    )
    assert batches["ours"] == batches["peer"] > 100
    assert times["ours"].median_us == times["peer"].median_us


@pytest.mark.standin
def test_a_stand_ins_clock_is_never_shown(sweep, capsys):
    options = ("--replay", sweep, "--ops", "rms_norm", "--rows", 2)
    status, out, err = run(capsys, *options, "--format", "json")
    assert status == 0 and "median_us" not in out and " us" not in err
    assert "stand-in driver" in json.loads(out)["notes"][0]


@pytest.mark.parametrize("row", [0, 60, 61, 77, ROWS - 1])
def test_a_wrong_value_in_any_row_is_found(row, sweep):
    load, kernel = bundle.loader(sweep, ARCH), bundle.read_bundle(sweep).kernels[1]
    values = tensors.allocate(kernel.arguments, tvm.cuda(), periodic=True)
    check = checker(kernel, load(kernel.reference)["main"], values)
    load(kernel.variants[0].steps[0].library)["main"](*values)
    check(values[-1:])
    result = values[-1].numpy()
    result[0, row, 5] += 1
    with pytest.raises(WrongResult, match=f"row {row} of {ROWS}"):
        check([values[-1].copyfrom(result)])


@pytest.mark.parametrize("fault", ["illegal address", "crash"])
@pytest.mark.slow
def test_a_variant_that_takes_the_process_down_is_named_and_the_rest_go_on(
    fault, sweep, tmp_path, capsys, named_gpu
):
    folder = shutil.copytree(sweep, tmp_path / "b")
    profile = read_profile(folder / "manifest.json")
    x, w = te.placeholder((1, 2, WIDTH), "bfloat16", "x"), te.placeholder((WIDTH,), "bfloat16")
    func = te.create_prim_func([x, w, topi.nn.rms_norm(x, w, [2])]).with_attr(
        "global_symbol", "main"
    )
    if fault == "crash":
        func = func.with_body(tirx.Evaluate(tirx.call_extern("int32", "abort")))

    def straying(source):
        return nvrtc.compile_cuda(
            re.sub(r"\(x(_ptr)? \+", r"\g<0> (1L << 40) +", source), ARCH
        ).cubin

    with nvrtc.compiling_for(ARCH, straying):
        built = tvm.tirx.build(func if fault == "crash" else scheduled(func), TARGET)
    built.export_library(str(folder / "bad.so"))
    profile.kernels[0].variant("stock").steps[0].library = "bad"
    (folder / "manifest.json").write_text(profile.to_json())

    status, out, _ = run(capsys, "--replay", folder, "--rows", 2, "--format", "json")
    variants = [(k["name"], v) for k in json.loads(out)["kernels"] for v in k["variants"]]
    ((case, failed),) = [
        (name, variant)
        for name, variant in variants
        if not variant["timing"] and not variant["absent"]
    ]
    assert (status, case, failed["name"]) == (1, f"rms_norm bfloat16 2x{WIDTH}", "stock")
    assert ("SIGABRT" if fault == "crash" else "CUDA") in failed["error"]


# The functions and arguments of the peers' prebuilt libraries, on the kernels of a bundle.
LOOK_ALIKE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
using namespace tvm::ffi;
template <class... T> void Call(const char* path, T... flat) {
  static auto& loaded = *new Map<String, Module>;
  if (!loaded.count(path)) loaded.Set(path, Module::LoadFromFile(path));
  auto view = *Function::GetGlobal("runtime.TVMTensorCreateView");
  auto whole = [&](Tensor t) {
    return t.ndim() == 1 ? Any(t) : view(t, Shape{1, t.size(0), t.size(1)}, t.dtype(), 0);
  };
  (*loaded[path]->GetFunction("main"))(whole(flat)...);
}
void Rms(Tensor y, Tensor x, Tensor w, double, bool) { Call(RMS, x, w, y); }
void Add(Tensor x, Tensor r, Tensor w, double, bool) { Call(ADD, x, r, w, x, r); }
void Layer(Tensor y, Tensor x, Tensor w, Tensor b, double) {}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rmsnorm, Rms);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fused_add_rmsnorm, Add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(layernorm, Layer);

using None = std::nullptr_t;
void QuackRms(Tensor x, Tensor w, None, None, Tensor y, None, None, None, double) {
  Call(RMS, x, w, y);
}
void QuackAdd(Tensor x, Tensor w, None, Tensor r, Tensor y, Tensor sum, None, None, double) {
  Call(ADD, x, r, w, y, sum);
}
void CuteRms(Tensor x, Tensor w, Tensor y, int64_t, double) { Call(RMS, x, w, y); }
void CuteAdd(Tensor x, Tensor r, Tensor w, int64_t, double) { Call(ADD, x, r, w, x, r); }
void CuteLayer(Tensor y, Tensor x, Tensor w, Tensor b, int64_t, double) {}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quack_rms_norm_bfloat16_64, QuackRms);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quack_add_rms_norm_bfloat16_64, QuackAdd);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(flashinfer_rms_norm_bfloat16_64, CuteRms);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(flashinfer_add_rms_norm_bfloat16_64, CuteAdd);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(flashinfer_layer_norm_bfloat16_64, CuteLayer);
"""


def rules_libraries(sweep):
    kernels = bundle.read_bundle(sweep).kernels
    return {k.case.op: sweep / f"{k.variants[0].steps[0].library}.so" for k in kernels}


@pytest.fixture(scope="module")
def look_alike(sweep, tmp_path_factory):
    rule, path = rules_libraries(sweep), tmp_path_factory.mktemp("peers") / "peers.so"
    paths = [f'-DRMS="{rule["rms_norm"]}"', f'-DADD="{rule["add_rms_norm"]}"']
    includes = [f"-I{folder}" for folder in tvm_ffi.libinfo.include_paths()]
    command = ["g++", "-std=c++17", "-shared", "-fPIC", *paths, *includes, "-xc++", "-", "-o", path]
    subprocess.run(command, input=LOOK_ALIKE, text=True, check=True)
    return path


def test_a_kits_compiled_peers_are_checked_and_timed(sweep, look_alike, named_gpu):
    versions_file(look_alike).write_text("quack-kernels 9.9")
    settings = Settings(cute_library=str(look_alike))
    bench = SweepBench(bundle.loader(sweep, ARCH), find_machine("cuda"), settings)
    outcomes = {}
    for kernel in (k for k in bundle.read_bundle(sweep).kernels if k.case.rows == 2):
        bench.run(kernel)
        peers = map(kernel.variant, ("quack", "FlashInfer", "FlashInfer PDL"))
        outcomes[kernel.case.op] = [
            "timed" if peer.timing else (peer.absent or peer.error)[:11] for peer in peers
        ]
    assert outcomes == {
        "rms_norm": ["timed", "timed", "it was not "],
        "add_rms_norm": ["timed", "timed", "it was not "],
        "layer_norm": ["it was not ", "WrongResult", "it was not "],
    }
    assert bench.environment["peers"].startswith("quack-kernels 9.9")


@pytest.mark.slow
def test_a_prebuilt_flashinfer_library_is_checked_timed_and_labelled(
    sweep, look_alike, capsys, named_gpu
):
    options = ("--replay", sweep, "--rows", 2, "--format", "json", "--flashinfer")
    profile = json.loads(run(capsys, *options, look_alike)[1])
    outcomes = Counter(
        (kernel["case"]["op"], "timed" if v["timing"] else v["absent"] or v["error"][:11])
        for kernel in profile["kernels"]
        for v in kernel["variants"]
        if v["name"].startswith("FlashInfer CUDA")
    )
    assert outcomes == {
        ("rms_norm", "timed"): 2,
        ("add_rms_norm", "timed"): 2,
        ("layer_norm", "WrongResult"): 1,  # this one computes nothing
        ("layer_norm", "its layer_norm has no PDL"): 1,
    }
    notes = " ".join(profile["notes"])
    assert "FlashInfer's CUDA backend, with PDL off" in notes and "with PDL on" in notes

    status, _, err = run(capsys, *options, rules_libraries(sweep)["rms_norm"])
    assert status == 2 and "is not FlashInfer's norm library" in err


@pytest.mark.parametrize("name", [op for op in OPS if op not in (*ROW_OPS, CHAIN)])
@pytest.mark.slow
def test_a_norm_with_neighbours_is_checked_against_stocks_kernels(name, capsys, named_gpu):
    options = (
        "--ops",
        name,
        "--widths",
        64,
        "--rows",
        128,
        "--dtypes",
        "float16",
        "--cache",
        "warm",
    )
    status, out, err = run(capsys, "--norms", *options, "--format", "json")
    (kernel,) = json.loads(out)["kernels"]
    assert status == 0 and all(variant["timing"] for variant in kernel["variants"]), err
    rest = {"group_norm_silu": 32, "channels_first": 256, "rms_norm_fp8": 128 + 128 * 4}[name]
    assert kernel["bytes"] == 128 * 64 * (3 if name == "rms_norm_fp8" else 4) + rest
    assert kernel["variants"][0]["code"]["launches"] == 1


@pytest.mark.standin
@pytest.mark.slow
def test_the_chain_is_checked_whole_and_only_its_norm_starts_early(tmp_path, capsys, named_gpu):
    options = ("--ops", CHAIN, "--widths", 32, "--rows", 1, 2, "--dtypes", "float16")
    assert run(capsys, "--norms", *options, "--export", tmp_path / "b")[0] == 0
    (kernel,) = bundle.read_bundle(tmp_path / "b").kernels
    assert [v.name for v in kernel.variants] == ["NormRule", "stock", RULE_PDL]
    assert [kernel.variants[2].code[key] for key in ("launches", "round_trips")] == [3, 1]
    load, driver = bundle.loader(tmp_path / "b", ARCH), standin.driver()
    bench, before = (
        Bench(load, find_machine("cuda"), Settings(timed=False)),
        driver.standin_dependent_launches(),
    )
    bench.run(kernel)
    assert not any(variant.error for variant in kernel.variants)
    assert driver.standin_dependent_launches() - before == 1

    # As if the norm had not waited: what an earlier variant left in between must not save it.
    del kernel.variant(RULE_PDL).steps[0]
    bench.run(kernel)
    assert [bool(variant.error) for variant in kernel.variants] == [False, False, True]


def test_the_chain_with_several_rows_is_refused(capsys):
    status, _, err = run(capsys, "--norms", "--ops", CHAIN, "--rows", 6)
    assert status == 2 and "--rows must include 1" in err


def test_an_older_card_and_a_missing_disassembler_are_named(capsys, monkeypatch, no_gpu):
    monkeypatch.setattr(sass, "disassembler", lambda: None)
    options = ("--ops", "rms_norm", "--widths", 8, "--rows", 1, "--dtypes", "float16")
    status, out, _ = run(capsys, "--norms", *options, "--arch", "sm_80", "--format", "markdown")
    assert status == 0 and "pip install nvidia-cuda-nvdisasm" in out
    assert "dependent launch needs sm_90 or later, not sm_80" in out


@pytest.mark.models
def test_each_operator_at_a_real_size_agrees_with_pytorch(capsys, monkeypatch):
    from tvm_norm_rule.benchmark import peers
    from tvm_norm_rule.benchmark.cases import REAL_SIZES, real_size
    from tvm_norm_rule.profile.cli import command

    samples = {"rms_norm": [64], "layer_norm": [65], "channels_first": [64, 9]}
    samples |= {"group_norm_nchw": [64, 3, 2], "rms_norm_nvfp4": [64], "streams_rms_norm": [4, 64]}
    samples |= {"norm_silu_pad": [24, 1, 3, 8]}
    ops = dict.fromkeys(case.op for case in REAL_SIZES)
    small = [real_size(op, 2, *samples.get(op, [3, 2, 64])) for op in ops]
    monkeypatch.setattr(command, "REAL_SIZES", small)
    monkeypatch.delitem(peers._PEERS, "torch.compile")
    kernels = run_json(capsys, "--norms", "--real-sizes", "--peers", "--target", "llvm")["kernels"]
    timed = [[v["name"] for v in kernel["variants"] if v["timing"]] for kernel in kernels]
    assert len(timed) == 9 and all({"NormRule", "stock", "torch"} <= set(each) for each in timed)
