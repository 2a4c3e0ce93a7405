"""TVM's class that imports a PyTorch program, with this package's converters and checks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import tvm
from torch.export.graph_signature import ConstantArgument
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from ..modules import TOP_LEVEL
from ..workarounds import torch_operators, torch_sizes, torch_spellings
from ..workarounds.narrow_floats import FP8_TYPES
from ..workarounds.torch_arguments import WatchedArguments, by_tvm
from ..workarounds.torch_nodes import Converter, convert_rightly
from ..workarounds.torch_promotion import dtype_name
from . import torch_bits, torch_norms, torch_writes
from .limits import naming, no_converter

_OWN_CONVERTERS = (
    torch_norms.CONVERTERS
    | torch_bits.CONVERTERS
    | torch_operators.CONVERTERS
    | torch_sizes.CONVERTERS
    | torch_writes.CONVERTERS
    | torch_writes.RESTORED
)
# In bytes. TVM takes no tensor with less, and a memory-mapped checkpoint often has less.
_ALIGNMENT = 64


class Importer(ExportedProgramImporter):
    """Imports one program. Each of its converters takes a node and the importer."""

    def __init__(self, users_own: Mapping[str, Converter], cuts_slices_short: bool) -> None:
        super().__init__()
        self.stock_converters = self.create_convert_map()
        self.decompositions = torch_spellings.decompositions()
        self.sizes = torch_sizes.Sizes(cuts_slices_short)
        self.has_dead_code = False
        self.modules: dict[relax.Expr, list[str]] = {}  # that has computed each result
        converters = dict.fromkeys(self.stock_converters, by_tvm) | _OWN_CONVERTERS
        self.convert_map = {name: partial(_checked, each) for name, each in converters.items()}
        self.convert_map |= {name: partial(_unchecked, each) for name, each in users_own.items()}

    def add_converters_for(self, program: Any) -> None:
        """Have operators without a converter decomposed, or name all that cannot be at once."""
        missing: dict[str, str] = {}
        modules = program.graph_module.modules()
        graphs = (each.graph for each in modules if isinstance(each, torch.fx.GraphModule))
        for node in (node for graph in graphs for node in graph.nodes):
            if node.op != "call_function" or node.target.__name__ in self.convert_map:
                continue
            if torch_spellings.is_composite(node.target, self.decompositions):
                self.convert_map[node.target.__name__] = partial(_checked, None)
            else:
                missing.setdefault(node.target.__name__, _described(node))
        if missing:
            raise no_converter(
                ", ".join(missing.values()),
                remedy=f"Give one as custom_convert_map[{next(iter(missing))!r}].",
            )

    def create_input_vars(self, program: Any) -> tuple[dict, dict, dict]:
        """Make a number of each dynamic `int`, such as a position. TVM takes only tensors.

        An argument such as `use_cache=False` is fixed in the graph, and becomes no parameter.
        """
        specs = program.graph_signature.input_specs
        fixed = {spec.arg.name for spec in specs if isinstance(spec.arg, ConstantArgument)}
        placeholders = program.graph.find_nodes(op="placeholder")
        numbers = {n.name for n in placeholders if isinstance(n.meta.get("val"), torch.SymInt)}
        others = {node: node.meta for node in placeholders if node.name in fixed | numbers}
        for node in others:
            node.meta = {"tensor_meta": torch.empty(())}
        try:
            weights, inputs, bounds = super().create_input_vars(program)
        finally:
            for node, meta in others.items():
                node.meta = meta
        inputs.update({name: tvm.tirx.Var(name, "int64") for name in numbers})
        return weights, {name: var for name, var in inputs.items() if name not in fixed}, bounds

    def retrieve_args(self, node: Any) -> Any:
        if isinstance(node.args, WatchedArguments):
            return node.args.converted(self._retrieve_args)
        return super().retrieve_args(node)

    @staticmethod
    def _convert_data_type(dtype: Any, env: dict | None = None) -> str:
        is_fp8 = dtype_name(dtype) in FP8_TYPES
        return (
            dtype_name(dtype) if is_fp8 else ExportedProgramImporter._convert_data_type(dtype, env)
        )

    @staticmethod
    def tensor_in_tvm(tensor: Any) -> tvm.runtime.Tensor:
        """Return it on the host, where TVM folds constants.

        A tensor that DLPack refuses is copied. TVM would go through NumPy, which lacks bfloat16.
        """
        tensor = tensor.detach().cpu()
        if tensor.layout == torch.strided:
            is_usable = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
            if not is_usable:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
        return ExportedProgramImporter._convert_pytorch_tensor_to_tvm(tensor)

    _convert_pytorch_tensor_to_tvm = tensor_in_tvm


def _checked(convert: Converter | None, node: Any, importer: Importer) -> Any:
    with naming(partial(_described, node)):
        torch_bits.check_e8m0(node)
        return _unchecked(partial(convert_rightly, convert), node, importer)


def _unchecked(convert: Converter, node: Any, importer: Importer) -> Any:
    result = importer.sizes.following(partial(convert, node, importer), node)
    for each in result if isinstance(result, (list, tuple)) else [result]:
        if isinstance(each, relax.Var):
            importer.modules.setdefault(each, [_module_of(node) or TOP_LEVEL])
    return result


def _module_of(node: Any) -> str | None:
    """Return the path of the innermost submodule that calls the node's operator."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return paths[-1] if paths else None


def _described(node: Any) -> str:
    """Name the node's operator and its module."""
    name = getattr(node.target, "__name__", node.name)
    module = _module_of(node)
    return f"`{name}` in {module}" if module else f"`{name}`"
