import os
import subprocess
import sys
from pathlib import Path

import pytest


def output_of(example, folder):
    """As a user runs it: without the stand-in driver that the tests have loaded."""
    path = Path(__file__).parents[1] / "examples" / example
    done = subprocess.run(
        [sys.executable, path],
        cwd=folder,
        env=os.environ | {"LD_PRELOAD": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_schedule_a_norm(tmp_path):
    output = output_of("schedule_a_norm.py", tmp_path)
    assert output.startswith("rms_norm of width 4096") and "__shfl_xor_sync" in output


@pytest.mark.models
def test_import_smollm2(tmp_path):
    output = output_of("import_smollm2.py", tmp_path)
    assert "61 kernels taken for 61 norms" in output and "logits match" in output


@pytest.mark.models
def test_run_smollm2(tmp_path):
    output = output_of("run_smollm2.py", tmp_path)
    assert "The capital of France is Paris." in output and "PyTorch's tokens" in output


@pytest.mark.slow
def test_count_peers(tmp_path):
    output = output_of("count_peers.py", tmp_path)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    (ours,) = [row for row in rows if row[:2] == ["rms_norm 4096", "NormRule"]]
    threads, _, registers, _, barriers, trips, flight = map(int, ours[2:])
    assert (threads, barriers, trips) == (128, 1, 1)
    assert flight == 8 * (512 // (-(-registers // 8) * 8))
    assert ("| quack " in output) != ("not installed: quack-kernels" in output)
