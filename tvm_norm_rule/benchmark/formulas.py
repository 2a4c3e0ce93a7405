"""The sweep's operators in PyTorch. A machine without TVM's compiler can run them."""

from collections.abc import Callable
from typing import Any

from .cases import (
    CAUSAL_PAD,
    CAUSAL_PADDING,
    E2M1_EDGES,
    E2M1_MAX,
    E2M1_SIGN,
    EPS,
    FP8_MAX,
    GROUPS,
    HIGH_NIBBLE,
    NVFP4,
    NVFP4_GROUP,
    NVFP4_SCALES,
    SMALLEST_MAXIMUM,
    STREAMS,
)


def formula(op: str) -> Callable[..., tuple]:
    import torch
    from torch.nn.functional import group_norm, instance_norm, layer_norm, rms_norm, silu

    def channels_first(x: Any, weight: Any, bias: Any) -> tuple:
        y = layer_norm(x.transpose(1, 2), weight.shape, weight, bias, EPS)
        return (y.transpose(1, 2).contiguous(),)

    def group_norm_nchw(x: Any, weight: Any, bias: Any) -> tuple:
        return (silu(group_norm(x, GROUPS, weight, bias, EPS)),)

    # As PyTorch runs a channels-last model: the same operator, on a tensor with other strides.
    def group_norm_nhwc(x: Any, weight: Any, bias: Any) -> tuple:
        (y,) = group_norm_nchw(x.permute(0, 3, 1, 2), weight, bias)
        return (y.permute(0, 2, 3, 1).contiguous(),)

    def instance_norm_nhwc(x: Any, weight: Any, bias: Any) -> tuple:
        y = instance_norm(x.permute(0, 3, 1, 2), weight=weight, bias=bias, eps=EPS)
        return (y.permute(0, 2, 3, 1).contiguous(),)

    def rms_norm_fp8(x: Any, weight: Any) -> tuple:
        y = rms_norm(x, weight.shape, weight, EPS).float()
        scale = y.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_MAXIMUM) / FP8_MAX
        return scale, (y / scale).to(torch.float8_e4m3fn)

    def add_rms_norm(x: Any, residual: Any, weight: Any) -> tuple:
        total = x + residual
        return rms_norm(total, weight.shape, weight, EPS), total

    formulas: dict[str, Callable[..., tuple]] = {
        "rms_norm": lambda x, weight: (rms_norm(x, weight.shape, weight, EPS),),
        "layer_norm": lambda x, weight, bias: (layer_norm(x, weight.shape, weight, bias, EPS),),
        "add_rms_norm": add_rms_norm,
        "group_norm_silu": lambda x, weight, bias: (silu(group_norm(x, 1, weight, bias, EPS)),),
        "group_norm_nchw": group_norm_nchw,
        "group_norm_nhwc": group_norm_nhwc,
        "instance_norm_nhwc": instance_norm_nhwc,
        "channels_first": channels_first,
        "rms_norm_fp8": rms_norm_fp8,
    }
    return (formulas | _with_neighbours())[op]


def _with_neighbours() -> dict[str, Callable[..., tuple]]:
    import torch
    from torch.nn.functional import pad, rms_norm, silu

    def nvfp4(x: Any, weight: Any) -> tuple:
        groups = rms_norm(x, weight.shape, weight, EPS).float().unflatten(-1, (-1, NVFP4_GROUP))
        scale = (groups.abs().amax(-1, keepdim=True) / E2M1_MAX).clamp(*NVFP4_SCALES)
        scale = scale.to(torch.float8_e4m3fn)
        scaled = (groups / scale.float()).flatten(-2)
        code = (scaled < 0).to(torch.uint8) * E2M1_SIGN
        for edge in E2M1_EDGES:
            code = code + (scaled.abs() > edge).to(torch.uint8)
        return scale, code[..., 0::2] + code[..., 1::2] * HIGH_NIBBLE

    def streams(x: Any, shares: Any, weight: Any) -> tuple:
        mixed = (x.float() * shares.float()).sum(1).to(x.dtype)
        return (rms_norm(mixed, weight.shape, weight, EPS),)

    def causal_pad(x: Any, weight: Any) -> tuple:
        wide = x.float()
        y = wide * (wide.square().mean(1, keepdim=True) + EPS).rsqrt() * weight.view(-1, 1, 1, 1)
        widths = [width for pair in reversed(CAUSAL_PADDING) for width in pair]
        return (pad(silu(y).to(x.dtype), widths),)

    return {NVFP4: nvfp4, STREAMS: streams, CAUSAL_PAD: causal_pad}
