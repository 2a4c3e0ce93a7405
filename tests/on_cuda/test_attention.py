"""TVM's attention kernel over a plain cache. Its names are private, so these also pin them."""

import numpy as np
import pytest
from support.cuda import Model, descriptor, on_gpu
from support.norms import assert_close, numpy_type, relax_module
from tvm import relax

from tvm_norm_rule import standin
from tvm_norm_rule.decoder.attention import HEAD_WIDTHS, Attention, emit_attention

CONTEXT = 96


def attention(width=64, group=2, dtype="float16", window=CONTEXT, context=CONTEXT, kv_heads=2):
    return Attention(kv_heads * group, kv_heads, width, context, dtype, width**-0.5, window)


def built(a, tokens):
    cache = ((1, a.kv_heads, a.context, a.width), a.dtype)
    return Model(
        relax_module(
            lambda *tensors: emit_attention(relax.BlockBuilder.current(), a, list(tensors)),
            queries=((tokens, a.heads, a.width), a.dtype),
            keys=cache,
            values=cache,
            positions=((tokens,), "int64"),
        )
    )


def operands(a, tokens):
    rng = np.random.default_rng(0)
    cache = (1, a.kv_heads, a.context, a.width)
    shapes = ((tokens, a.heads, a.width), cache, cache)
    return [rng.normal(size=shape).astype(numpy_type(a.dtype)) for shape in shapes]


def reference(a, queries, keys, values, positions):
    results = []
    for query, position in zip(queries.astype(float), positions):
        seen = slice(max(position + 1 - a.window, 0), position + 1)
        k, v = (
            np.repeat(x[0, :, seen].astype(float), a.heads // a.kv_heads, 0) for x in (keys, values)
        )
        scores = np.einsum("hw,hcw->hc", query, k) * a.scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        results.append(np.einsum("hc,hcw->hw", weights / weights.sum(-1, keepdims=True), v))
    return np.array(results)


def at_each_width():
    for at, width in enumerate(HEAD_WIDTHS):
        dtype = ("float16", "bfloat16", "float32")[at % 3]
        a = attention(width, (1, 3, 8, 5)[at % 4], dtype, window=50)
        yield pytest.param(a, 1, marks=pytest.mark.slow, id=f"width {width}")


@pytest.mark.parametrize(
    ("a", "tokens"),
    [
        pytest.param(attention(128, dtype="bfloat16"), 1, id="decode"),
        pytest.param(attention(group=3, dtype="float32", window=20), 3, id="prefill in a window"),
        *at_each_width(),
    ],
)
def test_it_attends_to_the_keys_up_to_each_query_and_to_no_others(a, tokens):
    assert a.lack is None
    model = built(a, "n" if tokens > 1 else 1)
    for first in (0, 1, 40, CONTEXT - tokens):
        queries, keys, values = operands(a, tokens)
        positions = np.arange(tokens) + first
        for cache in (keys, values):
            cache[:, :, first + tokens :] = cache[:, :, : max(first + 1 - a.window, 0)] = np.nan
        (got,) = model.run(queries, keys, values, positions)
        assert_close(got, reference(a, queries, keys, values, positions), a.dtype, steps=8)


def test_scores_far_below_zero_still_share_the_softmax():
    a = attention(dtype="float32", context=32)
    queries, keys, values = operands(a, 1)
    given = (np.full_like(queries, -128), np.full_like(keys, 128), values, np.array([9]))
    assert_close(built(a, 1).run(*given)[0], reference(a, *given), a.dtype, steps=8)


@pytest.mark.standin
def test_a_long_context_fills_the_gpu_and_each_filled_byte_is_read_once():
    a = attention(128, window=4096, context=4096, kv_heads=8)
    assert a.slices_of_one_query * a.kv_heads >= 128
    tensors = list(map(on_gpu, [*operands(a, 1), np.array([299])]))
    built(a, 1).run(*tensors)
    read = [standin.driver().standin_bytes(descriptor(cache)[0], False) for cache in tensors[1:3]]
    assert read == [300 * 8 * 128 * 2] * 2


@pytest.mark.parametrize(
    ("a", "reason"),
    [
        (attention(group=71, kv_heads=1), "71 heads to one key"),
        (attention(width=6), "width 6"),
        (attention(128, context=2**21, kv_heads=8), "2^31"),
    ],
)
def test_what_the_kernel_would_get_wrong_is_named(a, reason):
    assert reason in a.lack
