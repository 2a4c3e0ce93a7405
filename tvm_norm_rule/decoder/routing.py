"""Sends a decoder's attention to TVM's kernel, if that is seen to compute the same.

Nothing here knows an architecture. Each layer's own function and mask are tried on random tensors,
so a soft cap, a sink or a bias shows in the result, under whatever name it has.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from .attention import Attention
from .model import use_attention

# The names under which transformers knows the two functions below.
_TRIAL = "tvm_norm_rule_trial"
_KERNEL = "tvm_norm_rule"
# Where each attention module keeps what the trial has found: an Attention, or why there is none.
_FOUND = "tvm_norm_rule_attention"
# With several, a window that moves is told from a chunk that stays.
_TRIED_QUERIES = 3
# Small scores show a sink or a bias, and large ones a cap.
_TRIED_MAGNITUDES = (1, 100)
_TOLERANCE = 1e-3
# The arguments by which transformers' attention differs, only to give a reason its usual name.
_KNOWN_DIFFERENCES = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}

_positions: ContextVar[torch.Tensor] = ContextVar("positions")


@contextmanager
def at_positions(positions: torch.Tensor) -> Iterator[None]:
    """Tell the attention where the step's tokens are. Not every model passes that on to it."""
    token = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(token)


def route_attention(step: Any) -> str | None:
    """Have all layers use TVM's kernel, or return why they keep their own attention."""
    use_attention(step.model, _TRIAL)
    last = torch.arange(step.context - _TRIED_QUERIES, step.context)
    step(torch.zeros(1, _TRIED_QUERIES, dtype=torch.long), last, *step.empty_cache())
    found = [getattr(module, _FOUND) for module in step.model.modules() if hasattr(module, _FOUND)]
    reason = next((each for each in found if isinstance(each, str)), None)
    if len(found) < sum(map(bool, step.layers)):
        reason = "layers that do not use transformers' attention interface"
    use_attention(step.model, "eager" if reason else _KERNEL)
    return reason


@torch.library.custom_op("tvm_norm_rule::attention", mutates_args=())
def attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    """Compute in PyTorch what `emit_attention` emits."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgw,kcw->kgtc", grouped, keys[0].float()) * scale
    scores.masked_fill_(~_visible(positions, keys.shape[2], window), -torch.inf)
    result = torch.einsum("kgtc,kcw->tkgw", scores.softmax(-1), values[0].float())
    return result.flatten(1, 2).to(queries.dtype).contiguous()


@attention.register_fake
def _(queries: torch.Tensor, *_: Any) -> torch.Tensor:
    return queries.new_empty(queries.shape)


def _visible(positions: torch.Tensor, context: int, window: int) -> torch.Tensor:
    distance = positions[:, None] - torch.arange(context)
    return (distance >= 0) & (distance < window)


def _by_kernel(module: Any, queries: Any, keys: Any, values: Any, *_: Any, **__: Any) -> tuple:
    found = getattr(module, _FOUND)
    by_token = queries.squeeze(0).transpose(0, 1)
    result = attention(by_token, keys, values, _positions.get(), found.scale, found.window)
    return result[None], None


def _on_trial(module: Any, *args: Any, **options: Any) -> tuple:
    """Note what the module's attention is. Its result is of no use, so it is zeros."""
    found = _tried(module, *args, **options)
    if getattr(module, _FOUND, found) != found:
        found = "a layer that attends in several ways"
    setattr(module, _FOUND, found)
    queries, _, values = args[:3]
    return queries.new_zeros(*queries.transpose(1, 2).shape[:3], values.shape[3]), None


def _tried(
    module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any, **options: Any
) -> Attention | str:
    positions = _positions.get()
    context = int(positions[-1]) + 1
    if keys.shape != values.shape:
        return "keys and values of different widths"
    if keys.shape[2] != context or not keys.dtype == values.dtype == queries.dtype:
        return "keys that are not those of the cache"
    if attention_mask is None or attention_mask.shape != (1, 1, len(positions), context):
        return "a mask of its own"
    is_visible = attention_mask[0, 0] == 0
    window = int(is_visible[-1].sum())
    if not torch.equal(is_visible, _visible(positions, context, window)):
        return "a mask that is neither causal nor a sliding window"

    heads, width = queries.shape[1], queries.shape[3]
    scale = options.get("scaling") or width**-0.5
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(each.shape, generator=random) for each in (queries, keys, values))
    for magnitude in _TRIED_MAGNITUDES:
        scaled = q * magnitude / (scale * width**0.5)
        plain = attention(scaled[0].transpose(0, 1), k, v, positions, scale, window)
        result = None
        with suppress(RuntimeError):  # a bias in 16 bits, say, that does not go with float32
            result = own and own(module, scaled, k, v, attention_mask.float(), **options)[0][0]
        if result is None or not (result - plain).norm() <= _TOLERANCE * plain.norm():
            names = (
                name for key, name in _KNOWN_DIFFERENCES.items() if options.get(key) is not None
            )
            return next(names, "attention that is no plain softmax")

    dtype = str(queries.dtype).removeprefix("torch.")
    found = Attention(heads, keys.shape[1], width, context, dtype, float(scale), window)
    return found.lack or found


AttentionInterface.register(_KERNEL, _by_kernel)
AttentionInterface.register(_TRIAL, _on_trial)
AttentionMaskInterface.register(_TRIAL, eager_mask)
