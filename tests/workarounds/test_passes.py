"""What get_pipeline does for other kernels than norms. Each fault is also shown in TVM itself."""

import logging

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, KernelFault, Model
from support.graphs import lower, random_arguments
from support.graphs import run as run_on_host
from support.norms import assert_close, relax_module
from support.profiling import run_json
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.s_tir import dlight as dl

from tvm_norm_rule import compat, get_pipeline
from tvm_norm_rule.fuse.stock import ops_in
from tvm_norm_rule.workarounds.fall_through import falling_through
from tvm_norm_rule.workarounds.weights import ReadWeightsInPlace

T, F32 = op.permute_dims, "float32"


def shared(x, w):
    turned = relax.BlockBuilder.current().emit(T(w))
    return op.matmul(op.matmul(x, turned), turned)


# The graph, its NumPy reference, and the shapes of x and w.
PRODUCTS = {
    "linear": (lambda x, w: op.matmul(x, T(w)), lambda x, w: x @ w.T, ("n", 24), (32, 24)),
    "vector": (lambda x, w: op.matmul(x, T(w, [-1, -2])), lambda x, w: x @ w.T, (24,), (32, 24)),
    "shared": (shared, lambda x, w: x @ w.T @ w.T, (3, 16), (16, 16)),
    "with itself": (lambda _, w: op.matmul(w, T(w)), lambda _, w: w @ w.T, (1,), (5, 8)),
    "experts": (
        lambda x, w: op.matmul(x, T(w, [0, 2, 1])),
        lambda x, w: x @ w.swapaxes(1, 2),
        (2, 1, 3, 8),
        (4, 5, 8),
    ),
    "split": (
        lambda x, w: op.matmul(x, T(op.split(w, [8])[1])),
        lambda x, w: x @ w[8:].T,
        ("n", 24),
        (28, 24),
    ),
    "split, for a vector": (
        lambda x, w: op.matmul(x, T(op.split(w, 3)[2])),
        lambda x, w: x @ w[32:].T,
        (1, 24),
        (48, 24),
    ),
    "broadcast": (
        lambda x, w: op.matmul(x, op.broadcast_to(T(w), (2, 8, 5))),
        lambda x, w: x @ w.T,
        (2, 1, 8),
        (5, 8),
    ),
}


@pytest.mark.parametrize(("build", "reference", "x", "w"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_reads_its_weight_in_place(build, reference, x, w):
    mod = relax_module(build, x=(x, F32), w=(w, F32))
    assert ops_in(ReadWeightsInPlace()(mod)["main"]) == {"", "call_tir"}
    arrays = random_arguments(mod)
    assert_close(Model(mod).run(*arrays)[0], reference(*arrays), F32, steps=40)


def test_a_converted_weight_is_still_rounded_before_the_product():
    def build(x, w):
        return op.matmul(x, T(op.astype(w, "float16")), out_dtype=F32)

    mod = relax_module(build, x=((1, 64), "float16"), w=((16, 64), F32))
    model, (x, w) = Model(mod), random_arguments(mod)
    want = x.astype("float64") @ w.astype("float16").T.astype("float64")
    np.testing.assert_allclose(model.run(x, w)[0], want, atol=1e-5)
    assert model.launches in (1, None)


def test_a_weight_that_is_converted_there_and_back_keeps_its_rounding():
    def build(x, w):
        return op.matmul(x, T(op.astype(op.astype(w, "float16"), F32)))

    mod = relax_module(build, x=((1, 64), F32), w=((16, 64), F32))
    x, w = random_arguments(mod)
    want = x.astype("float64") @ w.astype("float16").T.astype("float64")
    np.testing.assert_allclose(Model(mod).run(x, w)[0], want, atol=1e-5)


@pytest.mark.parametrize(
    "operand",
    [lambda w: T(w), lambda w: T(op.exp(w), [0, 2, 1]), lambda w: T(w, [1, 0, 2])],
    ids=["all axes reversed", "computed", "other axes"],
)
def test_other_operands_are_left_to_tvm(operand):
    cube = ((4, 4, 4), F32)
    mod = relax_module(lambda x, w: op.matmul(x, operand(w)), x=cube, w=cube)
    tvm.ir.assert_structural_equal(ReadWeightsInPlace()(mod), mod)


def test_tvms_own_pass_still_raises_on_a_product_with_itself():
    mod = relax_module(lambda w: op.matmul(w, T(w)), w=((5, 8), F32))
    with pytest.raises(IndexError):
        relax.transform.FuseTransposeMatmul()(mod)


@pytest.mark.standin
def test_the_profiler_names_the_copies_and_does_not_credit_the_rule(tmp_path, capsys, no_gpu):
    def build(x, w):
        return op.matmul(x, T(w))

    path = tmp_path / "model.json"
    path.write_text(tvm.ir.save_json(relax_module(build, x=((1, 512), F32), w=((512, 512), F32))))
    profile = run_json(capsys, "--model", path)
    row = next(row for row in profile["tables"]["Whole step"] if row["what"] == "Launches")
    assert (row["stock"], row["rule"]) == (1, 1)
    assert any("1 more kernel calls that move 2.00 MiB" in note for note in profile["notes"])


def positions_after_a_cache():
    new, seen = tirx.Var("length", "int64"), tirx.Var("seen", "int64")
    params = [relax.Var(n, compat.TensorType([s], F32)) for n, s in (("x", new), ("cache", seen))]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(op.astype(op.add(op.arange(0, new), seen), F32))
        builder.emit_func_output(result)
    return builder.get()


def test_a_size_added_to_a_tensor_builds_where_tvms_pipeline_raises():
    (got,) = Model(positions_after_a_cache()).run(np.zeros(3, F32), np.zeros(5, F32))
    assert got.tolist() == [5, 6, 7]
    with pytest.raises(tvm.error.InternalError, match="VarRemapGet"):
        relax.get_default_pipeline(TARGET)(positions_after_a_cache())


def test_an_assignment_to_a_slice_stays_in_bounds_where_tvms_kernel_does_not():
    mod = relax_module(
        lambda x, new: op.slice_scatter(x, new, 0, 64, 2, 1), x=((4, 64), F32), new=((4, 32), F32)
    )
    x, new = random_arguments(mod)
    (got,) = Model(mod).run(x, new)
    assert (got[:, 0::2] == new).all() and (got[:, 1::2] == x[:, 1::2]).all()
    with pytest.raises(KernelFault, match="out of bounds"):
        Model(mod, relax.get_default_pipeline).run(x, new)


@pytest.mark.parametrize(("start", "end", "step"), [(0, 32, 2), (2, 64, 2), (0, 64, 3), (1, 64, 2)])
def test_an_assignment_with_a_step_changes_only_its_places(start, end, step):
    count = len(range(start, end, step))
    mod = relax_module(
        lambda x, new: op.slice_scatter(x, new, start, end, step, 1),
        x=((4, 64), F32),
        new=((4, count), F32),
    )
    x, new = random_arguments(mod)
    (got,) = Model(mod).run(x, new)
    x[:, start:end:step] = new
    np.testing.assert_array_equal(got, x)


def centred_and_scaled(x, w):
    centred = x - op.mean(x, [-1], keepdims=True)
    variance = op.mean(centred * centred, [-1], keepdims=True)
    return centred * op.rsqrt(variance + relax.const(1e-5)) + w


SINGLE_TERMS = {
    "linear": (lambda x, w: op.exp(op.matmul(x, w)), lambda x, w: np.exp(x @ w), (1, 64)),
    "layer norm": (centred_and_scaled, lambda x, w: 0 * x + w, (1,)),
}


@pytest.mark.parametrize(("build", "reference", "shape"), SINGLE_TERMS.values(), ids=SINGLE_TERMS)
def test_a_sum_of_one_term_is_right_where_tvms_is_not(build, reference, shape):
    mod = relax_module(build, x=((5, 1), F32), w=(shape, F32))
    arrays = random_arguments(mod)
    (got,) = Model(mod).run(*arrays)
    (stock,) = Model(mod, relax.get_default_pipeline).run(*arrays)
    assert_close(got, reference(*arrays), F32, steps=16)
    assert not np.allclose(stock, got, atol=0.01)


def whispers_stem(x, first, second):
    def layer(x, weight, stride):
        y = op.nn.conv1d(x, weight, stride, padding=1, out_dtype=F32)
        return op.nn.gelu(op.astype(y, "float16"))

    return layer(layer(x, first, 1), second, 2)


@pytest.mark.slow
def test_a_kernel_on_which_a_rule_raises_goes_to_the_next(caplog):
    shapes = {"x": ("n", 80, 16), "first": (384, 80, 3), "second": (384, 384, 3)}
    mod = relax_module(whispers_stem, **{name: (s, "float16") for name, s in shapes.items()})
    with pytest.raises(tvm.s_tir.ScheduleError):
        relax.get_default_pipeline(TARGET)(mod.clone())
    arrays = [array / 8 for array in random_arguments(mod)]
    (got,) = Model(mod, get_pipeline).run(*arrays)
    assert_close(got, run_on_host(lower(mod), *arrays)[0], "float16", steps=8)
    (record, *_) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "rule raised on the kernel fused_conv1d" in record.getMessage()


class Raising(dl.ScheduleRule):
    def apply(self, func, target, tunable):
        raise IndexError("the first line\nand many more")


def test_the_warning_names_rule_and_kernel_and_the_last_rule_may_not_raise(caplog):
    x = te.placeholder((8,))
    mod = tvm.IRModule({"doubled": te.create_prim_func([x, x + x])})
    with TARGET:
        assert falling_through([Raising(), dl.gpu.Fallback()])(mod)["doubled"].attrs[
            "tirx.is_scheduled"
        ]
        assert caplog.messages == [
            "dlight's Raising rule raised on the kernel doubled, which goes to the next rule: "
            "IndexError: the first line"
        ]
        with pytest.raises(RuntimeError, match="can schedule the kernel doubled"):
            falling_through([Raising()])(mod)
