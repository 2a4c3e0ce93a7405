"""The stand-in has to catch the faults that a GPU would punish, or its passes mean nothing."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver
from support.cuda import Kernel, KernelFault, Model, scheduled
from support.norms import Spec, numpy_type, relax_module
from support.programs import ROOT
from tvm import relax

from tvm_norm_rule.cuda import nvrtc

pytestmark = pytest.mark.standin


def run_edited(spec, pattern, replacement):
    def edit(source):
        edited, count = re.subn(pattern, replacement, source)
        assert count, "the edit found nothing to change"
        return edited

    inputs = spec.random_inputs()
    kernel = Kernel(scheduled(spec.func()), edit=edit)
    kernel.run(*inputs.values(), *spec.empty_outputs(inputs))


def test_a_dropped_barrier_is_caught():
    with pytest.raises(KernelFault, match="race"):
        run_edited(Spec(("n", 4096)), r"__syncthreads\(\);", "")


def test_a_column_guard_that_is_off_by_one_is_caught():
    with pytest.raises(KernelFault, match="out of bounds"):
        run_edited(Spec(("n", 2880)), r"(threadIdx\.x\)) < 72", r"\1 <= 72")


def test_a_row_guard_that_is_off_by_one_is_caught():
    with pytest.raises(KernelFault, match="out of bounds"):
        run_edited(Spec(("n", 128)), r" < n\)", " <= n)")


def test_a_misaligned_vector_is_caught():
    with pytest.raises(KernelFault, match="misaligned"):
        run_edited(Spec(("n", 4096)), r"\(uint4\*\)\((x\w*) \+ \(", r"(uint4*)(\1 + 1 + (")


def test_a_barrier_that_some_threads_skip_is_caught():
    with pytest.raises(KernelFault, match="only some threads"):
        run_edited(
            Spec(("n", 4096)),
            r"__syncthreads\(\);",
            "if (threadIdx.x > 31) return; __syncthreads();",
        )


def launch(source, grid=1, threads=32, dynamic=0, raised=None):
    """Launches the kernel `k` through the driver, and gives the name of its answer."""
    cubin = nvrtc.compile_cuda(f'extern "C" __global__ void k(float* y) {{ {source} }}', "sm_90")
    _, module = driver.cuModuleLoadData(cubin.cubin)
    _, function = driver.cuModuleGetFunction(module, b"k")
    if raised:
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if (status := driver.cuFuncSetAttribute(function, most, raised)[0]).value:
            return status.name
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = dynamic
    return driver.cuLaunchKernelEx(config, function, ((0,), (ctypes.c_void_p,)), 0)[0].name


SHARED = "__shared__ volatile float s[256]; if (y) y[0] = s[threadIdx.x];"
# It holds 100 values at once, which leaves room for 512 threads.
HEAVY = """if (!y) return; float v[100]; volatile float* p = y;
_Pragma("unroll") for (int i = 0; i < 100; ++i) v[i] = p[i];
_Pragma("unroll") for (int i = 0; i < 100; ++i) p[i] = v[99 - i];"""


@pytest.mark.parametrize(
    ("source", "allowed", "refused", "error"),
    [
        (SHARED, {"dynamic": 47 << 10}, {"dynamic": (47 << 10) + 16}, "INVALID_VALUE"),
        (SHARED, {"raised": 226 << 10}, {"raised": 227 << 10}, "INVALID_VALUE"),
        ("", {"threads": 1024}, {"threads": 1056}, "INVALID_VALUE"),
        ("", {"grid": 1}, {"grid": 2**31}, "INVALID_VALUE"),
        (HEAVY, {"threads": 512}, {"threads": 768}, "LAUNCH_OUT_OF_RESOURCES"),
    ],
    ids=["48 KB", "227 KB", "threads", "grid", "registers"],
)
def test_it_refuses_the_launches_that_a_driver_refuses(source, allowed, refused, error):
    assert launch(source, **allowed) == "CUDA_SUCCESS"
    assert launch(source, **refused) == f"CUDA_ERROR_{error}"


def elementwise(formula, *values, dtype="float32"):
    """The formula under TVM's own pipeline, so with all of fast math's faults."""
    arrays = [np.array(value).astype(numpy_type(dtype)) for value in values]
    mod = relax_module(formula, **{f"x{i}": (a.shape, dtype) for i, a in enumerate(arrays)})
    return Model(mod, relax.get_default_pipeline).run(*arrays)


def test_a_power_of_a_negative_number_is_nan():
    (got,) = elementwise(relax.op.power, [-2, 2], [3, 3])
    np.testing.assert_array_equal(got, [np.nan, 8])


def test_float32_subnormals_flush_and_float16_ones_do_not():
    (got,) = elementwise(relax.op.multiply, [1e-40, 1e-20, 1e-20], [1e30, 1e-20, 1e-17])
    np.testing.assert_allclose(got, [0, 0, 1e-37], rtol=1e-6)
    (got,) = elementwise(relax.op.multiply, [2**-24, 2**-12], [4, 2**-12], dtype="float16")
    np.testing.assert_array_equal(got, [2**-22, 2**-24])


def test_a_division_by_a_huge_number_gives_zero():
    (got,) = elementwise(relax.op.divide, [3e38, 6], [3e38, 4])
    np.testing.assert_array_equal(got, [0, 1.5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32"])
def test_conversions_round_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-400, 400, 999) * 2.0 ** -rng.integers(0, 35, 999), range(400)])
    (got,) = elementwise(lambda x: relax.op.astype(x, dtype), x)
    assert got.tobytes() == x.astype("float32").astype(numpy_type(dtype)).tobytes()


def test_tvms_reduction_within_a_warp_is_no_race():
    (got,) = elementwise(relax.op.nn.softmax, [[3] * 64], dtype="bfloat16")
    np.testing.assert_array_equal(got.astype(float), 1 / 64)


def test_an_instruction_that_it_lacks_is_a_fault_and_no_silent_pass():
    with pytest.raises(KernelFault, match="lacks the instruction nanosleep"):
        run_edited(Spec(("n", 4096)), r"__syncthreads\(\);", "__nanosleep(9);")


def test_lanes_may_load_from_different_tensors():
    flags = np.arange(64) % 3 == 0
    shapes = {"flags": ((64,), "bool"), "a": ((), "float16"), "b": ((), "float16")}
    model = Model(relax_module(relax.op.where, **shapes), relax.get_default_pipeline)
    (got,) = model.run(flags, np.array(1, "float16"), np.array(2, "float16"))
    np.testing.assert_array_equal(got, np.where(flags, 1, 2))


def test_a_kernel_may_read_its_own_tables():
    """A float64 cosine has its coefficients in global memory."""
    x = np.linspace(-9, 9, 64)
    mod = relax_module(relax.op.cos, x=(x.shape, "float64"))
    (got,) = Model(mod, relax.get_default_pipeline).run(x)
    np.testing.assert_allclose(got, np.cos(x), rtol=1e-14)


def test_no_kernel_may_rely_on_a_warps_lockstep():
    swap = "__shared__ float s[128]; s[threadIdx.x] = x_ptr[0]; y_ptr[0] = s[threadIdx.x ^ 1];"

    def edit(source):
        names = re.search(r"half\* __restrict__ (\w+), half\* __restrict__ (\w+)", source)
        statements = swap.replace("y_ptr", names[1]).replace("x_ptr", names[2])
        return source.replace("__syncthreads();", f"__syncthreads(); {statements}")

    spec = Spec((1, 4096))
    with pytest.raises(KernelFault, match="race"):
        spec.run(spec.random_inputs(), Kernel(scheduled(spec.func()), edit=edit))


@pytest.mark.parametrize("way", [["-m", "tvm_norm_rule.standin"], [ROOT / "tests/standin"]])
def test_the_stand_in_runs_any_command(way, tmp_path):
    def run(*command):
        environment = os.environ | {"LD_PRELOAD": ""}
        words = [sys.executable, *way, *command]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    probe = "import ctypes; print(hasattr(ctypes.CDLL('libcuda.so.1'), 'standin_launches'))"
    assert run(sys.executable, "-c", probe).stdout == "True\n"
    missing = run("no-such-command")
    assert missing.returncode == 127 and missing.stderr.startswith("error: cannot run no-such")
