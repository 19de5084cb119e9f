import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xentops as xo
from xentops import shape
from xentops.shape import Comparison, Slice, as_size, compare, substitute

from .helpers import assert_same, normal

N, M = as_size("n"), as_size("m")
BINARY = [operator.add, operator.sub, operator.mul, shape.maximum, shape.minimum]
DIVISIONS = [operator.floordiv, operator.mod, shape.ceil_div]
TREES = st.recursive(
    st.sampled_from("nm") | st.integers(-4, 6),
    lambda trees: (
        st.tuples(st.sampled_from(BINARY), trees, trees)
        | st.tuples(st.sampled_from(DIVISIONS), trees, st.integers(1, 4))
    ),
    max_leaves=6,
)
BINDINGS = [{"n": n, "m": m} for n in (0, 1, 2, 5, 12) for m in (0, 1, 3, 7)]


def compute(tree, names):
    if isinstance(tree, tuple):
        return tree[0](compute(tree[1], names), compute(tree[2], names))
    return names.get(tree, tree)


@given(TREES, TREES)
def test_arithmetic_and_comparisons_hold_for_every_binding(a, b):
    sizes = [compute(tree, {"n": N, "m": M}) for tree in (a, b)]
    for bound in BINDINGS:
        values = [compute(tree, bound) for tree in (a, b)]
        assert [substitute(size, bound) for size in sizes] == values
        assert compare(*sizes) in (Comparison.UNKNOWN, compare(*values))
        assert shape.at_least(*sizes) or values[0] < values[1]


ENDS = st.none() | st.integers(-6, 6) | st.sampled_from([M, -M, N - M, N // 2])


@given(ENDS, ENDS, st.sampled_from([1, 2, 3, -1, -2]))
def test_slice_lengths(start, stop, step):
    length = Slice(start, stop, step).length(N)
    for bound in BINDINGS:
        ends = substitute((start, stop, step), bound)
        assert substitute(length, bound) == len(range(bound["n"])[slice(*ends)])


def test_comparisons_have_three_answers():
    assert compare((N + 1) * (N - 1), N * N - 1) is Comparison.EQUAL
    assert compare(N, N + 1) is compare(2 * N, 2 * M + 1) is Comparison.UNEQUAL
    assert compare(N, M) is compare(N, 3) is Comparison.UNKNOWN
    assert type(N - N) is int


def test_a_provable_mismatch_raises_where_it_is_built():
    x = xo.placeholder("x", ("n", 3))
    with pytest.raises(xo.ShapeError, match=r"(?s)matmul.*\(n, 3\).*test_sizes.py.*x @ np.ones"):
        x @ np.ones((4, 2))
    with pytest.raises(xo.ShapeError):
        np.concatenate([x, np.ones((1, 3))]).T @ x


def test_the_rest_is_checked_when_sizes_are_bound():
    x, y = xo.placeholder("x", ("n",)), xo.placeholder("y", ("m",))
    product = x[1:] @ y
    f = xo.function([x, y], product)
    assert f([1, 2, 3], [4, 5]) == 23
    with pytest.raises(xo.ShapeError, match=r"(?s)\(2,\) and \(3,\).*product = x\[1:\] @ y"):
        f([1, 2, 3], [4, 5, 6])
    with pytest.raises(xo.ShapeError, match="n = 2"):
        xo.function([x, xo.placeholder("z", ("n",))], x)([1, 2], [1, 2, 3])


@pytest.mark.parametrize("rewrite", [True, False])
def test_the_gradient_of_a_size_that_turns_out_to_be_1(rewrite):
    x = xo.placeholder("x", ("k",))
    f = xo.function([x], xo.gradients((x + normal(3, 5)).sum(), x), rewrite=rewrite)
    assert_same(f([0.0]), [15.0])
    assert_same(f(np.zeros(5)), np.full(5, 3.0))
    with pytest.raises(xo.ShapeError):
        f(np.zeros(2))


def test_sizes_as_values():
    x = xo.placeholder("x", ("n", 2), np.float32)
    n = x.shape[0]
    assert_same((x.sum(0) / n**0.5).eval(x=np.ones((4, 2))), np.float32([2, 2]))
    assert_same(np.zeros_like(x).eval(x=np.ones((4, 2))), np.zeros((4, 2), np.float32))
    assert_same(np.arange(1, n, 2, like=x).eval(x=np.ones((4, 2))), [1, 3])
    with pytest.raises(TypeError, match="like="):
        np.arange(len(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda v: v[1:] + v[:-1],
        lambda v: np.concatenate([v[1::2], v[::2]]),
        lambda v: np.concatenate([v[v.shape[0] // 3 :], v[-2:250]]),
        lambda v: np.concatenate([v[-5:-1], v[3:]]),
    ],
)
def test_deeply_nested_sizes_stay_cheap(step):
    lazy, eager = xo.placeholder("x", ("n",)), normal(400)
    for _ in range(60):
        lazy, eager = step(lazy), step(eager)
    assert_same(lazy.eval(x=normal(400)), eager)


def test_a_stencil_needs_no_checks():
    x = xo.placeholder("x", ("n",))
    stencil = x[2:] - 2 * x[1:-1] + x[:-2]
    assert stencil.shape == (shape.maximum(N - 2, 0),)
    assert not xo.explain(stencil).checks
