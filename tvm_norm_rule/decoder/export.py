"""Exports a decoder's step for a chunk of a prompt and for one token, and imports both."""

from typing import Any

import torch
import tvm
from tvm import relax

from .. import compat
from ..frontend.torch_import import from_exported_program
from ..writes.bindings import outermost_bindings
from ..writes.overlaps import WRITTEN_ATTRIBUTE
from .attention import Attention, emit_attention
from .library import Steps
from .model import end_tokens_of, has_experts, refusal
from .step import Step

# A longer prompt is read in chunks, so its length does not set the memory that is needed.
_CHUNK = 512
# Exported experts gather their weights for each token.
_CHUNK_WITH_EXPERTS = 8
# Neither 0 nor 1, which PyTorch would take for fixed.
_EXAMPLE_LENGTH = 3


def import_steps(step: Step) -> tuple[Steps, dict[str, tvm.runtime.Tensor]]:
    """Return the two steps in Relax, and the weights that they read, by name."""
    weights: dict[str, tvm.runtime.Tensor] = {}
    prefill, decode = (_imported(step, length, weights) for length in (_EXAMPLE_LENGTH, 1))
    steps = Steps(
        prefill,
        decode,
        context=step.context,
        chunk=min(_CHUNK_WITH_EXPERTS if has_experts(step.model) else _CHUNK, step.context),
        vocabulary=step.model.get_input_embeddings().weight.shape[0],
        end_tokens=end_tokens_of(step.model),
        reads_whole_cache=step.own_attention is not None,
    )
    return steps, weights


def _imported(step: Step, length: int, weights: dict[str, tvm.runtime.Tensor]) -> tvm.IRModule:
    """Import the step for so many tokens, or for any number if that is not 1. Add its weights."""
    cache = step.empty_cache()
    tokens = torch.export.Dim.DYNAMIC if length > 1 else torch.export.Dim.STATIC
    try:
        with torch.no_grad():
            program = torch.export.export(
                step,
                (torch.zeros(1, length, dtype=torch.long), torch.arange(length), *cache),
                dynamic_shapes=({1: tokens}, {0: tokens}, (None,) * len(cache)),
            )
    except Exception as error:  # whatever the model's own code raises while it is traced
        cause = str(error).strip().partition("\n")[0]
        raise refusal(step.model, f"PyTorch cannot export its step ({cause})") from error
    mod = from_exported_program(
        program,
        keep_params_as_input=True,
        unwrap_unit_return_tuple=True,
        custom_convert_map={"attention.default": _attention},
    )
    mod, params = relax.frontend.detach_params(mod)
    # It makes one product of the parts of a joined one, and one mask of those of all layers.
    mod = relax.transform.CanonicalizeBindings()(relax.transform.EliminateCommonSubexpr()(mod))
    if _has_unknown_shapes(mod["main"]):
        raise refusal(step.model, "TVM cannot tell the shapes in its step")

    # A shared weight is a parameter for each of its names, of which the step reads one.
    main = mod["main"].without_attr(WRITTEN_ATTRIBUTE)  # the library allocates each cache itself
    inputs = int(main.attrs[compat.NUM_INPUT])
    used = set(relax.analysis.free_vars(main.body))
    read = {var: t for var, t in zip(main.params[inputs:], params["main"]) if var in used}
    weights.update({compat.name_of(var): tensor for var, tensor in read.items()})
    kept = [*main.params[:inputs], *read]
    mod["main"] = relax.Function(kept, main.body, None, main.is_pure, main.attrs)
    return mod


def _has_unknown_shapes(func: relax.Function) -> bool:
    """Return whether a tensor has no shape, and is not given one, as after a slice by a tensor."""
    bindings = list(outermost_bindings(func))
    given = {binding.value for binding in bindings if isinstance(binding, relax.MatchCast)}
    kinds = (compat.type_of(binding.var) for binding in bindings if binding.var not in given)
    return any(isinstance(kind, compat.TensorType) and kind.shape is None for kind in kinds)


def _attention(node: Any, importer: Any) -> relax.Expr:
    *operands, scale, window = node.args
    tensors = [importer.env[operand] for operand in operands]
    queries, keys = (operand.meta["val"] for operand in operands[:2])
    _, kv_heads, context, width = keys.shape
    dtype = compat.tensor_dtype(tensors[0])
    attention = Attention(queries.shape[1], kv_heads, width, context, dtype, scale, window)
    return emit_attention(importer.block_builder, attention, tensors)
