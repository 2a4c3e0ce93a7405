"""A stand-in for NVIDIA's driver, which executes each kernel's PTX on the CPU.

TVM's own CUDA runtime and cuda-bindings run on it unchanged. CONTRIBUTING.md says what it models.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

HERE = Path(__file__).parent
LIBRARIES = ("libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1")
_FINDS_A_GPU = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
assert not hasattr(driver, "standin_launches") and driver.cuInit(0) == 0
"""


@cache
def has_real_gpu():
    """Asked in another process, as a driver that is loaded once cannot be replaced."""
    probe = subprocess.run([sys.executable, "-c", _FINDS_A_GPU], capture_output=True, check=False)
    return probe.returncode == 0


@cache
def driver():
    """Loads the stand-in, for this process and its children. Call it before importing tvm."""
    folder = _built()
    paths = [str(folder / name) for name in LIBRARIES]
    os.environ["LD_PRELOAD"] = " ".join([*paths, os.environ.get("LD_PRELOAD", "")]).strip()
    library, *_ = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in paths]
    library.standin_take_fault.restype = ctypes.c_char_p
    library.standin_launches.restype = library.standin_bytes.restype = ctypes.c_uint64
    library.standin_bytes.argtypes = (ctypes.c_uint64, ctypes.c_bool)
    library.standin_bytes_read_early.argtypes = (ctypes.c_uint64,)
    return library


def _built():
    sources = sorted([*HERE.glob("*.cc"), *HERE.glob("*.h")])
    runtime = Path(find_spec("tvm").origin).parent / "lib" / "libtvm_runtime_cuda.so"
    imported = set(re.findall(r"\0(cu(?:da)?[A-Z]\w+)(?=\0)", runtime.read_text("latin-1")))
    # What TVM links against and no test calls answers "not supported".
    rest = "".join(f"__attribute__((weak)) int {n}() {{ return 801; }}\n" for n in sorted(imported))
    host = subprocess.check_output(["g++", "-march=native", "-Q", "--help=target"])
    key = hashlib.sha256(b"".join([*map(Path.read_bytes, sources), rest.encode(), host]))
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache_home / "tvm_norm_rule" / f"standin-{key.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)

    def link(name, *inputs):
        options = f"-Wl,-soname,{name},--version-script,versions,-rpath,$ORIGIN,--no-as-needed"
        subprocess.run(
            ["g++", "-shared", "-fPIC", options, *inputs, "-o", name], cwd=folder, check=True
        )

    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers start together
        if not (folder / "done").exists():
            (folder / "rest.c").write_text(rest)
            (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
            flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno"]
            flags += ["-fno-strict-aliasing", f"-I{find_nvidia_header_directory('cudart')}"]
            link(LIBRARIES[0], *flags, *HERE.glob("*.cc"), "-xc", "-w", "rest.c")
            for name in LIBRARIES[1:]:  # only names: their functions are in the first
                link(name, f"./{LIBRARIES[0]}")
            (folder / "done").touch()
    return folder
