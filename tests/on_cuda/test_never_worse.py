"""Inputs on which the package could raise, explode or overreach where stock TVM is fine."""

import random
from collections import Counter

import numpy as np
import pytest
import tvm
from support.cuda import TARGET, Kernel, Model, scheduled
from support.graphs import launches, lower, random_arguments
from support.norms import assert_close, relax_module
from support.views import Graph, concat, random_block, random_view
from tvm import relax
from tvm.relax import op
from tvm.script import tirx as T

from tvm_norm_rule import FuseNorms, explain, explain_module, get_pipeline
from tvm_norm_rule.fuse.growth import Growth
from tvm_norm_rule.ir.index import Index

F32 = "float32"
NORM = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer((8, 64), "float32"), lens: T.Buffer((8,), "int32"), y: T.Buffer((8, 64), "float32")):
    s = T.sblock_alloc_buffer(({rows},))
    for i in range(8):
        for k in range({summed}):
            with T.sblock("s"):
                vi = T.axis.spatial(8, i)
                vk = T.axis.reduce(64, k)
                with T.init():
                    s[vi] = T.float32(0)
                s[vi] = s[vi] + x[vi, vk] * x[vi, vk]
    for i in range(8):
        for j in range({written}):
            with T.sblock("y"):
                vi = T.axis.spatial(8, i)
                vj = T.axis.spatial(64, j)
                y[vi, vj] = {choice}({mask}, x[vi, vj] * T.rsqrt(s[vi]), T.float32(0))
"""  # noqa: E501


def norm(rows=8, summed=64, written=64, choice="T.Select", mask="vj >= 0"):
    return tvm.script.from_source(NORM.format(**locals()), {"T": T})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"summed": "lens[i]"}, "changes from row to row"),
        ({"summed": "i + 1"}, "changes from row to row"),
        ({"written": "T.min(i * 9, 64)"}, "changes from row to row"),
        ({"summed": "lens[0]"}, "device memory"),
        ({"written": "T.min(lens[1], 64)"}, "device memory"),
        ({"rows": "lens[0] + 8"}, "device memory"),
    ],
    ids=str,
)
def test_a_length_that_the_launcher_cannot_know_is_declined(change, words):
    assert explain(norm(), TARGET) and words in explain(norm(**change), TARGET).reason


@pytest.fixture
def work(monkeypatch):
    """Counts steps in place of seconds: terms that are multiplied, and nodes that are tried."""
    counts, multiply, add = Counter(), Index.__mul__, Growth._add

    def counted_multiply(a, b):
        counts["terms"] += len(a.terms) * len(Index.of(b).terms)
        assert counts["terms"] < 1_000_000, "the work explodes"
        return multiply(a, b)

    def counted_add(*args):
        counts["nodes"] += 1
        return add(*args)

    monkeypatch.setattr(Index, "__mul__", counted_multiply)
    monkeypatch.setattr(Growth, "_add", counted_add)
    return counts


@pytest.mark.parametrize("choice", ["T.Select", "T.if_then_else"])
@pytest.mark.parametrize(
    ("joint", "test"),
    [("and", "vj != {0}"), ("or", "(vj == {0} and vi == {1})"), ("and", "(vj + vi) % {0} != 1")],
)
def test_a_long_mask_is_taken_with_little_work(joint, test, choice, work):
    mask = f" {joint} ".join(test.format(3 * at + 5, at % 8) for at in range(18))
    (x, lens), y = (np.ones((8, 64), F32), np.zeros(8, "int32")), np.zeros((8, 64), F32)
    Kernel(scheduled(norm(choice=choice, mask=mask))).run(x, lens, y)
    want = [[eval(mask, {"vi": vi, "vj": vj}) / 8 for vj in range(64)] for vi in range(8)]
    np.testing.assert_allclose(y, want, rtol=1e-6)


def merged_patches(g):
    x = g.input(g.n, 8, 8, 16)
    parts = [x.slice(1, i, 8, 4).slice(2, j, 8, 4) for j in range(4) for i in range(4)]
    return concat(parts, 3).norm(centre=True)


def shuffled_pieces(g):
    pieces = g.input(g.n, 12 * 8).split(list(range(8, 12 * 8, 8)), 1)
    return concat(random.Random(0).sample(pieces, 12), 1).norm()


@pytest.mark.parametrize("build", [merged_patches, shuffled_pieces])
def test_many_slices_of_one_tensor_are_one_launch_with_little_work(build, work):
    assert Graph(build).check().launches in (1, None)


def stacked(x, w, at):
    return op.strided_slice(w, [0], [at], [at + 1])


def converted(x, w, at):
    return op.astype(op.astype(w, "float16"), F32)


@pytest.mark.parametrize("share", [stacked, converted])
def test_a_tensor_that_every_layer_shares_keeps_the_work_linear(share, work):
    def tried(layers):
        def build(x, w, m):
            for at in range(layers):
                y = x * op.rsqrt(op.mean(x * x, [-1], True))
                x = relax.BlockBuilder.current().emit(x + op.matmul(y * share(x, w, at), m))
            return x

        x, m = ((40, 8), F32), ((8, 8), F32)
        work.clear()
        FuseNorms()(relax_module(build, x=x, w=x, m=m))
        return work["nodes"]

    assert 0 < tried(40) <= 2.2 * tried(20)


def test_a_norm_on_each_of_many_heads_keeps_the_work_linear(work):
    def multiplied(count):
        def build(x):
            heads = relax.BlockBuilder.current().emit(op.split(x, count, 1))
            parts = [relax.BlockBuilder.current().emit(heads[at]) for at in range(count)]
            return op.concat([h * op.rsqrt(op.mean(h * h, [-1], True)) for h in parts], 1)

        work.clear()
        verdicts = explain_module(relax_module(build, x=(("n", 64 * count), F32)), TARGET)
        assert verdicts and all(verdicts.values())
        return work["terms"]

    assert 0 < multiplied(36) <= 2.5 * multiplied(18)


def wide_split(g, rng):
    heads = rng.choice([3, 40, 64])
    pieces = g.input(g.n, heads * 8).split(list(range(8, heads * 8, 8)), 1)
    scaled = [piece + piece for piece in pieces]
    chosen = rng.randrange(heads)
    scaled[chosen] = scaled[chosen].norm()
    return [concat(scaled, 1).norm(), rng.choice(pieces)]


def with_unread_inputs(g, rng):
    """TVM drops the operand of `zeros_like`, and one that a reshape takes its size from."""
    x = g.input(g.n, g.m, 16)
    other = random_view(g.input(g.n, g.m, 16), rng).reshape(-1)
    for _ in range(rng.randint(1, 3)):
        like = rng.choice([x, g.input(16), g.input(g.n, g.m, 16)])
        fill = rng.choice([op.zeros_like, op.ones_like])
        filled = like.then(fill(like.expr), np.full(like.data.shape, float(fill is op.ones_like)))
        x = (x + filled).norm() if rng.random() < 0.7 else x.norm() + filled
    return [x, other]


def assigned(g, rng):
    x = g.input(g.n, 4, 24).norm()
    for _ in range(rng.randint(1, 4)):
        axis, step = rng.choice([(1, 1), (2, 1), (2, 2), (2, 3)])
        size = x.dims[axis]
        start = rng.randrange(size if step == 1 else step)
        end = rng.randint(start + 1, size) if step == 1 else size
        value, data = -x.slice(axis, start, end, step), x.data.copy()
        data[(slice(None),) * axis + (slice(start, end, step),)] = value.data
        x = x.then(op.slice_scatter(x.expr, value.expr, start, end, step, axis), data)
    return x


@pytest.mark.parametrize("feature", [wide_split, with_unread_inputs, assigned, random_block])
@pytest.mark.parametrize(
    "seed", [100, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(101, 107))]
)
def test_the_pipeline_raises_only_where_stock_does_and_is_right(feature, seed):
    graph = Graph(lambda g: feature(g, random.Random(seed)), F32, seed)
    try:
        graph.check()
    except AssertionError:
        raise
    except Exception as ours:
        with pytest.raises(type(ours)):
            relax.get_default_pipeline(TARGET)(graph.mod)
    else:
        assert all(explain_module(graph.mod, TARGET).values())


NO_NORMS = {
    "a root and a mean": lambda x: op.mean(op.sqrt(x), [-1]),
    "a deviation": lambda x: op.std(x, [-1]),
    "a length": lambda x: op.power(
        op.sum(op.power(op.abs(x), relax.const(2, "float16")), [-1]), relax.const(0.5, "float16")
    ),
    "an assignment": lambda x: op.slice_scatter(x, op.strided_slice(x, [1], [0], [2]), 1, 3, 1, 1),
}


@pytest.mark.parametrize("loose", [False, True])
@pytest.mark.parametrize("build", NO_NORMS.values(), ids=NO_NORMS)
def test_a_function_without_a_norm_is_left_as_it_is(build, loose):
    plain = relax_module(build, x=((4, 8), "float16"))
    plain = relax.transform.ToNonDataflow()(plain) if loose else plain
    tvm.ir.assert_structural_equal(FuseNorms()(plain), plain)

    both = relax_module(lambda x: x * op.rsqrt(op.mean(x * x, [-1], True)), x=((4, 8), "float16"))
    both["other"] = plain["main"].with_attr("global_symbol", "other")
    fused = FuseNorms()(both)
    tvm.ir.assert_structural_equal(fused["other"], both["other"])
    assert len(launches(lower(fused))) == 1


def test_get_pipeline_still_builds_what_tvm_cannot_in_a_function_without_a_norm():
    def build(x):
        return op.power(op.clip(x, -np.inf, 1.0), relax.const(2, "bfloat16"))

    mod = relax_module(build, x=((8,), "bfloat16"))
    with pytest.raises((TypeError, RuntimeError)):
        relax.get_default_pipeline(TARGET)(mod)
    (x,) = random_arguments(mod)
    assert_close(Model(mod, get_pipeline).run(x)[0], np.minimum(x.astype(F32), 1) ** 2, "bfloat16")
