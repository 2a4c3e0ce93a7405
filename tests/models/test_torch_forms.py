"""Norms as people write them in PyTorch. Each is one launch, with PyTorch's result."""

import numpy as np
import pytest
from support.cuda import Model
from workarounds.test_importer_fixes import as_numpy

from tvm_norm_rule import from_exported_program

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]
LAST = {"dim": -1, "keepdim": True}


def rms(x):
    return x * (x.square().mean(**LAST) + 1e-6).rsqrt()


def centred(x):
    return x - x.mean(**LAST)


def by_var_mean(t, x, w):
    variance, mean = t.var_mean(x, correction=0, **LAST)
    return (x - mean) * w * (variance + 1e-5).rsqrt()


def pairs_assigned(t, x, w):
    y, turned = rms(x), t.empty_like(x)
    turned[..., 0::2] = y[..., 0::2] * w[:32] - y[..., 1::2] * w[32:]
    turned[..., 1::2] = y[..., 0::2] * w[32:] + y[..., 1::2] * w[:32]
    return turned


def halves_assigned(t, x, w):
    y, turned = rms(x), t.zeros_like(x)
    turned[..., 32:] = y[..., :32] * w[:32]
    turned[..., :32] = -y[..., 32:] * w[32:]
    return turned


def part_updated(t, x, w):
    y = rms(x) * w
    y[..., 8:24] = y[..., 8:24] * 2
    y[..., 1::4] *= 3
    return y


def heads_assigned(t, x, w):
    packed = x.clone()
    packed[:, :2] = rms(x[:, :2]) * w
    packed[:, 2:3] = rms(x[:, 2:3])
    return packed


def to_int8(t, x, w):
    y = rms(x) * w
    scale = y.abs().max(**LAST).values.clamp(min=1e-5) / 127
    return (y / scale).round().to(t.int8), scale


def by_range(t, x, w):
    y = rms(x) * w
    low, high = y.min(-1)[0], y.max(-1)[0]
    return (y - low[..., None]) / (high - low)[..., None]


def to_fp8(dtype):
    def quantised(t, x, w):
        y = (rms(x) * w).unflatten(-1, (2, 32))
        scale = y.abs().amax(**LAST) / 448
        return (y / scale).flatten(-2).to(getattr(t, dtype)), scale

    return quantised


FORMS = {
    "weight, then unbiased std": lambda t, x, w: w * centred(x) / (x.std(**LAST) + 1e-6) + w,
    "weight, then rms": lambda t, x, w: w * x / (x.pow(2).mean(**LAST) + 1e-6).sqrt(),
    "weight over std": lambda t, x, w: centred(x) * (w / (x.var(**LAST) + 1e-5).sqrt()),
    "weight times rstd": lambda t, x, w: (w * (x.var(correction=0, **LAST) + 1e-5).rsqrt()) * x,
    "one pass": lambda t, x, w: centred(x) * ((x * x).mean(**LAST) - x.mean(**LAST) ** 2).rsqrt(),
    "var_mean": by_var_mean,
    "std_mean": lambda t, x, w: (x - t.std_mean(x, **LAST)[1]) / t.std_mean(x, **LAST)[0],
    "no keepdim": lambda t, x, w: (x - x.mean(-1)[..., None]) * w / x.std(-1).unsqueeze(-1),
    "sum over a count": lambda t, x, w: (
        centred(x) * w / ((centred(x) ** 2).sum(**LAST) / 63).sqrt()
    ),
    "vector norm": lambda t, x, w: w * x / (x.norm(2, **LAST) * 64**-0.5 + 1e-8),
    "clamped": lambda t, x, w: centred(x) * w / x.var(**LAST).clamp(min=1e-5) ** 0.5,
    "reciprocal": lambda t, x, w: (1 + w) * centred(x) * x.std(**LAST).reciprocal(),
    "folded shift": lambda t, x, w: x / x.std(**LAST) - x.mean(**LAST) / x.std(**LAST) * w,
    "pairs assigned": pairs_assigned,
    "halves assigned": halves_assigned,
    "part updated": part_updated,
    "heads assigned": heads_assigned,
    "int8 by max": to_int8,
    "by min and max": by_range,
    "e4m3": to_fp8("float8_e4m3fn"),
    "e5m2": to_fp8("float8_e5m2"),
}


def check(form, inputs, launches=1):
    import torch

    module = type("Form", (torch.nn.Module,), {"forward": lambda _, x, w: form(torch, x, w)})()
    shapes = ({0: torch.export.Dim("n")}, None)
    model = Model(from_exported_program(torch.export.export(module, inputs, dynamic_shapes=shapes)))
    wanted = module(*inputs)
    wanted = wanted if isinstance(wanted, tuple) else [wanted]
    for got, want in zip(model.run(*map(as_numpy, inputs)), map(as_numpy, wanted), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        # A value on the border between two of a byte's may fall either way.
        is_off = ~np.isclose(got.astype(float), want.astype(float), rtol=1e-4, atol=1e-4)
        assert is_off.sum() <= (2 if got.itemsize == 1 else 0)
    assert model.launches in (launches, None)


def random_inputs():
    import torch

    torch.manual_seed(0)
    return torch.randn(3, 4, 64) * 2 + 1, torch.randn(64)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_launch_with_pytorchs_result(form):
    check(form, random_inputs())


def beside_its_residual(roll):
    def form(t, x, w):
        total = x + w
        return total, roll(rms(total))

    return form


ROLLS = {
    "behind a norm": (lambda t, x, w: rms(x).roll(-1, 1) * w, 1),
    "in front of a norm": (lambda t, x, w: rms(x.roll((5, 64), (-2, -1))) * w, 1),
    "two axes, beside a residual": (beside_its_residual(lambda y: y.roll((1, 8), (1, 2))), 1),
}


@pytest.mark.parametrize(("form", "launches"), ROLLS.values(), ids=ROLLS)
def test_a_static_roll_takes_no_launch_for_each_axis(form, launches):
    check(form, random_inputs(), launches)


def test_a_roll_along_a_dynamic_axis_still_imports():
    check(lambda t, x, w: rms(x.roll(1, 0)) * w, random_inputs(), launches=2)


def test_fp8_as_an_input():
    import torch

    x, w = random_inputs()
    check(lambda t, x, w: rms(x.float()) * w, (x.to(torch.float8_e4m3fn), w))


@pytest.mark.parametrize(("dtype", "in_pytorch"), [("float8_e4m3fn", 448), ("float8_e5m2", np.inf)])
def test_a_cast_to_fp8_saturates_as_the_docs_say(dtype, in_pytorch):
    import torch

    def cast(_, x):
        return (rms(x) * 1e6).to(getattr(torch, dtype))

    module, x = type("Cast", (torch.nn.Module,), {"forward": cast})(), torch.ones(1, 64)
    mod = from_exported_program(torch.export.export(module, (x,)))
    assert (module(x).float() == in_pytorch).all()
    assert (Model(mod).run(x.numpy())[0].astype(float) == in_pytorch).all()


def test_a_global_response_norm_is_two_launches():
    def grn(t, x, w):
        size = x.norm(p=2, dim=1, keepdim=True)
        return w * (x * (size / (size.mean(**LAST) + 1e-6))) + x

    x, w = random_inputs()
    check(grn, (x.repeat(1, 9, 1), w), launches=2)  # a short sum would join the second half
