"""Quantisers behind a norm, and the norms that Flax and Keras export, against ONNX's reference."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator
from support.cuda import Model

from tvm_norm_rule import from_onnx

NORM = "n = LayerNormalization(x, w, w)"
# The initializers, the nodes, the outputs, and the launches.
GRAPHS = {
    "fp8": (
        "float scale = {0.02}, float8e4m3fn zero = {0}",
        f"{NORM} y = QuantizeLinear(n, scale, zero)",
        "float8e4m3fn[2,3,64] y",
        1,
    ),
    "blocks": (
        "int64[4] blocks = {2,3,2,32}, int64[1] last = {3}, float most = {127}",
        f"""{NORM}
        grouped = Reshape(n, blocks)
        sizes = Abs(grouped)
        largest = ReduceMax<keepdims=0>(sizes, last)
        scale = Div(largest, most)
        y = QuantizeLinear<axis=2, block_size=32, output_dtype=3>(n, scale)""",
        "int8[2,3,64] y, float[2,3,2] scale",
        1,
    ),
    "one dynamic scale": (
        "",
        f"{NORM} y, scale, zero = DynamicQuantizeLinear(n)",
        "uint8[2,3,64] y, float scale, uint8 zero",
        2,
    ),
    "a variance clipped at 0": (
        "int64[1] last = {2}, float zero = {0}, float eps = {1e-6}",
        """mean = ReduceMean(x, last)
        squares = Mul(x, x)
        second = ReduceMean(squares, last)
        first = Mul(mean, mean)
        difference = Sub(second, first)
        variance = Max(difference, zero)
        shifted = Add(variance, eps)
        deviation = Sqrt(shifted)
        centred = Sub(x, mean)
        normed = Div(centred, deviation)
        y = Mul(normed, w)""",
        "float[2,3,64] y",
        1,
    ),
    "a batch norm of rows": (
        """int64[3] rows = {1,6,64}, int64[3] back = {2,3,64}, int64[2] others = {0,2},
        float[6] ones = {1,1,1,1,1,1}, float[6] zeros = {0,0,0,0,0,0}""",
        """channels = Reshape(x, rows)
        kept = ReduceMean(channels, others)
        mean = Squeeze(kept, others)
        centred = Sub(channels, kept)
        squares = Mul(centred, centred)
        variance = ReduceMean<keepdims=0>(squares, others)
        normed = BatchNormalization(channels, ones, zeros, mean, variance)
        tokens = Reshape(normed, back)
        y = Mul(tokens, w)""",
        "float[2,3,64] y",
        1,
    ),
}


@pytest.mark.parametrize(("constants", "nodes", "outputs", "launches"), GRAPHS.values(), ids=GRAPHS)
def test_it_is_right_in_the_fewest_launches(constants, nodes, outputs, launches):
    initializers = f"<{constants}>" if constants else ""
    graph = f"g (float[2,3,64] x, float[64] w) => ({outputs}) {initializers} {{ {nodes} }}"
    source = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    rng = np.random.default_rng(0)
    x, w = (rng.normal(0.3, 1, shape).astype("float32") for shape in ((2, 3, 64), 64))
    wanted = ReferenceEvaluator(source).run(None, {"x": x, "w": w})
    model = Model(from_onnx(source))
    for got, each in zip(model.run(x, w), wanted, strict=True):
        assert got.dtype == each.dtype
        np.testing.assert_allclose(got.astype(float), each.astype(float), 1e-4, 1e-5)
    assert model.launches in (None, launches)
