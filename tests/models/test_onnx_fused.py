"""ONNX Runtime's fused operators, and old forms of ONNX's own, against ONNX Runtime."""

import numpy as np
import pytest
from on_cuda.test_onnx_import import parsed
from support.cuda import Model

from tvm_norm_rule import from_onnx

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning")]
SIZES = {"B": 2, "S": 5}


def feed_for(model):
    """Integers are small, so that they index any table here. A mask's are ones and then zeros."""
    import onnx

    rng, feed = np.random.default_rng(0), {}
    for given in model.graph.input:
        kind = given.type.tensor_type
        shape = [dim.dim_value or SIZES[dim.dim_param] for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = rng.integers(0, 7, shape) if dtype.kind == "i" else rng.normal(0.5, 1, shape)
        if given.name == "mask":
            values = np.arange(shape[1]) < 2 + np.arange(shape[0])[:, None]
        feed[given.name] = values.astype(dtype)
    return feed


def check(inputs, outputs, body, opset=23, launches=1, reference=None):
    import onnxruntime

    model = parsed(f"({inputs}) => ({outputs}) {{ {body} }}", opset)
    feed, built = feed_for(model), Model(from_onnx(model))
    if reference is None:
        wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    else:
        wanted = reference(*(array.astype("float64") for array in feed.values()))
    for got, want in zip(built.run(*feed.values()), wanted, strict=True):
        assert got.shape == want.shape and (reference or got.dtype == want.dtype)
        tolerance = 1e-2 if "float16" in inputs else 1e-4
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    assert built.launches in (launches, None)


TABLES = "float[20,64] words, float[12,64] places, float[64] g, float[64] b"
EMBED = "com.microsoft.EmbedLayerNormalization"


@pytest.mark.parametrize(
    ("more", "outputs", "call", "launches"),
    [
        ("", "y", '(ids, "", words, places, "", g, b)', 1),
        (", int32[1,S] at", "y", '(ids, "", words, places, "", g, b, "", at)', 1),
        (
            ", int32[B,S] at, int32[B,S] seg, float[7,64] kinds, int32[B,S] mask",
            "y, count, total",
            "(ids, seg, words, places, kinds, g, b, mask, at)",
            2,
        ),
    ],
)
def test_embed_layer_normalization(more, outputs, call, launches):
    inputs = f"int32[B,S] ids, {TABLES}{more}"
    check(inputs, outputs, f"y, count, total = {EMBED}{call}", launches=launches)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "half", "call"),
    [
        ("B,4,S,16", "int64[B,S]", 4, "RotaryEmbedding<rotary_embedding_dim=8,{}>(n, c, s, p)"),
        ("B,S,64", "int64[B,S]", 8, "RotaryEmbedding<num_heads=4,{}>(n, c, s, p)"),
        ("B,S,64", "int64[B,S]", 8, "com.microsoft.RotaryEmbedding<{}>(n, p, c, s)"),
        ("B,4,S,16", "int64[1]", 8, "com.microsoft.RotaryEmbedding<{}>(n, p, c, s)"),
    ],
)
def test_a_rotary_embedding_joins_its_norm(shape, positions, half, call, interleaved):
    inputs = f"float[{shape}] x, float[{shape[-2:]}] w, {positions} p"
    inputs += f", float[16,{half}] c, float[16,{half}] s"
    rotation = call.format(f"interleaved={interleaved}")
    launches = 2 if positions == "int64[1]" else 1  # the positions are counted up first
    check(inputs, "y", f"n = RMSNormalization(x, w) y = {rotation}", launches=launches)


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float16[S,64] x, float16[16] w, float16[S,64] z", "GatedRMSNorm(x, w, z)"),
        (
            "float[S,16] x, float[16] w, float[S,16] z",
            'GatedRMSNorm<activation="sigmoid">(x, w, z)',
        ),
        ("float[S,64] x, float[64] w", "BranchwiseRMSNorm<num_branches=4>(x, w)"),
        ("float[S,4,16] x, float[16] w", "BranchwiseRMSNorm(x, w)"),
    ],
)
def test_rms_norms_of_runs(inputs, call):
    check(inputs, "y", f"y = com.microsoft.{call}")


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("skip", [None, "2,32", "whole"])
def test_group_norm(last, skip):
    """ONNX Runtime has it only for GPUs, so NumPy follows its specification."""

    def reference(x, gamma, beta, extra=None, bias=None):
        total = x if last else np.moveaxis(x, 1, -1)
        if skip:
            whole = extra if last or skip != "whole" else np.moveaxis(extra, 1, -1)
            total = total + (whole if skip == "whole" else extra[:, None, None]) + bias
        groups = total.reshape(2, -1, 4, 8)
        centred = groups - groups.mean((1, 3), keepdims=True)
        y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(total.shape)
        y = y * gamma + beta
        results = [y / (1 + np.exp(-y)), total][: 1 + bool(skip)]
        return [result if last else np.moveaxis(result, -1, 1) for result in results]

    shape = "2,4,6,32" if last else "2,32,4,6"
    inputs, options = f"float16[{shape}] x, float[32] g, float[32] b", "groups=4, activation=1"
    call, outputs = f"GroupNorm<{options}, channels_last={last}>(x, g, b", "y"
    if skip:
        inputs += f", float16[{shape if skip == 'whole' else skip}] skip, float16[32] bias"
        call, outputs = f"Skip{call}, skip, bias", "y, total"
    check(inputs, outputs, f"{outputs} = com.microsoft.{call})", reference=reference)


@pytest.mark.parametrize("across", [0, 1])
@pytest.mark.parametrize("scales", [0, 1])
def test_mean_variance_normalization_before_opset_9(across, scales):
    body = (
        f"y = MeanVarianceNormalization<across_channels={across}, normalize_variance={scales}>(x)"
    )
    check("float[2,3,4,5] x", "y", body, opset=8)


def test_layer_normalization_before_opset_17_has_the_type_of_its_scale():
    model = parsed("(float16[2,8] x, float[8] s) => (y) { y = LayerNormalization(x, s, s) }", 16)
    x, s = feed_for(model).values()
    (got,), wide = Model(from_onnx(model)).run(x, s), x.astype("float32")
    centred = wide - wide.mean(-1, keepdims=True)
    want = centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-5) * s + s
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize("noop", [0, 1])
@pytest.mark.parametrize("axes", ["", ", none"])
def test_reduce_l2_with_no_axes(noop, axes):
    body = "none = Constant<value = int64[0] {}>() " * bool(axes)
    body += f"y = ReduceL2<noop_with_empty_axes={noop}>(x{axes})"
    check("float[3,4] x", "y", body, opset=18, launches=1 if noop else 2)
