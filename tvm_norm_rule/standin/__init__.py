"""A stand-in for NVIDIA's driver, which executes each kernel's PTX on the CPU.

TVM's own CUDA runtime and cuda-bindings run on it unchanged. docs/standin.md says what it models.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
# The first has all the functions. The others are only names that programs ask for.
LIBRARIES = ("libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1")
_CUDA_ERROR_NOT_SUPPORTED = 801
_COMPILER_FLAGS = (
    "-std=c++17",
    "-O3",
    "-march=native",
    "-ffp-contract=off",  # a fused multiply-add would round otherwise than the PTX says
    "-fno-math-errno",
    "-fno-strict-aliasing",
)
_FINDS_A_GPU = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
assert not hasattr(driver, "standin_launches") and driver.cuInit(0) == 0
"""


class StandInError(RuntimeError):
    """The stand-in cannot be built on this machine."""


@cache
def has_real_gpu() -> bool:
    """Ask in another process, as a driver that is loaded once cannot be replaced."""
    probe = subprocess.run([sys.executable, "-c", _FINDS_A_GPU], capture_output=True, check=False)
    return probe.returncode == 0


@cache
def driver() -> ctypes.CDLL:
    """Load the stand-in, for this process and its children. Call it before importing tvm."""
    folder = _built()
    paths = [str(folder / name) for name in LIBRARIES]
    os.environ["LD_PRELOAD"] = " ".join([*paths, os.environ.get("LD_PRELOAD", "")]).strip()
    library, *_ = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in paths]
    library.standin_take_fault.restype = ctypes.c_char_p
    for count in ("launches", "bytes", "bytes_moved", "bytes_held", "take_bytes_touched"):
        getattr(library, f"standin_{count}").restype = ctypes.c_uint64
    library.standin_bytes.argtypes = (ctypes.c_uint64, ctypes.c_bool)
    library.standin_bytes_read_early.argtypes = (ctypes.c_uint64,)
    return library


def _built() -> Path:
    """Return the folder of the libraries, which are built once for these sources, TVM and CPU."""
    if not shutil.which("g++"):
        raise StandInError("the stand-in driver is built with g++, which is not on the PATH")
    sources = sorted([*HERE.glob("*.cc"), *HERE.glob("*.h")])
    stubs = _stubs()
    host = subprocess.check_output(["g++", "-march=native", "-Q", "--help=target"])
    key = hashlib.sha256(b"".join([*map(Path.read_bytes, sources), stubs.encode(), host]))
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache_home / "tvm_norm_rule" / f"standin-{key.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)

    def link(name: str, *inputs: str | Path) -> None:
        options = f"-Wl,-soname,{name},--version-script,versions,-rpath,$ORIGIN,--no-as-needed"
        subprocess.run(
            ["g++", "-shared", "-fPIC", options, *inputs, "-o", name], cwd=folder, check=True
        )

    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several processes may start together
        if not (folder / "done").exists():
            (folder / "stubs.c").write_text(stubs)
            (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
            flags = [*_COMPILER_FLAGS, f"-I{_cuda_headers()}"]
            link(LIBRARIES[0], *flags, *HERE.glob("*.cc"), "-xc", "-w", "stubs.c")
            for name in LIBRARIES[1:]:
                link(name, f"./{LIBRARIES[0]}")
            (folder / "done").touch()
    return folder


def _stubs() -> str:
    """Return C in which all that TVM links against, and the stand-in lacks, is not supported."""
    tvm = find_spec("tvm")
    runtime = Path(tvm.origin).parent / "lib/libtvm_runtime_cuda.so" if tvm and tvm.origin else None
    if runtime is None or not runtime.exists():
        raise StandInError("the stand-in driver needs an apache-tvm wheel with its CUDA runtime")
    imported = set(re.findall(r"\0(cu(?:da)?[A-Z]\w+)(?=\0)", runtime.read_text("latin-1")))
    body = f"{{ return {_CUDA_ERROR_NOT_SUPPORTED}; }}"
    return "".join(f"__attribute__((weak)) int {name}() {body}\n" for name in sorted(imported))


def _cuda_headers() -> str:
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError:
        folder = None
    else:
        folder = find_nvidia_header_directory("cudart")
    if folder is None:
        raise StandInError(
            "the stand-in needs CUDA's headers: pip install '.[cuda]' in the project's folder"
        )
    return str(folder)
