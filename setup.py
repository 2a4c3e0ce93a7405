import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "tvm_norm_rule/__init__.py").read_text())[1]
CUDA = [
    "cuda-bindings>=13,<14",
    "cuda-pathfinder>=1.4",
    "cuda-toolkit[nvrtc,cudart,cccl,crt]>=13,<14",
    "nvidia-cuda-nvdisasm>=13,<14",
]
PLOT = ["matplotlib"]
TEST = [*CUDA, *PLOT, "onnx", "pytest", "pytest-xdist"]

setup(
    name="tvm_norm_rule",
    version=VERSION,
    description="Fast CUDA kernels for normalisation in Apache TVM, and a per-kernel profiler",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["tvm_norm_rule*"]),
    package_data={"tvm_norm_rule": ["py.typed"], "tvm_norm_rule.standin": ["*.cc", "*.h"]},
    python_requires=">=3.10",
    install_requires=[
        "apache-tvm>=0.26,<0.28",
        # With 0.1.15 and 0.1.16, serialising a Relax constant segfaults.
        "apache-tvm-ffi>=0.1.13.post3,<0.1.15",
        "numpy",
        "tabulate>=0.9",
    ],
    extras_require={
        "cuda": CUDA,
        "onnx": ["onnx"],
        "plot": PLOT,
        "test": TEST,
        "models": [*CUDA, "diffusers", "expecttest", "onnxruntime", "torch", "transformers"],
        "lint": ["mypy", "ruff", "types-tabulate"],
    },
)
