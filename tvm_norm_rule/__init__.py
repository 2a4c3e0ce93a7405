"""Fast CUDA kernels for rms_norm and layer_norm in Apache TVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fuse import FuseNorms
    from .norm import Refusal
    from .onnx_import import from_onnx
    from .pipeline import explain_module, get_pipeline
    from .plan import Plan
    from .rule import NormRule, explain
    from .torch_import import torch_convert_map

__version__ = "0.1.0"
__all__ = [
    "FuseNorms",
    "NormRule",
    "Plan",
    "Refusal",
    "explain",
    "explain_module",
    "from_onnx",
    "get_pipeline",
    "torch_convert_map",
]

# Loaded on first use, so that a machine with only TVM's runtime can import the package.
_MODULE_OF = {
    "FuseNorms": "fuse",
    "NormRule": "rule",
    "Plan": "plan",
    "Refusal": "norm",
    "explain": "rule",
    "explain_module": "pipeline",
    "from_onnx": "onnx_import",
    "get_pipeline": "pipeline",
    "torch_convert_map": "torch_import",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(".compat", __name__)  # says clearly if this TVM will not do
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
