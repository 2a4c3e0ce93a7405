"""Loads a decoder, and makes a copy of it that is quicker to run one token at a time."""

import copy
import os
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

# The layers of these kinds have no state but their keys and values.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def load_decoder(checkpoint: Any) -> Any:
    """Return a model that is ours to change. It shares its weights with one that is given."""
    if isinstance(checkpoint, (str, os.PathLike)):
        checkpoint = AutoModelForCausalLM.from_pretrained(checkpoint)
    if not isinstance(checkpoint, transformers.GenerationMixin):
        raise TypeError(
            "from_transformers takes a checkpoint's name or folder, or a model of "
            f"AutoModelForCausalLM, not a {type(checkpoint).__name__}"
        )
    model = sharing_weights(checkpoint).eval()
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds) - _ATTENTION_LAYERS):
        raise refusal(model, f"its {others[0]} layers have a state besides keys and values")
    if model.config.is_encoder_decoder:
        raise refusal(model, "it has an encoder")
    use_attention(model, "eager")
    return model


def sharing_weights(model: Any) -> Any:
    """Return a copy of the model's modules, whose weights are on the CPU and need no gradient."""
    weights = {id(w): nn.Parameter(w.detach().cpu(), False) for w in model.parameters()}
    return copy.deepcopy(model, weights).cpu()


def refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"from_transformers cannot take this {model.config.model_type}: {reason}")


def use_attention(model: Any, name: str) -> None:
    """Choose the attention by its registered name, and experts in a form that can be exported."""
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = name
            module.config._experts_implementation = "batched_mm"


def has_experts(model: Any) -> bool:
    return any(weight.ndim == 3 and "expert" in name for name, weight in model.named_parameters())


def end_tokens_of(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def fix_rotation(model: Any, context: int) -> None:
    """Keep the rotation's frequencies as they are at first. Refuse a context that changes them."""
    for module in (module for module in model.modules() if hasattr(module, "rope_type")):
        by_layer = isinstance(module.rope_type, dict)
        kinds = module.rope_type if by_layer else {None: module.rope_type}
        for layer, kind in kinds.items():
            if kind == "longrope":
                parameters = module.config.rope_parameters
                parameters = parameters[layer] if by_layer else parameters
                limit = parameters["original_max_position_embeddings"]
            elif "dynamic" in kind:
                limit = module.original_max_seq_len
            else:
                continue
            if context > limit:
                raise refusal(
                    model,
                    f"beyond {limit} tokens its {kind} rotation changes, which would outdate the "
                    f"cache; give a context of {limit} at most",
                )
        module.rope_type = dict.fromkeys(kinds, "default") if by_layer else "default"


def join_products(model: Any, tokens: torch.Tensor) -> None:
    """Give the linear layers that read one tensor one weight, as q, k and v do, and gate and up."""
    readers: dict[tuple, list[str]] = defaultdict(list)
    inputs: dict[str, list[torch.Tensor]] = defaultdict(list)  # alive, so that no id is used twice
    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: inputs[name].extend(args))
        for name, module in model.named_modules()
        if type(module) is nn.Linear
    ]
    model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    for name, given in inputs.items():
        linear = model.get_submodule(name)
        if len(given) == 1:
            readers[id(given[0]), linear.weight.dtype, linear.bias is None].append(name)

    for names in (names for names in readers.values() if len(names) > 1):
        layers = list(map(model.get_submodule, names))
        joined = nn.Linear(1, 1, bias=False, device="meta")  # its sizes come with its weight
        joined.weight = _concatenated([layer.weight for layer in layers])
        if layers[0].bias is not None:
            joined.bias = _concatenated([layer.bias for layer in layers])
        # Beside the first of them and under all their names, which the profiler shows.
        others = (name.rpartition(".")[2] for name in names[1:])
        model.set_submodule("_".join([names[0], *others]), joined)
        start = 0
        for name, layer in zip(names, layers):
            model.set_submodule(name, _PartOfProduct(joined, start, layer.out_features))
            start += layer.out_features


def _concatenated(weights: list[torch.Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.cat(weights), False)


class _PartOfProduct(nn.Module):
    """Computes a joined product and returns one part. The import merges the equal products."""

    def __init__(self, joined: nn.Linear, start: int, length: int) -> None:
        super().__init__()
        self._joined = (joined,)  # in a tuple, or its weight would get a further name
        self._start = start
        self._length = length

    @property
    def weight(self) -> torch.Tensor:
        """Some models ask a layer's weight for its type."""
        return self._joined[0].weight.narrow(0, self._start, self._length)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._joined[0](x).narrow(-1, self._start, self._length)
