"""The decoder that the `step` stage times. Its weights are drawn again wherever they are needed."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..profile.run.tensors import numpy_type

DTYPE = "bfloat16"
# The logits are compared behind so many decoded tokens, by when each variant replays its graph.
WARM_UP_TOKENS = 4
_MOST_TIMED_TOKENS = 120
# A prime, so that no two rows of a matrix are equal.
_DRAWN = 2**22 + 15


@dataclass
class Weight:
    """A run of the random numbers. A joined weight is the runs of its parts, one after another."""

    shape: list[int]
    start: int

    def values(self) -> np.ndarray:
        noise = np.roll(_numbers(), -self.start)
        scaled = 1 + noise / 10 if len(self.shape) == 1 else noise / math.sqrt(self.shape[-1])
        return np.resize(scaled.astype(numpy_type(DTYPE)), self.shape)


@dataclass
class Recipe:
    config: dict[str, object]  # as transformers has it
    weights: dict[str, Weight]  # as the library loads them


@cache
def _numbers() -> np.ndarray:
    """RandomState gives the same in every NumPy."""
    return np.random.RandomState(0).standard_normal(_DRAWN).astype("float32")


def text_of(config: dict[str, Any], context: int) -> tuple[list[int], list[int], list[int]]:
    """Return a prompt, the tokens that warm up, and those that are timed. They fill the context."""
    tokens = np.random.RandomState(0).randint(config["vocab_size"], size=context).tolist()
    first_timed = context - min(_MOST_TIMED_TOKENS, context // 4)
    prompt = first_timed - WARM_UP_TOKENS
    return tokens[:prompt], tokens[prompt:first_timed], tokens[first_timed:]


def random_decoder(config: dict[str, Any]) -> tuple[Any, list[Weight]]:
    """Return transformers' model on the CPU, and the run that each of its weights has."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, dtype=DTYPE))
    weights = []
    start = 0
    for parameter in model.eval().requires_grad_(False).parameters():
        weights.append(Weight(list(parameter.shape), start))
        parameter.copy_(torch.from_numpy(weights[-1].values().view("int16")).view(parameter.dtype))
        start += parameter.numel()
    return model, weights
