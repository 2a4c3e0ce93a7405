"""Norms from ONNX files, run as generated CUDA against ONNX's reference evaluator."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator
from support.cuda import Kernel, scheduled
from support.graphs import launches, lower
from support.norms import assert_close
from tvm.relax.frontend.onnx import from_onnx

from tvm_norm_rule import FuseNorms, compat

WIDEN = "wide = Cast<to=1>(x)"
CONSTANTS = """
    axes = Constant<value = int64[1] {-1}>()
    two = Constant<value = float {2}>()
    eps = Constant<value = float[1] {1e-5}>()
"""
GRAPHS = {
    "decomposed layer_norm": f"""{WIDEN}
        mean = ReduceMean(wide, axes)
        centred = Sub(wide, mean)
        square = Pow(centred, two)
        variance = ReduceMean(square, axes)
        shifted = Add(variance, eps)
        deviation = Sqrt(shifted)
        again = Sub(wide, mean)
        normed = Div(again, deviation)
        narrow = Cast<to=10>(normed)
        scaled = Mul(narrow, w)
        y = Add(scaled, w)""",
    "decomposed rms_norm": f"""{WIDEN}
        square = Mul(wide, wide)
        variance = ReduceMean<keepdims=0>(square, axes)
        shifted = Add(eps, variance)
        root = Sqrt(shifted)
        inverse = Reciprocal(root)
        column = Unsqueeze(inverse, axes)
        normed = Mul(column, wide)
        weight = Cast<to=1>(w)
        scaled = Mul(weight, normed)
        y = Cast<to=10>(scaled)""",
    "RMSNormalization": "y = RMSNormalization(x, w)",
    "LayerNormalization between casts": f"""{WIDEN}
        weight = Cast<to=1>(w)
        normed = LayerNormalization(wide, weight, weight)
        y = Cast<to=10>(normed)""",
}


@pytest.mark.parametrize("body", GRAPHS.values(), ids=GRAPHS)
def test_becomes_one_right_kernel(body, tmp_path):
    signature = "(float16[batch, tokens, 96] x, float16[96] w) => (float16[batch, tokens, 96] y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 23]> g {signature} {{ {CONSTANTS} {body} }}'
    )
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, tmp_path / "norm.onnx")
    mod = lower(FuseNorms()(from_onnx(onnx.load(tmp_path / "norm.onnx"))))
    (func,) = launches(mod)

    rng = np.random.default_rng(0)
    feed = {
        name: rng.normal(0.3, 1, shape).astype("float16")
        for name, shape in (("x", (2, 3, 96)), ("w", 96))
    }
    args = mod["main"].body.blocks[0].bindings[0].value.args[1].fields
    inputs = [
        c.numpy() if (c := compat.constant_data(arg)) is not None else feed[arg.name]
        for arg in args
    ]
    y = np.full_like(feed["x"], np.nan)
    Kernel(scheduled(func)).run(*inputs, y)
    assert_close(y, ReferenceEvaluator(model).run(None, feed)[0], "float16", steps=3)
