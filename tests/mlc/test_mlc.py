"""The flag and the hook, on a stand-in for mlc-llm with the same pipeline and pass names."""

import re
import sys
import types
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Kernel, KernelFault, cuda_target
from support.graphs import launches
from support.norms import relax_module
from tvm import relax
from tvm.relax import op
from tvm.s_tir import dlight as dl

from tvm_norm_rule import compat, explain, mlc
from tvm_norm_rule.schedule.request import Norms, Request

PASSES = ("FuseAddRMSNorm", "LowBatchGemvSpecialize")


def model(matmul=op.matmul, between=op.nn.softmax):
    def build(x, w, m):
        for _ in range(2):
            x = x + matmul(op.nn.rms_norm(x, w, [-1]), m)
        return op.nn.layer_norm(between(op.nn.rms_norm(x, w, [-1])), w, w, [-1])

    return relax_module(
        build, x=((1, 64, 64), "float16"), w=((64,), "float16"), m=((64, 64), "float16")
    )


def library_matmul(x, m):
    """As with cuBLAS or an all-reduce: the add behind it has nothing to fuse into."""
    return relax.call_dps_packed("gemm", (x, m), compat.TensorType((1, 64, 64), "float16"))


class StandIn:
    def __init__(self, monkeypatch, folder):
        self.names, self.ran, self.commands = list(PASSES), [], []
        self.target = TARGET
        package = types.ModuleType("mlc_llm")
        package.__spec__ = ModuleSpec("mlc_llm", None, is_package=True)
        package.__path__, package.stand_in = [str(folder)], self
        (folder / "__main__.py").write_text(
            "import mlc_llm, sys\nmlc_llm.stand_in.command(sys.argv[1:])"
        )
        monkeypatch.setitem(sys.modules, "mlc_llm", package)
        monkeypatch.delitem(sys.modules, "mlc_llm.__main__", raising=False)
        monkeypatch.setitem(relax.pipeline.PIPELINE_MAP, "mlc_llm", self.pipeline)

    def pipeline(self, target):
        def named(name):
            @tvm.transform.module_pass(opt_level=0, name=name)
            def record(mod, _):
                self.ran.append(name)
                return mod

            return record

        first, second = map(named, self.names)
        schedule = dl.ApplyDefaultSchedule(
            dl.gpu.Matmul(), dl.gpu.GeneralReduction(), dl.gpu.Fallback()
        )
        return tvm.transform.Sequential([first, relax.get_pipeline("zero"), second, schedule])

    def build(self, mod, target=TARGET):
        with target, tvm.transform.PassContext():
            return launches(relax.get_pipeline("mlc_llm", target=target)(mod))

    def command(self, argv):
        self.commands.append(argv)
        self.kernels = self.build(model(), self.target)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    return StandIn(monkeypatch, tmp_path)


def ours(kernels):
    return sum("warp_shuffle_xor" in kernel.script() for kernel in kernels)


@pytest.mark.parametrize(
    ("given", "passed_on", "enabled"),
    [
        (["--opt", "norm_rule=1"], [], True),
        (["--opt=O3;norm_rule=1"], ["--opt", "O3"], True),
        (
            ["--opt", "cudagraph=0; norm_rule=1;flashinfer=1"],
            ["--opt", "cudagraph=0;flashinfer=1"],
            True,
        ),
        (["--opt", "norm_rule=0"], [], False),
        (["--opt", "norm_rule=0;O1"], ["--opt", "O1"], False),
        (["--opt=cudagraph=1;"], ["--opt=cudagraph=1;"], False),
        (["--opt", ""], ["--opt", ""], False),
        ([], [], False),
    ],
)
def test_the_flag_is_taken_out_and_the_rest_passed_on(given, passed_on, enabled, stand_in, capsys):
    assert mlc.main(["compile", "a b.json", *given, "-o", "norm_rule=1.so"]) == 0
    assert stand_in.commands == [["compile", "a b.json", *passed_on, "-o", "norm_rule=1.so"]]
    assert ours(stand_in.kernels) == (4 if enabled else 0)
    assert stand_in.ran == list(PASSES[enabled:])
    assert capsys.readouterr().err == (
        "norm_rule: 2 norm kernels taken; declined: none\n" if enabled else ""
    )


def test_an_add_behind_a_library_call_joins_the_norm(stand_in):
    with mlc.norm_rule():
        kernels = stand_in.build(model(library_matmul))
    assert len(kernels) - 1 == ours(kernels) == 4  # and the softmax


def test_a_declined_norm_is_named_with_its_reason(stand_in, capsys):
    def in_integers(x):
        return x * op.rsqrt(
            op.astype(op.sum(op.square(op.astype(x, "int32")), [-1], True), "float16")
        )

    with mlc.norm_rule():
        stand_in.build(model(between=lambda x: in_integers(op.nn.softmax(x))))
    assert re.search(r"taken; declined: \w+ \(it reduces in int32", capsys.readouterr().err)


def test_a_cube_outside_the_norms_gets_the_safe_power_too(stand_in):
    mod = model(
        between=lambda x: op.nn.softmax(op.power(op.nn.softmax(x), relax.const(3, "float16")))
    )
    assert any("T.pow" in kernel.script() for kernel in stand_in.build(mod))
    with mlc.norm_rule():
        assert not any("T.pow" in kernel.script() for kernel in stand_in.build(mod))


def check_a_mask_behind_a_matmul(stand_in):
    """dlight loads that mask two bytes at a time, and so past its end."""
    x, m = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("float32")
    keep, got = x > 0, np.zeros_like(x)
    square = ((64, 64), "float32")
    mod = relax_module(
        lambda x, m, keep: op.where(keep, op.matmul(x, m), x),
        x=square,
        m=square,
        keep=((64, 64), "bool"),
    )
    Kernel(*stand_in.build(mod)).run(x, m, keep, got)
    np.testing.assert_allclose(got, np.where(keep, x @ m, x), atol=1e-4)


def test_the_other_kernels_stay_within_their_tensors(stand_in):
    with mlc.norm_rule():
        check_a_mask_behind_a_matmul(stand_in)


@pytest.mark.standin
def test_without_the_flag_tvm_still_reads_past_a_mask(stand_in):
    with pytest.raises(KernelFault):
        check_a_mask_behind_a_matmul(stand_in)


def test_the_context_manager_nests_and_undoes_itself(stand_in):
    with pytest.raises(ZeroDivisionError), mlc.norm_rule(), mlc.norm_rule():
        assert ours(stand_in.build(model())) == 4
        raise ZeroDivisionError
    assert ours(stand_in.build(model())) == 0


def test_another_target_builds_as_usual_with_a_notice(stand_in, capsys):
    with mlc.norm_rule():
        assert ours(stand_in.build(model(), tvm.target.Target("vulkan"))) == 0
    assert stand_in.ran == list(PASSES)
    assert "not applied, as the target is vulkan" in capsys.readouterr().err


def test_it_says_so_when_nothing_was_built(stand_in, capsys):
    with mlc.norm_rule():
        pass
    assert "built nothing" in capsys.readouterr().err


@pytest.mark.parametrize("moved", [0, 1])
def test_a_hook_point_that_moved_is_an_error(moved, stand_in, capsys):
    stand_in.names[moved] = "Renamed"
    assert mlc.main(["compile", "--opt", "norm_rule=1"]) == 2
    assert f"did not run a pass named {PASSES[moved]}" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["norm_rule=2", "norm_rule", "O3;norm_rule=true"])
def test_a_bad_value_is_an_error(flag, stand_in, capsys):
    assert mlc.main(["compile", "--opt", flag]) == 2
    assert "norm_rule=0 or norm_rule=1" in capsys.readouterr().err and not stand_in.commands


def test_a_missing_mlc_llm_is_an_error(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "mlc_llm", raising=False)
    monkeypatch.setattr(mlc.importlib.util, "find_spec", lambda _: None)
    assert mlc.main(["compile", "--opt", "norm_rule=1"]) == 2
    assert "mlc-llm is not installed" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["router"], ["serve", "--model-lib", "model.so"]])
def test_a_command_that_the_flag_cannot_reach_refuses_it(command, stand_in, capsys):
    assert mlc.main([*command, "--opt", "O2;norm_rule=1"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "has no effect" in line and "--model-lib" in line and not stand_in.commands
    assert mlc.main(command) == 0


@pytest.mark.parametrize(
    ("arch", "multi_arch", "said"),
    [
        ("sm_90", "90a,100", "dependent launch on"),
        ("sm_80", "", "launched as usual, as dependent launch needs sm_90 or later, not sm_80"),
        ("sm_90", "80, 90a", "launched as usual, as MLC_MULTI_ARCH has 80"),
    ],
)
def test_dependent_launch_is_used_only_if_every_architecture_has_it(
    arch, multi_arch, said, stand_in, capsys, monkeypatch
):
    monkeypatch.setenv("MLC_MULTI_ARCH", multi_arch)
    stand_in.target = cuda_target(arch)
    assert mlc.main(["compile", "--opt", "O2;norm_rule=1;norm_dependent_launch=1"]) == 0
    assert stand_in.commands == [["compile", "--opt", "O2"]] and said in capsys.readouterr().err
    waits = sum("griddepcontrol.wait" in kernel.script() for kernel in stand_in.kernels)
    assert (ours(stand_in.kernels), waits) == (4, 4 if said.endswith(" on") else 0)


def test_dependent_launch_without_the_rule_is_an_error(stand_in, capsys):
    assert mlc.main(["compile", "--opt", "norm_dependent_launch=1"]) == 2
    assert "add norm_rule=1" in capsys.readouterr().err and not stand_in.commands


def test_an_inner_context_brings_its_own_plan(stand_in, capsys):
    plan = Request.of(Norms("rms_norm", 64, False), "8x32 late")
    with mlc.norm_rule(), mlc.norm_rule(plan=plan):
        labels = [found.label for k in stand_in.build(model()) if (found := explain(k, TARGET))]
    assert labels == ["8x32 late"] * 3 + ["4x32 early"]
    assert len(capsys.readouterr().err.splitlines()) == 1
