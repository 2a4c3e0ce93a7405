"""Has a norm's launcher refuse pointers with which its kernel would fault or be wrong.

Those are a misaligned one, and an output that is an input which other threads still read.

TVM's launcher checks no alignment, and promises LLVM the one that a buffer declares. A check in the
function's own body cannot undo that promise, and 0.27 fails to lower one, so it is added after
TVM's own lowering of the host code.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tvm import tirx

from .. import compat
from ..compat import STORAGE_ALIGNMENT, Buffer
from .tir import sequence

_ATTRIBUTE = "tvm_norm_rule.alignment"
_DISTINCT_ATTRIBUTE = "tvm_norm_rule.distinct"


def with_alignment(func: tirx.PrimFunc, needs: Mapping[Buffer, int]) -> tirx.PrimFunc:
    """Have the launcher check that each buffer is aligned to so many bytes."""
    sizes = [needs.get(buffer, 1) for buffer in compat.buffer_params(func) if buffer is not None]
    return func.with_attr(_ATTRIBUTE, sizes)


def with_unchecked_tensors(func: tirx.PrimFunc, count: int) -> tirx.PrimFunc:
    """Note that it gets so many further tensors, which need no more than their type's alignment."""
    if _ATTRIBUTE not in func.attrs:
        return func
    return func.with_attr(_ATTRIBUTE, [*func.attrs[_ATTRIBUTE], *[1] * count])


def with_distinct(func: tirx.PrimFunc, pairs: Iterable[tuple[Buffer, Buffer]]) -> tirx.PrimFunc:
    """Have the launcher check that the buffers of each pair are two tensors."""
    tensors = [buffer for buffer in compat.buffer_params(func) if buffer is not None]
    position = {buffer: at for at, buffer in enumerate(tensors)}
    numbered = sorted({(position[source], position[result]) for source, result in pairs})
    return func.with_attr(_DISTINCT_ATTRIBUTE, [list(pair) for pair in numbered])


@tirx.transform.prim_func_pass(opt_level=0, name="CheckNormAlignment")
def check_alignment(func: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """Put the checks in front of each launch in a norm's launcher. Leave all other functions."""
    if _ATTRIBUTE not in func.attrs:
        return func
    name = str(func.attrs[compat.GLOBAL_SYMBOL]).removeprefix("__tvm_ffi_")
    # There is one promise for each tensor, and the first encloses the rest.
    promised = [
        s.node for s in compat.nodes_in(func.body, tirx.AttrStmt) if s.attr_key == STORAGE_ALIGNMENT
    ]
    position = {tensor: at for at, tensor in enumerate(reversed(promised))}
    alignments = list(map(int, func.attrs[_ATTRIBUTE]))
    assert len(alignments) == len(position), "TVM no longer promises each tensor's alignment"
    distinct = [tuple(map(int, pair)) for pair in func.attrs.get(_DISTINCT_ATTRIBUTE, ())]
    zero = tirx.const(0, "uint64")

    def is_aligned(address: compat.Expr, index: int) -> tirx.Stmt:
        size = alignments[index]
        return compat.assertion(
            tirx.EQ(tirx.truncmod(address, tirx.const(size, "uint64")), zero),
            f"Misaligned tensor #{index} when calling `{name}`: NormRule's kernel needs data "
            f"aligned to {size} bytes, so copy a slice before passing it",
        )

    def differ(addresses: Mapping[int, compat.Expr], source: int, result: int) -> tirx.Stmt:
        is_empty = tirx.EQ(addresses[source], zero)
        return compat.assertion(
            tirx.Or(tirx.NE(addresses[source], addresses[result]), is_empty),
            f"Tensors #{source} and #{result} are the same when calling `{name}`: NormRule's "
            "kernel would overwrite elements that it has yet to read, so give it another output",
        )

    def rewrite(stmt: tirx.Stmt) -> tirx.Stmt:
        if isinstance(stmt, tirx.AttrStmt):  # LLVM would take the promise, and drop the check
            return stmt.body if stmt.attr_key == STORAGE_ALIGNMENT else stmt
        args = stmt.value.args if isinstance(stmt.value, compat.Call) else ()
        addresses = {  # only a launch takes the pointers
            position[tensor]: tirx.reinterpret("uint64", arg)
            for arg in args
            if (tensor := compat.pointee(arg)) in position
        }
        checks = [
            is_aligned(address, at) for at, address in addresses.items() if alignments[at] > 1
        ]
        checks += [differ(addresses, *pair) for pair in distinct if addresses.keys() >= set(pair)]
        return sequence([*checks, stmt])

    return func.with_body(compat.map_nodes(func.body, (tirx.AttrStmt, tirx.Evaluate), rewrite))
