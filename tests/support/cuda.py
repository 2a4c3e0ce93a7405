"""Builds a scheduled function and runs its generated CUDA: on a GPU if there is one, else here.

On the host, TVM's own compiled launcher runs too, so the grid and the arguments are the real ones.
"""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi

from tvm_norm_rule import NormRule, nvrtc
from tvm_norm_rule.profile.machine import default_arch, find_machine

HERE = Path(__file__).parent
HAS_GPU = not isinstance(find_machine("cuda"), str)
DL_CUDA = 2


def cuda_target(arch="sm_90"):
    return tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")


TARGET = cuda_target(default_arch())


class KernelFault(Exception):
    """The kernel did something that is wrong on a GPU."""


def scheduled(func, target=TARGET):
    schedule = NormRule().apply(func, target, False)
    assert schedule is not None, "the rule declined"
    return schedule.mod["main"]


class Kernel:
    """A scheduled function, built. `edit` changes the source that the host runs."""

    def __init__(self, func, target=TARGET, edit=None):
        tags = []

        @tvm.ir.instrument.pass_instrument
        class LaunchTags:
            def run_after_pass(self, mod, _):
                for device in mod.functions.values():
                    if launch := device.attrs.get("tirx.kernel_launch_params"):
                        tags[:] = map(str, launch)

        mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
        self._arch, self._tags, self._edit = str(target.attrs["arch"]), tags, edit
        with tvm.transform.PassContext(instruments=[LaunchTags()]), nvrtc.compiling_for(self._arch):
            self._library = tvm.tirx.build(mod, target)
        self.source = self._library.imports[0].inspect_source("cuda")
        self._machine = None
        self.traffic = []  # (bytes read, bytes written) for each tensor, from the last host run

    def compile(self):
        return nvrtc.compile_cuda(self.source, self._arch)

    def run(self, *args):
        """Runs on NumPy arrays and numbers. Outputs are written in place."""
        if not HAS_GPU:
            return self.run_on_host(*args)
        tensors = [tvm.runtime.tensor(a, tvm.cuda()) if _is_array(a) else a for a in args]
        self._library["main"](*tensors)
        for array, tensor in zip(args, tensors):
            if _is_array(array):
                array[...] = tensor.numpy()

    def run_on_host(self, *args, last_blocks=None, copy=True):
        if self._machine is None:
            self._machine = _compile_for_host(
                self._edit(self.source) if self._edit else self.source
            )
        placed = [_isolated(a) if copy and _is_array(a) else a for a in args]
        arrays = [a for a in placed if _is_array(a)]
        table = np.array([[a.ctypes.data, a.nbytes, 0, 0] for a in arrays], np.int64)
        faults = []

        def launch(*values):
            dims = dict(zip(self._tags, values[-len(self._tags) :]))
            blocks = dims.get("blockIdx.x") or 1  # as TVM's runtime does
            packed = np.array([_as_word(v) for v in values[: -len(self._tags)]], np.int64)
            words = (packed.ctypes.data, table.ctypes.data, len(arrays))
            words += (blocks - (last_blocks or blocks), blocks)
            words += (dims.get("threadIdx.x", 1), dims.get("threadIdx.y", 1))
            faults.append(self._machine.launch(*map(ctypes.c_int64, words)))

        self._call_launcher(launch, placed)
        (fault,) = faults  # one launch
        if fault:
            raise KernelFault(fault.decode())
        self.traffic = [tuple(row) for row in table[:, 2:].tolist()]
        for array, result in zip(args, placed):
            if array is not result:
                array[...] = result

    def _call_launcher(self, launch, args):
        if not hasattr(self, "_launcher"):
            host = self._library
            self._launcher, self._current = host["main"], []
            host.clear_imports()  # so the launcher looks for its kernel among the global functions
        set_device = tvm.get_global_func("__tvm_set_device")
        tvm.register_global_func("__tvm_set_device", lambda *_: None, override=True)
        # The launcher remembers the first function that it finds.
        self._current[:] = [launch]
        tvm.register_global_func("main_kernel", lambda *v: self._current[0](*v), override=True)
        try:
            self._launcher(*(_as_cuda_tensor(a) if _is_array(a) else a for a in args))
        finally:
            tvm.register_global_func("__tvm_set_device", set_device, override=True)


def _is_array(value):
    return isinstance(value, np.ndarray)


def _as_word(value):
    if isinstance(value, float):
        return np.float64(value).view(np.int64)
    return (value.value or 0) if isinstance(value, ctypes.c_void_p) else value or 0


def _isolated(array):
    """A copy on a 64-byte border, with room around it that belongs to no tensor."""
    room = np.empty(array.nbytes + 8192, np.uint8)
    start = 4096 - room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "offset", "context", "deleter")),
    )


def _as_cuda_tensor(array):
    """Host memory that claims to be on the GPU. The launcher only passes its address on."""
    dtype, shape = tvm.DataType(str(array.dtype)), np.array(array.shape, np.int64)
    fields = (DL_CUDA, 0, array.ndim, dtype.type_code, dtype.bits, 1, shape.ctypes.data)
    tensor = _DLManagedTensor(array.ctypes.data, *fields)
    _LEAKED.append((tensor, shape))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(
        ctypes.addressof(tensor), _NAME, None
    )
    return tvm_ffi.from_dlpack(capsule)


_NAME = b"dltensor"
_LEAKED = []  # TVM reads a descriptor again whenever it frees the tensor


def _gxx(*args):
    includes = [f"-I{folder}" for folder in nvrtc.include_dirs()]
    command = ["g++", "-std=c++17", "-w", "-fPIC", "-fno-strict-aliasing", *includes, *args]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:3000]


@cache
def _workshop():
    """A folder with the machine and the precompiled header, which every kernel shares."""
    folder = tempfile.TemporaryDirectory()
    _gxx("-O2", "-c", HERE / "machine.cc", "-o", f"{folder.name}/machine.o")
    _gxx(
        "-fsanitize=thread", "-xc++-header", HERE / "device.h", "-o", f"{folder.name}/device.h.gch"
    )
    return folder


def _compile_for_host(source):
    shop = Path(_workshop().name)
    stem = Path(tempfile.mkdtemp(dir=shop)) / "kernel"
    entry = 'extern "C" void run_kernel(const Argument* a) { call(main_kernel, a); }'
    # C++ wants an alignment before `static`, where CUDA also takes it after `__shared__`.
    source = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 __shared__", source)
    stem.with_suffix(".cc").write_text(f'#include "device.h"\n{source}\n{entry}\n')
    # Unoptimised, so that each access keeps the width that the source gives it.
    _gxx(
        "-fsanitize=thread",
        f"-I{shop}",
        "-c",
        stem.with_suffix(".cc"),
        "-o",
        stem.with_suffix(".o"),
    )
    _gxx(
        "-shared",
        stem.with_suffix(".o"),
        shop / "machine.o",
        "-Wl,-Bsymbolic",
        "-o",
        stem.with_suffix(".so"),
    )
    machine = ctypes.CDLL(str(stem.with_suffix(".so")))
    machine.launch.restype = ctypes.c_char_p
    return machine
