"""One step of a decoder over a cache of fixed size, as a module that PyTorch can export."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from . import routing
from .model import (
    fix_rotation,
    join_products,
    load_decoder,
    refusal,
    sharing_weights,
)

# The check against the model itself reads so many tokens at a time.
_CHECKED_CHUNKS = (3, 2, 1)
_SHORTEST_CONTEXT = sum(_CHECKED_CHUNKS)
# Of the logits' spread. Both sides compute in float32, and differ by the order of their sums.
_TOLERANCE = 0.01


class Step(torch.nn.Module):
    """Writes the tokens' keys and values at their positions, and gives the next token's logits."""

    def __init__(self, model: Any, context: int, cached: list[list[torch.Tensor]]) -> None:
        """`cached` has an example of each layer's keys and values."""
        super().__init__()
        self.model = model
        self.context = context
        self.layers = [[(*t.shape[:2], context, t.shape[3]) for t in layer] for layer in cached]
        self.dtypes = [tensor.dtype for layer in cached for tensor in layer]
        self.own_attention: str | None = None  # why TVM's kernel cannot take its place

    @property
    def way(self) -> str:
        if self.own_attention is None:
            return "attention is TVM's kernel"
        return f"attention is the model's own, for {self.own_attention}"

    def empty_cache(self, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
        shapes = [shape for layer in self.layers for shape in layer]
        return [torch.zeros(shape, dtype=dtype or own) for shape, own in zip(shapes, self.dtypes)]

    def forward(self, tokens: Any, positions: Any, *cache: Any) -> torch.Tensor:
        tensors = iter(cache)
        layers = [
            _FixedLayer(positions, self.context, [next(tensors) for _ in layer])
            for layer in self.layers
        ]
        taken = inspect.signature(self.model.forward).parameters
        optional = {"position_ids": positions[None], "logits_to_keep": 1}
        with routing.at_positions(positions):
            logits = self.model(
                input_ids=tokens,
                attention_mask=tokens.new_ones(1, self.context),
                **_on_cache(self.model, Cache(layers=layers)),
                **{name: value for name, value in optional.items() if name in taken},
            ).logits
        return (logits if "logits_to_keep" in taken else logits[:, -1:]).float()


def _on_cache(model: Any, cache: Cache) -> dict[str, Any]:
    """Return the arguments that pass the cache, whose name depends on the version and the model."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}


class _FixedLayer(StaticLayer):
    """A static cache whose length is the position of the step's first token."""

    keys: Any
    values: Any

    def __init__(self, positions: Any, context: int, tensors: list[Any]) -> None:
        super().__init__(context)
        self.keys, self.values = tensors or (None, None)
        self.is_initialized = True
        self._positions = positions

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys.index_copy_(2, self._positions, keys)
        self.values.index_copy_(2, self._positions, values)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._positions[0]


@torch.no_grad()
def prepare_step(checkpoint: Any, context: int) -> Step:
    """Return the decoder's step, once it is seen to give the logits that the decoder gives."""
    if isinstance(context, bool) or not isinstance(context, int) or context < _SHORTEST_CONTEXT:
        raise ValueError(
            f"context must be a whole number from {_SHORTEST_CONTEXT}, not {context!r}"
        )
    original = load_decoder(checkpoint)
    model = sharing_weights(original)
    fix_rotation(model, context)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (1, _SHORTEST_CONTEXT), generator=random)

    with _refusing(model, "it does not run on a cache of keys and values"):
        cache = Cache(layer_class_to_replicate=DynamicLayer)
        model(tokens, **_on_cache(model, cache))
    cached = [[each.keys, each.values] if each.is_initialized else [] for each in cache.layers]
    if not any(cached):
        raise refusal(model, "it keeps no keys and values in the cache that it is given")
    with _refusing(model, "it does not run with its linear layers joined"):
        join_products(model, tokens)
    step = Step(model, context, cached)

    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or context
    too_long = f"it has {limit} positions, fewer than the context of {context}"
    with _refusing(model, too_long if context > limit else "it does not run on a fixed cache"):
        step.own_attention = routing.route_attention(step)
        error = _distance(step, original, tokens)
    if not error <= _TOLERANCE:
        raise refusal(model, f"over a fixed cache, its logits are {error:.0%} away from its own")
    return step


@contextmanager
def _refusing(model: Any, reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever the model's own code raises
        cause = str(error).strip().partition("\n")[0]
        raise refusal(model, f"{reason} ({type(error).__name__}: {cause})") from error


def _distance(step: Step, original: Any, tokens: torch.Tensor) -> float:
    """Return how far the step's logits are from those of the model without any cache."""
    cache = step.empty_cache(torch.float32)
    with _InFloat32():
        for positions in torch.arange(tokens.shape[1]).split(_CHECKED_CHUNKS):
            got = step(tokens[:, positions], positions, *cache).flatten()
        wanted = original(tokens, use_cache=False).logits[0, -1].float()
    is_possible = wanted > torch.finfo(torch.float16).min  # some models rule tokens out
    spread = wanted[is_possible] - wanted[is_possible].mean()
    return float((got - wanted)[is_possible].norm() / spread.norm())


class _InFloat32(TorchFunctionMode):
    """Widens each 16-bit operand as it is used, so that no second copy of the weights is held."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

        args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs or {}))
        return func(*args, **kwargs)
