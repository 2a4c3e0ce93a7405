"""The samples of PyTorch's own operator tests, through `from_exported_program` on the host."""

import numpy as np
import torch
import tvm
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from support.graphs import HOST
from tvm_norm_rule import compile, from_exported_program

TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.int64: 1e-3}
# Their results are random, uninitialised, or free in the order of equal elements.
_UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "normal", "multinomial", "resize", "sort")
# Its statistics are float32 for any input, as on CUDA.
_OTHER_TYPES = ("native_layer_norm",)
OPERATORS = [
    operator
    for operator in op_db
    if not any(word in operator.name for word in (*_UNDEFINED, "topk", *_OTHER_TYPES))
]


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _module(operator, sample):
    arguments = (sample.input, sample.args, sample.kwargs)

    def forward(_, *tensors):
        rest = iter(tensors)
        first, args, options = pytree.tree_map_only(torch.Tensor, lambda _: next(rest), arguments)
        return tuple(_tensors(operator(first, *args, **options)))

    inputs = [tensor.detach().contiguous() for tensor in _tensors(arguments)]
    return type("Sample", (torch.nn.Module,), {"forward": forward})(), inputs


def verdict(operator, sample, dtype):
    """Return "right", "skipped", "refused: ..." or "WRONG: ..."."""
    module, inputs = _module(operator, sample)
    try:
        wanted = [tensor.numpy() for tensor in module(*map(torch.clone, inputs))]
        program = torch.export.export(module, tuple(map(torch.clone, inputs)))
        arrays = [tvm.runtime.tensor(tensor.numpy()) for tensor in inputs]
    except Exception:
        return "skipped"  # PyTorch does not export it, or NumPy lacks the type
    if not inputs or not wanted or any(0 in each.shape for each in (*inputs, *wanted)):
        return "skipped"
    try:
        built = compile(from_exported_program(program), HOST)
        results = tvm.relax.VirtualMachine(built, tvm.cpu())["main"](*arrays)
    except Exception as error:
        return f"refused: {' '.join(str(error).split())[:200]}"
    for got, want in zip([each.numpy() for each in results][-len(wanted) :], wanted, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"WRONG: {got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        tolerance = TOLERANCES[dtype] if want.dtype.kind == "f" else 0
        got, want = got.astype(float), want.astype(float)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        bad = ~np.isclose(got, want, tolerance, tolerance * largest / 10 + 1e-9, equal_nan=True)
        if dtype == torch.float16:
            bad &= ~np.isinf(want)  # PyTorch may overflow where a wider sum does not
        if bad.any():
            return f"WRONG: {bad.sum()} of {bad.size}: {got[bad][:3]} for {want[bad][:3]}"
    return "right"
