"""The node tests that the onnx package ships, through `from_onnx` and a build for the host."""

import warnings
from functools import cache

import numpy as np
import onnx
import tvm
from onnx import numpy_helper

from support.graphs import HOST
from tvm_norm_rule import compile, from_onnx

# TVM reads many operands only from constants, and computes in NumPy if all are.
FORMS = {"inputs": None, "weights": 1, "constants": 0}


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else None


def verdict(name, form):
    """Return "right", "skipped", "refused: ..." or "WRONG: ..."."""
    case = cases()[name]
    inputs, wanted = ([_array(value) for value in values] for values in case.data_sets[0])
    if any(value is None or value.dtype == object for value in (*inputs, *wanted)):
        return "skipped"  # sequences and strings
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    first = len(inputs) if FORMS[form] is None else FORMS[form]
    if form != "inputs" and first >= len(inputs):
        return "skipped"
    for given, value in zip(model.graph.input[first:], inputs[first:]):
        model.graph.initializer.append(numpy_helper.from_array(value, given.name))
    del model.graph.input[first:]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            main = tvm.relax.VirtualMachine(compile(from_onnx(model), HOST), tvm.cpu())["main"]
        results = main(*map(tvm.runtime.tensor, inputs[:first]))
        results = [results] if len(wanted) == 1 else results
        results = [r.numpy() if hasattr(r, "numpy") else np.array(r, "int64") for r in results]
    except Exception as error:
        return f"refused: {' '.join(str(error).split())[:200]}"
    for got, want in zip(results, wanted, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"WRONG: {got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        tolerance = 0 if want.dtype.kind in "iub" else 1e-2 if want.itemsize == 2 else 1e-3
        got, want = got.astype(float), want.astype(float)
        bad = ~np.isclose(got, want, tolerance, tolerance / 100, equal_nan=True)
        if bad.any():
            return f"WRONG: {bad.sum()} of {bad.size}: {got[bad][:3]} for {want[bad][:3]}"
    return "right"
