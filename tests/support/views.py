"""Tensors that are built in Relax and computed in NumPy at the same time, and random views."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from support.cuda import Model
from support.norms import assert_close, numpy_type, rounded
from tvm_norm_rule import compat


@dataclass
class Twin:
    graph: "Graph"
    expr: relax.Expr
    data: np.ndarray  # in float64, rounded wherever the graph rounds

    @property
    def dims(self):
        shape = compat.type_of(self.expr).shape.values
        return [int(d) if isinstance(d, tirx.IntImm) else d for d in shape]

    @property
    def dtype(self):
        return compat.tensor_dtype(self.expr)

    def then(self, expr, data):
        expr = self.graph.builder.emit(expr)
        dtype = compat.tensor_dtype(expr)
        return Twin(self.graph, expr, rounded(data, dtype) if "float" in dtype else data)

    def __add__(self, other):
        return self.then(self.expr + other.expr, self.data + other.data)

    def __sub__(self, other):
        return self.then(self.expr - other.expr, self.data - other.data)

    def __mul__(self, other):
        return self.then(self.expr * other.expr, self.data * other.data)

    def __neg__(self):
        return self.then(op.negative(self.expr), -self.data)

    def to(self, dtype):
        return self.then(op.astype(self.expr, dtype), self.data)

    def reshape(self, *dims):
        return self.then(op.reshape(self.expr, dims), self.data.reshape(self.graph.sized(dims)))

    def permute(self, *axes):
        return self.then(op.permute_dims(self.expr, axes), self.data.transpose(axes))

    def slice(self, axis, start, stop, step=1):
        axis %= self.data.ndim
        data = self.data[(slice(None),) * axis + (slice(start, stop, step),)]
        return self.then(op.strided_slice(self.expr, [axis], [start], [stop], [step]), data)

    def split(self, borders, axis):
        parts = self.graph.builder.emit(op.split(self.expr, borders, axis))
        pieces = np.split(self.data, borders, axis)
        return [self.then(relax.TupleGetItem(parts, at), data) for at, data in enumerate(pieces)]

    def take(self, index, axis):
        if isinstance(index, int):
            index = Twin(self.graph, relax.const(index, "int64"), np.array(index))
        data = np.take(self.data, index.data, axis)
        return self.then(op.take(self.expr, index.expr, axis), data)

    def flip(self, axis):
        return self.then(op.flip(self.expr, axis), np.flip(self.data, axis))

    def repeat(self, count, axis):
        return self.then(op.repeat(self.expr, count, axis), np.repeat(self.data, count, axis))

    def roll(self, shift, axis):
        size = self.dims[axis]
        return concat(
            [self.slice(axis, size - shift, size), self.slice(axis, 0, size - shift)], axis
        )

    def standard(self, axes=(-1,), centre=False):
        """Spelled out, as importers do."""
        wide = self.to("float32")

        def mean(x):
            return x.then(
                op.mean(x.expr, list(axes), True), x.data.mean(tuple(axes), keepdims=True)
            )

        d = wide - mean(wide) if centre else wide
        m = mean(d * d)
        rstd = m.then(op.rsqrt(m.expr + relax.const(1e-5)), 1 / np.sqrt(m.data + 1e-5))
        return (d * rstd).to(self.dtype)

    def norm(self, centre=False):
        return self.standard(centre=centre) * self.graph.input(self.dims[-1], dtype=self.dtype)

    def rms_norm(self):
        """As the whole operator."""
        w, x = self.graph.input(self.dims[-1], dtype=self.dtype), self.data
        data = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * w.data
        return self.then(op.nn.rms_norm(self.expr, w.expr, [-1], 1e-5), data)


def concat(twins, axis):
    data = np.concatenate([twin.data for twin in twins], axis)
    return twins[0].then(op.concat([twin.expr for twin in twins], axis), data)


class Graph:
    """`build(graph)` makes its own inputs, and gives the outputs. `n` and `m` are symbolic."""

    def __init__(self, build, dtype="float16", seed=0, n=3, m=2):
        self.n, self.m = tirx.Var("n", "int64"), tirx.Var("m", "int64")
        self.dtype, self._rng, self._sizes = dtype, np.random.default_rng(seed), (n, m)
        self.builder, self.params, self.arguments = relax.BlockBuilder(), [], []
        with self.builder.function("main"):
            with self.builder.dataflow():
                outputs = build(self)
                self.outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
                result = self.builder.emit_output([twin.expr for twin in self.outputs])
            self.builder.emit_func_output(result, self.params)
        self.mod = self.builder.get()

    def sized(self, dims):
        analyzer = compat.Analyzer()
        for var, size in zip((self.n, self.m), self._sizes):
            analyzer.bind(var, tirx.const(size, "int64"))
        return [d if isinstance(d, int) else int(analyzer.simplify(d)) for d in dims]

    def input(self, *dims, dtype=None, below=None, data=None):
        """With `below`, indices."""
        shape, dtype = self.sized(dims), dtype or ("int32" if below else self.dtype)
        if data is None:
            data = self._rng.integers(0, below, shape) if below else self._rng.normal(0.3, 1, shape)
        self.params.append(relax.Var(f"in{len(self.params)}", compat.TensorType(dims, dtype)))
        self.arguments.append(np.asarray(data).astype(numpy_type(dtype)))
        return Twin(self, self.params[-1], self.arguments[-1].astype(int if below else float))

    def check(self, model=None):
        """Runs it through get_pipeline's CUDA, and gives the model."""
        model = model or Model(self.mod)
        self.results = model.run(*self.arguments)
        for got, want in zip(self.results, self.outputs, strict=True):
            assert got.shape == want.data.shape
            assert_close(got, want.data, self.dtype, steps=4)
        return model


def random_view(x, rng, keep_last=False):
    """One view of `x`. With `keep_last` the last axis stays what it is."""
    dims, graph = x.dims, x.graph
    rank = len(dims) - keep_last
    static = [at for at in range(rank) if isinstance(dims[at], int)]
    long = [at for at in static if dims[at] > 1]
    kind = rng.choice(
        ["reshape", "reshape", "permute", "permute", "concat"] + _OF_LONG * bool(long)
    )
    if kind == "reshape" or not rank:
        first = rng.randrange(rank) if rank else 0
        run = dims[first : min(first + rng.randint(1, 3), rank)]
        size = math.prod(d for d in run if isinstance(d, int))
        low = rng.choice([d for d in range(1, size + 1) if size % d == 0])
        high = math.prod((d for d in run if not isinstance(d, int)), start=size // low)
        if any(not isinstance(d, int) for d in run[1:]) or len(dims) > 4:
            return x.reshape(*dims[:first], high * low, *dims[first + len(run) :])
        return x.reshape(*dims[:first], high, low, *dims[first + len(run) :])
    if kind == "permute":
        return x.permute(*rng.sample(range(rank), rank), *range(rank, len(dims)))
    if kind == "concat":
        at = rng.randrange(rank)
        size = rng.choice([1, 2, 8]) if at in static else graph.m
        other = graph.input(*dims[:at], size, *dims[at + 1 :], dtype=x.dtype)
        return concat(rng.sample([x, other], 2), at)
    at = rng.choice(long)
    size = dims[at]
    border = rng.choice([size // 2, rng.randrange(1, size)])
    if kind == "slice":
        start, stop = rng.choice([(0, border), (border, size), (0, size)])
        return x.slice(at, start, stop, rng.choice([1, 1, 2]))
    if kind == "split":
        return rng.choice(x.split([border], at))
    if kind == "take" and at < len(dims) - 1:
        return x.take(rng.choice([border, graph.input(3, below=size)]), at)
    return {"roll": lambda: x.roll(border, at), "repeat": lambda: x.repeat(2, at)}.get(
        kind, lambda: x.flip(at)
    )()


_OF_LONG = ["slice", "slice", "split", "take", "roll", "flip", "repeat"]


_LONG_ROW = 41480  # no block's registers hold it, and its last slice is short
_WIDTHS = [8, 24, 64, 320, 7, 77, 1001, _LONG_ROW]


def random_block(graph, rng):
    """Views on both sides of one norm or two, and further outputs from along the way."""
    batch = rng.choice([graph.n, 2, 1])
    width = rng.choice(_WIDTHS)
    # A long row comes with few others, so that the stand-in stays quick.
    rows = [2, 1] if width == _LONG_ROW else [rng.choice([2, 4, 6]), rng.choice([1, 3, 4])]
    x = graph.input(batch, *rows, width)
    passed = []
    for _ in range(rng.choice([1, 1, 2])):
        for is_norm_next in (True, False):
            for _ in range(rng.randint(0, 3)):
                x = random_view(x, rng, keep_last=rng.random() < 0.6)
                x = (
                    x + graph.input(*x.dims[rng.randrange(len(x.dims)) :])
                    if rng.random() < 0.2
                    else x
                )
                passed.append(x)
            if is_norm_next:
                # With a few elements, a variance is all rounding.
                is_wide = x.data.shape[-1] >= 8
                x = x.rms_norm() if rng.random() < 0.3 else x.norm(is_wide and rng.random() < 0.5)
    extra = rng.sample(passed[:-1], min(len(passed[:-1]), rng.choice([0, 0, 1, 2])))
    return [x, *extra]
