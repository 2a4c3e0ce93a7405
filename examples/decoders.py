"""Lists which way `from_transformers` takes each decoder of transformers, and checks its logits.

It needs the `models` extra and a GPU or the stand-in driver, downloads nothing, and prints
Markdown. Name model types to get only their rows.
"""

import logging
import re
import sys
import warnings
from collections import defaultdict

import huggingface_hub.constants
import numpy as np
import torch
import transformers
import tvm
from architectures import MOST_WEIGHTS, rows, two_layer_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tvm_norm_rule
from tvm_norm_rule.decoder.step import prepare_step

CONTEXT, WINDOW = 64, 8
# Each text is a prompt of so many tokens and then further ones. The first outgrows the window.
PROMPTS, DECODED = (11, 3), 3


def small_decoder(model_type, dtype=torch.bfloat16, **fields):
    """Return two narrow layers with weights that are large enough for attention to matter."""
    config = two_layer_config(model_type)
    if getattr(config, "sliding_window", None):
        config.sliding_window = WINDOW
    config.update(fields)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config, **options).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{model_type} does not shrink")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight += 0.2 * torch.randn_like(weight)
    return model.to(dtype)


def random_text(length):
    return torch.randint(3, 30, (length,), generator=torch.Generator().manual_seed(length))


def logits_of(machine, text, prompt):
    """Return the logits behind the prompt, and behind each further token of the text."""
    logits = [machine["prefill"](tvm.runtime.tensor(text[:prompt].numpy())).numpy()]
    return np.array(logits + [machine["decode"](int(token)).numpy() for token in text[prompt:]])


def errors(machine, model, prompts=PROMPTS):
    """Return how far our logits are from PyTorch's in float32, and how far its own are."""
    texts = [(random_text(prompt + DECODED), prompt) for prompt in prompts]

    def by_pytorch():
        return torch.cat([model(text[None]).logits[0, at - 1 :] for text, at in texts]).float()

    ours = np.concatenate([logits_of(machine, *each) for each in texts])
    narrow = by_pytorch().numpy()
    model.float()
    wide = by_pytorch().numpy()
    is_possible = wide > np.finfo("float16").min  # some models rule tokens out
    return [
        np.linalg.norm((logits - wide)[is_possible]) / np.linalg.norm(wide[is_possible])
        for logits in (ours, narrow)
    ]


def row(model_type):
    """Return its way with both errors, why it is refused, or None if PyTorch cannot run it."""
    try:
        model = small_decoder(model_type)
        model(random_text(3)[None])
    except Exception:  # it needs further inputs or packages, or does not shrink
        return None
    try:
        way = prepare_step(model, CONTEXT).way
        mod, weights = tvm_norm_rule.from_transformers(model, CONTEXT)
    except Exception as error:  # converters raise every kind
        operators = ", ".join(dict.fromkeys(re.findall(r"`[\w.]+`", str(error))))
        refusal = re.match(r"from_transformers cannot take this \S+: ([^(;]*)", str(error))
        return refusal[1].strip() if refusal else f"TVM's importer, at {operators or repr(error)}"
    machine = tvm.relax.VirtualMachine(tvm_norm_rule.compile(mod), tvm.cuda())
    machine["load"](weights)
    return [way.removeprefix("attention is "), *map(float, errors(machine, model))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    torch.set_num_threads(1)
    torch.export.export(torch.nn.Identity(), (torch.ones(1),))  # so that its imports precede a fork
    found = rows(row, sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    ran = {name: cells for name, cells in found.items() if isinstance(cells, list)}
    refused = defaultdict(list)
    for name in (name for name, cause in found.items() if isinstance(cause, str)):
        refused[re.sub(r"\d+% ", "far ", found[name])].append(name)
    runnable = sum(cells is not None for cells in found.values())
    print(f"""## Decoders

- Command: python -m tvm_norm_rule.standin python examples/decoders.py
- Executed on: {tvm.cuda().device_name}. Nothing was timed.
- Of {len(found)} causal language models, {runnable} shrink to two narrow bfloat16 layers that run
  in PyTorch. Of those, `from_transformers` takes {len(ran)}.
- Each has read prompts of {PROMPTS[0]} and then of {PROMPTS[1]} tokens, and decoded {DECODED} more
  behind each. A sliding window has {WINDOW} tokens.
- An error is the distance of the logits from PyTorch's in float32, relative to their length. With
  experts, a rounding can choose another expert.
- The way is found from each checkpoint, so other sizes or options may take the other one.

| Model type | Attention | Error: ours | PyTorch's bfloat16 |
| --- | --- | ---: | ---: |""")
    for name, (way, ours, theirs) in ran.items():
        print(f"| {name} | {way} | {ours:.1%} | {theirs:.1%} |")
    print("\n| Refused, as | Model types |\n| --- | --- |")
    for cause, names in refused.items():
        print(f"| {cause} | {', '.join(names)} |")
