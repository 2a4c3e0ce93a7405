"""Keeps the tests' cubins in build/cubins, for the other workers and for later runs."""

import hashlib
import inspect
import os
import uuid
from functools import lru_cache, wraps

import tvm

from support.programs import ROOT
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.cuda.cubin import Compiled
from tvm_norm_rule.workarounds import unused_headers

FOLDER = ROOT / "build" / "cubins"


def kept_on_disk(compile_cuda):
    # The options are in these modules, in this version of TVM, and in the environment.
    options = inspect.getsource(nvrtc), inspect.getsource(unused_headers), tvm.__version__

    @lru_cache(maxsize=32)
    def read(path):
        return Compiled(path.read_bytes())

    @wraps(compile_cuda)
    def compile_once(source, arch):
        environment = sorted(item for item in os.environ.items() if item[0].startswith("TVM_CUDA"))
        key = repr((source, arch, options, environment, nvrtc.version()))
        path = FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{uuid.uuid4()}")
            draft.write_bytes(compile_cuda(source, arch).cubin)
            draft.replace(path)  # so that no other worker reads half of it
        return read(path)

    return compile_once
