"""TVM's kernel for decoding over a paged cache, made to read a plain cache of fixed size.

The kernel attends each sequence of a batch over a range of its pages. Here the whole cache is one
page, and a sequence is one slice of what one query can see. Its tables thus follow from the
query's position, and are computed in place of their loads.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.frontend.nn.llm._decode_kernels import _attention_decode

from .. import compat
from ..codegen.tir import Stmts, assign, barrier, sequence, thread_loop, unrolled, when
from ..compat import Buffer, Expr
from .marks import WINDOW_ATTRIBUTE

# Those at which the kernel has been executed. It shares a head among a quarter as many threads.
HEAD_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 100, 112, 120, 128, 160, 192, 256, 512)
_ELEMENTS_A_THREAD = 4
_THREADS_A_BLOCK = 512
_MOST_THREADS_ALONG_Z = 64  # CUDA's limit, which the kernel passes with narrow heads
# About one for each SM of an H100.
_WANTED_BLOCKS = 128
# A block takes up to so many keys at a time, so a shorter slice would leave threads idle.
_SHORTEST_SLICE = 32
# The kernel takes this for minus infinity, which real scores can pass.
_ITS_LOWEST_SCORE = -5e4
_LOWEST_SCORE = -3e38
# Its offsets have 32 bits.
_MOST_ELEMENTS = 2**31 - 1
# More than any context, and a power of two, so that finding a key in its page takes no division.
_PAGE_SIZE = 2**30


@dataclass(frozen=True)
class Attention:
    """softmax(scale * q @ keys.T) @ values, over the last `window` keys up to the query's own."""

    heads: int
    kv_heads: int
    width: int
    context: int
    dtype: str
    scale: float
    window: int

    @property
    def lack(self) -> str | None:
        """Why TVM's kernel cannot compute it, if it cannot."""
        group = self.heads // self.kv_heads
        if self.width not in HEAD_WIDTHS:
            return f"heads of width {self.width}"
        if self.heads % self.kv_heads or group % self._heads_a_block:
            return f"{group} heads to one key, which its blocks do not divide"
        if self.kv_heads * self.context * self.width > _MOST_ELEMENTS:
            return "a cache of 2^31 elements or more"
        return None

    @property
    def slices_of_one_query(self) -> int:
        """The number of slices that fill the GPU."""
        blocks_a_slice = self.heads // self._heads_a_block
        wanted = math.ceil(_WANTED_BLOCKS / blocks_a_slice)
        return min(wanted, math.ceil(self.context / _SHORTEST_SLICE))

    @property
    def threads(self) -> int:
        """The most threads that a block may have."""
        for_one_key = self._heads_a_block * self.width // _ELEMENTS_A_THREAD
        return min(_THREADS_A_BLOCK, for_one_key * _MOST_THREADS_ALONG_Z)

    @property
    def _heads_a_block(self) -> int:
        """The kernel halves a group until it fits, and leaves out the heads of any remainder."""
        heads = self.heads // self.kv_heads
        while heads > 1 and heads * self.width // _ELEMENTS_A_THREAD > _THREADS_A_BLOCK:
            heads //= 2
        return heads


def emit_attention(
    builder: relax.BlockBuilder, attention: Attention, tensors: list[relax.Expr]
) -> relax.Expr:
    """Emit it for the queries, the keys, the values and the queries' positions.

    Queries and results are (tokens, heads, width), and the cache is (1, kv_heads, context, width).
    """
    tokens = compat.type_of(tensors[0]).shape[0]
    is_one = isinstance(tokens, tirx.IntImm) and tokens.value == 1
    slices = attention.slices_of_one_query if is_one else 1
    kernel = builder.add_func(_kernel(attention, slices, is_one), "attention")
    results = [
        compat.TensorType([tokens * slices, attention.heads, attention.width], attention.dtype),
        compat.TensorType([tokens * slices, attention.heads], "float32"),
    ]
    of_slices = builder.emit(compat.call_tir(kernel, tensors, results, []))
    outputs, log_totals = (builder.emit(relax.TupleGetItem(of_slices, at)) for at in range(2))
    if slices == 1:
        return outputs
    merge = builder.add_func(_merge(attention, slices), "merge_attention")
    result = compat.type_of(tensors[0])
    return builder.emit(compat.call_tir(merge, [outputs, log_totals], [result], []))


@cache
def _kernel(attention: Attention, slices: int, is_one_query: bool) -> tirx.PrimFunc:
    a = attention
    # The kernel reads only the limit on threads from the target.
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90", "max_num_threads": a.threads})
    paged = _attention_decode(a.kv_heads, a.heads, a.width, a.dtype, True, {}, target, _PAGE_SIZE)
    old = {compat.name_of(param): param for param in compat.params_of(paged)}

    tokens = tirx.const(1, "int64") if is_one_query else tirx.Var("tokens", "int64")
    queries = _buffer("queries", [tokens, a.heads, a.width], a.dtype)
    keys, values = (_buffer(n, [1, a.kv_heads, a.context, a.width], a.dtype) for n in "kv")
    positions = _buffer("positions", [tokens], "int64")
    outputs = _buffer("outputs", [tokens * slices, a.heads, a.width], a.dtype)
    log_totals = _buffer("log_totals", [tokens * slices, a.heads], "float32")

    def border(of_sequence: Expr, offset: int) -> Expr:
        """Return where that slice starts, or with an offset of 1 where it ends."""
        end = positions[of_sequence // slices].astype("int32") + 1
        seen = tirx.min(end, a.window)
        return end - seen + tirx.truncdiv(seen * (of_sequence % slices + offset), slices)

    def length_info(row: Expr, sequence: Expr) -> Expr:
        """Its rows are the end within the last page, the start within the first, and the sinks."""
        return (border(sequence, 1), border(sequence, 0), zero)[int(row)]

    zero = tirx.const(0, "int32")
    loads = {
        "Q": lambda sequence, head, at: queries[sequence // slices, head, at],
        "pages": lambda _, which, head, key, at: (keys, values)[int(which)][0, head, key, at],
        "page_table_indptr": lambda sequence: sequence,
        "page_table_values": lambda _: zero,
        "length_info": length_info,
        "k_rope_pos_offset": lambda _: zero,
        "q_rope_position": lambda _: zero,
    }
    numbers = {
        old["Q"].shape[0]: (tokens * slices).astype("int32"),
        old["rotary_mode"]: zero,  # the model has rotated them
        old["rope_scale"]: tirx.const(1, "float32"),
        old["rope_theta"]: tirx.const(1, "float32"),
        old["sm_scale"]: tirx.const(a.scale, "float32"),
    }
    body = _rewritten(paged.body, loads, numbers, {"output": outputs, "lse": log_totals})
    func = compat.scheduled_kernel([queries, keys, values, positions, outputs, log_totals], body)
    return func.with_attr(WINDOW_ATTRIBUTE, a.window)


def _rewritten(body: tirx.Stmt, loads: dict, numbers: dict, results: dict) -> tirx.Stmt:
    """Replace the kernel's loads, its scalars and its results, each of which goes by its name."""
    loops = [loop for loop in compat.nodes_in(body, tirx.For) if loop.thread_binding is not None]
    thread = {str(loop.thread_binding.thread_tag): loop.loop_var for loop in loops}
    is_first_lane = thread["threadIdx.x"] == 0
    is_first_group = thread["threadIdx.z"] == 0
    # Many threads would store the same value.
    storer = {
        "md_allreduce": is_first_lane,
        "output": is_first_group,
        "lse": tirx.all(is_first_lane, is_first_group),
    }

    def rewrite(node: Any) -> Any:
        if isinstance(node, compat.Load):
            load = loads.get(compat.loaded_buffer(node).name)
            return node if load is None else load(*node.indices)
        if isinstance(node, tirx.BufferStore):
            name = node.buffer.name
            store = tirx.BufferStore(results.get(name, node.buffer), node.value, node.indices)
            return sequence(when(storer.get(name), [store]))
        if isinstance(node, compat.SBlock):  # its regions name the old tensors
            return compat.SBlock(
                node.iter_vars, [], [], node.name_hint, node.body, None, node.alloc_buffers
            )
        if isinstance(node, tirx.FloatImm) and node.value == _ITS_LOWEST_SCORE:
            return tirx.const(_LOWEST_SCORE, "float32")
        return numbers.get(node, node)

    kinds = (compat.Load, tirx.BufferStore, compat.SBlock, tirx.FloatImm, tirx.Var)
    return compat.map_nodes(body, kinds, rewrite)


@cache
def _merge(attention: Attention, slices: int) -> tirx.PrimFunc:
    """Return the kernel that weights each slice's result by its share of the softmax's total."""
    heads, width, dtype = attention.heads, attention.width, attention.dtype
    outputs = _buffer("outputs", [slices, heads, width], dtype)
    log_totals = _buffer("log_totals", [slices, heads], "float32")  # to the base 2
    result = _buffer("result", [1, heads, width], dtype)
    padded = math.ceil(slices / 4) * 4  # nvcc reads four at a time
    shared = tirx.decl_buffer((padded,), "float32", "shared_totals", scope="shared", layout=None)
    largest, weight, total, weighted = (
        tirx.decl_buffer((1,), "float32", name, scope="local", layout=None)
        for name in ("largest", "weight", "total", "weighted")
    )
    head, column = tirx.Var("head", "int32"), tirx.Var("column", "int32")

    def share(turn: Expr) -> Stmts:
        at = turn * width + column
        of_slice = log_totals[tirx.min(at, slices - 1), head]
        return when(at < padded, [tirx.BufferStore(shared, of_slice, [at])])

    def add(at: Expr) -> Stmts:
        element = outputs[at, head, column].astype("float32")
        return [
            assign(weight, tirx.exp2(shared[at] - largest[0])),
            assign(total, total[0] + weight[0]),
            assign(weighted, weighted[0] + weight[0] * element),
        ]

    stmts = [
        *map(tirx.AllocBuffer, (shared, largest, weight, total, weighted)),
        *unrolled("turn", math.ceil(padded / width), share),
        barrier(),
        assign(largest, shared[0]),
        *unrolled("at", slices, lambda at: [assign(largest, tirx.max(largest[0], shared[at]))]),
        *(assign(register, tirx.const(0, "float32")) for register in (total, weighted)),
        *unrolled("at", slices, add),
        tirx.BufferStore(result, (weighted[0] / total[0]).astype(dtype), [0, head, column]),
    ]
    body = thread_loop(column, width, "threadIdx.x", sequence(stmts))
    return compat.scheduled_kernel(
        [outputs, log_totals, result], thread_loop(head, heads, "blockIdx.x", body)
    )


def _buffer(name: str, shape: list, dtype: str) -> Buffer:
    return tirx.decl_buffer(shape, dtype, name, layout=None)
