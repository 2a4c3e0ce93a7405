"""What the rule takes, what it declines, and what it says about it."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.cuda import TARGET, Kernel, scheduled
from support.norms import Spec, assert_close, extents, relax_norm
from tvm import te, tirx, topi
from tvm.s_tir import dlight as dl
from tvm.script import tirx as T

from tvm_norm_rule import NormRule, Plan, Refusal, explain
from tvm_norm_rule.rule import candidate_plans

N = 64
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))


def square_norm(scale, summed=lambda x, i, k: x[i, k] * x[i, k], extent=N, reducer=te.sum):
    x, k = te.placeholder((N, N), "float32", "x"), te.reduce_axis((0, extent), "k")
    total = te.compute((N,), lambda i: reducer(summed(x, i, k), axis=k), "total")
    rstd = te.compute((N,), lambda i: te.rsqrt(total[i] / N + 1e-5), "rstd")
    return te.create_prim_func([x, te.compute((N, N), lambda i, j: scale(x, rstd, i, j), "y")])


def plain(x, rstd, i, j):
    return x[i, j] * rstd[i]


def unary(op):
    x = te.placeholder((8, N), "float32", "x")
    return te.create_prim_func([x, op(x)])


def l2(x):
    return x * topi.rsqrt(topi.sum(x * x, -1, keepdims=True))


def long_chain(x):
    for _ in range(300):
        x = x * x + x
    return l2(x)


DECLINED = {
    "product over columns": (
        lambda: square_norm(lambda x, r, i, j: x[i, j] * r[i] * r[j]),
        "scatter",
    ),
    "maximum": (lambda: square_norm(plain, reducer=te.max), "no square root of a sum"),
    "product": (lambda: square_norm(plain, reducer=PRODUCT), "no sum from 0"),
    "index for each column": (
        lambda: square_norm(lambda x, r, i, j: x[i, x[i, j].astype("int32")] * r[i]),
        "for each column",
    ),
    "no square": (lambda: square_norm(plain, lambda x, i, k: x[i, k]), "FuseNorms"),
    "product of two tensors": (
        lambda: square_norm(plain, lambda x, i, k: x[i, k] * (x[i, N - 1 - k] / N)),
        "not squared",
    ),
    "no scaling": (lambda: square_norm(lambda x, r, i, j: x[i, j] + r[i]), "does not scale"),
    "softmax": (lambda: unary(topi.nn.softmax), "no square root"),
    "element-wise": (lambda: unary(topi.rsqrt), "no reduction"),
    "sum": (lambda: unary(lambda x: topi.sum(x, -1)), "lone reduction"),
    "centring": (lambda: unary(lambda x: x - topi.sum(x, -1, keepdims=True)), "square root"),
    "second sum": (lambda: unary(lambda x: l2(x) - topi.sum(x, -1, keepdims=True)), "further sum"),
    "long chain": (lambda: unary(long_chain), "chains more than"),
    "extern": (
        lambda: unary(lambda x: te.extern(x.shape, [x], lambda i, o: tirx.call_packed("f"))),
        "outside any block",
    ),
    "scheduled": (lambda: unary(l2).with_attr("tirx.is_scheduled", True), "already scheduled"),
}


@pytest.mark.parametrize(("make", "words"), DECLINED.values(), ids=DECLINED)
def test_declines_with_a_reason(make, words):
    func = make()
    verdict = explain(func, TARGET)
    assert isinstance(verdict, Refusal) and not verdict
    assert words in str(verdict)
    assert NormRule().apply(func, TARGET, False) is None


def row_roots(x):
    return 1 / np.sqrt(np.sum(x * x, 1, keepdims=True) / N + 1e-5)


LOOK_ALIKES = {
    "crossed statistic": ((lambda x, r, i, j: x[i, j] * r[j],), lambda x: x * row_roots(x).T),
    "shifted": (
        (lambda x, r, i, j: x[i, (j + 1) % N] * r[i],),
        lambda x: np.roll(x, -1, 1) * row_roots(x),
    ),
    "reversed": ((lambda x, r, i, j: x[i, j] * r[N - 1 - i],), lambda x: x * row_roots(x)[::-1]),
    "transposed": ((lambda x, r, i, j: x[j, i] * r[i],), lambda x: x.T * row_roots(x)),
    "first row": ((lambda x, r, i, j: x[i, j] * r[0],), lambda x: x * row_roots(x)[0]),
    "part of the row": (
        (plain, lambda x, i, k: x[i, k] * x[i, k], 32),
        lambda x: x * row_roots(x[:, :32]),
    ),
    "leading axis": ((plain, lambda x, i, k: x[k, i] * x[k, i]), lambda x: x * row_roots(x.T)),
    "position": (
        (lambda x, r, i, j: x[i, j] * r[i] + (j - i),),
        lambda x: x * row_roots(x) + np.arange(N) - np.arange(N)[:, None],
    ),
    "lazy choice by data": (
        (
            lambda x, r, i, j: (
                tirx.if_then_else(tirx.all(x[i, j] > 0, i > 0), x[i - 1, j], 1.0) * r[i]
            ),
        ),
        lambda x: (
            np.where((x > 0) & (np.arange(N)[:, None] > 0), np.roll(x, 1, 0), 1) * row_roots(x)
        ),
    ),
}


@pytest.mark.parametrize(("how", "reference"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_computed_as_it_is_written(how, reference):
    x = np.random.default_rng(0).normal(size=(N, N)).astype("float32")
    Kernel(scheduled(square_norm(*how))).run(x, y := np.empty_like(x))
    assert_close(y, reference(x.astype(float)), "float32")


def written_by_hand(body, options=""):
    """A norm in TVMScript whose stages share the loop over rows."""
    source = f"""
@T.prim_func(s_tir=True)
def main(a: T.handle, y: T.Buffer((4, 64), "float32")):
    x = T.match_buffer(a, (4, 64), "float32"{options})
    s = T.sblock_alloc_buffer((4,))
    for row in range(4):
        for column in range(64):
            with T.sblock("anything"):
                i, k = T.axis.remap("SR", [row, column])
                with T.init():
                    s[i] = T.float32(0)
                s[i] = x[i, k] * x[i, k] + s[i]
{body}
"""
    return tvm.script.from_source(source, {"T": T})


SCALE = """            with T.sblock("else"):
                i, j = T.axis.remap("SS", [row, column])
                y[i, j] = x[i, j] / T.sqrt(s[i])"""
OWN_LOOP = "        for column in range(64):\n" + SCALE


@pytest.mark.parametrize(("options", "widest"), [("", 16), (", align=4", 4)])
def test_shared_row_loop_and_under_aligned_input_are_computed_exactly(options, widest):
    x = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
    y, kernel = np.empty_like(x), Kernel(scheduled(written_by_hand(OWN_LOOP, options)))
    kernel.run(x, y)
    assert_close(y, x / np.linalg.norm(x.astype(float), axis=-1, keepdims=True), "float32")
    assert min(kernel.compile().accesses) == widest


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (SCALE, "", "before it is complete"),
        (OWN_LOOP.replace("s[i])", "s[3 - i])"), "", "before it is complete"),
        (OWN_LOOP.replace("y[i, j] =", "x[i, 63 - j] ="), "", "updated in place"),
        (OWN_LOOP.replace("y[i, j] =", "y[i, j // 2] ="), "", "written only once"),
        (OWN_LOOP.replace("y[i, j] =", "y[0, j] ="), "", "written only once"),
        (
            OWN_LOOP.replace("y[i, j] =", 'y[T.Cast("int32", x[0, 0]), j] ='),
            "",
            "written only once",
        ),
        (OWN_LOOP + "\n" + OWN_LOOP.replace("else", "again"), "", "may overlap"),
        (
            OWN_LOOP.replace("y[i, j] =", "T.where(column < 9)\n                y[i, j] ="),
            "",
            "predicate",
        ),
    ],
)
def test_look_alikes_written_by_hand_are_declined(body, options, words):
    assert words in str(explain(written_by_hand(body, options), TARGET))


HALF = OWN_LOOP.replace("range(64)", "range(32)")
STORES = {
    "a part": (
        HALF.replace("y[i, j]", "y[i, j + 8]"),
        lambda y, v: np.copyto(y[:, 8:40], v[:, :32]),
    ),
    "reversed": (
        OWN_LOOP.replace("y[i, j]", "y[i, 63 - j]"),
        lambda y, v: np.copyto(y, v[:, ::-1]),
    ),
    "reshaped": (
        OWN_LOOP.replace("y[i, j]", "y[j // 16, j % 16 * 4 + i]"),
        lambda y, v: np.copyto(y, v.T.reshape(4, 64)),
    ),
    "in two blocks": (
        HALF.replace("y[i, j]", "y[i, j + 32]")
        + "\n"
        + HALF.replace("else", "again").replace("x[i, j]", "x[i, j + 32]"),
        lambda y, v: np.copyto(y, np.roll(v, 32, 1)),
    ),
}


@pytest.mark.parametrize(("body", "write"), STORES.values(), ids=STORES)
def test_a_store_through_a_view_writes_its_own_elements_only(body, write):
    x = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
    got, want = np.full_like(x, 7), np.full(x.shape, 7.0)
    Kernel(scheduled(written_by_hand(body))).run(x, got)
    write(want, x / np.linalg.norm(x.astype(float), axis=-1, keepdims=True))
    assert_close(got, want, "float32")


@pytest.mark.parametrize("rows", [("n",), (1, "n", 7), (2, 5)], ids=str)
def test_reshapes_that_only_move_unit_axes_are_seen_through(rows):
    rows = extents(rows)
    x = te.placeholder((*rows, N), "float32", "x")
    y = x * topi.reshape(topi.rsqrt(topi.sum(x * x, -1)), (*rows, 1))
    assert explain(te.create_prim_func([x, y], index_dtype_override="int64"), TARGET)


def test_indices_of_mixed_widths():
    assert explain(written_by_hand(OWN_LOOP.replace("s[i]", 's[T.Cast("int64", i)]')), TARGET)


@pytest.mark.parametrize("kind", ["llvm", "metal", "rocm", "vulkan", "opencl"])
def test_other_targets_are_declined(kind):
    target = tvm.target.Target({"kind": kind, "mcpu": "gfx90a"} if kind == "rocm" else kind)
    assert NormRule().apply(unary(l2), target, False) is None
    assert kind in str(explain(unary(l2), target))


def test_a_plan_can_be_given_back_to_the_rule():
    spec, other = Spec(("n", 4096)), Spec(("n", 128)).func()
    for plan in candidate_plans(spec.func(), TARGET):
        func = NormRule(plan).apply(spec.func(), TARGET).mod["main"]
        assert explain(func, TARGET) == plan
    spec.check(Kernel(func))
    assert explain(NormRule(plan).apply(other, TARGET).mod["main"], TARGET) == explain(
        other, TARGET
    )
    with pytest.raises(ValueError, match="48 threads"):
        NormRule(plan.tuned("48x1 early")).apply(spec.func(), TARGET)


def test_the_targets_thread_limit_is_kept():
    target = {"kind": "cuda", "arch": "sm_90", "max_num_threads": 256}
    assert explain(Spec(("n", 16384)).func(), target).layout.threads_per_row == 256


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_explain_gives_the_plan(op):
    plan = explain(relax_norm(op, (1, "n", 4096)), TARGET)
    assert isinstance(plan, Plan)
    assert (plan.kind, plan.width, plan.layout.vector) == (op, 4096, 8)
    assert plan.layout.holding.in_registers


def test_in_dlights_list_it_logs_once_and_leaves_its_input_alone(caplog):
    norm, other = relax_norm("rms_norm", ("n", 4096)), unary(topi.nn.softmax)
    before = tvm_ffi.structural_hash(norm)
    with TARGET, caplog.at_level(logging.INFO, "tvm_norm_rule"):
        rules = (NormRule(), dl.gpu.GeneralReduction())
        mod = dl.ApplyDefaultSchedule(*rules)(tvm.IRModule({"norm": norm, "other": other}))
    assert [("shuffle" in mod[name].script()) for name in ("norm", "other")] == [True, False]
    assert ["rms_norm of width 4096" in record.message for record in caplog.records] == [True]
    assert tvm_ffi.structural_hash(norm) == before


def test_an_unsupported_tvm_is_named(tmp_path):
    (tmp_path / "tvm.py").write_text('__version__ = "0.14.0"')
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from tvm_norm_rule import NormRule",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "needs Apache TVM 0.25, 0.26 or 0.27; found 0.14.0" in done.stderr


def with_lets(*lines):
    return written_by_hand(
        OWN_LOOP.replace("y[i, j] = x[i, j] / T.sqrt(s[i])", "\n                ".join(lines))
    )


@pytest.mark.parametrize(
    "kind", ["T.float32] = T.float32(0)", "T.int32] = 0", "T.bool] = T.bool(False)"]
)
def test_a_let_bound_zero_beside_a_computed_index_is_no_obstacle(kind):
    func = with_lets(
        f"z: T.let[{kind}", 'y[i, j] = x[i, 63 - j] / T.sqrt(s[i]) + T.Cast("float32", z)'
    )
    assert explain(func, TARGET)


def test_a_value_that_is_used_twice_is_traced_and_written_once():
    """Each step doubles the paths, so this ends only if the work is linear."""
    steps = [
        f"t{n + 1}: T.let[T.float32] = T.max(t{n}, T.pow(t{n}, T.float32(1)) - t{n})"
        for n in range(20)
    ]
    steps += [
        f"t{n + 1}: T.let[T.float32] = T.max(t{n}, t{n} * T.float32(0.5))" for n in range(20, 38)
    ]
    func = with_lets("t0: T.let[T.float32] = x[i, j] / T.sqrt(s[i])", *steps, "y[i, j] = t38")
    x = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
    Kernel(scheduled(func)).run(x, y := np.empty_like(x))
    assert_close(y, np.maximum(x, 0) / np.linalg.norm(x, axis=-1, keepdims=True), "float32")


@pytest.mark.parametrize("width", [2**16, 2**22, 2**22 + 1])
def test_unrolling_is_bounded_where_the_row_needs_no_registers(width):
    x, g = (te.placeholder((4, width), "float32") for _ in range(2))
    func = te.create_prim_func([x, g, g * topi.rsqrt(topi.sum(x * x, -1, keepdims=True))])
    plans = candidate_plans(func, TARGET)
    assert plans and max(p.layout.vectors_per_thread * p.layout.vector for p in plans) <= 128


def test_sums_of_two_unrelated_symbolic_widths_are_never_cut_short():
    x, z = (te.placeholder((3, tirx.Var(name, "int64")), "float32") for name in "ab")
    y = x * topi.rsqrt(topi.sum(x * x, -1, True) + topi.sum(z * z, -1, True))
    assert "something else than its row" in str(explain(te.create_prim_func([x, z, y]), TARGET))


def test_an_index_that_is_computed_in_a_narrow_type_wraps_as_it_is_written():
    ids, table = te.placeholder((2,), "uint8"), te.placeholder((256, N), "float32")
    rows = te.compute((2, N), lambda i, j: table[ids[i] + tirx.const(200, "uint8"), j])
    data = np.random.default_rng(0).normal(size=(256, N)).astype("float32")
    kernel, y = (
        Kernel(scheduled(te.create_prim_func([ids, table, l2(rows)]))),
        np.empty((2, N), "float32"),
    )
    kernel.run(np.array([1, 100], "uint8"), data, y)
    assert_close(
        y, data[[201, 44]] / np.linalg.norm(data[[201, 44]], axis=1, keepdims=True), "float32"
    )
