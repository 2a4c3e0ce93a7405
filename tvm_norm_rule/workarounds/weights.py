"""Has a matrix product read its weight where it lies, so that no step copies a weight."""

from functools import partial

import tvm
from tvm import relax, te, tirx, topi

from .. import compat
from ..compat import op_name
from ..ir.norm import MOST_SHORT_TERMS
from ..ir.shapes import mixed_rows, shape_of


@tvm.transform.module_pass(opt_level=0, name="ReadWeightsInPlace")
class ReadWeightsInPlace:
    """Fuses a transposition, conversion, broadcast or split of a parameter into its matmul.

    TVM's FuseTransposeMatmul has the same aim. It raises on `x @ x.T` and on a transposition of
    three axes with the default order, and leaves a transposition that two products share.
    """

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        fuser = _Fuser(mod)
        for name, func in mod.functions_items():
            fused = fuser.visit_expr(func) if compat.is_ordinary_function(func) else func
            if not fused.same_as(func):
                fuser.builder_.update_func(name, relax.analysis.remove_all_unused(fused))
        return fuser.builder_.get()


@relax.expr_functor.mutator
class _Fuser(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "matmul" or not all(shape_of(arg) for arg in call.args):
            return call
        x, operand = call.args
        weight, is_transposed = self._stored(operand)
        weight, rows = self._unsplit(weight)
        if weight.same_as(operand) or not self._is_parameter(weight):
            return call
        is_short_mix = 0 < (mixed_rows(call) or 0) <= MOST_SHORT_TERMS
        if is_short_mix and shape_of(weight) == shape_of(operand):  # it may join a norm
            return call
        result = compat.type_of(self.builder_.normalize(call))
        product = partial(
            _product,
            rows=rows,
            is_transposed=is_transposed,
            operand_dtype=compat.tensor_dtype(operand),
            dtype=compat.tensor_dtype(call),
        )
        name = "NT_matmul" if is_transposed else "matmul"
        return self.builder_.call_te(
            product, x, weight, list(result.shape.values), primfunc_name_hint=name
        )

    def _stored(self, operand: relax.Expr) -> tuple[relax.Expr, bool]:
        """Return what `operand` is made from, and whether its last two axes are swapped."""
        is_transposed = is_converted = False
        while isinstance(operand, relax.Var) and compat.type_of(operand).ndim >= 2:
            source = self.lookup_binding(operand)
            if isinstance(source, relax.Var):
                operand = source
            elif op_name(source) == "permute_dims" and _swaps_last_axes(source):
                operand = source.args[0]
                is_transposed = not is_transposed
            elif op_name(source) in ("broadcast_to", "reshape") and _repeats_matrices(source):
                operand = source.args[0]
            elif op_name(source) == "astype" and not is_converted:  # two would round twice
                operand = source.args[0]
                is_converted = True
            else:
                break
        return operand, is_transposed

    def _unsplit(self, weight: relax.Expr) -> tuple[relax.Expr, range | None]:
        """Return the matrix that `weight` is split from, if any, and which of its rows it has.

        PyTorch's MultiheadAttention packs the weights of q, k and v that way.
        """
        item = self.lookup_binding(weight) if isinstance(weight, relax.Var) else None
        if not isinstance(item, relax.TupleGetItem) or not isinstance(item.tuple_value, relax.Var):
            return weight, None
        split = self.lookup_binding(item.tuple_value)
        if op_name(split) != "split" or split.attrs.axis != 0:
            return weight, None
        shapes = [part.shape for part in compat.type_of(split).fields]
        if not all(isinstance(shape, relax.ShapeExpr) and len(shape) == 2 for shape in shapes):
            return weight, None
        if not all(isinstance(shape[0], tirx.IntImm) for shape in shapes):
            return weight, None
        first = sum(int(shape[0]) for shape in shapes[: item.index])
        return split.args[0], range(first, first + int(shapes[item.index][0]))

    def _is_parameter(self, tensor: relax.Expr) -> bool:
        """Return whether it is a parameter or a field of one.

        TVM transposes a constant just once.
        """
        while isinstance(tensor, relax.Var):
            source = self.lookup_binding(tensor)
            if source is None:
                return True
            tensor = source.tuple_value if isinstance(source, relax.TupleGetItem) else source
        return False


def _swaps_last_axes(call: relax.Call) -> bool:
    rank = compat.type_of(call.args[0]).ndim
    given = reversed(range(rank)) if call.attrs.axes is None else call.attrs.axes
    return [int(axis) % rank for axis in given] == [*range(rank - 2), rank - 1, rank - 2]


def _repeats_matrices(call: relax.Call) -> bool:
    """Return whether the result is its operand, broadcast over leading axes at most.

    PyTorch does that to the weight of a Linear whose input is not contiguous.
    """
    before = shape_of(call.args[0])
    after = shape_of(call)
    if before is None or after is None or len(before) < 2:
        return False
    return before[-2:] == after[-2:] if op_name(call) == "broadcast_to" else before == after


def _product(
    x: te.Tensor,
    weight: te.Tensor,
    shape: list[compat.Expr],
    *,
    rows: range | None,
    is_transposed: bool,
    operand_dtype: str,
    dtype: str,
) -> te.Tensor:
    """Compute `x @ weight`, or `x @ weight.mT`, with NumPy's broadcasting of the leading axes."""
    if rows is not None:  # in a block of its own, as dlight's Matmul takes no offset in an index
        weight = topi.strided_slice(weight, [rows.start], [rows.stop], [1], [0])
    k = te.reduce_axis((0, x.shape[-1]), "k")

    def element(*indices: compat.Expr) -> compat.Expr:
        *batch, column = indices
        row = [batch.pop()] if len(x.shape) > 1 else []
        of_x = x(*_broadcast(batch, x), *row, k)
        in_matrix = (column, k) if is_transposed else (k, column)
        of_weight = weight(*_broadcast(batch, weight), *in_matrix).astype(operand_dtype)
        return te.sum(of_x.astype(dtype) * of_weight.astype(dtype), axis=k)

    return te.compute(shape, element, "NT_matmul" if is_transposed else "matmul")


def _broadcast(batch: list[compat.Expr], tensor: te.Tensor) -> list[compat.Expr]:
    """Return the indices into the axes in front of the tensor's matrix."""
    extents = list(tensor.shape)[:-2]
    own = batch[len(batch) - len(extents) :]
    return [0 if _is_one(extent) else index for extent, index in zip(extents, own)]


def _is_one(extent: compat.Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1
