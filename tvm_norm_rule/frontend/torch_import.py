"""TVM's importer for torch.export, with what a published checkpoint needs to get through it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import tvm
from tvm import relax

from .. import compat
from ..modules import SIZE_NAMES_ATTRIBUTE, with_modules
from ..progress import working_on
from ..workarounds.imported import finish_import
from ..writes.order import keep_writes
from ..writes.overlaps import WRITTEN_ATTRIBUTE
from . import torch_norms, torch_writes


@working_on("importing")
def from_exported_program(
    exported_program: Any,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    run_ep_decomposition: bool = True,
) -> tvm.IRModule:
    """Import a `torch.export` program, as TVM's function of this name does.

    What the program writes in place, to an input or a buffer, the module writes too.
    Each operator gives PyTorch's result, or an error that names it. A converter in
    `custom_convert_map` takes the place of this package's, and is not checked.
    """
    import torch  # here, as only those who call this need it

    from ..workarounds.torch_sizes import NeedsWholeSlices
    from .torch_bits import restore_e8m0_results
    from .torch_importer import Importer

    if not isinstance(exported_program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_exported_program takes what torch.export.export returns, "
            f"not a {type(exported_program).__name__}"
        )
    users_own = dict(custom_convert_map or {})
    program = _without_writes(exported_program, run_ep_decomposition)
    restore_e8m0_results(program)
    written = [tensor.name for tensor, _ in torch_writes.written_tensors(program).values()]
    if written:
        torch_writes.restore_writes(program, keep_params_as_input)

    def imported(cuts_slices_short: bool) -> tvm.IRModule:
        importer = Importer(users_own, cuts_slices_short)
        importer.add_converters_for(program)
        mod = importer.from_exported_program(
            program,
            keep_params_as_input,
            unwrap_unit_return_tuple,
            no_bind_return_tuple,
            importer.convert_map,
        )
        mod["main"] = with_modules(mod["main"], importer.modules)
        if names := _names_of_sizes(program):
            mod["main"] = mod["main"].with_attr(SIZE_NAMES_ATTRIBUTE, names)
        if written:
            mod = keep_writes(mod, "main")
            mod["main"] = mod["main"].with_attr(WRITTEN_ATTRIBUTE, written)
        if importer.has_dead_code:
            mod["main"] = relax.analysis.remove_all_unused(mod["main"])
        return finish_import(importer.sizes.attached(mod, program))

    try:
        return imported(cuts_slices_short=compat.fuses_sizes_as_arguments())
    except NeedsWholeSlices:
        return imported(cuts_slices_short=False)


def _names_of_sizes(program: Any) -> dict[str, str]:
    """Return the name of its `Dim` for each of PyTorch's symbols, or else its input and axis.

    A saved program no longer has those names.
    """
    import torch

    names: dict[str, str] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if not isinstance(size, torch.SymInt):
                continue
            environment = size.node.shape_env
            for symbol in size.node.expr.free_symbols:
                sources = [source.name for source in environment.var_to_sources.get(symbol, ())]
                given = (environment.source_name_to_debug_name.get(each, each) for each in sources)
                of_axis = f"{node.name}_{axis}" if size.node.expr == symbol else str(symbol)
                names.setdefault(str(symbol), next(filter(str.isidentifier, given), of_axis))
    return names


def _without_writes(program: Any, decomposes: bool) -> Any:
    """Return a program whose operators all make new tensors. If it had others, that is a copy."""
    import torch

    from .torch_bits import e8m0_results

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
        is_changed = writing or written or e8m0_results(program)
        return program.run_decompositions({}) if is_changed else program

    from ..workarounds.torch_operators import BORDERS
    from ..workarounds.torch_spellings import wrongly_decomposed

    aten = torch.ops.aten
    decompositions = torch.export.default_decompositions()
    del decompositions[aten.rms_norm.default]  # whole, it needs no FuseNorms
    # Decomposed, these would no longer tell their places, or would take a negative one.
    del decompositions[aten.select_scatter.default], decompositions[aten.index_copy.default]
    # PyTorch spells a roll as lookups, each a launch. TVM spells it as slices, which fuse.
    if _rolls_are_static(program):
        del decompositions[aten.roll.default]
    # The same goes for a border, which TVM has as one operator.
    for name in BORDERS:
        decompositions.pop(getattr(aten, name).default, None)
    for operator in wrongly_decomposed(program):
        decompositions.pop(operator, None)
    # On a GPU, PyTorch would otherwise choose one of its own attention kernels, which TVM lacks.
    attention = torch.nn.attention
    with attention.sdpa_kernel(attention.SDPBackend.MATH) if _is_on_gpu(program) else nullcontext():
        return program.run_decompositions(decompositions)


def _is_on_gpu(program: Any) -> bool:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return any(getattr(value, "is_cuda", False) for value in values)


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
