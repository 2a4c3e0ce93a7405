"""A Llama decoder layer whose norms feed MXFP8 to the products behind them.

TVM has no product of block-scaled tensors, so that is an operator of our own here, as a call of
a matmul library would be. It reads the fp8 values and their exponents. Weights stay as they are.
"""

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from tvm import te, tirx

GROUP = 32
FP8_MAX = 448
BIAS = 127  # of an e8m0 exponent


def to_mxfp8(x):
    groups = x.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    scale = torch.exp2(torch.ceil(torch.log2(largest / FP8_MAX)))
    values = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return values.flatten(-2), scale.squeeze(-1).to(torch.float8_e8m0fnu).view(torch.uint8)


@torch.library.custom_op("example::mx_linear", mutates_args=())
def mx_linear(values: torch.Tensor, exponents: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    scales = torch.exp2(exponents.float() - BIAS).repeat_interleave(GROUP, -1)
    return (values.float() * scales @ weight.float().T).to(weight.dtype)


@mx_linear.register_fake
def _(values, exponents, weight):
    return weight.new_empty(*values.shape[:-1], len(weight))


def mx_linear_in_tvm(values, exponents, weight):
    def element(*at):
        scale = tirx.exp2(exponents[(*at[:-1], at[-1] // GROUP)].astype("float32") - BIAS)
        return values[at].astype("float32") * scale

    x = te.compute(values.shape, element, "dequantised")
    k = te.reduce_axis((0, weight.shape[1]), "k")
    shape = (*values.shape[:-1], weight.shape[0])
    product = te.compute(
        shape, lambda *at: te.sum(x[(*at[:-1], k)] * weight[at[-1], k].astype("float32"), k)
    )
    return te.compute(shape, lambda *at: product[at].astype(weight.dtype), "rounded")


def convert_mx_linear(node, importer):
    return importer.block_builder.emit_te(mx_linear_in_tvm, *importer.retrieve_args(node))


CONVERTERS = {"mx_linear.default": convert_mx_linear}


class Quantised:
    """Stands for a norm's result, of which transformers asks only the shape."""

    def __init__(self, x):
        self.shape = x.shape
        self.tensors = to_mxfp8(x)


class Layer(torch.nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.layer = layer = LlamaDecoderLayer(LlamaConfig(attn_implementation="eager", **sizes), 0)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, __, result: Quantised(result))
        attention, mlp = layer.self_attn, layer.mlp
        for linear in (
            attention.q_proj,
            attention.k_proj,
            attention.v_proj,
            mlp.gate_proj,
            mlp.up_proj,
        ):
            linear.forward = lambda x, linear=linear: mx_linear(*x.tensors, linear.weight)

    def forward(self, x, cos, sin, mask):
        return self.layer(x, attention_mask=mask, position_embeddings=(cos, sin))
