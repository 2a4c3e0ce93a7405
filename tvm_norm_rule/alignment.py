"""Has a norm's launcher refuse a pointer that the kernel's wide accesses would fault on.

TVM's launcher checks no alignment, and promises LLVM the one that a buffer declares. A check in the
function's own body cannot undo that promise, nor pass TVM's fp8 legalisation, so it is added while
the host code is lowered.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

from . import compat
from .compat import Buffer
from .tir import sequence

_ATTRIBUTE = "tvm_norm_rule.alignment"


def with_alignment(func: tirx.PrimFunc, needs: Mapping[Buffer, int]) -> tirx.PrimFunc:
    """`func`, whose launcher will check that each buffer is aligned to so many bytes."""
    # By name, which is all that lowering keeps. Of two with one name, the stricter holds.
    by_size = sorted(needs.items(), key=lambda item: item[1])
    names = {compat.pointer_name(buffer.data): size for buffer, size in by_size}
    return func.with_attr(_ATTRIBUTE, json.dumps(names))


@tirx.transform.prim_func_pass(opt_level=0, name="CheckNormAlignment")
def _check_alignment(func: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    if _ATTRIBUTE not in func.attrs:
        return func
    needs = json.loads(func.attrs[_ATTRIBUTE])

    def check(pointer: compat.Expr, name: str) -> tirx.Stmt:
        address, zero = tirx.reinterpret("uint64", pointer), tirx.const(0, "uint64")
        return compat.assertion(
            tirx.EQ(tirx.truncmod(address, tirx.const(needs[name], "uint64")), zero),
            f"Misaligned tensor `{name}` when calling `{func.attrs['global_symbol']}`: NormRule's "
            f"kernel needs data aligned to {needs[name]} bytes, so copy a slice before passing it",
        )

    def rewrite(stmt: tirx.Stmt) -> tirx.Stmt:
        if isinstance(stmt, tirx.AttrStmt):  # LLVM would take the promise, and drop the check
            return stmt.body if stmt.attr_key == "storage_alignment" else stmt
        args = stmt.value.args if isinstance(stmt.value, compat.Call) else ()
        checks = [check(arg, name) for arg in args if (name := compat.pointer_name(arg)) in needs]
        return sequence([*checks, stmt])  # only the launch takes the pointers

    return func.with_body(compat.map_nodes(func.body, (tirx.AttrStmt, tirx.Evaluate), rewrite))


def _checking(make_pipeline: Callable[..., tuple]) -> Callable[..., tuple]:
    def make(**options: Any) -> tuple:
        lowering, for_host, for_device = make_pipeline(**options)
        return (
            lowering,
            lambda: tvm.transform.Sequential([_check_alignment, for_host()]),
            for_device,
        )

    return make


# A schedule rule has no other say in how its function is built. Other functions pass unchanged.
PIPELINE_MAP["s_tir"] = _checking(PIPELINE_MAP["s_tir"])
