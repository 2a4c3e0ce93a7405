"""Lists the norms and launches of transformers' architectures, stock against ours.

It needs the `models` extra, downloads nothing, and prints Markdown. Name model types to get only
their rows.
"""

import logging
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter

import huggingface_hub.constants
import torch
import transformers
import tvm
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from tvm import relax

from tvm_norm_rule import __version__, explain, from_exported_program
from tvm_norm_rule.profile.compiling.calls import walk
from tvm_norm_rule.profile.compiling.views import with_reshapes_as_views
from tvm_norm_rule.profile.models.model import from_module

TARGET = tvm.target.Target({"kind": "cuda", "arch": "sm_90", "max_shared_memory_per_block": 49152})
LAYERS, HEADS, HEAD_WIDTH, ROTATED_WIDTH, TOKENS = 2, 4, 32, 16, 8
MOST_WEIGHTS = 80e6
SECONDS_A_MODEL = 600
# A whole-number field of a config gets the size of the first pattern that matches all of its name.
SIZES = {
    r"(pad|bos|eos)_token_id": 0,
    r"vocab_size": 512,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_experts_per_tok|moe_(top)?k|linear_num_key_heads": 2,
    r"(\w+_)?num_(local_)?experts|n_routed_experts|linear_num_value_heads": 4,
    r"(n|num|num_hidden|(num_)?(en|de)coder)_layers?": LAYERS,
    r"(n|num|num_attention|(en|de)coder_attention)_heads?": HEADS,
    r"rotary_dim|qk_rope_head_dim": ROTATED_WIDTH,
    r"\w*head_dim|d_kv|(q|kv)_lora_rank": HEAD_WIDTH,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|n_inner|hidden_dim": 256,
    r"(attention_)?hidden_size|d_model|n_embd|embedding_size|dim|\w*emb\w*_dim": HEADS * HEAD_WIDTH,
}


def two_layer_config(model_type):
    """Return the architecture's default config with two narrow layers, or two in each stage."""
    fields = transformers.AutoConfig.for_model(model_type).to_dict()
    if isinstance(fields.get("depths"), list):
        depths = [min(depth, LAYERS) for depth in fields["depths"]]
        return transformers.AutoConfig.for_model(model_type, depths=depths)

    small = {}
    for name in (name for name, value in fields.items() if type(value) is int):
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
        small |= {name: sizes[0]} if sizes else {}
    if groups := fields.get("num_key_value_heads"):
        is_grouped = groups != fields.get("num_attention_heads")
        small["num_key_value_heads"] = HEADS // 2 if is_grouped else HEADS
    if small.keys() >= {"head_dim", "qk_rope_head_dim"}:  # there it means the rotated part
        small["head_dim"] = ROTATED_WIDTH
    if kinds := fields.get("layer_types"):  # a hybrid keeps one layer of each kind
        small["layer_types"] = (list(dict.fromkeys(kinds)) * LAYERS)[:LAYERS]
    return transformers.AutoConfig.for_model(model_type, **small)


class Step(torch.nn.Module):
    """One step of a small float16 model with random weights, without a cache."""

    def __init__(self, model_type):
        super().__init__()
        self.config = two_layer_config(model_type)
        options = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
        with torch.device("meta"):
            weights = transformers.AutoModel.from_config(self.config, **options).num_parameters()
        if weights > MOST_WEIGHTS:
            raise ValueError(f"{model_type} does not shrink")
        self.model = transformers.AutoModel.from_config(self.config, **options)
        self.half().eval().requires_grad_(False)

    def random_input(self):
        if self.model.main_input_name != "pixel_values":
            return torch.randint(3, 30, (2, TOKENS))
        size = getattr(self.config, "image_size", 64)
        size = (size, size) if isinstance(size, int) else size
        return torch.randn(1, getattr(self.config, "num_channels", 3), *size).half()

    def forward(self, x):
        inputs = {self.model.main_input_name: x}
        if hasattr(self.config, "use_cache"):
            inputs["use_cache"] = False
        if self.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = x
        return self.model(**inputs)[0]


def calls_of(lowered):
    return walk(with_reshapes_as_views(lowered, TARGET), "main", {}).calls


def counts(mod):
    """Return the rule's launches by kind of norm, the norms left, and all launches."""
    model = from_module(mod, TARGET, [])
    ours = calls_of(model.shipped)
    plans = {call.name: explain(call.func, TARGET) for call in ours if call.func is not None}
    taken = Counter(plans[call.name].kind for call in ours if plans.get(call.name))
    left = sum(call.name in model.declined for call in ours)
    default = model.stock if model.default is None else model.default
    return taken, left, [len(calls_of(default)), len(calls_of(model.stock)), len(ours)]


def row(model_type):
    """Return the cells of its row, what stops it, or None if PyTorch gives no program."""
    try:
        step = Step(model_type)
        program = torch.export.export(step, (step.random_input(),))
    except Exception:  # it needs further inputs or packages, or branches on its data
        return None
    try:
        mod = from_exported_program(program, keep_params_as_input=True)
    except Exception as error:  # converters raise every kind
        operators = ", ".join(dict.fromkeys(re.findall(r"`[\w.]+`", str(error))))
        return f"TVM's importer, at {operators or type(error).__name__}"
    taken, left, launches = counts(relax.frontend.detach_params(mod)[0])
    norms = ", ".join(f"{count} {kind}" for kind, count in taken.most_common())
    return [norms or "none", left, *launches]


def rows(row, model_types):
    """Give each model a process of its own, as TVM keeps the memory that it has used."""
    cores, found = len(os.sched_getaffinity(0)), {}
    with multiprocessing.get_context("fork").Pool(cores, maxtasksperchild=1) as pool:
        pending = {name: pool.apply_async(row, (name,)) for name in model_types}
        for name, result in pending.items():
            try:
                found[name] = result.get(SECONDS_A_MODEL)
            except Exception as error:  # one model must not lose the hour that the others took
                found[name] = f"Lowering, with a {type(error).__name__}"
            print(name, found[name], file=sys.stderr)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some configs would fetch their backbone's
    torch.set_num_threads(1)
    torch.export.export(torch.nn.Identity(), (torch.ones(1),))  # so that its imports precede a fork
    found = rows(row, sys.argv[1:] or sorted(MODEL_MAPPING_NAMES))
    lowered = {name: cells for name, cells in found.items() if isinstance(cells, list)}
    refused = {name: cause for name, cause in found.items() if isinstance(cause, str)}
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"""# Architectures

- Command: python examples/architectures.py
- Version: tvm_norm_rule {__version__}, TVM {tvm.__version__}, {versions}
- Counted from the modules as lowered for sm_90. Nothing was timed.
- Of {len(found)} model types, PyTorch exports {len(lowered) + len(refused)} when given only
  tokens or one image. Of those, {len(lowered)} get through.
- Each has two narrow float16 layers, or two in each stage. Look up the `model_type` of your
  config.json, or that of its `text_config` or `vision_config`.
- Norms are the launches of the rule's kernels, by the kind of their first norm. Left are those of
  norms that it declines.
- Default, stock and ours mean what they do in [launches.md](launches.md).

| Model type | Norms | Left | Launches: default | stock | ours |
| --- | --- | ---: | ---: | ---: | ---: |""")
    for name, cells in lowered.items():
        print(f"| {name} | {' | '.join(map(str, cells))} |")
    print("\n| Model type | Stops in |\n| --- | --- |")
    for name, cause in refused.items():
        print(f"| {name} | {cause} |")
