"""The flag in builds that mlc-llm starts on first use, on a stand-in with the same `jit`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FILES = {
    "__init__.py": "",
    "interface/__init__.py": "",
    "compiler_pass.py": """
import tvm
from tvm import relax

def named(name):
    return tvm.transform.module_pass(lambda mod, _: mod, opt_level=0, name=name)

@relax.register_pipeline("mlc_llm")
def pipeline(target):
    steps = named("FuseAddRMSNorm"), relax.get_pipeline("zero"), named("LowBatchGemvSpecialize")
    return tvm.transform.Sequential(steps)
""",
    "interface/jit.py": """
import hashlib, os, subprocess, sys, types
from pathlib import Path

class OptimizationFlags(str):
    from_str = classmethod(lambda kind, opt: kind(f"level={opt}"))
    __repr__ = str.__str__

def jit(model_path, overrides, device):
    opt = repr(OptimizationFlags.from_str(overrides.pop("opt", None) or "O2"))
    library = Path(hashlib.md5(opt.encode()).hexdigest() + ".so")
    if not library.exists():
        command = [sys.executable, "-m", "mlc_llm", "compile", "--opt", opt, "-o", str(library)]
        subprocess.run(command, check=True, env=os.environ)
    return types.SimpleNamespace(model_lib_path=str(library))
""",
    "__main__.py": """
import argparse, json, sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("command")
if sys.argv[1] != "compile":
    from mlc_llm.interface import jit
    parser.add_argument("--overrides", default="")
    opt = parser.parse_args().overrides.removeprefix("opt=") or None
    print(jit.jit(model_path=Path(), overrides={"opt": opt}, device="cuda").model_lib_path)
    sys.exit()

import mlc_llm.compiler_pass, tvm
from tvm import relax
parser.add_argument("--opt")
parser.add_argument("-o", type=Path)
args = parser.parse_args()
assert "norm" not in args.opt
TensorType = getattr(relax, "TensorStructInfo", None) or relax.TensorType
x, w = relax.Var("x", TensorType((4, 64), "float16")), relax.Var("w", TensorType((64,), "float16"))
builder = relax.BlockBuilder()
with builder.function("main", [x, w]):
    builder.emit_func_output(relax.op.nn.rms_norm(x, w, [-1]))
with tvm.target.Target({"kind": "cuda", "arch": "sm_90"}) as target:
    norm = relax.get_pipeline("mlc_llm", target=target)(builder.get())["rms_norm"]
from tvm_norm_rule import explain
plan = str(explain(norm, target)) if norm.attrs.get("tirx.is_scheduled") else None
args.o.write_text(json.dumps({"opt": args.opt, "plan": plan}))
""",
}
ENGINE = """
from pathlib import Path
from tvm_norm_rule.schedule.request import Norms, Request
from tvm_norm_rule.mlc import norm_rule

def library():
    from mlc_llm.interface import jit
    return jit.jit(model_path=Path(), overrides={"opt": None}, device="cuda").model_lib_path

with norm_rule():
    print(library())
    with norm_rule(plan=Request.of(Norms("rms_norm", 64, False), "8x32 late")):
        print(library())
print(library())
"""


@pytest.fixture
def python(tmp_path):
    for name, text in FILES.items():
        path = tmp_path / "site" / "mlc_llm" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])

    def run(*args, status=0):
        done = subprocess.run(
            [sys.executable, *args],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stderr
        run.said = done.stderr
        return [tmp_path / name for name in done.stdout.split()]

    return run


def built(library):
    return json.loads(Path(library).read_text())


def test_a_library_with_the_flag_and_one_without_never_stand_for_each_other(python):
    ours = ("-m", "tvm_norm_rule.mlc")
    (stock,) = python("-m", "mlc_llm", "chat")
    (flagged,) = python(*ours, "chat", "--opt", "norm_rule=1")
    assert built(stock) == {"opt": "level=O2", "plan": None}
    assert built(flagged)["opt"] == "level=O2" and "width 64" in built(flagged)["plan"]
    assert "1 norm kernel taken" in python.said

    assert python(*ours, "serve", "--overrides", "opt=norm_rule=1") == [flagged]
    assert python.said == f"norm_rule: the library {flagged.name} was built with norm_rule=1\n"
    assert python(*ours, "serve", "--opt", "norm_rule=0") == [stock]


def test_the_other_settings_reach_the_build(python):
    opt = "O3;norm_rule=1;norm_dependent_launch=1"
    (library,) = python("-m", "tvm_norm_rule.mlc", "serve", "--opt", opt)
    assert built(library)["opt"] == "level=O3" and "dependent launch" in built(library)["plan"]


def test_an_engine_in_the_context_gets_its_plan_and_one_outside_gets_stock(python):
    default, tuned, stock = (built(library)["plan"] for library in python("-c", ENGINE))
    assert "32 x 4 threads" in default and "32 x 8 threads" in tuned and stock is None


def test_a_jit_that_names_libraries_another_way_is_an_error(python, tmp_path):
    source = tmp_path / "site/mlc_llm/interface/jit.py"
    source.write_text(source.read_text().replace("repr(OptimizationFlags.from_str(", "repr(str("))
    python("-m", "tvm_norm_rule.mlc", "chat", "--opt", "norm_rule=1", status=2)
    assert "names libraries in another way" in python.said
