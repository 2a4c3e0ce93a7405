import os
import re
import subprocess
import sys

import pytest
from support.programs import ROOT

import tvm_norm_rule


def output_of(example, folder):
    """As a user runs it: without the stand-in driver that the tests have loaded."""
    path = ROOT / "examples" / example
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


@pytest.mark.parametrize("example", ["schedule_a_norm.py", "import_smollm2.py"])
def test_an_example_for_users_imports_only_public_names(example):
    source = (ROOT / "examples" / example).read_text()
    imports = re.findall(r"^(?:from (tvm_norm_rule\S*) )?import (.*)", source, re.MULTILINE)
    ours = [(module, names) for module, names in imports if "tvm_norm_rule" in module + names]
    assert ours and "sys.path" not in source
    for module, names in ours:
        assert module == "tvm_norm_rule" and set(names.split(", ")) <= set(tvm_norm_rule.__all__)


@pytest.mark.slow
def test_count_peers(tmp_path):
    output = output_of("count_peers.py", tmp_path)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    (ours,) = [row for row in rows if row[:2] == ["rms_norm 4096", "NormRule"]]
    threads, _, registers, _, barriers, trips, flight = map(int, ours[2:])
    assert (threads, barriers, trips) == (128, 1, 1)
    assert flight == 8 * (512 // (-(-registers // 8) * 8))
    assert ("| quack " in output) != ("not installed: quack-kernels" in output)
