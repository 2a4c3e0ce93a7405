"""Norms from ONNX files, run as generated CUDA against ONNX's reference evaluator."""

import importlib
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.backend.test.case import node
from onnx.reference import ReferenceEvaluator
from support.cuda import TARGET, Kernel, Model, scheduled
from support.graphs import launches, lower
from support.norms import assert_close
from tvm import relax
from tvm.relax.frontend import onnx as tvm_onnx

from tvm_norm_rule import FuseNorms, compat, explain, explain_module, from_onnx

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
    mod = lower(FuseNorms()(tvm_onnx.from_onnx(onnx.load(tmp_path / "norm.onnx"))))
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


def onnxs_own_tests():
    """Those that spell an operator out with run-time shapes are left out: TVM refuses them."""
    names = "layernormalization rmsnormalization groupnormalization instance_normalization"
    names += " lpnormalization meanvariancenormalization batch_normalization lrn"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names.split():
            importlib.import_module(f"{node.__name__}.{name}")
    return [case for case in node._NodeTestCases if "_expanded" not in case.name]


@pytest.mark.slow
@pytest.mark.parametrize("case", onnxs_own_tests(), ids=lambda case: case.name)
def test_every_output_of_onnxs_own_test(case):
    inputs, wanted = case.data_sets[0]
    for got, want in zip(Model(from_onnx(case.model)).run(*inputs), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=1e-5, strict=True)


def parsed(text, opset=23):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} g {text}")


def random_feed(model, spread=1):
    rng, feed = np.random.default_rng(0), {}
    for given in model.graph.input:
        kind = given.type.tensor_type
        values = rng.normal(0.3, 1 if feed else spread, [d.dim_value or 3 for d in kind.shape.dim])
        feed[given.name] = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feed


@pytest.mark.filterwarnings("ignore:Field .type.")
@pytest.mark.parametrize(
    ("inputs", "outputs", "body"),
    [
        ("float[8,8,8] x, float[8,8] s, float[8] b", "y", "LayerNormalization(x, s, b)"),
        ("float[2,n,64] x, float[2,1,64] s", "y", "LayerNormalization(x, s, s)"),
        ("float[2,4,8] x, float[8] s", "y, m, r", "LayerNormalization<axis=1>(x, s)"),
        ("float[2,5,64] x, float[2,1,1] s", "y", "RMSNormalization(x, s)"),
        ("double[64] x, double s", "y", "RMSNormalization(x, s)"),
    ],
    ids=["rank 2", "per sample", "statistics", "rms per sample", "all axes"],
)
def test_a_broadcast_scale_leaves_the_axes_alone(inputs, outputs, body):
    model = parsed(f"({inputs}) => ({outputs}) {{ {outputs} = {body} }}")
    built, feed = Model(from_onnx(model)), random_feed(model)
    for got, want in zip(
        built.run(*feed.values()), ReferenceEvaluator(model).run(None, feed), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    assert built.launches in (1, None)


def standardised(x, centre=True, eps=1e-5):
    d = x.astype(float) - centre * x.astype(float).mean(-1, keepdims=True)
    return d / np.sqrt(np.mean(d * d, -1, keepdims=True) + eps)


@pytest.mark.parametrize(
    ("opset", "body", "formula"),
    [
        (
            18,
            "y = GroupNormalization<num_groups=2>(x, two, two)",
            lambda x, s, two: (standardised(x.reshape(2, 2, -1)) + 1) * two[:, None],
        ),
        (23, "y = LpNormalization(x)", lambda x, *_: standardised(x, False, 0) / 8),
        (23, "y = MeanVarianceNormalization<axes=[2]>(x)", lambda x, *_: standardised(x)),
        (
            13,
            "l = ReduceL2<axes=[2]>(x)\ny = Div(x, l)",
            lambda x, *_: standardised(x, False, 0) / 8,
        ),
        (
            23,
            "y = com.microsoft.SimplifiedLayerNormalization(x, s)",
            lambda x, s, _: standardised(x, False) * s,
        ),
        (
            23,
            "y = com.microsoft.SkipLayerNormalization(x, x, s)",
            lambda x, s, _: standardised(x) * s,
        ),
        (
            23,
            "n, m, r, t = com.microsoft.SkipSimplifiedLayerNormalization(x, x, s)\ny = Add(n, t)",
            lambda x, s, _: standardised(x, False) * s + 2 * x,
        ),
    ],
    ids=[
        "groups of opset 18",
        "lp",
        "mean and variance",
        "l2",
        "simplified",
        "skip",
        "skip simplified",
    ],
)
def test_float16_whose_sum_of_squares_is_no_float16(opset, body, formula):
    given = "float16[2,4,64] x, float16[64] s, float16[2] two"
    model = parsed(f"({given}) => (float16[2,4,64] y) {{ {body} }}", opset)
    feed = random_feed(model, spread=100)
    (got,) = Model(from_onnx(model)).run(*feed.values())
    assert got.dtype == np.float16
    assert_close(got, formula(*feed.values()).reshape(got.shape), "float16", steps=3)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("LayerNormalization<axis=2>(x, x)", "axis 2, and its input has rank 2"),
        ("LpNormalization<p=3>(x)", "p = 1 or 2"),
        ("GroupNormalization<num_groups=3>(x, x, x)", "3 groups of 4 channels"),
        ("LRN<size=2>(x)", "odd size, not 2"),
        ("NoSuchOperator(x)", "not supported.*NoSuchOperator"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_impossible_node_is_named(body, words):
    with pytest.raises(Exception, match=words):
        from_onnx(parsed(f"(float[2,4] x) => (float[2,4] y) {{ y = {body} }}"))


EXPORTED = """(float[n,4] x) => (float[n,4] y)
    <float[4] w = {1,2,3,4}, float[1] one = {0.5},
     float two = {2}, float[1] eps = {1e-12}, float low = {1e-12}>
    { %s \n scaled = Mul(normed, w) \n y = Add(scaled, one) }"""
RMS = (
    "square = Pow(x, two) \n m = ReduceMean<axes=[1]>(square) \n l = Sqrt(m) \n normed = Div(x, l)"
)
NORMALIZE = """l = ReduceL2<axes=[1]>(x) \n c = Clip(l, low) \n s = Shape(x)
    e = Expand(c, s) \n normed = Div(x, e)"""


@pytest.mark.parametrize("body", [RMS, NORMALIZE], ids=["RMSNorm", "F.normalize"])
def test_scalars_stay_constants_and_weights_become_parameters(body):
    model = parsed(EXPORTED % body, 13)
    mod, params = relax.frontend.detach_params(from_onnx(model, keep_params_in_input=True))
    assert [tuple(tensor.shape) for tensor in params["main"]] == [(4,), (1,), (1,)]
    built, feed = Model(mod), random_feed(model)
    (got,) = built.run(feed["x"], *(tensor.numpy() for tensor in params["main"]))
    assert_close(got, ReferenceEvaluator(model).run(None, feed)[0], "float32")
    assert built.launches in (1, None)


def test_from_tvms_own_importer_normalize_is_taken_and_a_parameter_as_exponent_is_named():
    def verdicts(body):
        mod = tvm_onnx.from_onnx(parsed(EXPORTED % body, 13), keep_params_in_input=True)
        return list(explain_module(relax.frontend.detach_params(mod)[0], TARGET).values())

    assert [bool(verdict) for verdict in verdicts(NORMALIZE)] == [True]
    assert ["exponent" in str(verdict) for verdict in verdicts(RMS)] == [True]


@pytest.mark.parametrize(
    "body",
    [
        "LayerNormalization(x, w, w)",
        "RMSNormalization(x, w)",
        "InstanceNormalization(x, w, w)",
        "GroupNormalization<num_groups=2>(x, w, w)",
        "com.microsoft.SkipLayerNormalization(x, x, w, w)",
    ],
)
def test_a_whole_operator_reaches_the_rule_without_fuse_norms(body):
    model = parsed(f"(float16[n,8,8] x, float16[8] w) => (float16[n,8,8] y) {{ y = {body} }}")
    assert [bool(explain(func, TARGET)) for func in launches(lower(from_onnx(model)))] == [True]


@pytest.mark.parametrize(
    "method",
    ["_parse_graph_initializers", "_check_for_unsupported_ops", "_parse_attr", "_convert_operator"],
)
def test_a_private_method_that_tvm_renames_is_noticed(method, monkeypatch):
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    from tvm_norm_rule.frontend.onnx_import import _importer_class

    monkeypatch.delattr(ONNXGraphImporter, method)
    with pytest.raises(RuntimeError, match=f"has no method {method}$"):
        _importer_class.__wrapped__()
