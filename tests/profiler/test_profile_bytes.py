"""A fused kernel names an element once for each use of it, and the profile counts it once."""

import pytest
from support.norms import relax_module
from tvm.relax import op

from tvm_norm_rule.profile import profile_model

pytestmark = pytest.mark.usefixtures("no_gpu")
TOKENS = 3
WIDTH = 64
ROW = WIDTH * 4
ROWS = TOKENS * ROW
IDS = TOKENS * 4
TENSORS = {
    "table": ((500, WIDTH), "float32"),
    "wide": ((TOKENS, 4 * WIDTH), "float32"),
    "ids": ((TOKENS,), "int32"),
    "others": ((TOKENS,), "int32"),
    "w": ((WIDTH,), "float32"),
}


def looked_up(table, wide, ids, others, w):
    return op.nn.layer_norm(op.take(table, ids, axis=0), w, w, [-1])


def looked_up_twice(table, wide, ids, others, w):
    rows = op.add(op.take(table, ids, axis=0), op.take(table, others, axis=0))
    return op.nn.rms_norm(rows, w, [-1])


def looked_up_with_halves_swapped(table, wide, ids, others, w):
    halves = op.split(op.take(table, ids, axis=0), 2, axis=1)
    return op.nn.rms_norm(op.concat([halves[1], halves[0]], axis=1), w, [-1])


def every_fourth_column(table, wide, ids, others, w):
    return op.nn.rms_norm(op.strided_slice(wide, [1], [0], [4 * WIDTH], [4]), w, [-1])


@pytest.mark.parametrize(
    ("build", "read"),
    [
        (looked_up, IDS + ROWS),
        (looked_up_twice, 2 * (IDS + ROWS)),
        (looked_up_with_halves_swapped, IDS + ROWS),
        (every_fourth_column, ROWS),
    ],
)
def test_a_norm_counts_only_the_elements_that_it_takes(build, read):
    (kernel,) = profile_model(relax_module(build, **TENSORS)).kernels
    weight, written = ROW, ROWS
    assert kernel.bytes == read + weight + written


def test_a_norm_counts_only_the_rows_that_are_kept():
    def class_token(x, y, w):
        return op.strided_slice(op.nn.layer_norm(op.add(x, y), w, w, [-1]), [1], [0], [1])

    tokens = ((TOKENS, 50, WIDTH), "float32")
    mod = relax_module(class_token, x=tokens, y=tokens, w=TENSORS["w"])
    (kernel,) = profile_model(mod).kernels
    assert kernel.bytes == 3 * ROWS + ROW
