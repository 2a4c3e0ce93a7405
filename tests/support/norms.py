"""Norms spelled out in te, each beside a float64 NumPy reference that rounds where it does."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx, topi

from support.cuda import Kernel, scheduled
from tvm_norm_rule import compat

# The spacing of each type's numbers, relative to their size.
STEP = {"float64": 1e-13, "float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}
STEP |= {"float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def rounded(values, dtype):
    return np.asarray(values).astype(numpy_type(dtype)).astype(np.float64)


def assert_close(got, want, coarsest, steps=2):
    got, want = (np.asarray(a).astype(np.float64) for a in (got, want))
    scale = np.sqrt(np.mean(want**2)) if want.size else 0
    tolerance = steps * STEP[coarsest]
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=False)


def extents(shape, dtype="int64"):
    return [tirx.Var(size, dtype) if isinstance(size, str) else size for size in shape]


@dataclass(frozen=True)
class Spec:
    shape: tuple  # a string is a symbolic extent
    dtype: str = "float16"
    axes: int = 1
    centre: bool = False
    eps: float = 1e-5
    weight: str | None = "late"  # "late": after the cast back; a type: converted, before it
    bias: bool = False
    plus_one: bool = False
    residual: bool = False
    stats: bool = False
    divide: bool = False
    power: bool = False
    keepdims: bool = True
    detour: str | None = None  # the input passes through this type
    then: str | None = None  # "add", "silu", "gelu", or a type to convert to
    index: str = "int64"

    @property
    def compute(self):
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def inputs(self):
        """Name -> (whether it has rows, type)."""
        affine = self.dtype if self.weight in ("late", None) else self.weight
        wanted = {
            "x": True,
            "r": self.residual,
            "w": self.weight,
            "b": self.bias,
            "z": self.then == "add",
        }
        return {
            n: (n in "xrz", self.dtype if n in "xrz" else affine) for n, on in wanted.items() if on
        }

    def func(self):
        shape = extents(self.shape, self.index)
        given = {
            name: te.placeholder(shape if has_rows else shape[-self.axes :], dtype, name)
            for name, (has_rows, dtype) in self.inputs.items()
        }
        outputs = self._formula(_Te(self, shape), given)
        return te.create_prim_func([*given.values(), *outputs], index_dtype_override=self.index)

    def reference(self, inputs):
        given = {name: array.astype(np.float64) for name, array in inputs.items()}
        return self._formula(_NumPy(self), given)

    def _formula(self, m, given):
        h, extra = given["x"], []
        if self.residual:
            h = m.cast(h + given["r"], self.dtype)
            extra.append(h)
        h = m.widen(m.cast(h, self.detour) if self.detour else h)
        if self.centre:
            mean = m.mean(h)
            h = h - m.spread(mean)
            extra += [mean] * self.stats
        variance = m.mean(m.square(h)) + m.number(self.eps)
        rstd = m.rsqrt(variance)
        extra += [rstd] * self.stats
        y = h / m.spread(m.sqrt(variance)) if self.divide else h * m.spread(rstd)
        if self.weight in ("late", None):
            y = m.cast(y, self.dtype)
            y = m.cast(y * given["w"], self.dtype) if self.weight else y
            y = y + given["b"] if self.bias else y
        else:
            w = m.widen(given["w"])
            y = y * (w + m.number(1) if self.plus_one else w)
            y = y + m.widen(given["b"]) if self.bias else y
        y = m.cast(y, self.dtype)
        if self.then == "add":
            y = m.cast(y + given["z"], self.dtype)
        elif self.then in ("silu", "gelu"):
            y = m.widen(y)
            gate = (
                m.sigmoid(y)
                if self.then == "silu"
                else (m.erf(y * m.number(0.5**0.5)) + m.number(1)) * m.number(0.5)
            )
            y = m.cast(y * gate, self.dtype)
        elif self.then:
            y = m.cast(m.widen(y) / m.number(0.25), self.then)
        return [y, *extra]

    def random_inputs(self, seed=0, **sizes):
        rng = np.random.default_rng(seed)
        shape = [sizes.get(size, 3) if isinstance(size, str) else size for size in self.shape]
        row_scale = rng.uniform(0.5, 2, shape[: -self.axes] + [1] * self.axes)
        return {
            name: (
                rng.normal(0.3, 1, shape) * row_scale
                if has_rows
                else rng.normal(0.3, 1, shape[-self.axes :])
            ).astype(numpy_type(dtype))
            for name, (has_rows, dtype) in self.inputs.items()
        }

    def empty_outputs(self, inputs):
        types = [str(b.dtype) for b in compat.buffer_params(self.func())[len(inputs) :]]
        with np.errstate(all="ignore"):
            shapes = [want.shape for want in self.reference(inputs)]
        return [np.full(shape, np.nan, numpy_type(dtype)) for shape, dtype in zip(shapes, types)]

    def run(self, inputs, kernel=None):
        outputs = self.empty_outputs(inputs)
        (kernel or Kernel(scheduled(self.func()))).run(*inputs.values(), *outputs)
        return outputs

    def check(self, kernel=None, seed=0, **sizes):
        inputs = self.random_inputs(seed, **sizes)
        for got, want in zip(self.run(inputs, kernel), self.reference(inputs), strict=True):
            is_statistic = got.shape != inputs["x"].shape
            types = [str(got.dtype), self.compute if is_statistic else self.dtype]
            assert_close(got, want, max(types, key=STEP.get))


class _Te:
    sqrt, rsqrt, erf, sigmoid = map(staticmethod, (topi.sqrt, topi.rsqrt, topi.erf, topi.sigmoid))

    def __init__(self, spec, shape):
        self.spec, self.width = spec, math.prod(shape[-spec.axes :])

    def cast(self, tensor, dtype):
        return topi.cast(tensor, dtype)

    def widen(self, tensor):
        return self.cast(tensor, self.spec.compute)

    def number(self, value):
        return (
            tirx.const(value, self.spec.compute)
            if isinstance(value, (int, float))
            else value.astype(self.spec.compute)
        )

    def square(self, tensor):
        return topi.power(tensor, self.number(2)) if self.spec.power else tensor * tensor

    def mean(self, tensor):
        axes = list(range(-self.spec.axes, 0))
        return topi.sum(tensor, axes, keepdims=self.spec.keepdims) / self.number(self.width)

    def spread(self, statistic):
        if self.spec.keepdims:
            return statistic
        return topi.expand_dims(statistic, statistic.ndim, self.spec.axes)


class _NumPy:
    sqrt, square, cast = np.sqrt, np.square, staticmethod(rounded)
    erf = np.vectorize(math.erf, otypes=[float])
    number = float

    def __init__(self, spec):
        self.spec, self.axes = spec, tuple(range(-spec.axes, 0))

    def widen(self, values):
        return values

    def rsqrt(self, values):
        return 1 / np.sqrt(values)

    def sigmoid(self, values):
        return 1 / (1 + np.exp(-values))

    def mean(self, values):
        return np.mean(values, self.axes, keepdims=self.spec.keepdims)

    def spread(self, statistic):
        return statistic if self.spec.keepdims else np.expand_dims(statistic, self.axes)


def prim_funcs(mod):
    return [func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc)]


def relax_module(build, **inputs):
    """A module whose `main` is `build` of tensors, each given as (shape, type)."""
    symbols = {}

    def tensor(name, shape, dtype):
        shape = [
            symbols.setdefault(s, tirx.Var(s, "int64")) if isinstance(s, str) else s for s in shape
        ]
        return relax.Var(name, compat.TensorType(shape, dtype))

    params = [tensor(name, *kind) for name, kind in inputs.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(build(*params))
        builder.emit_func_output(result)
    return builder.get()


def relax_norm(op, shape, dtype="float16", axes=1, eps=1e-5):
    """relax.nn.rms_norm or layer_norm, as it reaches dlight."""
    affine = dict.fromkeys("w" if op == "rms_norm" else "wb", (shape[-axes:], dtype))

    def build(*args):
        return getattr(relax.op.nn, op)(*args, axes=list(range(-axes, 0)), epsilon=eps)

    (func,) = prim_funcs(
        relax.get_pipeline("zero")(relax_module(build, x=(shape, dtype), **affine))
    )
    return func
