"""Opens a model that is saved as ONNX, by torch.export, or as a Relax module."""

import ast
import json
import re
import runpy
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import decode_source, find_spec
from pathlib import Path

import tvm
from tvm import relax

from ...frontend.onnx_import import from_onnx
from ...frontend.torch_import import from_exported_program
from ...stored import ProfileError, read_bytes, read_json
from ..interrupt import stop_if_interrupted
from ..records import first_line
from .sources import ONNX, RELAX_JSON, SCRIPT, TORCH_EXPORT


def load_module(path: Path, kind: str) -> tvm.IRModule:
    """Load a model. Weights stay parameters, as their names say where in it a kernel is."""
    package, load = _LOADERS[kind]
    if find_spec(package) is None:
        raise ProfileError(f"{path} is {kind}, which needs the package {package}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mod = load(path)
    except ProfileError:
        raise
    except (Exception, SystemExit) as error:  # each format's library has errors of its own
        stop_if_interrupted()
        raise ProfileError(f"cannot load {path} as {kind}: {first_line(error)}") from error
    if not isinstance(mod, tvm.IRModule):
        raise ProfileError(f"{path} holds a {type(mod).__name__}, not a Relax module")
    return relax.frontend.detach_params(mod)[0]


def _onnx(path: Path) -> tvm.IRModule:
    import onnx

    model = onnx.load(path)
    if not model.graph.output:
        raise ProfileError(f"{path} holds no ONNX graph with an output")
    # --size needs a name for each dimension that has no value.
    for given in model.graph.input:
        for at, dim in enumerate(given.type.tensor_type.shape.dim):
            has_value = dim.HasField("dim_value") and dim.dim_value >= 0
            if not has_value and dim.dim_param in ("", "?"):
                dim.dim_param = re.sub(r"\W", "_", f"{given.name}_{at}")
    return from_onnx(model, keep_params_in_input=True)


def _torch_export(path: Path) -> tvm.IRModule:
    from .saved_programs import load_program

    return from_exported_program(load_program(path), keep_params_as_input=True)


def _relax_json(path: Path) -> tvm.IRModule:
    return tvm.ir.load_json(json.dumps(read_json(path)))


def _script(path: Path) -> tvm.IRModule:
    """Parse what `script()` prints. A file that has imports is a Python program, and is run."""
    source = decode_source(read_bytes(path))
    if not any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.parse(source).body):
        return tvm.script.from_source(source)
    with redirect_stdout(sys.stderr):  # what it prints is no part of the report
        defined = runpy.run_path(str(path))
    modules = {name: value for name, value in defined.items() if isinstance(value, tvm.IRModule)}
    if len(set(modules.values())) == 1 or "Module" in modules:
        return modules.get("Module", next(iter(modules.values())))
    found = ", ".join(modules) or "none"
    raise ProfileError(f"{path} must define one IRModule, or call one `Module`; it has {found}")


_LOADERS: dict[str, tuple[str, Callable[[Path], tvm.IRModule]]] = {
    ONNX: ("onnx", _onnx),
    TORCH_EXPORT: ("torch", _torch_export),
    RELAX_JSON: ("tvm", _relax_json),
    SCRIPT: ("tvm", _script),
}
