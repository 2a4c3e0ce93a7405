"""The command that compares the generated CUDA of two commits."""

import subprocess
import sys

import pytest
from cuda_diff.generate import with_numbered_variables
from support.programs import ROOT


def test_only_the_names_of_variables_make_no_difference():
    kernel = "void k(half* __restrict__ x) {\n  float total[1];\n  total[0] = x[threadIdx.x];\n}"
    renamed = kernel.replace("total", "sum").replace(" x", " y")
    assert with_numbered_variables(kernel) == with_numbered_variables(renamed)
    assert with_numbered_variables(kernel) != with_numbered_variables(kernel.replace(".x", ".y"))


@pytest.mark.slow
def test_a_change_to_the_generator_shows(tmp_path):
    def diff():
        command = [sys.executable, "tests/cuda_diff", "-k", "form/llama"]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=False)

    subprocess.run(["cp", "-r", ROOT / "tests", ROOT / "tvm_norm_rule", tmp_path], check=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "tvm_norm_rule"], ["commit", "-qm", "A copy"]):
        subprocess.run([*git, *words], cwd=tmp_path, check=True)
    assert diff().stdout == "0 of 1 inputs differ; they have 1 kernels.\n"

    source = tmp_path / "tvm_norm_rule/schedule/layout.py"
    source.write_text(source.read_text().replace("PER_THREAD = 4", "PER_THREAD = 2"))
    changed = diff()
    assert changed.returncode == 1 and "__launch_bounds__(256" in changed.stdout
