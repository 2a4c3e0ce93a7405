"""Writes in place: they happen, in their order, within their bounds, and in the norm's kernel."""

import random

import numpy as np
import pytest
import tvm
from support.cuda import (
    TARGET,
    Kernel,
    KernelFault,
    Model,
    cuda_target,
    descriptor,
    on_gpu,
    scheduled,
)
from support.graphs import HOST, lower
from support.norms import assert_close, prim_funcs, rounded
from support.writes import assign, call, emit, rows, writing_module
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import FuseNorms, compat, explain_module, get_pipeline, standin
from tvm_norm_rule.pipeline import passes_to_kernels, to_kernels

HEADS, KV_HEADS, WIDTH, CONTEXT = 4, 2, 128, 16
PIPELINES = {"ours": get_pipeline, "stock": relax.get_default_pipeline}


def normed(x, axis=-1):
    return x / np.sqrt(np.mean(x * x, axis, keepdims=True) + 1e-5)


def attention_front(tokens):
    """The q and k norms, the rotation, and k and v into a cache, from one product's result."""

    def build(qkv, q_weight, k_weight, cos, sin, keys, values, positions):
        parts = emit(op.split(qkv, [HEADS, HEADS + KV_HEADS], 1))

        def prepared(x, weight):
            y = op.nn.rms_norm(x, weight, [-1])
            halves = emit(op.split(y, 2, -1))
            return y * cos + op.concat([-halves[1], halves[0]], -1) * sin

        for cache, new in ((keys, prepared(parts[1], k_weight)), (values, parts[2])):
            assign(cache, op.permute_dims(new, [1, 0, 2]), rows(positions, axis=1))
        return prepared(parts[0], q_weight)

    shapes = {"qkv": (tokens, HEADS + 2 * KV_HEADS, WIDTH)}
    shapes |= dict.fromkeys(("q_weight", "k_weight"), (WIDTH,))
    shapes |= dict.fromkeys(("cos", "sin"), (tokens, 1, WIDTH))
    shapes |= dict.fromkeys(("keys", "values"), (KV_HEADS, CONTEXT, WIDTH))
    inputs = {name: (shape, "float16") for name, shape in shapes.items()}
    return writing_module(build, **inputs, positions=((tokens,), "int64"))


def front_inputs(mod, positions):
    rng = np.random.default_rng(0)
    shapes = [compat.type_of(param).shape.values for param in mod["main"].params[:-1]]
    shapes = [[getattr(extent, "value", len(positions)) for extent in shape] for shape in shapes]
    return [*(rng.normal(size=shape).astype("float16") for shape in shapes), np.array(positions)]


@pytest.mark.parametrize(("tokens", "positions"), [(1, [15]), ("n", [7, 0, 3])])
def test_norms_rotation_and_both_caches_are_one_launch(tokens, positions):
    mod = attention_front(tokens)
    model = Model(mod)
    given = front_inputs(mod, positions)
    (queries,), after = call(model.function, given)

    qkv, q_weight, k_weight, cos, sin, keys, values = (x.astype(float) for x in given[:-1])
    q, k, v = np.split(qkv, [HEADS, HEADS + KV_HEADS], 1)

    def prepared(x, weight):
        y = rounded(normed(x) * weight, "float16")
        return y * cos + np.concatenate([-y[..., 64:], y[..., :64]], -1) * sin

    keys[:, positions] = prepared(k, k_weight).swapaxes(0, 1)
    values[:, positions] = v.swapaxes(0, 1)
    assert_close(queries, prepared(q, q_weight), "float16", steps=4)
    assert_close(after[5], keys, "float16", steps=4)
    np.testing.assert_array_equal(after[6], values)
    model.run(*given)
    assert model.launches in (None, 1)


@pytest.mark.standin
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_write_touches_only_its_rows(pipeline):
    mod = attention_front(1)
    tensors = list(map(on_gpu, front_inputs(mod, [3])))
    Model(mod, PIPELINES[pipeline]).function(*tensors)
    for cache in tensors[5:7]:
        moved = [standin.driver().standin_bytes(descriptor(cache)[0], kind) for kind in (0, 1)]
        assert moved == [0, KV_HEADS * WIDTH * 2]


def test_the_position_is_loaded_with_the_row_and_nothing_spills():
    target = cuda_target("sm_90")
    (func,) = prim_funcs(to_kernels(attention_front("n"), target, passes_to_kernels(target)))
    code = Kernel(scheduled(func, target), target).compile()
    assert (code.round_trips, code.counts.spill_bytes) == (1, 0)


@pytest.mark.parametrize("shape", [("n", 4096), (3, 1001), (2, 70000)])
def test_an_add_and_norm_updates_both_its_inputs_in_the_norms_kernels(shape):
    def build(x, residual, weight):
        residual = assign(residual, x + residual)
        assign(x, op.nn.rms_norm(residual, weight, [-1]))
        return relax.Tuple([])

    row = (shape, "float32")
    mod = writing_module(build, x=row, residual=row, weight=(shape[1:], "float32"))
    (plan,) = explain_module(mod, TARGET).values()
    rng = np.random.default_rng(0)
    given = [
        rng.normal(size=(2 if n == "n" else n, shape[1])).astype("float32") for n in shape[:1] * 2
    ]
    given.append(rng.normal(size=shape[1]).astype("float32"))
    model = Model(mod)
    _, (x, residual, _) = call(model.function, given)
    np.testing.assert_array_equal(residual, given[0] + given[1])
    assert_close(x, normed(residual.astype(float)) * given[2], "float32")
    model.run(*given)
    assert plan and model.launches in (None, 1 if shape[1] < 70000 else 2)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        (("n", "w"), 1),
        pytest.param((2, 70001), 1, marks=pytest.mark.slow),
        pytest.param((2, 96, 50), 1, marks=pytest.mark.slow),
        pytest.param((1, 40000, 8), 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("split", [False, True])
def test_a_layer_norm_that_overwrites_its_input(shape, axis, split):
    def build(x):
        centred = x - op.mean(x, [axis], True)
        variance = op.mean(centred * centred, [axis], True)
        assign(x, centred * op.rsqrt(variance + relax.const(1e-5)))
        return relax.Tuple([])

    mod = FuseNorms()(writing_module(build, x=(shape, "float32")))
    kernel = Kernel(scheduled(mod["fused_layer_norm"], split=split))
    for sizes in [(3, 77), (1, 70000)] if "w" in shape else [shape]:
        x = np.random.default_rng(0).normal(0.3, 1, sizes).astype("float32")
        want = normed(x - x.mean(axis, float, keepdims=True), axis)
        kernel.run(x)
        assert_close(x, want, "float32", steps=8)


@pytest.mark.standin  # on a GPU, a failed assertion ends the process's use of it
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_position_beyond_the_cache_stops_the_kernel_before_it_stores(pipeline):
    mod = attention_front("n")
    model = Model(mod, PIPELINES[pipeline])
    for position in (CONTEXT, -1, 2**32):
        given = front_inputs(mod, [position])
        tensors = list(map(on_gpu, given))
        with pytest.raises(KernelFault, match="a write to `cache` is out of bounds"):
            model.run(*tensors)
        for at in (5, 6):
            np.testing.assert_array_equal(tensors[at].numpy(), given[at])


def test_on_the_cpu_it_is_an_index_error():
    mod = attention_front(1)
    main = relax.VirtualMachine(tvm.compile(mod, HOST), tvm.cpu())["main"]
    with pytest.raises(IndexError, match="a write to `cache` is out of bounds"):
        main(*map(tvm.runtime.tensor, front_inputs(mod, [CONTEXT])))


def test_old_values_that_are_read_behind_a_write_are_still_the_old_ones():
    mod = writing_module(lambda x: assign(x, x * x) - x, x=((8,), "float32"))
    x = np.arange(8, dtype="float32")
    (difference,), (squares,) = call(Model(mod).function, [x])
    np.testing.assert_array_equal([difference, squares], [x * x - x, x * x])


class Program:
    """Random reads and writes of two tensors, each step in Relax and in NumPy.

    A read may be of any version so far, and so may need the values from before a write.
    """

    ROWS, TOKENS, WIDTH = 6, 2, 32

    def __init__(self, seed):
        self.random = random.Random(seed)
        rng = np.random.default_rng(seed)
        sizes = (self.ROWS, self.ROWS, self.TOKENS)
        self.given = [rng.normal(size=(n, self.WIDTH)).astype("float32") for n in sizes]
        self.given.append(rng.permutation(self.ROWS)[: self.TOKENS])
        inputs = {f"x{at}": (x.shape, str(x.dtype)) for at, x in enumerate(self.given)}
        self.mod = writing_module(self._build, **inputs)

    def _build(self, *params):
        *states, x, self.positions = zip(params, self.given)
        self.versions, self.values = [[state] for state in states], [x]
        for _ in range(self.random.randint(6, 14)):
            self.random.choice([self._read, self._compute, self._compute, self._write])()
        self._write()
        results = self.random.sample(self.values[1:], min(2, len(self.values) - 1))
        self.results = [array for _, array in results]
        self.states = [versions[-1][1] for versions in self.versions]
        return relax.Tuple([expr for expr, _ in results])

    def _add(self, expr, array):
        self.values.append((emit(expr), array))

    def _value(self):
        return self.random.choice(self.values[-3:])

    def _read(self):
        versions = self.random.choice(self.versions)
        state, array = self.random.choice(versions[-self.random.choice([1, 1, 9]) :])
        start = self.random.randrange(self.ROWS - self.TOKENS)
        kind = self.random.choice(["looked up", "sliced", "summed"])
        if kind == "looked up":
            self._add(op.take(state, self.positions[0], 0), array[self.positions[1]])
        elif kind == "sliced":
            end = start + self.TOKENS
            self._add(op.strided_slice(state, [0], [start], [end]), array[start:end])
        else:
            x, value = self._value()
            self._add(x + op.sum(state, [0]), value + array.sum(0))

    def _compute(self):
        (x, a), (y, b) = self._value(), self._value()
        if self.random.random() < 0.5:
            self._add(x * y + y, a * b + b)
        else:
            ones = relax.const(np.ones(self.WIDTH, "float32"))
            self._add(op.nn.rms_norm(x, ones, [-1]), normed(a))

    def _write(self):
        versions = self.random.choice(self.versions)
        (state, old), (x, value) = versions[-1], self._value()
        new = old.copy()
        start = self.random.randrange(self.ROWS - self.TOKENS)
        kind = self.random.choice(["looked up", "added", "sliced", "whole"])
        if kind == "whole":
            ones = relax.const(np.ones(self.WIDTH, "float32"))
            state, new = assign(state, op.nn.rms_norm(state, ones, [-1])), normed(old)
        elif kind == "sliced":
            state = assign(state, x, lambda whole: whole.sliced(0, start, 1, self.TOKENS))
            new[start : start + self.TOKENS] = value
        else:
            state = assign(state, x, rows(self.positions[0]), accumulates=kind == "added")
            new[self.positions[1]] = value + (kind == "added") * old[self.positions[1]]
        versions.append((state, new))

    def check(self, function, device):
        results, after = call(function, self.given, device)
        for got, want in zip([*results, *after[:2]], [*self.results, *self.states], strict=True):
            assert_close(got, want, "float32", steps=50)


def seeds(quick, slow):
    return [s if s < quick else pytest.param(s, marks=pytest.mark.slow) for s in range(slow)]


@pytest.mark.parametrize("seed", seeds(quick=3, slow=16))
def test_random_reads_and_writes_keep_their_order_on_cuda(seed):
    program = Program(seed)
    program.check(Model(program.mod).function, on_gpu)


@pytest.mark.parametrize("seed", seeds(quick=3, slow=16))
@pytest.mark.parametrize(
    "first", [FuseNorms(), tvm.transform.Sequential([])], ids=["ours", "stock"]
)
def test_they_keep_it_through_the_fusion_of_any_pipeline(first, seed):
    program = Program(100 + seed)
    built = tvm.compile(lower(first(program.mod)), HOST)
    program.check(relax.VirtualMachine(built, tvm.cpu())["main"], tvm.runtime.tensor)
