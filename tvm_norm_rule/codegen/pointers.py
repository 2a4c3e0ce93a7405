"""Has a norm's launcher refuse pointers with which its kernel would fault or be wrong.

Those are a misaligned one, and an output that overlaps another tensor. The checks are statements of
the function itself, so they hold wherever it is saved, loaded and built.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import tvm
from tvm import tirx
from tvm.ir.transform import Pass
from tvm.s_tir.dlight.base import get_bytes

from .. import compat
from ..compat import STORAGE_ALIGNMENT, Buffer, Expr
from ..ir.norm import NORM_ATTRIBUTE
from .tir import sequence, with_root

# C's absolute value gives a pointer back as a number. TVM 0.27 cannot lower a `reinterpret` of one
# on the host, and LLVM would fold a test of its alignment, which TVM promises.
_ADDRESS = "llabs"
_BODY_OF_LAUNCHER = "compute_scope"


def pointer_checks(
    tensors: Sequence[Buffer],
    alignments: Mapping[Buffer, int],
    outputs: Collection[Buffer],
    may_be_one: Collection[tuple[Buffer, Buffer]],
) -> list[tirx.Stmt]:
    """Return the launcher's assertions. `may_be_one` has the inputs that may be given outputs."""
    checks = []
    for at, tensor in enumerate(tensors):
        if (size := alignments.get(tensor, 1)) > 1:
            checks.append(
                compat.assertion(
                    tirx.EQ(tirx.truncmod(as_number(tensor.data), size), _int(0)),
                    f"Misaligned tensor #{at}: NormRule's kernel needs data aligned to {size} "
                    "bytes, so copy a slice before passing it",
                )
            )
        if tensor in outputs and not all(isinstance(s, tirx.IntImm) for s in tensor.strides):
            message = f"The strides of tensor #{at} let its elements overlap, and it is an output"
            checks += [compat.assertion(test, message) for test in _nested_strides(tensor)]

    for (first, a), (second, b) in combinations(enumerate(tensors), 2):
        if a not in outputs and b not in outputs:
            continue
        is_allowed = _lie_apart(a, b)
        if (a, b) in may_be_one or (b, a) in may_be_one:
            is_allowed = tirx.Or(is_allowed, tirx.EQ(_start(a), _start(b)))
        checks.append(
            compat.assertion(
                is_allowed,
                f"Tensors #{first} and #{second} are the same or overlap: NormRule's kernel would "
                "overwrite elements that it has yet to read, so give it another output",
            )
        )
    return checks


def _int(value: Expr | int) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def as_number(pointer: Expr) -> Expr:
    """Return the address, in a function that runs on the host."""
    return tirx.call_pure_extern("int64", _ADDRESS, pointer)


def _in_bytes(tensor: Buffer, elements: Expr) -> Expr:
    return _int(elements) * int(get_bytes(tensor.dtype))


def _start(tensor: Buffer) -> Expr:
    return as_number(tensor.data) + _in_bytes(tensor, tensor.elem_offset)


def _span(tensor: Buffer, first_axis: int = 0) -> Expr:
    """Return the bytes from its first element to behind its last, along the axes from that on."""
    shape = [_int(size) for size in tensor.shape][first_axis:]
    if not tensor.strides:
        return _in_bytes(tensor, math.prod(shape, start=_int(1)))
    strides = [_int(stride) for stride in tensor.strides][first_axis:]
    last = sum(((size - 1) * stride for size, stride in zip(shape, strides)), _int(0))
    is_empty = tirx.EQ(math.prod(shape, start=_int(1)), _int(0))
    return tirx.Select(is_empty, _int(0), _in_bytes(tensor, last + 1))


def _lie_apart(a: Buffer, b: Buffer) -> Expr:
    start_a, start_b = _start(a), _start(b)
    apart = tirx.min(start_a + _span(a), start_b + _span(b)) <= tirx.max(start_a, start_b)
    if not a.strides or not b.strides:
        return apart
    # Two runs of columns of one tensor, such as its q and its k, take turns in memory.
    pitch_a, pitch_b = (_in_bytes(each, each.strides[0]) for each in (a, b))
    gap = tirx.floormod(start_b - start_a, tirx.max(pitch_a, 1))
    take_turns = tirx.all(
        tirx.EQ(pitch_a, pitch_b), _span(a, 1) <= gap, gap + _span(b, 1) <= pitch_a
    )
    return tirx.Or(apart, take_turns)


def _nested_strides(tensor: Buffer) -> Iterator[Expr]:
    """Yield that no axis stands still, and that of any two, one steps over all of the other."""
    axes = [(_int(size), _int(stride)) for size, stride in zip(tensor.shape, tensor.strides)]
    for size, stride in axes:
        yield tirx.Or(size <= 1, stride > 0)
    for (m, s), (n, t) in combinations(axes, 2):
        yield tirx.any(m <= 1, n <= 1, (m - 1) * s < t, (n - 1) * t < s)


def around_checks(lowering: Pass) -> Pass:
    """Return TVM's lowering, with the checks set aside while it runs.

    The host function that it shows to pass instruments then has only the launches. The checks come
    back with the function's name, which a rule is not told.
    """

    @tvm.transform.module_pass(opt_level=0, name="LowerAroundPointerChecks")
    def lower(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        if not any(NORM_ATTRIBUTE in func.attrs for func in mod.functions.values()):
            return lowering(mod)
        mod = tirx.transform.ConvertSSA()(mod).clone()  # or it would rename the checks' sizes later
        aside = {}
        for name, func in mod.functions_items():
            if NORM_ATTRIBUTE in func.attrs and compat.GLOBAL_SYMBOL in func.attrs:
                checks, launches = split_checks(func.body.block.body)
                aside[name.name_hint] = func, checks
                mod[name] = with_root(func, launches)
        mod = lowering(mod).clone()
        for name, (func, checks) in aside.items():
            mod[name] = _with_checks(mod[name], checks, func)
        return mod

    return lower


def _with_checks(
    launcher: tirx.PrimFunc, checks: list[tirx.Stmt], original: tirx.PrimFunc
) -> tirx.PrimFunc:
    # There is one promise of alignment for each tensor, and the first encloses the rest.
    attributes = compat.nodes_in(launcher.body, tirx.AttrStmt)
    promised = [each.node for each in reversed(attributes) if each.attr_key == STORAGE_ALIGNMENT]
    tensors = [compat.pointee(b.data) for b in compat.buffer_params(original) if b is not None]
    pointers = {old: getattr(new, "data", new) for old, new in zip(tensors, promised, strict=True)}
    calling = f" when calling `{original.attrs[compat.GLOBAL_SYMBOL]}`:"

    def address(call: Expr) -> Expr:
        if compat.intrinsic_of(call) != compat.PURE_EXTERN:
            return call
        return as_number(pointers[compat.pointee(call.args[1])])

    def restored(check: tirx.AssertStmt) -> tirx.Stmt:
        condition = compat.map_nodes(check, (compat.Call,), address).condition
        return compat.assertion(condition, compat.message_of(check).replace(":", calling, 1))

    def checked(stmt: tirx.AttrStmt) -> tirx.Stmt:
        is_body = stmt.attr_key == _BODY_OF_LAUNCHER
        return sequence([*map(restored, checks), stmt]) if is_body else stmt

    assert any(each.attr_key == _BODY_OF_LAUNCHER for each in attributes), "TVM marks it no longer"
    return launcher.with_body(compat.map_nodes(launcher.body, (tirx.AttrStmt,), checked))


def split_checks(body: tirx.Stmt) -> tuple[list[tirx.Stmt], tirx.Stmt]:
    """Return the checks at the start of a launcher's body, and the rest of it."""
    stmts = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
    checks = [stmt for stmt in stmts if isinstance(stmt, tirx.AssertStmt)]
    return checks, sequence(stmts[len(checks) :])
