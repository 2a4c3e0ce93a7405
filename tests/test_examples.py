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
