"""`compile` with and without a GPU, and the library that it leaves."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.cuda import ARCH, TARGET, checked, on_gpu
from support.graphs import random_arguments
from support.norms import assert_close, relax_module
from support.programs import WITHOUT_OUR_PACKAGE, run_program
from tvm import relax

import tvm_norm_rule
from tvm_norm_rule import compiler
from tvm_norm_rule.cuda import nvrtc, runtime


def model():
    def build(x, w):
        return relax.op.nn.rms_norm(x, w, [-1])

    return relax_module(build, x=(("n", 64), "float32"), w=((64,), "float32"))


def expected(x, w):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * w


BUILD = f"""
import pathlib, warnings, tvm, tvm_norm_rule
mod = tvm.ir.load_json(pathlib.Path("model.json").read_text())
built = tvm_norm_rule.compile(mod, {{"kind": "cuda", "arch": "{ARCH}"}})
built.export_library("model.so")
print("__shfl_xor_sync" in built.mod.imports[0].imports[0].inspect_source("cuda"), built.stats())
try:
    tvm_norm_rule.compile(mod)
except ValueError as error:
    print(error)
"""
RUN = """
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("cudart")
import numpy as np, tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cuda())["main"]
np.save("y", main(*(tvm.runtime.tensor(np.load(f"{n}.npy"), tvm.cuda()) for n in "xw")).numpy())
"""


@pytest.mark.slow
def test_a_library_built_with_no_gpu_or_toolkit_runs_with_no_compiler(tmp_path):
    (tmp_path / "model.json").write_text(tvm.ir.save_json(model()))
    said = run_program(BUILD, tmp_path, gpu=False)
    assert said.startswith("True Relax VM") and "the target names no architecture" in said
    arrays = random_arguments(model())
    for name, array in zip("xw", arrays):
        np.save(tmp_path / name, array)
    run_program(WITHOUT_OUR_PACKAGE + RUN, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), expected(*arrays), "float32")


def test_with_a_gpu_it_needs_no_target_and_no_toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    built, arrays = tvm_norm_rule.compile(model()), random_arguments(model())
    got = checked(relax.VirtualMachine(built, tvm.cuda())["main"], *map(on_gpu, arrays))
    assert_close(got.numpy(), expected(*arrays), "float32")
    assert "__shfl_xor_sync" in built.mod.imports[0].imports[0].inspect_source("cuda")


def test_another_pipeline_and_another_target_are_tvms():
    stock = tvm_norm_rule.compile(model(), relax_pipeline="default")
    assert "__shfl_xor_sync" not in stock.mod.imports[0].imports[0].inspect_source("cuda")
    arrays = random_arguments(model())
    main = relax.VirtualMachine(tvm_norm_rule.compile(model(), "llvm"), tvm.cpu())["main"]
    assert_close(main(*map(tvm.runtime.tensor, arrays)).numpy(), expected(*arrays), "float32")


def test_a_users_source_hook_is_kept_and_an_archive_is_said_to_hold_source(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "is_runtime_loaded", lambda: False)
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    name = "tvm_callback_cuda_postproc"
    tvm.register_global_func(name, lambda source, _: f"// mine\n{source}")
    try:
        built = tvm_norm_rule.compile(model())
        assert tvm.get_global_func(name)("", None) == "// mine\n"
    finally:
        tvm_ffi.remove_global_func(name)
    assert built.mod.imports[0].imports[0].inspect_source("cuda").startswith("// mine")
    with pytest.warns(UserWarning, match="holds CUDA source"):
        built.export_library(str(tmp_path / "model.tar"))


def test_with_no_cuda_compiler_at_all_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc, "unavailable", lambda: f"NVRTC is missing; {nvrtc.INSTALL_HINT}")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"no CUDA compiler.*`cuda` extra"):
        tvm_norm_rule.compile(model())


def test_two_threads_each_get_their_machine_code_and_leave_no_hook(monkeypatch, tmp_path):
    """The first to start also ends first, so neither can put back what it found."""
    monkeypatch.setattr(compiler, "is_runtime_loaded", lambda: False)
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    first_is_in, second_is_in, first_is_done = (threading.Event() for _ in range(3))

    def build(arch, entered, awaited):
        def pipeline(mod):
            entered.set()
            assert awaited.wait(60)
            return tvm_norm_rule.get_pipeline(target)(mod)

        target = {"kind": "cuda", "arch": arch}
        return tvm_norm_rule.compile(model(), target, relax_pipeline=pipeline)

    with ThreadPoolExecutor() as pool:
        builds = {"sm_80": pool.submit(build, "sm_80", first_is_in, second_is_in)}
        builds["sm_80"].add_done_callback(lambda _: first_is_done.set())
        assert first_is_in.wait(60)
        builds["sm_90"] = pool.submit(build, "sm_90", second_is_in, first_is_done)
    assert tvm.get_global_func("tvm_callback_cuda_postproc", allow_missing=True) is None
    for arch, built in builds.items():
        built.result().export_library(str(tmp_path / "model.so"))
        found = re.findall(rb"-arch (sm_\d+)", (tmp_path / "model.so").read_bytes())
        assert set(found) == {arch.encode()}


def test_a_finished_build_is_explained_as_it_was_built():
    def verdicts(**options):
        return tvm_norm_rule.explain_module(tvm_norm_rule.compile(model(), **options), TARGET)

    assert verdicts()["rms_norm"].kind == "rms_norm"
    assert not verdicts(relax_pipeline=relax.get_default_pipeline(TARGET))["rms_norm"]
    assert not verdicts(relax_pipeline="default")["rms_norm"]
    with pytest.raises(TypeError, match="not a str"):
        tvm_norm_rule.explain_module("model.so", TARGET)


@pytest.mark.parametrize(
    ("version", "words"),
    [(12080, r"is for CUDA 12\.8, .* CUDA 13 \(release 580"), (13000, "did not load")],
)
def test_a_driver_that_is_too_old_is_named_with_the_one_needed(version, words, monkeypatch):
    class Driver:
        def cuDriverGetVersion(self, pointer):
            pointer._obj.value = version

    monkeypatch.setattr(runtime.ctypes, "CDLL", lambda _: Driver())
    monkeypatch.setattr(runtime, "_load_runtime", lambda: "a symbol is missing")
    with pytest.raises(ValueError, match=words):
        tvm_norm_rule.compile(model(), "cuda")


def test_tvms_own_options_for_nvrtc_hold(monkeypatch):
    source = 'extern "C" __global__ void k(float* y) { *y = *y * 3.f; }'
    assert "mul.ftz.f32" in nvrtc.compile_cuda(source, ARCH).ptx
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", "--ftz=false")
    assert "mul.f32" in nvrtc.compile_cuda(source, ARCH).ptx
