"""The module that `from_transformers` makes of a config, with random weights."""

import warnings
from typing import Any

import tvm

from ...decoder import from_transformers
from ...stored import ProfileError
from ..records import first_line
from .presets import PRESETS


def generating_module(model: str, context: int) -> tvm.IRModule:
    """`model` is a preset, or else anything that transformers finds a config by."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return from_transformers(_random_decoder(model), context)[0]
    except (ImportError, OSError, ValueError) as error:
        raise ProfileError(
            f"cannot load {model} through transformers: {first_line(error)}"
        ) from error


def _random_decoder(model: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    if keys := PRESETS.get(model.lower()):
        config = AutoConfig.for_model(**keys, dtype="bfloat16")
    else:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
