"""Fast CUDA kernels for normalisation in Apache TVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compiler import compile
    from .decoder import from_transformers
    from .frontend.onnx_import import from_onnx
    from .frontend.torch_import import from_exported_program
    from .fuse import FuseNorms
    from .ir.refusal import Cause, Refusal
    from .pipeline import explain_module, get_pipeline
    from .rule import NormRule, explain
    from .schedule.plan import Plan
    from .schedule.request import Request

__version__ = "0.2.0"
__all__ = [
    "Cause",
    "FuseNorms",
    "NormRule",
    "Plan",
    "Refusal",
    "Request",
    "compile",
    "explain",
    "explain_module",
    "from_exported_program",
    "from_onnx",
    "from_transformers",
    "get_pipeline",
]

# Loaded on first use, so that a machine with only TVM's runtime can import the package.
_MODULE_OF = {
    "Cause": "ir.refusal",
    "FuseNorms": "fuse",
    "NormRule": "rule",
    "Plan": "schedule.plan",
    "Refusal": "ir.refusal",
    "Request": "schedule.request",
    "compile": "compiler",
    "explain": "rule",
    "explain_module": "pipeline",
    "from_exported_program": "frontend.torch_import",
    "from_onnx": "frontend.onnx_import",
    "from_transformers": "decoder",
    "get_pipeline": "pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(".compat", __name__)  # says clearly if this TVM will not do
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
