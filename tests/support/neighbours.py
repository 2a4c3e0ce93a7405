"""Norms with what kernel libraries fuse to them case by case, written as their authors write them.

Each case is a function of PyTorch tensors, the types and shapes of its inputs, and its launches.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LAST = {"dim": -1, "keepdim": True}
E2M1_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class Case(NamedTuple):
    function: object
    inputs: list  # of (dtype, shape)
    launches: int = 1


def rms(x, w):
    x = x.float()
    return x * (x.square().mean(**LAST) + 1e-6).rsqrt() * w.float()


def groups(y, size):
    y = y.unflatten(-1, (-1, size))
    return y, y.abs().amax(**LAST)


def mx_by_exp2(x, w):
    y, largest = groups(rms(x, w), 32)
    scale = torch.exp2(torch.ceil(torch.log2(largest.clamp(min=1e-10) / 448)))
    return (y / scale).clamp(-448, 448).to(FP8).flatten(-2), scale.squeeze(-1).to(E8M0)


def mx_by_bits(x, w):
    y, largest = groups(rms(x, w), 32)
    exponent = (((largest.view(torch.int32) >> 23) & 0xFF) - 8).clamp(0, 254)
    scale = (exponent << 23).view(F32).clamp(min=2.0**-126)
    return (y / scale).clamp(-448, 448).to(FP8).flatten(-2), exponent.squeeze(-1).to(torch.uint8)


def e2m1(v):
    code = (v < 0).to(torch.uint8) << 3
    for edge in E2M1_EDGES:
        code = code + (v.abs() > edge).to(torch.uint8)
    return code


def nvfp4(x, w):
    y, largest = groups(rms(x, w), 16)
    scale = (largest / 6).clamp(2**-6, 448).to(FP8)
    code = e2m1((y / scale.float()).flatten(-2))
    return code[..., 0::2] | (code[..., 1::2] << 4), scale.squeeze(-1)


def added_nvfp4(x, residual, w):
    total = x + residual
    return *nvfp4(total, w), total


def int4_codes(x, w):
    y, largest = groups(rms(x, w), 32)
    scale = (largest / 7).clamp(2**-6, 448).to(FP8)
    return ((y / scale.float()).round().clamp(-8, 7) + 8).flatten(-2), scale.squeeze(-1)


def int4_in_pairs(x, w):
    code, scale = int4_codes(x, w)
    low, high = code.to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return low + high * 16, scale


def int4_in_words(x, w):
    code, scale = int4_codes(x, w)
    shifted = code.to(torch.int32).unflatten(-1, (-1, 8)) << torch.arange(
        0, 32, 4, dtype=torch.int32
    )
    return shifted.sum(-1, dtype=torch.int32), scale


def nvfp4_by_bits(x, w):
    """With a sign mask that fits no int32, packed as one flat run, as torchao does it."""
    y, largest = groups(rms(x, w), 16)
    scale = (largest / 6).clamp(2**-6, 448).to(FP8)
    bits = (y / scale.float()).view(torch.int32)
    sign = bits & 0x80000000
    code = (e2m1((bits ^ sign).view(F32)) | ((sign >> 28).to(torch.uint8) & 8)).flatten()
    return (code[::2] | code[1::2] << 4).view(len(x), -1), scale.squeeze(-1)


def tiled_by_assignment(x, w):
    values, scales = mx_by_exp2(x, w)
    rows, columns = scales.shape
    padded = torch.zeros(rows + -rows % 128, columns + -columns % 4, dtype=scales.dtype)
    padded[:rows, :columns] = scales
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return values, tiles.permute(0, 3, 2, 1, 4).flatten()


def transposed(quantise):
    def with_transposed_scales(*inputs):
        values, scales = quantise(*inputs)
        return values, scales.t().contiguous()

    return with_transposed_scales


def tiled(quantise):
    """The order of cuBLAS and CUTLASS: tiles of 128 rows and 4 scales, with zeros to fill them."""

    def with_tiled_scales(*inputs):
        values, scales = quantise(*inputs)
        rows, columns = scales.shape
        scales = functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
        tiles = scales.view(-1, 4, 32, scales.shape[1] // 4, 4)
        return values, tiles.permute(0, 3, 2, 1, 4).flatten()

    return with_tiled_scales


def one_scale(x, w):
    y = rms(x, w).to(x.dtype).float()
    scale = y.abs().max().clamp(min=1e-12) / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


def streams(x, mix, w):
    return rms((mix.unsqueeze(-1) * x.float()).sum(1).to(x.dtype), w).to(x.dtype)


def streams_by_einsum(x, mix, w):
    return rms(torch.einsum("ts,tsd->td", mix, x.float()), w).to(x.dtype)


def experts(rows, places, shares, residual, w):
    total = (rows[places].float() * shares[..., None]).sum(1).to(rows.dtype) + residual
    return functional.rms_norm(total, w.shape, w, 1e-6), total


def over_residuals(earlier, logits, w):
    mixed = (logits.softmax(0).unsqueeze(-1) * earlier.float()).sum(0)
    return rms(mixed, w).to(earlier.dtype)


def latent_pair(q, kv, q_weight, kv_weight):
    return rms(q, q_weight).to(q.dtype), rms(kv, kv_weight).to(q.dtype)


def padded_row(x, residual, w):
    total = x + residual
    return functional.pad(functional.rms_norm(total, w.shape, w, 1e-5), (0, 192)), total


def causal_pad(x, gamma):
    y = functional.normalize(x, dim=1) * x.shape[1] ** 0.5 * gamma
    return functional.pad(functional.silu(y), (1, 1, 1, 1, 2, 0))


def bordered(mode, widths):
    def with_border(x, w, b):
        y = functional.silu(functional.group_norm(x, 8 if x.shape[1] < 32 else 32, w, b, 1e-6))
        return functional.pad(y, widths, mode=mode)

    return with_border


def masked_by_product(x, keep, w):
    count = keep.sum(**LAST)
    centred = (x - (x * keep).sum(**LAST) / count) * keep
    return centred * (centred.square().sum(**LAST) / count + 1e-5).rsqrt() * w


def masked_by_choice(x, keep, w):
    count = keep.sum(**LAST)
    centred = torch.where(keep, x - x.masked_fill(~keep, 0).sum(**LAST) / count, 0)
    return centred / (centred.square().sum(**LAST) / count + 1e-5).sqrt() * w


def token_cases(tokens, width):
    x, w = (BF16, (tokens, width)), (BF16, (width,))
    four = (BF16, (tokens, 4, width))
    shares = (F32, (tokens, 4))
    places = (torch.int64, (tokens, 4))
    return {
        "mx by exp2": Case(mx_by_exp2, [x, w]),
        "mx by bits": Case(mx_by_bits, [x, w]),
        "mx transposed": Case(transposed(mx_by_bits), [x, w]),
        "mx tiled": Case(tiled(mx_by_exp2), [x, w]),
        "mx tiled by assignment": Case(tiled_by_assignment, [x, w]),
        "nvfp4 by bits": Case(nvfp4_by_bits, [x, w]),
        "nvfp4": Case(nvfp4, [x, w]),
        "nvfp4 added": Case(added_nvfp4, [x, x, w]),
        "nvfp4 transposed": Case(transposed(nvfp4), [x, w]),
        "nvfp4 tiled": Case(tiled(nvfp4), [x, w]),
        "int4 in pairs": Case(int4_in_pairs, [x, w]),
        "int4 in words": Case(int4_in_words, [x, w]),
        "one scale": Case(one_scale, [x, w], launches=2),
        "streams": Case(streams, [four, shares, w]),
        "streams by einsum": Case(streams_by_einsum, [four, shares, w]),
        "experts": Case(experts, [(BF16, (4 * tokens, width)), places, shares, x, w]),
        "over residuals": Case(over_residuals, [(BF16, (5, tokens, width)), (F32, (5, tokens)), w]),
        "latent pair": Case(
            latent_pair,
            [(BF16, (tokens, 1536)), (BF16, (tokens, 512)), (BF16, (1536,)), (BF16, (512,))],
        ),
        "padded row": Case(padded_row, [x, x, w]),
    }


def video_cases(channels, frames, height, width):
    video = (BF16, (1, channels, frames, height, width))
    each_frame = (F16, (frames, channels, height, width))
    w = (F16, (channels,))
    return {
        "causal pad": Case(causal_pad, [video, (BF16, (channels, 1, 1, 1))]),
        "reflected": Case(bordered("reflect", (1, 1, 1, 1)), [each_frame, w, w]),
        "repeated": Case(bordered("replicate", (1, 1, 1, 1, 2, 0)), [(F16, video[1]), w, w]),
    }


def masked_cases(samples, channels, frames):
    x, w = (F32, (samples, channels, frames)), (F32, (channels, 1))
    keep = (torch.bool, (samples, 1, frames))
    return {
        "masked by a product": Case(masked_by_product, [x, keep, w]),
        "masked by a choice": Case(masked_by_choice, [x, keep, w]),
    }


def random_inputs(case):
    generator = torch.Generator().manual_seed(0)

    def drawn(dtype, shape):
        if dtype == torch.int64:
            return torch.randperm(torch.Size(shape).numel(), generator=generator).view(shape)
        values = torch.randn(shape, generator=generator) + 0.3
        return values > 0 if dtype == torch.bool else values.to(dtype)

    return tuple(drawn(*each) for each in case.inputs)


def exported(case, inputs, dynamic_shapes=None):
    module = type("Case", (torch.nn.Module,), {"forward": lambda _, *xs: case.function(*xs)})()
    return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes and (dynamic_shapes,))
