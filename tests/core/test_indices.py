"""The index algebra against Python's integers, at every point of small spaces."""

import itertools
import random

import pytest

from tvm_norm_rule.ir.index import (
    Division,
    Index,
    Predicate,
    Remainder,
    Size,
    axis,
    digits,
    flattened,
    maximum,
    predicate,
)
from tvm_norm_rule.ir.inverse import invert, is_one_to_one

N = Size(key="n").index


def value(index, point):
    """Without any of the algebra's own simplification."""

    def of_atom(atom):
        operands = [value(operand, point) for operand in atom.operands]
        if isinstance(atom, Division):
            return divmod(*operands)[isinstance(atom, Remainder)]
        return int(operands[0] >= 0) if isinstance(atom, Predicate) else point[atom]

    total = 0
    for factors, coefficient in index.terms.items():
        for atom in factors:
            coefficient *= of_atom(atom)
        total += coefficient
    return total


def points(axes, n):
    sizes = {N.atom: n}
    for point in itertools.product(*(range(value(a.extent, sizes)) for a in axes)):
        yield dict(zip(axes, point)) | sizes


def random_expression(rng, leaves, depth):
    """An index, and the same as a function of a point."""
    if not depth:
        leaf = rng.choice([*leaves, *leaves, N, Index.of(rng.randint(-9, 9))])
        return leaf, lambda p: value(leaf, p)
    (a, f), (b, g) = (random_expression(rng, leaves, rng.randrange(depth)) for _ in range(2))
    k = rng.choice([N, N * 2, N + 1, *map(Index.of, (2, 2, 3, 4, 4, 6, 8, 12))])
    s, t = rng.randint(0, 4), rng.randint(0, 4)
    return rng.choice(
        [
            lambda: (a * k + b, lambda p: f(p) * value(k, p) + g(p)),
            lambda: (a * k + b, lambda p: f(p) * value(k, p) + g(p)),
            lambda: (a - b, lambda p: f(p) - g(p)),
            lambda: (a // k, lambda p: f(p) // value(k, p)),
            lambda: (a % k, lambda p: f(p) % value(k, p)),
            lambda: (a // k * k + a % k + b, lambda p: f(p) + g(p)),
            lambda: (predicate(a - b), lambda p: int(f(p) >= g(p))),
            lambda: (maximum(a, b), lambda p: max(f(p), g(p))),
            lambda: (predicate(a - s) * predicate(a - t), lambda p: int(f(p) >= max(s, t))),
            lambda: (predicate(a - s) * predicate(-a + t), lambda p: int(s <= f(p) <= t)),
        ]
    )()


@pytest.mark.parametrize("seed", range(8))
def test_simplification_and_bounds_are_exact(seed):
    rng, leaves = random.Random(seed), [axis("a", 4), axis("b", 6), axis("c", N)]
    for _ in range(150):
        index, function = random_expression(rng, leaves, 5)
        low, high = index.bounds
        for point in (p for n in (1, 3) for p in points([a.atom for a in leaves], n)):
            wanted = function(point)
            assert value(index.without_promises, point) == wanted, index
            assert low is None or value(low, point) <= wanted, index
            assert high is None or wanted <= value(high, point), index
            assert wanted >= 0 or not index.is_non_negative, index


@pytest.mark.parametrize("shape", [(2, 7, 2), (N, 8, 4), (3, N, 4), (N, N + 1, 2)], ids=str)
def test_a_reshape_and_its_reverse_cancel(shape):
    shape = [Index.of(size) for size in shape]
    flat = axis("flat", shape[0] * shape[1] * shape[2])
    assert flattened(digits(flat, shape), shape) == flat


@pytest.mark.parametrize("seed", range(4))
def test_an_inverse_is_found_only_where_it_is_one(seed):
    rng, leaves, inverted = random.Random(seed), [axis("a", 4), axis("b", 6)], 0
    axes, target = [leaf.atom for leaf in leaves], axis("target", 400)
    for _ in range(150):
        a, b = rng.sample(leaves, 2)
        pieces = [a, *rng.choice([[b], [b // 2, b % 2], [b // 2], [b % 3, b // 3], [-b + 5]])]
        index = sum(
            piece * rng.choice([1, 2, 3, 4, 6, 8, 12, 24]) for piece in pieces
        ) + rng.randrange(9)
        reached = [value(index, point) for point in points(axes, 1)]
        if not is_one_to_one(index, axes):
            continue
        inverted, inverse = inverted + 1, invert(index, axes, target)
        assert len(set(reached)) == len(reached), index
        for at in ({target.atom: number} for number in range(400)):
            holds = all(value(condition, at) for condition in inverse.conditions)
            assert holds == (at[target.atom] in reached), index
            if holds:
                point = {axis: value(found, at) for axis, found in inverse.point.items()}
                assert value(index, point) == at[target.atom], index
    assert inverted >= 10
