"""What a build prints and how long it waits, where TVM is the cause."""

import inspect
import logging
import threading
from functools import partial

import pytest
import tvm_ffi
from support.cuda import ARCH, TARGET, Kernel, scheduled
from support.norms import Spec, relax_module
from support.programs import WITHOUT_OUR_PACKAGE, run_program
from tvm import relax
from tvm.relax import op
from tvm.support import nvcc

from tvm_norm_rule import compile, get_pipeline, progress
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.workarounds.noise import legalize_quietly
from tvm_norm_rule.workarounds.quick_parsing import quick_parsing
from tvm_norm_rule.workarounds.unused_headers import WITHOUT_LIMITS, without_type_traits


def noisy():
    def build(table, tokens):
        rows = op.take(table, tokens, 0)
        normed = rows * op.rsqrt(op.mean(rows * rows, [-1], True))
        return op.power(normed, relax.const(3.0)), op.power(table, relax.const(4.0))

    return relax_module(build, table=((100, 64), "float32"), tokens=(("n", 3), "int32"))


def test_tvm_still_warns_of_each_take_and_power(capfd):
    relax.transform.LegalizeOps()(noisy())
    printed = capfd.readouterr().err
    assert "Fast mode" in printed and "Detected pow" in printed


def test_a_build_prints_nothing(capfd):
    compile(noisy(), TARGET)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("indices", "axis"), [(("n", 3), 0), ((5,), -1), ((), 1)])
def test_the_quiet_lookup_is_tvms(indices, axis):
    mod = relax_module(partial(op.take, axis=axis), x=((9, 8, 7), "float16"), at=(indices, "int32"))
    assert tvm_ffi.structural_equal(legalize_quietly()(mod), relax.transform.LegalizeOps()(mod))


@pytest.mark.parametrize("level", [logging.WARNING, logging.ERROR])
def test_a_long_build_says_what_it_is_doing_unless_warnings_are_off(level, monkeypatch, caplog):
    lines = []
    has_printed = threading.Event()
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)

    def note(line, **_):
        lines.append(line)
        has_printed.set()

    def slow(mod):
        has_printed.wait(60 if level == logging.WARNING else 0.2)
        return get_pipeline(TARGET)(mod)

    monkeypatch.setattr(progress, "print", note, raising=False)
    with caplog.at_level(level, "tvm_norm_rule"):
        compile(noisy(), TARGET, relax_pipeline=slow)
    assert bool(lines) == (level == logging.WARNING)
    assert all(line.startswith("tvm_norm_rule: building") for line in lines)


KERNEL = """
from tvm.script import tirx as T

@T.prim_func
def kernel(x: T.Buffer((1,), "float32")):
    x[0] = x[0]
"""


def test_tvm_still_searches_all_modules_for_each_function_that_it_parses(tmp_path, monkeypatch):
    """Then it is still worth remembering which frames belong to no module."""
    searched = []
    search = inspect.getmodule

    def counted(thing, filename=None):
        searched.append(inspect.isframe(thing))
        return search(thing, filename)

    def frames_searched(name):
        searched.clear()
        (tmp_path / f"{name}.py").write_text(KERNEL * 3)
        __import__(name)
        return sum(searched)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(inspect, "getmodule", counted)
    by_tvm = frames_searched("parsed_by_tvm")
    with quick_parsing():
        assert 0 < 3 * frames_searched("parsed_quickly") <= by_tvm


STORED_AS_SOURCE = """
import tvm
from tvm import te
x = te.placeholder((32,))
schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute((32,), lambda i: x[i], "y")]))
schedule.bind(schedule.get_loops("y")[0], "threadIdx.x")
tvm.compile(schedule.mod, {"kind": "cuda", "arch": "sm_90"}).export_library("model.so")
"""


@pytest.mark.slow
def test_tvm_still_exports_cuda_source_where_there_is_no_driver(tmp_path):
    run_program(WITHOUT_OUR_PACKAGE + STORED_AS_SOURCE, tmp_path, gpu=False)
    library = (tmp_path / "model.so").read_bytes()
    assert b"__global__" in library and b"cubin" not in library


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tvm_still_includes_headers_that_change_no_code(dtype):
    source = Kernel(scheduled(Spec(("n", 64), dtype).func())).source
    assert "<cuda/std/limits>" in inspect.getsource(nvcc)
    assert "<cuda/std/type_traits>" in source
    lean = nvrtc._by_tvm(without_type_traits(source), ARCH, [WITHOUT_LIMITS])
    whole = nvrtc._by_tvm(source, ARCH, [])
    assert lean.kernels == whole.kernels and lean.counts == whole.counts


def test_a_kernel_that_needs_those_headers_gets_them():
    source = 'extern "C" __global__ void k(float* y) { *y = INFINITY; }'
    assert "2139095040" in nvrtc.compile_cuda(source, ARCH).ptx
