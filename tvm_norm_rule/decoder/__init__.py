"""From a decoder of transformers to a module that generates, with one CUDA graph for a token."""

import logging
from typing import Any

import tvm

from ..progress import working_on

logger = logging.getLogger("tvm_norm_rule")


@working_on("exporting the decoder")
def from_transformers(
    checkpoint: Any, context: int
) -> tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]:
    """Return a module that generates with this decoder on CUDA, and the weights that it loads.

    `checkpoint` is a name or a folder for `AutoModelForCausalLM.from_pretrained`, or such a model,
    which is left as it is. `context` is the most tokens that a prompt and its continuation can
    have. Once `compile` has built the module, a VM of it has these functions:

        load(weights)     copies the weights to the GPU
        prefill(tokens)   starts a new text, and returns the logits of the next token
        decode(token)     appends one token, and returns the logits of the next
        end_tokens()      returns the tokens that end a text

    A decoder that would not give PyTorch's logits this way is refused with a ValueError.
    """
    # Here, as only those who call this need PyTorch and transformers.
    from .export import import_steps
    from .library import library_of
    from .step import prepare_step

    step = prepare_step(checkpoint, context)
    logger.info("from_transformers: %s", step.way)
    steps, weights = import_steps(step)
    return library_of(steps), weights
