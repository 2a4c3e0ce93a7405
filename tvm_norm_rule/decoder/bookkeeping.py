"""The small functions around a decoder's steps: the host's checks, and each step's first kernel."""

from tvm import tirx

from .. import compat
from ..codegen.tir import sequence, thread_loop, when
from ..compat import Buffer, Expr
from .marks import POSITIONS_ATTRIBUTE

# `progress` is a tensor on the host. It has the last token's position, and then that token.
PROGRESS_SIZE = 2
_POSITION, _TOKEN = range(PROGRESS_SIZE)
# Its positions while there is no last token.
NOT_LOADED = -2
NO_TEXT = -1
_THREADS = 128
_LOAD_FIRST = "the weights are not loaded: call `load` first"


def set_position() -> tirx.PrimFunc:
    progress, position = _progress(), tirx.Var("position", "int64")
    return _on_host([progress, position], [tirx.BufferStore(progress, position, [_POSITION])])


def start_text(context: int, vocabulary: int) -> tirx.PrimFunc:
    """Return the function that checks a prompt, and then notes that the cache ends with it."""
    progress = _progress()
    length, at = (tirx.Var(name, "int64") for name in ("length", "at"))
    prompt = _integers("prompt", length)
    each_token = _is_token(prompt[at], vocabulary)
    stmts = [
        compat.assertion(progress[_POSITION] != NOT_LOADED, _LOAD_FIRST),
        compat.assertion(length > 0, "the prompt is empty"),
        compat.assertion(length <= context, f"the prompt is longer than the context of {context}"),
        tirx.For(at, tirx.const(0, "int64"), length, tirx.ForKind.SERIAL, each_token),
        tirx.BufferStore(progress, length - 1, [_POSITION]),
    ]
    return _on_host([progress, prompt], stmts)


def append_token(context: int, vocabulary: int) -> tirx.PrimFunc:
    """Return the function that checks a token, and then notes it with its position."""
    progress, token = _progress(), tirx.Var("token", "int64")
    last = progress[_POSITION]
    stmts = [
        compat.assertion(last != NOT_LOADED, _LOAD_FIRST),
        compat.assertion(last != NO_TEXT, "there is no text to continue: call `prefill` first"),
        compat.assertion(last + 1 < context, f"the context of {context} tokens is full"),
        _is_token(token, vocabulary),
        tirx.BufferStore(progress, last + 1, [_POSITION]),
        tirx.BufferStore(progress, token, [_TOKEN]),
    ]
    return _on_host([progress, token], stmts)


def take_chunk() -> tirx.PrimFunc:
    """Return the kernel that gives the tokens of a prompt from `start` on, and their positions."""
    length, start, count = (tirx.Var(name, "int64") for name in ("length", "start", "count"))
    prompt, tokens, positions = (
        _integers("prompt", length),
        _integers("tokens", 1, count),
        _integers("positions", count),
    )
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int32")
    at = block * _THREADS + thread
    stores = [
        tirx.BufferStore(tokens, prompt[start + at], [0, at]),
        tirx.BufferStore(positions, start + at, [at]),
    ]
    body = thread_loop(thread, _THREADS, "threadIdx.x", sequence(when(at < count, stores)))
    body = thread_loop(block, tirx.ceildiv(count, _THREADS), "blockIdx.x", body)
    return _first_kernel([prompt, start], [tokens, positions], body)


def put_token() -> tirx.PrimFunc:
    """Return the kernel that puts a token and its position where a graph reads them.

    They are its arguments, so no copy from the host has to be waited for.
    """
    position, token = (tirx.Var(name, "int64") for name in ("position", "token"))
    tokens, positions = _integers("tokens", 1, 1), _integers("positions", 1)
    stores = [tirx.BufferStore(tokens, token, [0, 0]), tirx.BufferStore(positions, position, [0])]
    body = thread_loop(tirx.Var("thread", "int32"), 1, "threadIdx.x", sequence(stores))
    return _first_kernel([position, token], [tokens, positions], body)


def _first_kernel(inputs: list, outputs: list[Buffer], body: tirx.Stmt) -> tirx.PrimFunc:
    kernel = compat.with_outputs(compat.scheduled_kernel(inputs, body), outputs)
    return kernel.with_attr(POSITIONS_ATTRIBUTE, True)


def _is_token(token: Expr, vocabulary: int) -> tirx.Stmt:
    is_known = compat.is_within(token, tirx.const(vocabulary, "int64"))
    return compat.assertion(is_known, f"a token is not among the {vocabulary} of the vocabulary")


def _integers(name: str, *shape: Expr | int) -> Buffer:
    return tirx.decl_buffer(shape, "int64", name, layout=None)


def _progress() -> Buffer:
    return _integers("progress", PROGRESS_SIZE)


def _on_host(params: list, stmts: list[tirx.Stmt]) -> tirx.PrimFunc:
    return compat.scheduled_kernel(params, sequence(stmts)).with_attr(compat.IS_HOST_FUNCTION, True)
