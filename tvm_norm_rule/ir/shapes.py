"""The shapes of Relax's tensors, in a form that can be compared."""

import tvm_ffi
from tvm import relax, tirx

from .. import compat

Shape = tuple[object, ...]  # an int for a static extent, and equal keys for equal symbolic ones


def shape_of(expr: relax.Expr) -> Shape | None:
    kind = compat.type_of(expr)
    shape = kind.shape if isinstance(kind, compat.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        return None
    return tuple(_key(extent) for extent in shape.values)


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full))
    return len(shape) <= len(full) and all(own in (1, extent) for own, extent in pairs)


def _key(extent: compat.Expr) -> object:
    if not isinstance(extent, (tirx.IntImm, tirx.Var)):  # operators differ on `1 + n` and `n + 1`
        extent = compat.Analyzer().simplify(extent)
    return int(extent) if isinstance(extent, tirx.IntImm) else tvm_ffi.StructuralKey(extent)


def mixed_rows(matmul: relax.Call) -> int | None:
    """Return how many rows it sums, if each token has a matrix and one row of factors for it.

    That is how `einsum` mixes residual streams.
    """
    factors, matrices = (shape_of(arg) or () for arg in matmul.args)
    is_mix = len(factors) > 2 and factors[-2] == 1 and factors[:-2] == matrices[:-2]
    return factors[-1] if is_mix and isinstance(factors[-1], int) else None
