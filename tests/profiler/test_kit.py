"""A small kit, packed once and run outside the checkout by a Python that has nothing installed."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tvm_norm_rule.kit import cute_library, pack, step_peers
from tvm_norm_rule.kit.results import read_results
from tvm_norm_rule.kit.stages import ORDER
from tvm_norm_rule.kit.step_recipe import random_decoder, text_of
from tvm_norm_rule.plan_file import read_plan_file

# It stands in for the tool's command line only. The stand-in driver does the checking.
SANITIZER = """#!/bin/sh
[ "$1 $3 $4 $5 $7 $8" = "--tool --report-api-errors no --log-file --launch-timeout 0" ] || exit 9
log=$(echo "$6" | sed "s/%p/$$/") && shift 8
"$@" < /dev/null > /dev/null
echo "========= ERROR SUMMARY: ${FINDINGS:-0} errors" > "$log"
"""
PYTHON = os.environ.get("KIT_PYTHON", sys.executable)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    version = subprocess.check_output(
        [PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')"], text=True
    )
    assert pack.main([str(folder / "kit.pyz"), "--small", "--python", version.strip()]) == 0
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    (folder / "compute-sanitizer").write_text(SANITIZER)
    (folder / "compute-sanitizer").chmod(0o755)
    return folder


def start(kit, folder, options, **environment):
    environment = {
        **os.environ,
        "PATH": f"{kit}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        **environment,
    }
    command = [kit / "bare/bin/python", kit / "kit.pyz", *options.split()]
    return subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(*args, **environment):
    process = start(*args, **environment)
    out, err = process.communicate(timeout=170)
    return process.returncode, out, err


def progress(err):
    return [
        tuple(line.split(":")[0].split())
        for line in err.splitlines()
        if line.split(" ")[0] in ORDER
    ]


@pytest.mark.models
@pytest.mark.standin
def test_it_runs_every_stage_in_order_and_resumes_on_a_fresh_machine(kit, tmp_path):
    assert (kit / "kit.pyz").stat().st_size < 64 << 20
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as behind a script's `&`
    first = start(kit, tmp_path, "--output first", STANDIN_NAME="Made-up GPU")
    signal.signal(signal.SIGINT, handler)
    seen = "".join(iter(lambda: (line := first.stderr.readline()) * ("model 3/" not in line), ""))
    first.send_signal(signal.SIGTERM)
    assert first.wait() == 130 and "quick 1/1" in seen
    done = {
        name: len(s.profile.kernels)
        for name, s in read_results(tmp_path / "first/results.json").stages.items()
    }

    status, out, err = finish(
        kit, tmp_path, "--output second --resume first/results.json", STANDIN_NAME="Made-up GPU"
    )
    assert status == 0 and "Not finished" not in out, err
    results = read_results(tmp_path / "second/results.json")
    assert progress(err) == [
        (name, f"{index + 1}/{results.stages[name].total}")
        for name in ORDER
        for index in range(done[name], results.stages[name].total)
    ]
    assert sorted(os.listdir(tmp_path / "second")) == ["plans.json", "report.md", "results.json"]
    (entry,) = read_plan_file(tmp_path / "second/plans.json").entries
    assert entry.norms.width == 128 and len(entry.kernels[0].times) > 1
    report = (tmp_path / "second/report.md").read_text()
    for words in (
        "Clocks: SM",
        "not contested",
        "Best plan",
        "matches PyTorch",
        "PyTorch's decoder was left out: torch is not installed",
        "wall clock from the call for a token",
        "CUDA graph replay",
    ):
        assert words in report
    (step,) = results.stages["step"].profile.kernels
    launches = {
        variant.name: variant.code["launches"] for variant in step.variants if variant.timing
    }
    assert launches["get_pipeline"] == launches["get_pipeline PDL"] < launches["stock"]
    assert "capture failed" not in report and len(results.runs) == 2

    before = (tmp_path / "second/results.json").read_bytes()
    for options, name, words in (
        ("--output second", "Another GPU", "would not compare"),
        ("--output second --resume first", "Made-up GPU", "would be overwritten"),
    ):
        status, _, err = finish(kit, tmp_path, options, STANDIN_NAME=name)
        assert (status, len(err.splitlines())) == (2, 1) and words in err
    assert (tmp_path / "second/results.json").read_bytes() == before


@pytest.mark.models
@pytest.mark.standin
def test_it_stops_cleanly_when_the_time_is_up(kit, tmp_path):
    (tmp_path / "compute-sanitizer").write_text("#!/bin/sh\nsleep 9999\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    options, path = (
        "--output out --minutes 0.4 --stages memcheck",
        f"{tmp_path}:{os.environ['PATH']}",
    )
    status, out, _ = finish(kit, tmp_path, options, PATH=path)
    assert status == 0 and "Not finished" in out
    assert not read_results(tmp_path / "out/results.json").stages["memcheck"].profile.kernels


@pytest.mark.models
@pytest.mark.standin
def test_the_sanitizers_findings_fail_the_run_and_a_stand_in_gives_no_time(kit, tmp_path):
    status, out, _ = finish(
        kit, tmp_path, "--output out --stages quick step memcheck", FINDINGS="3"
    )
    assert status == 1 and "Failed in memcheck: ERROR SUMMARY: 3 errors" in out
    assert "(us)" not in (tmp_path / "out/report.md").read_text()
    assert "median_us" not in (tmp_path / "out/results.json").read_text()

    stored = json.loads((tmp_path / "out/results.json").read_text())
    (tmp_path / "out/results.json").write_text(json.dumps(stored | {"kit": "another"}))
    assert "from another kit" in finish(kit, tmp_path, "--output out")[2]
    assert "needs a GPU" in finish(kit, tmp_path, "--output new", CUDA_VISIBLE_DEVICES="")[2]


@pytest.mark.models
def test_pytorchs_decoder_goes_on_from_the_prompt_with_its_static_cache():
    import torch

    config = pack._SMALL.step[1]
    model = random_decoder(config)[0].float()
    prompt, warm_up, timed = text_of(config, 12)
    decode = step_peers.behind_prompt("torch", model, prompt, 12)
    got = [decode(token)() for token in warm_up + timed]
    wanted = model(torch.tensor([prompt + warm_up + timed])).logits[0, len(prompt) :]
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("kit.pyz --python 2.7", "3.11 or later"),
        ("missing/kit.pyz", "cannot write"),
        ("kit.pyz --flashinfer norm.cu", "is not compiled code"),
        ("kit.pyz --flashinfer absent.so", "absent.so"),
    ],
)
def test_bad_input_to_packing_gets_one_line(options, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "norm.cu").write_text("// source")
    assert pack.main(options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_packing_says_at_once_what_linking_the_peers_needs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pack.cute, "installed", lambda: ["quack"])
    monkeypatch.setattr(cute_library, "_RUNTIME", "not/installed.a")
    monkeypatch.setattr(pack, "find_spec", lambda _: True)
    assert pack.main([str(tmp_path / "kit.pyz")]) == 2
    assert "pip install 'nvidia-cutlass-dsl[cu13]'" in capsys.readouterr().err
