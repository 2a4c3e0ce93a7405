"""Compile here, measure there: bundles on a TVM whose compiler library is really absent."""

import json
import os
import re
import resource
import subprocess
import sys

import pytest
from support.profiling import run, run_in, run_json, runtime_only, write_config

from tvm_norm_rule.profile.cli.command import main

SWEEP = ("--norms", "--widths", 64, "--rows", 1, 20, "--dtypes", "bfloat16", "--target", "llvm")
SWEEP += ("--ops", "rms_norm", "layer_norm", "add_rms_norm")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return runtime_only(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def cuda_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    model = [
        "--model",
        # With 100, the matrix-vector kernel of dlight writes past its output.
        str(write_config(folder, vocab_size=96)),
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.standin
@pytest.mark.parametrize(
    ("extras", "environment", "method"),
    [
        (("cuda",), {}, "CUDA graph replay, cold cache"),
        (
            ("cuda",),
            {"STANDIN_CAPTURE_FAILS": "1"},
            "graph capture failed: CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        ),
        ((), {}, "graph capture failed: cuda-bindings is not installed"),
    ],
    ids=["graphs", "capture fails", "no bindings and no NVRTC"],
)
def test_the_gpu_path_against_a_stand_in_driver(extras, environment, method, cuda_bundle, tmp_path):
    done = run_in(
        runtime_only(tmp_path, *extras),
        "--replay",
        cuda_bundle,
        "--format",
        "json",
        STANDIN_NAME="Made-up GPU",
        **environment,
    )
    assert done.stdout, done.stderr
    profile = json.loads(done.stdout)
    assert profile["environment"]["measured on"].startswith("Made-up GPU")
    for kernel in profile["kernels"]:
        for variant in kernel["variants"]:
            assert variant["timing"], variant["error"]
            assert method in variant["timing"]["method"]


ONE_CASE = ["--norms", "--ops", "rms_norm", "--dtypes", "float32", "--widths", "64", "--rows", "1"]


@pytest.mark.slow
def test_export_fills_the_working_folder_and_does_not_replace_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(capsys, *ONE_CASE, "--export", ".", "--output", "report.txt")[0] == 0
    assert {"manifest.json", "report.txt"} < set(os.listdir())
    assert all(path.is_file() for path in tmp_path.iterdir())

    for file in (next(tmp_path.glob(pattern)) for pattern in ("*.so", "*.cubin")):
        whole = file.read_bytes()
        for size in (0, 20, len(whole) // 2, len(whole) - 1):
            file.write_bytes(whole[:size])
            status, _, err = run(capsys, "--replay", ".")
            assert (status, err) == (2, f"error: {file.name} is cut off, or is not compiled code\n")
        file.write_bytes(whole)


@pytest.mark.parametrize("limit", [2000, 12000], ids=["in LLVM", "later"])
@pytest.mark.slow
def test_a_failed_export_leaves_nothing_and_says_why(limit, tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "tvm_norm_rule.profile",
            *ONE_CASE,
            "--target",
            "llvm",
            "--export",
            "b",
        ],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, os.listdir(tmp_path)) == (2, [])
    assert re.match(
        "error: cannot export to b: .*File (too large|size limit)", done.stderr.splitlines()[-1]
    )
