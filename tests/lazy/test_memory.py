import tracemalloc

import numpy as np
import pytest

import xentops as xo

from .helpers import assert_like_numpy, assert_same, normal


def chain(x):
    for _ in range(5):
        x = np.tanh(2 * x + 1).T.reshape(x.shape[::-1])
    return xo.softmax(np.where(True, x, 0))


def right_leaning_sum(x):
    total = x * 2
    for i in range(1, 20):
        total = np.sin(x + i) + total
    return total


def loss(x):
    return xo.value_and_grad(lambda z: xo.cross_entropy(z, np.zeros(len(z), int)))(x * x)


@pytest.mark.parametrize(("f", "buffers"), [(chain, 1), (right_leaning_sum, 2), (loss, 1)])
def test_peak_memory(f, buffers, set_threads):
    set_threads(2)
    x, run = normal(600, 1000), xo.jit(f)
    run(x)
    tracemalloc.start()
    run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (buffers + 0.1) * x.nbytes
    assert 0 <= xo.explain(f, x).peak_bytes / x.nbytes - buffers < 0.1  # with the threads' blocks


@pytest.mark.parametrize(
    "case",
    [
        "y + y.T",
        "y[::-1] * y",
        "y - y[0]",
        "np.exp(y.T) + y",
        "np.exp(y.ravel()).reshape(3, 3) + y",
        "np.exp(np.broadcast_to(y[0], (3, 3))) + y",
        "xo.softmax(y, bias=y[0])",
        "xo.softmax_grad(y, y)",
        "np.where(y > 1, y, y.T)",
        "np.where(y > 1, 0, y) + np.where(y > 1, y * y, y[0])",
        "np.where(m := y > 1, m, y > 2)",
    ],
)
def test_a_buffer_is_not_overwritten_while_a_view_needs_it(case):
    f = eval(f"lambda y: {case}")
    assert_like_numpy(lambda x: f(np.exp(x)), normal(3, 3))


def test_an_update_does_not_overwrite_its_own_values():
    f = xo.jit(lambda x: (y := x + 1).at[::-1].add(y))
    assert_same(f(np.arange(4)), [5, 5, 5, 5])


def test_results_are_arrays_of_their_own():
    constant = np.ones(3)

    def f(x):
        y = x + 1
        return (
            x,
            x[::-1],
            x * 1,
            y,
            y,
            y[None],
            constant,
            np.zeros_like(x),
            np.broadcast_to(y, (2, 3)),
        )

    run, x = xo.jit(f), normal(3)
    for result in run(x):
        result += 1
    for result in run(x):
        result *= 0
    for actual, expected in zip(run(x), f(normal(3)), strict=True):
        assert_same(actual, expected)
    arrays = [x, constant, *run(x), *run(x)]
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


def test_memory_that_a_custom_op_keeps_or_returns_is_left_alone():
    kept, table = [], np.ones(3)
    lookup = xo.custom_op(lambda x: kept.append(x) or table, lambda shape: shape)
    result = xo.jit(lambda x: (lookup(y := x + 1) * 2) + y * 3)(np.zeros(3))
    assert (result.tolist(), kept[0].tolist(), table.tolist()) == ([5] * 3, [1] * 3, [1] * 3)


def test_a_row_picked_by_a_number_is_not_a_view():
    x = np.ones((3, 3))
    for i in 1, np.int64(1):
        assert_same(xo.jit(lambda x, i: x[i] * 2 + x[i - 1] * 3)(x, i), np.full(3, 5.0))
    assert (x == 1).all()
