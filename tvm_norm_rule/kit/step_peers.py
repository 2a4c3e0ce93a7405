"""The same decoder in PyTorch, over transformers' static cache."""

from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..profile.records import TORCH, TORCH_COMPILE

NAMES = (TORCH, TORCH_COMPILE)
_PACKAGES = ("torch", "transformers")

# Starts a token's work, and returns what fetches its logits.
Decode = Callable[[int], Callable[[], np.ndarray]]


def lack() -> str | None:
    """Return why they cannot run here, if they cannot."""
    if missing := next((name for name in _PACKAGES if find_spec(name) is None), None):
        return f"{missing} is not installed"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)


def behind_prompt(name: str, model: Any, prompt: list[int], context: int) -> Decode:
    """Read the prompt, on the model's device, and return the function that decodes a token."""
    import torch
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=context)

    @torch.no_grad()
    def step(tokens: Any, positions: Any) -> Any:
        inputs = {"position_ids": positions, "past_key_values": cache, "logits_to_keep": 1}
        return model(tokens, **inputs).logits.float()

    # A token and its position are views of these, so that no copy from the host is timed.
    numbers = torch.arange(max(context, model.config.vocab_size), device=model.device)[None]
    step(torch.tensor([prompt], device=model.device), numbers[:, : len(prompt)])
    positions = iter(range(len(prompt), context))
    if name == TORCH_COMPILE:  # as transformers' `generate` does, with a CUDA graph
        step = torch.compile(step, mode="reduce-overhead", dynamic=False)

    def decode(token: int) -> Callable[[], np.ndarray]:
        position = next(positions)
        torch.compiler.cudagraph_mark_step_begin()
        logits = step(numbers[:, token : token + 1], numbers[:, position : position + 1])
        return lambda: np.asarray(logits.flatten().cpu())

    return decode
