"""The kernels of the norm sweep. Rows are symbolic, as in mlc-llm, so a width is built once."""

import logging
import math
from collections.abc import Sequence
from functools import cache

import tvm
from tvm import relax, te, tirx, topi
from tvm.s_tir import dlight as dl

from .. import compat
from ..compat import op_name
from ..fuse import fuse_norms
from ..ir.norm import CONSTANTS_ATTRIBUTE
from ..profile.compiling.builder import Builder
from ..profile.compiling.candidates import Tunable, add_candidates
from ..profile.models import operators
from ..profile.records import (
    RULE,
    RULE_PDL,
    STOCK,
    TVM_RMS_NORM,
    Argument,
    Case,
    Sweep,
    SweepKernel,
    Variant,
)
from ..profile.run.tensors import size_in_bytes
from ..rule import NormRule, dependent_launch_lack
from .cases import CHAIN, CHAIN_ENDS, EPS, PIXELS, ROW_OPS, WITH_NEIGHBOURS
from .graphs import block_graph, real_size_graph
from .neighbours import graph_with_neighbours

logger = logging.getLogger("tvm_norm_rule.profile")
Call = tuple[tirx.PrimFunc, Sequence[int]]  # with the positions of its arguments


def sweep_profile(
    builder: Builder, cases: list[Case], with_tvm_rule: bool, candidates: bool
) -> Sweep:
    kernels = []
    norms = []
    for index, case in enumerate(cases, 1):
        if case.op == CHAIN:
            kernels.append(_chain(builder, case))
        else:
            kernel, norm = _kernel(builder, case, with_tvm_rule)
            kernels.append(kernel)
            norms.append(norm)
        logger.info("compiled %d/%d: %s", index, len(cases), kernels[-1].name)
    if candidates:
        add_candidates(builder, norms)
    profile = Sweep(**vars(builder.profile("Norm kernels alone", list(kernels))))
    for kernel in kernels:
        if (peer := kernel.variant(TVM_RMS_NORM)) and peer.error:
            peer.error = None
            peer.absent = "it declines them, or its kernel does not build"
    return profile


def _kernel(builder: Builder, case: Case, with_tvm_rule: bool) -> tuple[SweepKernel, Tunable]:
    arguments, whole, parts = (_row_op if _is_row_op(case) else _block_op)(case)
    variants = [builder.variant(RULE, [whole], NormRule()), builder.variant(STOCK, parts)]
    if not case.sample:  # a launch is too small a part of these
        variants += _with_dependent_launch(builder, [whole], 0)
    if with_tvm_rule and builder.on_gpu and _is_row_op(case):
        variants.append(builder.variant(TVM_RMS_NORM, parts, dl.gpu.RMSNorm(), insist=True))
    variants += builder.floors(_bytes_of(arguments))
    kernel = _record(case, arguments, variants, builder.reference(_reference(case, whole[0])))
    return kernel, Tunable(kernel, *whole)


def _is_row_op(case: Case) -> bool:
    return case.op in ROW_OPS and not case.sample


def _reference(case: Case, whole: tirx.PrimFunc) -> tirx.PrimFunc:
    """Return what the CPU computes. It adds serially, so a million terms need float64."""
    if not case.sample or case.op in WITH_NEIGHBOURS:
        return whole
    fused = fuse_norms(real_size_graph(case, "float64")).mod
    ((func, _),), _ = _calls(relax.get_pipeline("zero")(fused))
    return func


def _chain(builder: Builder, case: Case) -> SweepKernel:
    """Build a norm between two products. Those are stock's, so they never let it start early."""
    vector, row = ([1, 1, size] for size in (CHAIN_ENDS, case.width))
    inputs = (vector, [case.width, CHAIN_ENDS], [case.width], [CHAIN_ENDS, case.width])
    arguments = [Argument(shape, case.dtype, "input") for shape in inputs]
    arguments += [Argument(vector, case.dtype, "output")]
    arguments += [Argument(row, case.dtype, "scratch")] * 2
    given = [te.placeholder(argument.shape, case.dtype) for argument in arguments]
    x, up, weight, down, _, normed, _ = given
    norm, _ = row_functions("rms_norm", case.dtype, case.width)
    steps: list[Call] = [
        (_function(x, up, operators.wide_linear(x, up)), (0, 1, 5)),
        (norm, (5, 2, 6)),
        (_function(normed, down, operators.wide_linear(normed, down)), (6, 3, 4)),
    ]
    variants = [
        builder.variant(RULE, steps, NormRule(), norm_at=1),
        builder.variant(STOCK, steps, norm_at=1),
        *_with_dependent_launch(builder, steps, 1),
    ]
    y = operators.wide_linear(
        topi.nn.rms_norm(operators.wide_linear(x, up), weight, [2], EPS), down
    )
    return _record(case, arguments, variants, builder.reference(_function(x, up, weight, down, y)))


def _with_dependent_launch(builder: Builder, steps: list[Call], norm_at: int) -> list[Variant]:
    if not builder.on_gpu:
        return []
    if lack := dependent_launch_lack(builder.target):
        return [Variant(RULE_PDL, absent=lack)]
    steps, (norm, positions) = list(steps), steps[norm_at]
    weights = [
        at
        for at, tensor in enumerate(compat.buffer_params(norm))
        if tensor is not None and len(tensor.shape) == 1
    ]
    steps[norm_at] = norm.with_attr(CONSTANTS_ATTRIBUTE, weights), positions
    return [builder.variant(RULE_PDL, steps, NormRule(dependent_launch=True), norm_at=norm_at)]


def _bytes_of(arguments: list[Argument]) -> int:
    return size_in_bytes([argument for argument in arguments if argument.role != "scratch"])


def _record(
    case: Case, arguments: list[Argument], variants: list[Variant], reference: str
) -> SweepKernel:
    name = f"{case.op} {case.dtype} {case.size}"
    return SweepKernel(
        "Norms", name, 1, _bytes_of(arguments), arguments, variants, reference, case=case
    )


def _row_op(case: Case) -> tuple[list[Argument], Call, list[Call]]:
    """Return the arguments, the one function for the rule, and the functions of stock."""
    rows = Argument([1, case.rows, case.width], case.dtype, "input")
    weight = Argument([case.width], case.dtype, "input")
    result = Argument(rows.shape, case.dtype, "output")
    arguments = {
        "rms_norm": [rows, weight, result],
        "layer_norm": [rows, weight, weight, result],
        "add_rms_norm": [rows, rows, weight, result, result],
    }[case.op]
    whole, parts = row_functions(case.op, case.dtype, case.width)
    return arguments, (whole, range(len(arguments))), parts


def _block_op(case: Case) -> tuple[list[Argument], Call, list[Call]]:
    """Do what `_row_op` does, from a graph. What stock passes between its kernels is scratch."""
    if case.op in WITH_NEIGHBOURS:
        fused, stock = _lowered(graph_with_neighbours(case))
    elif case.sample:
        fused, stock = _lowered(real_size_graph(case, case.dtype))
    else:
        fused, stock = _lowered_block(case.op, case.dtype, case.width)
    samples = math.ceil(case.rows / PIXELS) if case.op == "channels_first" else case.rows
    arguments: list[Argument] = []

    def add(tensor: relax.Expr, role: str) -> int:
        extents = compat.type_of(tensor).shape.values
        shape = [int(e) if isinstance(e, tirx.IntImm) else samples for e in extents]
        arguments.append(Argument(shape, compat.tensor_dtype(tensor), role))
        return len(arguments) - 1

    # The reference takes them in the order of the fused function.
    ((whole, tensors),), results = _calls(fused)
    places = {t: add(t, "output" if t in results else "input") for t in tensors}
    outer = [places[tensor] for tensor in (*fused["main"].params, *results)]
    calls, results = _calls(stock)
    places = dict(zip((*stock["main"].params, *results), outer))
    for tensor in dict.fromkeys(t for _, each in calls for t in each if t not in places):
        places[tensor] = add(tensor, "scratch")
    parts: list[Call] = [(func, [places[tensor] for tensor in each]) for func, each in calls]
    return arguments, (whole, range(len(tensors))), parts


@cache
def _lowered_block(op: str, dtype: str, width: int) -> tuple[tvm.IRModule, tvm.IRModule]:
    return _lowered(block_graph(op, dtype, width))


def _lowered(graph: tvm.IRModule) -> tuple[tvm.IRModule, tvm.IRModule]:
    """Lower the graph with FuseNorms, and without."""
    lower = relax.get_pipeline("zero")
    return lower(fuse_norms(graph).mod), lower(graph)


def _calls(mod: tvm.IRModule) -> tuple[list[tuple[tirx.PrimFunc, list]], list[relax.Var]]:
    """Return each kernel with the tensors that it reads and writes, and the results of `main`."""
    calls: list[tuple[tirx.PrimFunc, list]] = []
    *bindings, last = mod["main"].body.blocks[0].bindings
    for binding in bindings:
        if op_name(call := binding.value) == "call_tir":
            calls.append((mod[call.args[0]], list(call.args[1].fields)))
        if isinstance(compat.type_of(binding.var), compat.TensorType):  # or its fields follow
            calls[-1][1].append(binding.var)
    return calls, list(last.value.fields)


@cache
def row_functions(op: str, dtype: str, width: int) -> tuple[tirx.PrimFunc, list]:
    """Return the norm as one function, and as the functions that TVM's own fusion makes of it."""
    shape = (1, tirx.Var("rows", "int64"), width)
    x, residual = (te.placeholder(shape, dtype, name) for name in ("x", "residual"))
    weight, bias = (te.placeholder((width,), dtype, name) for name in ("weight", "bias"))

    if op == "layer_norm":
        norm = _function(x, weight, bias, operators.layer_norm(x, weight, bias, EPS))
        return norm, [(norm, range(4))]
    norm = _function(x, weight, topi.nn.rms_norm(x, weight, [2], EPS))
    if op == "rms_norm":
        return norm, [(norm, range(3))]
    total = topi.add(x, residual)
    whole = _function(x, residual, weight, topi.nn.rms_norm(total, weight, [2], EPS), total)
    return whole, [(_function(x, residual, total), (0, 1, 4)), (norm, (4, 2, 3))]


def _function(*tensors: te.Tensor) -> tirx.PrimFunc:
    return te.create_prim_func(list(tensors), index_dtype_override="int64")
