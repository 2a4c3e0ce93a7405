"""Compile here, measure there: bundles on a TVM whose compiler library is really absent."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import tvm
from support.profiling import run, run_in, run_json, runtime_only, write_config

from tvm_norm_rule import nvrtc
from tvm_norm_rule.profile.cli import main

SWEEP = ("--norms", "--widths", 64, "--rows", 1, 20, "--dtypes", "bfloat16", "--target", "llvm")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return runtime_only(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def cuda_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    model = [
        "--model",
        str(write_config(folder)),
        "--quantization",
        "q0f32",
        "--context",
        "4",
        "--arch",
        "sm_90",
        "--prefill",
        "1",
    ]
    assert main([*model, "--export", str(folder / "bundle")]) == 0
    return folder / "bundle"


@pytest.fixture(scope="module")
def fake_gpu(tmp_path_factory):
    """Environment variables that put a stand-in under TVM's CUDA runtime."""
    folder, source = (
        tmp_path_factory.mktemp("driver"),
        Path(__file__).parent / "support" / "fake_driver.c",
    )
    runtime = Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"
    needed = set(re.findall(r"\0(cu(?:da)?[A-Z]\w+)(?=\0)", runtime.read_bytes().decode("latin-1")))
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in needed)
    )
    (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
    for name in ("libcuda.so.1", "libcudart.so.13"):
        command = [
            "gcc",
            "-w",
            "-shared",
            "-fPIC",
            f"-I{nvrtc.include_dirs()[0]}",
            source,
            "rest.c",
            "-o",
            name,
        ]
        subprocess.run(
            [*command, f"-Wl,-soname,{name},--version-script,versions"], cwd=folder, check=True
        )
    return {"LD_PRELOAD": f"{folder}/libcuda.so.1 {folder}/libcudart.so.13"}


def test_a_model_is_measured_without_the_compiler(bare, tmp_path, capsys):
    exported = run_json(
        capsys, "--model", write_config(tmp_path), "--target", "llvm", "--export", tmp_path / "b"
    )
    done = run_in(bare, "--replay", tmp_path / "b", "--format", "json")
    assert done.returncode == 0, done.stderr
    replayed = json.loads(done.stdout)
    assert (exported["measured"], replayed["measured"]) == (False, True)
    assert [k["name"] for k in replayed["kernels"]] == [k["name"] for k in exported["kernels"]]
    assert all(v["timing"]["median_us"] > 0 for k in replayed["kernels"] for v in k["variants"])


def test_without_the_compiler_only_replay_works(bare):
    done = run_in(bare, "--model", "gpt2")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "only the runtime; only --replay works" in done.stderr


def test_a_wrong_result_is_reported_and_not_timed(tmp_path, capsys):
    kernels = run_json(capsys, *SWEEP, "--export", tmp_path / "b")["kernels"]
    add, _ = (
        tmp_path / "b" / f"{step['library']}.so" for step in kernels[-1]["variants"][1]["steps"]
    )
    manifest = tmp_path / "b" / "manifest.json"
    data = json.loads(manifest.read_text())
    data["kernels"][-1]["variants"][1]["steps"][1]["arguments"][0] = (
        0  # normalises x, not x + residual
    )
    manifest.write_text(json.dumps(data))
    status, out, _ = run(
        capsys,
        "--replay",
        tmp_path / "b",
        "--ops",
        "add_rms_norm",
        "--rows",
        20,
        "--format",
        "json",
    )
    ((rule, stock, *_),) = (kernel["variants"] for kernel in json.loads(out)["kernels"])
    assert status == 1 and rule["timing"] and not stock["timing"]
    assert stock["error"].startswith("WrongResult")
    add.unlink()
    assert "incomplete" in run(capsys, "--replay", tmp_path / "b")[2]


@pytest.mark.models
def test_the_sweep_runs_from_a_bundle_with_pytorch_as_the_peer(tmp_path, capsys):
    run_json(capsys, *SWEEP, "--export", tmp_path / "b")
    options = ("--peers", "--rows", 20, "--cache", "cold", "--plot", tmp_path / "plot.svg")
    profile = run_json(capsys, "--replay", tmp_path / "b", *options)
    for kernel in profile["kernels"]:
        timed = [v["name"] for v in kernel["variants"] if "cold cache" in v["timing"]["method"]]
        assert timed == ["NormRule", "stock", "torch", "torch.compile", "copy", "empty"]
    assert "torch.compile" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("extras", "environment", "method"),
    [
        (("cuda",), {}, "CUDA graph replay, cold cache"),
        (
            ("cuda",),
            {"FAKE_CAPTURE_FAILS": "1"},
            "graph capture failed: CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        ),
        ((), {}, "graph capture failed: cuda-bindings is not installed"),
    ],
    ids=["graphs", "capture fails", "no bindings and no NVRTC"],
)
def test_the_gpu_path_against_a_stand_in_driver(
    extras, environment, method, cuda_bundle, fake_gpu, tmp_path
):
    done = run_in(
        runtime_only(tmp_path, *extras),
        "--replay",
        cuda_bundle,
        "--format",
        "json",
        **fake_gpu,
        **environment,
    )
    assert done.stdout, done.stderr
    profile = json.loads(done.stdout)
    assert profile["environment"]["measured on"].startswith("Fake GPU")
    for kernel in profile["kernels"]:
        for variant in kernel["variants"]:
            if (
                kernel["reference"] and variant["arguments"] is None
            ):  # the stand-in computes nothing
                assert variant["error"].startswith("WrongResult")
            else:
                assert variant["timing"], variant["error"]
                assert method in variant["timing"]["method"]
                assert round(variant["timing"]["median_us"], 3) in (2, 4, 6)  # 2 for each launch
