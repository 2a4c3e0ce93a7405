"""TVM's importer for torch.export, with what a published checkpoint needs to get through it."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import tvm

from ..writes.order import keep_writes
from . import torch_norms, torch_operators, torch_writes
from .limits import naming, no_converter

Converter = Callable[[Any, Any], Any]  # of an fx node and TVM's importer
# In bytes. TVM takes no tensor with less, and a memory-mapped checkpoint often has less.
_ALIGNMENT = 64


def torch_convert_map() -> dict[str, Converter]:
    """Return this package's converters, for the `custom_convert_map` of TVM's own importer.

    `tvm_norm_rule.from_exported_program` has them, and fixes what no converter can.
    """
    return torch_norms.CONVERTERS | torch_operators.CONVERTERS | torch_writes.CONVERTERS


def from_exported_program(
    exported_program: Any,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Mapping[str, Converter] | None = None,
    run_ep_decomposition: bool = True,
) -> tvm.IRModule:
    """Import a `torch.export` program, as TVM's function of this name does.

    What the program writes in place, to an input or a buffer, the module writes too.
    It adds the fixes in docs/tvm-faults.md. A converter in `custom_convert_map` takes the place
    of this package's. An error names the operator that could not be imported.
    """
    import torch  # here, as only those who call this need it

    if not isinstance(exported_program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_exported_program takes what torch.export.export returns, "
            f"not a {type(exported_program).__name__}"
        )
    users_own = dict(custom_convert_map or {})
    program = _without_writes(exported_program, run_ep_decomposition)
    has_writes = bool(torch_writes.written_tensors(program))
    if has_writes:
        torch_writes.restore_writes(program, keep_params_as_input)

    importer = _importer_class()()
    stock = {name: partial(_by_tvm, convert) for name, convert in importer.convert_map.items()}
    converters: dict[str, Converter] = {**stock, **torch_convert_map(), **torch_writes.RESTORED}
    _check_operators(program, {*converters, *users_own})
    converters = {name: partial(_named, convert) for name, convert in converters.items()}
    mod = importer.from_exported_program(
        program,
        keep_params_as_input,
        unwrap_unit_return_tuple,
        no_bind_return_tuple,
        converters | users_own,
    )
    return keep_writes(mod, "main") if has_writes else mod


def _without_writes(program: Any, decomposes: bool) -> Any:
    """Return a program whose operators all make new tensors. If it had others, that is a copy."""
    import torch

    schemas = ((node, getattr(node.target, "_schema", None)) for node in program.graph.nodes)
    writing = [node for node, schema in schemas if schema and schema.is_mutable]
    written = list(torch_writes.written_tensors(program))
    if _has_sparse_tensors(program):
        if names := written + [node.args[0].name for node in writing]:
            raise ValueError(
                f"The model writes to `{names[0]}` in place. That cannot be kept, as PyTorch "
                "does not trace the writes of a model that has a sparse tensor."
            )
        return program
    for node in writing:
        torch_writes.check_unshared(program, node)
    if not decomposes:
        return program.run_decompositions({}) if writing or written else program

    aten = torch.ops.aten
    decompositions = torch.export.default_decompositions()
    del decompositions[aten.rms_norm.default]  # whole, it needs no FuseNorms
    # Decomposed, these would no longer tell their places, or would take a negative one.
    del decompositions[aten.select_scatter.default], decompositions[aten.index_copy.default]
    # PyTorch spells a roll as lookups, each a launch. TVM spells it as slices, which fuse.
    if _rolls_are_static(program):
        del decompositions[aten.roll.default]
    return program.run_decompositions(decompositions)


def _has_sparse_tensors(program: Any) -> bool:
    """Return whether it has a sparse tensor, with which PyTorch cannot decompose it."""
    import torch

    values = (*program.state_dict.values(), *program.constants.values())
    return any(getattr(value, "layout", torch.strided) != torch.strided for value in values)


def _rolls_are_static(program: Any) -> bool:
    """Return whether it has rolls, each with the fixed shifts and sizes that TVM requires."""
    import torch

    def is_static(node: Any) -> bool:
        arguments = torch_norms.arguments_of(node)
        shape = node.meta["val"].shape
        sizes = [shape[axis] for axis in arguments["dims"]] if shape else []
        is_fixed = all(isinstance(number, int) for number in (*sizes, *arguments["shifts"]))
        return is_fixed and bool(sizes) and 0 not in sizes

    rolls = program.graph.find_nodes(op="call_function", target=torch.ops.aten.roll.default)
    return bool(rolls) and all(map(is_static, rolls))


def _check_operators(program: Any, known: set[str]) -> None:
    """Name all the operators that have no converter at once, each where it is first used."""
    import torch

    missing: dict[str, str] = {}
    graphs = (
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    )
    for node in (node for graph in graphs for node in graph.nodes):
        if node.op == "call_function" and node.target.__name__ not in known:
            missing.setdefault(node.target.__name__, _described(node))
    if missing:
        raise no_converter(
            ", ".join(missing.values()),
            remedy=f"Give one as custom_convert_map[{next(iter(missing))!r}].",
        )


def _by_tvm(convert: Callable[[Any], Any], node: Any, _: Any) -> Any:
    return convert(node)


def _named(convert: Converter, node: Any, importer: Any) -> Any:
    with naming(partial(_described, node)):
        return convert(node, importer)


def _described(node: Any) -> str:
    """Name the node's operator, and the innermost submodule that calls it."""
    name = getattr(node.target, "__name__", node.name)
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"`{name}` in {paths[-1]}" if paths else f"`{name}`"


@cache
def _importer_class() -> type:
    import torch
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    class Importer(ExportedProgramImporter):
        def create_input_vars(self, program: Any) -> tuple[dict, dict, dict]:
            """Make a number of each dynamic `int`, such as a position. TVM takes only tensors."""
            placeholders = program.graph.find_nodes(op="placeholder")
            numbers = [n for n in placeholders if isinstance(n.meta.get("val"), torch.SymInt)]
            for node in numbers:
                node.meta["tensor_meta"] = torch.empty(())
            weights, inputs, bounds = super().create_input_vars(program)
            inputs.update({node.name: tvm.tirx.Var(node.name, "int64") for node in numbers})
            return weights, inputs, bounds

        @staticmethod
        def _convert_data_type(dtype: Any, env: dict | None = None) -> str:
            name = str(dtype).removeprefix("torch.")
            is_fp8 = name in torch_operators.FP8_TYPES
            return name if is_fp8 else ExportedProgramImporter._convert_data_type(dtype, env)

        @staticmethod
        def _convert_pytorch_tensor_to_tvm(tensor: Any) -> tvm.runtime.Tensor:
            """Copy a tensor that DLPack refuses. TVM goes through NumPy, which lacks bfloat16."""
            if tensor.layout == torch.strided:
                is_usable = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
                if not is_usable:
                    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            return ExportedProgramImporter._convert_pytorch_tensor_to_tvm(tensor)

    return Importer
