"""Builds for CUDA and runs under TVM's CUDA runtime: on a GPU, or else on the stand-in."""

import ctypes

import numpy as np
import tvm
from tvm import relax

from tvm_norm_rule import NormRule, get_pipeline, standin
from tvm_norm_rule.codegen.workspaces import with_split_rows
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.profile.run.machine import default_arch


def cuda_target(arch="sm_90"):
    cuda = {"kind": "cuda", "arch": arch, "max_shared_memory_per_block": 49152}
    return tvm.target.Target(cuda, host="llvm")


ARCH = default_arch()
TARGET = cuda_target(ARCH)


class KernelFault(Exception):
    """The kernel did something that is wrong on a GPU."""


def checked(function, *args):
    """Calls it and waits. The stand-in's fault is taken back, so that the next test can run."""
    try:
        result = function(*args)
        tvm.cuda().sync()
        return result
    finally:
        if not standin.has_real_gpu() and (fault := standin.driver().standin_take_fault()):
            raise KernelFault(fault.decode())


def on_gpu(value):
    return tvm.runtime.tensor(value, tvm.cuda()) if isinstance(value, np.ndarray) else value


def descriptor(tensor):
    """Its DLTensor, behind the object's header: the address first, and the offset last."""
    return (ctypes.c_uint64 * 6).from_address(tensor.__chandle__() + 24)


def scheduled(func, target=TARGET, split=True, **options):
    """With `split`, long rows get the launches that they have in a model."""
    schedule = NormRule(**options).apply(func, target, False)
    assert schedule is not None, "the rule declined"
    return with_split_rows(schedule.mod["main"]) if split else schedule.mod["main"]


class Kernel:
    """A scheduled function, built. `edit` changes the source before it is compiled."""

    def __init__(self, func, target=TARGET, edit=str):
        self._arch = str(target.attrs["arch"])

        def cubin(source):
            self.source = edit(source)
            return self.compile().cubin

        with nvrtc.compiling_for(self._arch, cubin):
            mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
            self.library = tvm.tirx.build(mod, target)
            self.function = self.library["main"]

    def compile(self):
        return nvrtc.compile_cuda(self.source, self._arch)

    def run(self, *args):
        """Runs on NumPy arrays and numbers. Outputs are written in place."""
        self._tensors = {id(arg): on_gpu(arg) for arg in args}  # an array given twice is one tensor
        checked(self.function, *(self._tensors[id(arg)] for arg in args))
        for arg in args:
            if isinstance(arg, np.ndarray):
                arg[...] = self._tensors[id(arg)].numpy()

    @property
    def traffic(self):
        """(bytes read, bytes written) for each tensor in the last run, on the stand-in."""
        count = standin.driver().standin_bytes
        addresses = [descriptor(tensor)[0] for tensor in self._tensors.values()]
        return [(count(address, False), count(address, True)) for address in addresses]

    @property
    def read_early(self):
        """Whether each tensor was read before the wait of a dependent launch, on the stand-in."""
        count = standin.driver().standin_bytes_read_early
        return [count(descriptor(tensor)[0]) > 0 for tensor in self._tensors.values()]


class Model:
    """A Relax module as users build and run it."""

    def __init__(self, mod, pipeline=get_pipeline, target=TARGET):
        with nvrtc.compiling_for(str(target.attrs["arch"])):
            built = tvm.compile(mod, target, relax_pipeline=pipeline(target))
            # TVM's pool would pad each tensor to whole pages, in which a stray access is not seen.
            self.function = relax.VirtualMachine(built, tvm.cuda(), memory_cfg="naive")["main"]
        self._built = built

    @property
    def source(self):
        return self._built.mod.imports[0].imports[0].inspect_source("cuda")

    def run(self, *args):
        """The outputs. On the stand-in, `launches` is then the number of kernels that ran."""
        count = None if standin.has_real_gpu() else standin.driver().standin_launches
        before = count and count()
        result = checked(self.function, *map(on_gpu, args))
        self.launches = count and count() - before
        return [t.numpy() for t in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]
