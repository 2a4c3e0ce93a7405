"""Each kind of fault in TVM's ONNX importer gives ONNX's result here, or an error.

A failure of a test whose name has "tvm_still" means that TVM is fixed, and a workaround can go.
"""

import numpy as np
import onnx
import pytest
import tvm
from on_cuda.test_onnx_import import parsed
from onnx.reference import ReferenceEvaluator
from support.cuda import Model
from support.graphs import HOST
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx as stock_from_onnx

from tvm_norm_rule import from_onnx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def floats(*values, dtype="float32"):
    return np.array(values, dtype)


def through_fp8(to):
    body = f"narrow = Cast<to={to}, saturate=0>(x) y = Cast<to=1>(narrow)"
    return f"(float[4] x) => (float[4] y) {{ {body} }}", floats(1e6, -1e6, 1.1, 0)


# Each has its graph and its inputs.
RIGHT = {
    "e4m3fn without saturation": through_fp8(onnx.TensorProto.FLOAT8E4M3FN),
    "e5m2 without saturation": through_fp8(onnx.TensorProto.FLOAT8E5M2),
    "dropout's mask": (
        "(float[3] x) => (bool[3] mask) { y, mask = Dropout(x) }",
        floats(1, 2, 3),
    ),
    "a shape at run time": (
        "(float[3,1] x, int64[2] shape) => (float[3,2] y) { y = Expand(x, shape) }",
        floats([1], [2], [3]),
        np.array([1, 2]),
    ),
    "a shift by the width": (
        '(uint32[2] x, uint32[2] n) => (uint32[2] y) { y = BitShift<direction="LEFT">(x, n) }',
        floats(1, 1, dtype="uint32"),
        floats(3, 32, dtype="uint32"),
    ),
    "a 16-bit mean": (
        "(float16[4096] x) => (float16[1] y) { y = ReduceMean(x) }",
        np.full(4096, 8, "float16") + np.arange(4096, dtype="float16") % 2,
    ),
    "a NaN": ("(float[3] x) => (float[1] y) { y = ReduceMax(x) }", floats(1, np.nan, 2)),
}


def on_cpu(mod, *arrays):
    main = relax.VirtualMachine(tvm.compile(mod, HOST), tvm.cpu())["main"]
    return main(*map(tvm.runtime.tensor, arrays)).numpy()


def check(name, importer):
    text, *arrays = RIGHT[name]
    model = parsed(text)
    feed = {given.name: array for given, array in zip(model.graph.input, arrays)}
    (want,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(on_cpu(importer(model), *arrays), want, strict=True)


@pytest.mark.parametrize("name", RIGHT)
def test_the_result_is_onnxs_even_in_tvms_own_pipeline(name):
    check(name, from_onnx)


@pytest.mark.parametrize("name", RIGHT)
def test_tvm_still_gets_it_wrong(name):
    with pytest.raises(AssertionError):
        check(name, stock_from_onnx)


PICTURE = "(float[1,1,4,4] x) => (float[1,1,H,W] y)"
REFUSED = {
    "ignores antialias=1": f"""{PICTURE} {{
        sizes = Constant<value = int64[4] {{1, 1, 2, 2}}>()
        y = Resize<mode="linear", antialias=1>(x, "", "", sizes) }}""",
    "needs a scale that gives a whole size": f"""{PICTURE} {{
        scales = Constant<value = float[4] {{1, 1, 0.6, 0.6}}>()
        y = Resize<mode="linear">(x, "", scales) }}""",
    "draws random numbers": f"""{PICTURE} {{
        ratio = Constant<value = float {{0.5}}>()
        training = Constant<value = bool {{1}}>()
        y = Dropout(x, ratio, training) }}""",
    "where ONNX has": f"""{PICTURE} {{
        y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER">(x) }}""",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_right_is_refused_where_tvm_still_takes_it(cause):
    with pytest.raises(NotImplementedError, match=cause):
        from_onnx(parsed(REFUSED[cause]))
    assert isinstance(stock_from_onnx(parsed(REFUSED[cause])), tvm.IRModule)


def test_an_attribute_that_an_old_opset_passes_on_as_an_operand_is_not_refused():
    model = parsed("(float[2] x) => (float[1,2] y) { y = Unsqueeze<axes=[0]>(x) }", opset=11)
    assert on_cpu(from_onnx(model), floats(1, 2)).tolist() == [[1, 2]]


def rotation(positions, half):
    tables = f"float[16,{half}] cos, float[16,{half}] sin"
    call = "com.microsoft.RotaryEmbedding<rotary_embedding_dim=4, num_heads=2>(x, p, cos, sin)"
    return parsed(f"(float[1,2,3,8] x, {positions} p, {tables}) => (y) {{ y = {call} }}")


def test_a_rotation_whose_tables_are_wider_than_it_says_is_refused():
    with pytest.raises(ValueError, match="rotary_embedding_dim=4, so its tables must be 2 wide"):
        from_onnx(rotation("int64[1,3]", half=4))


def test_a_part_of_each_head_is_turned_from_a_scalar_position_on():
    rng = np.random.default_rng(0)
    x, cos, sin = (rng.random(shape, "float32") for shape in ((1, 2, 3, 8), (16, 2), (16, 2)))
    (got,) = Model(from_onnx(rotation("int64", half=2))).run(x, np.array(5), cos, sin)
    a, b, cos, sin = x[..., :2], x[..., 2:4], cos[5:8], sin[5:8]
    want = np.concatenate([a * cos - b * sin, a * sin + b * cos, x[..., 4:]], -1)
    np.testing.assert_allclose(got, want, atol=1e-6)
