"""Random graphs around norms: get_pipeline's CUDA against the unfused graph on the CPU."""

import itertools
import random

import numpy as np
import pytest
import tvm
from support.cuda import Model
from support.graphs import HOST, lower, run
from support.norms import STEP, numpy_type
from tvm import relax
from tvm.relax import op
from tvm.script import tirx as T

from tvm_norm_rule import FuseNorms, compat

SHAPE = (3, 64)
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 48))]


def add_one_in_place(dtype, on_gpu=False):
    """Scheduled by hand for the GPU, as dlight cannot schedule an update in place."""
    source = f"""
@T.prim_func(s_tir=True, private=True)
def add_one(x: T.Buffer({SHAPE}, "{dtype}")):
    for i in {'T.thread_binding(3, "threadIdx.x")' if on_gpu else "range(3)"}:
        for j in range(64):
            with T.sblock("add_one"):
                vi, vj = T.axis.remap("SS", [i, j])
                x[vi, vj] = x[vi, vj] + T.{dtype}(1)
"""
    return tvm.script.from_source(source, {"T": T}).with_attr("tirx.is_scheduled", on_gpu)


def unfused(mod, *arrays):
    built = tvm.compile(mod, HOST, relax_pipeline="default_build")
    results = relax.VirtualMachine(built, tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    return [tensor.numpy() for tensor in results]


class RandomGraph:
    """Each operator is a step of its own, so the steps of different chains interleave."""

    def __init__(self, seed, on_gpu):
        self.rng = random.Random(seed)
        self.dtype = ("float32", "float16", "bfloat16")[seed % 3]
        self.builder = builder = relax.BlockBuilder()
        self.add_one = builder.add_func(add_one_in_place(self.dtype, on_gpu), "add_one")
        x, self.w = (relax.Var("p", compat.TensorType(s, self.dtype)) for s in (SHAPE, SHAPE[1:]))
        flag = relax.Var("flag", compat.TensorType((), "bool"))
        with builder.function("main", [x, self.w, flag]):
            with builder.dataflow():
                self.values, self.extra = [builder.emit(op.flip(x, -1))], []
                self.interleave([self.norm(), *(self.any_chain() for _ in range(5))])
                results = [builder.emit_output(v) for v in (*self.values[-3:], *self.extra)]
            if seed % 2:  # norms within a branch, and so outside any dataflow block
                a, b = results[0], results[-len(self.extra) - 1]
                branches = [op.astype(self.scaled(v, self.rstd(v)), self.dtype) for v in (a, b)]
                # Unfused, TVM plans one branch's memory for the other too, and crashes.
                taken = relax.If(flag, *branches) if on_gpu else branches[seed % 4 != 1]
                results.append(builder.emit(taken))
            builder.emit_func_output(results)
        self.mod = builder.get()

    def interleave(self, chains):
        while chains:
            chain = self.rng.choice(chains[:2])
            if (value := next(chain, None)) is None:
                chains.remove(chain)
            elif (
                compat.tensor_dtype(value) == self.dtype
                and compat.type_of(value).shape.values[-1] != 1
            ):
                self.values.append(value)

    def pick(self):
        return self.rng.choice(self.values[-3:])

    def rstd(self, x):
        x = op.astype(x, "float32")
        return op.rsqrt(op.mean(x * x, [-1], keepdims=True) + relax.const(0.5))

    def scaled(self, x, rstd):
        return op.astype(x, "float32") * rstd

    def any_chain(self):
        return self.rng.choice([self.norm, self.norm, self.write, self.write, self.other])()

    def norm(self):
        emit, x = self.builder.emit, self.pick()
        if self.rng.random() < 0.5:
            yield (x := emit(x + self.pick()))
        yield (rstd := emit(self.rstd(x)))
        yield (y := emit(op.astype(self.scaled(x, rstd), self.dtype)))
        yield (y := emit(y * self.w + self.pick()))
        self.extra += self.rng.choice([[], [rstd], [emit(op.astype(y, "float8_e4m3fn"))]])

    def write(self):
        """Of a tensor that others read before and after."""
        x = self.rng.choice(self.values[-4:])
        written = self.builder.emit(op.call_tir_inplace(self.add_one, (x,), [0], compat.type_of(x)))
        self.extra.append(written)  # or TVM would drop the call as dead code
        yield written

    def other(self):
        wide = self.rng.choice([op.nn.softmax, op.negative, op.abs])(
            op.astype(self.pick(), "float32")
        )
        yield self.builder.emit(op.astype(wide, self.dtype))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_every_result(seed):
    graph, rng = RandomGraph(seed, on_gpu=True), np.random.default_rng(seed)
    x, w = (rng.normal(size=s).astype(numpy_type(graph.dtype)) for s in (SHAPE, SHAPE[1:]))
    arrays = (x, w, np.array(seed % 4 == 1))
    wanted = unfused(RandomGraph(seed, on_gpu=False).mod, *arrays)
    for got, want in zip(Model(graph.mod).run(*arrays), wanted, strict=True):
        assert got.dtype == want.dtype
        step = max(STEP[str(got.dtype)], 3 * STEP[graph.dtype])
        # On the CPU, TVM flushes the fp8 numbers below 2^-6.
        slack = 2**-6 * (got.itemsize == 1) + 3 * STEP[graph.dtype] * abs(want.astype(float)).max()
        np.testing.assert_allclose(got.astype(float), want.astype(float), step, slack, False)


@tvm.register_global_func("tests.add_one", override=True)
def add_one(tensor):
    return tensor.copyfrom(tensor.numpy() + 1)


@pytest.mark.parametrize(
    ("way", "through_tuple"),
    list(itertools.product(["tir", "packed", "declared pure", "function"], [False, True])),
)
def test_no_read_moves_across_a_write(way, through_tuple):
    builder, kind = relax.BlockBuilder(), compat.TensorType(SHAPE, "float32")
    kernel = builder.add_func(add_one_in_place("float32"), "add_one")
    with builder.function("helper", [given := relax.Var("given", kind)], private=True):
        helper = builder.emit_func_output(op.call_tir_inplace(kernel, (given,), [0], kind))
    write = {
        "tir": lambda h: op.call_tir_inplace(kernel, (h,), [0], kind),
        "packed": lambda h: op.call_inplace_packed(
            "tests.add_one", h, inplace_indices=0, ty_args=kind
        ),
        "declared pure": lambda h: op.call_pure_packed("tests.add_one", h, ty_args=kind),
        "function": helper,
    }[way]
    with builder.function("main", [x := relax.Var("x", kind)]):
        with builder.dataflow():
            h = builder.emit(op.nn.softmax(x))
            y = builder.emit_output(h * op.rsqrt(op.mean(h * h, [-1], keepdims=True)))
            written = builder.emit(write(builder.emit(relax.Tuple([h]))[0] if through_tuple else h))
            z = builder.emit_output(y + written)
        builder.emit_func_output([y, z])
    data = np.random.default_rng(0).normal(size=SHAPE).astype("float32")
    h = np.exp(data) / np.exp(data).sum(-1, keepdims=True)
    y = h / np.sqrt(np.mean(h * h, -1, keepdims=True))
    fused = lower(FuseNorms()(builder.get()))
    assert "fused_rms_norm" in [name.name_hint for name in fused.functions]
    np.testing.assert_allclose(run(fused, data), [y, y + h + 1], rtol=1e-5)
