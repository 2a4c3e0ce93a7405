"""Counts the launches and bytes of a step in real architectures, stock against ours.

It needs the `models` extra, and mlc-llm for that project's models. Prints Markdown.
"""

import sys
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec

import mxfp8_layer
import torch
import transformers
import tvm
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from tvm import relax

from tvm_norm_rule import __version__, from_exported_program
from tvm_norm_rule.profile.compiling.builder import Builder
from tvm_norm_rule.profile.compiling.steps import model_profile
from tvm_norm_rule.profile.models.mlc_llm import from_mlc_config
from tvm_norm_rule.profile.models.model import entries_of, from_module
from tvm_norm_rule.profile.report.rows import step_rows

MLC = {
    "Llama-2-7B": "llama2_7b",
    "Qwen3-0.6B": "qwen3_0.6b",
    "OLMo 2 7B": "olmo2_7b",
    "Gemma 2 2B": "gemma2_2b",
    "Gemma 3 1B": "gemma3_1b_it",
}


class Call(torch.nn.Module):
    def __init__(self, module, call=lambda module, *inputs: module(*inputs)):
        super().__init__()
        self.module, self.call = module.eval(), call

    def forward(self, *inputs):
        return self.call(self.module, *inputs)


def from_transformers(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config, attn_implementation="eager")


def language_model(kind, **sizes):
    model = from_transformers(kind, num_hidden_layers=2, vocab_size=1024, **sizes)
    masks = {"full_attention": 0, "sliding_attention": 0} if kind != "bert" else None

    def call(model, tokens, mask):
        mask = dict.fromkeys(masks, mask) if masks else mask
        return model(tokens, attention_mask=mask, use_cache=False).last_hidden_state

    return Call(model, call), [torch.zeros(1, 128, dtype=torch.long), torch.zeros(1, 1, 128, 128)]


def vision_model(kind, **sizes):
    model = from_transformers(kind, **sizes)
    return Call(model, lambda m, x: m(x).last_hidden_state), [torch.zeros(1, 3, 224, 224)]


def dit():
    options = {"norm_type": "ada_norm_single", "norm_elementwise_affine": False}
    block = BasicTransformerBlock(1152, 16, 72, activation_fn="gelu-approximate", **options)
    inputs = [torch.zeros(2, 256, 1152), torch.zeros(2, 6 * 1152)]
    return Call(block, lambda block, x, time: block(x, timestep=time)), inputs


def flux():
    def call(block, image, text, time, cos, sin):
        return block(image, text, time, (cos, sin))

    shapes = ((1, 256, 3072), (1, 64, 3072), (1, 3072), (320, 128), (320, 128))
    return Call(FluxTransformerBlock(3072, 24, 128), call), [torch.zeros(s) for s in shapes]


def resnet():
    block = ResnetBlock2D(in_channels=320, temb_channels=1280)
    return Call(block), [torch.zeros(2, 320, 32, 32), torch.zeros(2, 1280)]


def wan(channels=96, video=(4, 480, 832)):
    return Call(WanResidualBlock(channels, channels)), [torch.zeros(1, channels, *video)]


def mxfp8(tokens=128, width=4096, heads=32, inner=14336):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    layer = mxfp8_layer.Layer(num_key_value_heads=heads // 4, **sizes)
    rotation = (1, tokens, width // heads)
    shapes = ((1, tokens, width), rotation, rotation, (1, 1, tokens, tokens))
    return layer.eval(), [torch.zeros(shape) for shape in shapes]


QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
GEMMA3 = {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4}
IMPORTED = {
    "Qwen3-0.6B, 128 tokens": lambda: language_model("qwen3", num_key_value_heads=8, **QWEN3),
    "Gemma 3 1B, 128 tokens": lambda: language_model(
        "gemma3_text", num_key_value_heads=1, **GEMMA3
    ),
    "BERT base, 128 tokens": lambda: language_model("bert"),
    "ViT base": lambda: vision_model("vit", num_hidden_layers=2),
    "Swin tiny, two stages": lambda: vision_model("swin", depths=[2, 2], num_heads=[3, 6]),
    "ConvNeXt tiny, four blocks": lambda: vision_model("convnext", depths=[1] * 4),
    "DiT-XL block": dit,
    "Flux double block": flux,
    "Stable Diffusion ResNet block": resnet,
    "Wan 2.1 VAE decoder block, 4 frames of 480 x 832": wan,
    "Llama-3-8B layer with MXFP8, 128 tokens": mxfp8,
}


def imported(make, target):
    module, inputs = make()
    inputs = tuple(x.half() if x.is_floating_point() else x for x in inputs)
    program = torch.export.export(module.half(), inputs)
    mod = from_exported_program(
        program, keep_params_as_input=True, custom_convert_map=mxfp8_layer.CONVERTERS
    )
    mod, _ = relax.frontend.detach_params(mod)
    return from_module(mod, target, entries_of(mod, None, {}))


def of_mlc(preset, target):
    from mlc_llm.model.model_preset import MODEL_PRESETS

    config, layers = MODEL_PRESETS[preset], {"num_hidden_layers": 2}
    config = config | (
        {"text_config": config["text_config"] | layers} if "text_config" in config else layers
    )
    keys = {"model_type": config["model_type"], "quantization": "q4f16_1", "model_config": config}
    sizes = {"batch_size": 1, "vocab_size": config.get("vocab_size", 262144)}
    return from_mlc_config(keys, target, "O0", "decode", sizes, context=1)


def counted(builder, model):
    """Return the model's profile, and its rows of launches and of bytes."""
    profile = model_profile(builder, replace(model, default=None), "", will_run=False)
    rows = {row["what"]: row for row in step_rows(profile)}
    return profile, (rows["Launches"], rows["Bytes (MiB)"])


def print_row(name, source, make, *args):
    with closing(Builder.for_kind("cuda", "sm_90")) as builder:
        model = make(*args, builder.target)
        profile, rows = counted(builder, model)
        default = rows
        if model.default is not None:
            _, default = counted(builder, replace(model, stock=model.default))
    figures = " | ".join(
        f"{figure:.{digits}f}"
        for digits, copying, row in zip((0, 2), default, rows)
        for figure in (copying["stock"], row["stock"], row["rule"])
    )
    taken = sum(kernel.count for kernel in profile.kernels if kernel.reference)
    declined = sum(kernel.count for kernel in profile.kernels if kernel.declined)
    print(f"| {name} | {source} | {figures} | {taken} | {declined} |", flush=True)


if __name__ == "__main__":
    has_mlc = "mlc_llm" in sys.modules or find_spec("mlc_llm") is not None
    versions = ", ".join(
        f"{p} {metadata.version(p)}" for p in ("torch", "transformers", "diffusers")
    )
    print(f"""# Launches and bytes a step

- Command: python examples/launches.py
- Version: tvm_norm_rule {__version__}, TVM {tvm.__version__}, {versions}
- Counted from the modules as lowered for sm_90. Nothing was timed.
- Two layers unless named otherwise, with random weights. Imported models are in float16.
- Weights are inputs, and every kernel of a step is counted.
- Default is TVM's default pipeline, which transposes each Linear's weight in every step. Stock is
  the same with weights read in place, as in get_pipeline. Only the step from stock to ours is the
  rule's and FuseNorms' doing.
- Norms is the launches of the rule's kernels, and left is those of norms that it declines.
- Bytes are those of each kernel's arguments that it touches, weights included.
- mlc-llm's rows are a decode step in q4f16_1. A call of its attention is one launch and no bytes.
{"" if has_mlc else "- mlc-llm is not installed, so its models are left out."}
| Model | From | Launches: default | stock | ours | MiB: default | stock | ours | Norms | Left |
| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |""")
    for name, preset in MLC.items() if has_mlc else ():
        print_row(name, "mlc-llm", of_mlc, preset)
    for name, make in IMPORTED.items():
        print_row(name, "PyTorch", imported, make)
