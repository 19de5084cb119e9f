"""Graphs that are built anew share a plan only if they compute the same thing."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xentops as xo

from .helpers import assert_same, normal


def test_the_same_lines_with_other_wiring():
    arrays = [normal(3, seed=i) for i in range(3)]
    for picks in itertools.product(range(4), repeat=3):

        def f(x, picks=picks):
            a, b, c = ([*arrays, x][i] for i in picks)
            return ((a - b) * c * x).sum()

        x = normal(3, seed=9)
        value, gradient = xo.value_and_grad(f)(x)
        assert_same(value, f(x))
        assert_same(gradient, [f(x + 1e-20j * step).imag * 1e20 for step in np.eye(3)])
        assert_same(f(xo.lazy(x)).eval(), f(x))


def test_the_same_lines_with_other_options_and_numbers():
    def f(x, axis, shift):
        return (x.max(axis) * np.arange(3) / (0 * x[0] - shift)).sum()

    x = normal(3, 3)
    for axis, shift in itertools.product([0, 1], [1, 1.5, True, -2]):
        assert_same(xo.value_and_grad(f)(x, axis, shift)[0], f(x, axis, shift))


def test_the_same_graph_with_other_gradients():
    def f(a, b):
        return a - 2 * b

    for argnums, expected in [((0, 1), (1, -2)), ((1, 0), (-2, 1)), ((1, -1, 0), (-2, -2, 1))]:
        assert xo.grad(f, argnums)(1.0, 1.0) == expected
        assert xo.value_and_grad(f, argnums)(1.0, 1.0) == (-1, expected)
    assert (xo.grad(f, 0)(1, 1), xo.grad(f, (0,))(1, 1)) == (1, (1,))
    for i in 0, 1:
        assert xo.grad(lambda xs, i=i: xs[i])([1.0, 1.0]) == [1 - i, i]


def test_the_same_graph_with_its_draws_in_another_order():
    def f(x, rng, order):
        first, second = [xo.dropout(x, 0.5, rng=rng) for _ in range(2)][::order]
        return (first - second).sum()

    x = normal(50)
    for order in 1, -1:
        value, _ = xo.value_and_grad(f)(x, np.random.default_rng(0), order)
        assert_same(value, f(x, np.random.default_rng(0), order))


def test_a_traced_value_has_no_numbers_outside_its_trace():
    kept = []
    f = xo.grad(lambda x: kept.append(x * 2) or (kept[0] * x).sum())
    assert_same(f(np.ones(2)), [4.0, 4.0])
    with ThreadPoolExecutor(1) as pool:
        in_a_thread = xo.grad(lambda x: pool.submit(np.asarray, x).result().sum())
        for call in kept[0].eval, lambda: f(np.ones(2)), lambda: in_a_thread(np.ones(2)):
            with pytest.raises(TypeError, match="argument of grad"):
                call()


def test_an_error_quotes_the_line_of_this_call():
    def first(x, i):
        return x[i].sum()  # first

    def second(x, i):
        return x[i].sum()  # second

    for f in first, second:
        with pytest.raises(IndexError, match=f"# {f.__name__}"):
            xo.grad(f)(np.ones(2), np.array([5]))


def test_a_long_plan_runs_in_pieces_and_still_quotes_its_lines():
    def f(x, i):
        for _ in range(1200):
            x = np.sin(x)
        return x[i]  # picks

    run, x = xo.jit(f), normal(3)
    assert_same(run(x, np.array([2])), f(x, [2]))
    with pytest.raises(IndexError, match="# picks"):
        run(x, np.array([3]))
