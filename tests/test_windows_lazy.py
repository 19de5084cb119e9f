"""Pooling, patches and draws in the lazy layer."""

import functools
import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.shape import as_size, substitute, window_count

from . import reference_windows as reference
from .lazy.helpers import normal
from .test_stack_examples import run

SHAPE = (2, 3, 7, 6)
INDICES = xo.max_pool2d(normal(*SHAPE), 3, 2, 1, return_indices=True)[1]
MASK = normal(*SHAPE, seed=1) > 0
AVERAGE = {"ceil_mode": True, "count_include_pad": False}
CALLS = {
    "max": (lambda x: xo.max_pool2d(x, 3, 2, 1, ceil_mode=True), SHAPE),
    "max and indices": (lambda x: np.add(*xo.max_pool2d(x, 2, return_indices=True)), SHAPE),
    "max grad": (lambda dy: xo.max_pool2d_grad(dy, INDICES, SHAPE), INDICES.shape),
    "mean": (lambda x: xo.avg_pool2d(x, (3, 2), 2, 1, **AVERAGE), SHAPE),
    "mean grad": (lambda dy: xo.avg_pool2d_grad(dy, SHAPE, 3, 2, 1, **AVERAGE), (2, 3, 4, 4)),
    "im2col": (lambda x: xo.im2col(x, (2, 3), (2, 1), 1, (3, 1)), SHAPE),
    "col2im": (lambda cols: xo.col2im(cols, SHAPE, 2, 2, 1), (2, 4, 4, 12)),
    "dropout grad": (lambda dy: xo.dropout_grad(dy, MASK, 0.25), SHAPE),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_of_a_plain_sum(name):
    """The upstream gradient is then a broadcast scalar."""
    f, shape = CALLS[name]
    x = normal(*shape).astype(np.float32)
    ones = np.ones(f(x).shape, np.float32)
    found = xo.grad(lambda x: f(x).sum())(x)
    assert found.dtype == np.float32
    assert_allclose(found, xo.grad(lambda x, w: (f(x) * w).sum())(x, ones), rtol=1e-6)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_symbolic_shapes_hold_for_every_size(ceil_mode):
    x = xo.placeholder("x", ("n", 3, "h", "w"))
    for kernel, stride, padding in itertools.product(range(1, 5), range(1, 5), range(4)):
        if padding >= kernel:
            continue
        shape = xo.max_pool2d(x, (kernel, 1), (stride, 1), (padding, 0), ceil_mode=ceil_mode).shape
        for h in range(1, 14):
            rows = reference.count(h, kernel, stride, padding, 1, ceil_mode)
            if rows > 0:
                assert substitute(shape, {"n": 2, "h": h, "w": 5}) == (2, 3, rows, 5)
                assert window_count(h, kernel, stride, padding, 1, ceil_mode) == rows


def test_symbolic_shapes_simplify():
    x, h = xo.placeholder("x", ("n", "c", "h", "w")), as_size("h")
    assert xo.im2col(x, 3, padding=1).shape == ("n", "h", "w", 9 * as_size("c"))
    assert xo.max_pool2d(xo.avg_pool2d(x, 2), 2).shape[2] == h // 4


def test_one_function_serves_every_size():
    x = xo.placeholder("x", ("n", 3, "h", "w"))
    cost = (xo.max_pool2d(x, 2, ceil_mode=True) ** 2).sum() + xo.im2col(x, 2).sum()
    counts = xo.col2im(xo.im2col(np.ones_like(x), 2), x.shape, 2)
    f = xo.function([x], xo.gradients(cost, x) - counts)
    for shape in [(1, 3, 2, 2), (2, 3, 7, 4)]:
        y, indices = xo.max_pool2d(normal(*shape), 2, ceil_mode=True, return_indices=True)
        assert_allclose(f(normal(*shape)), xo.max_pool2d_grad(2 * y, indices, shape), atol=1e-14)
    with pytest.raises(xo.ShapeError, match="im2col"):
        f(normal(1, 3, 1, 5))


def test_provable_errors_come_at_once():
    x = xo.placeholder("x", ("n", 3, 2, "w"))
    with pytest.raises(xo.ShapeError, match="larger than the padded image"):
        xo.avg_pool2d(x, 3)
    with pytest.raises(xo.ShapeError, match="cols has shape"):
        xo.col2im(x, x.shape, 1)


def test_value_and_gradient_pool_once():
    def cost(x):
        return (xo.max_pool2d(xo.max_pool2d(x, 2), 2) ** 2).sum()

    def pools(f):
        after = str(xo.explain(f, normal(*SHAPE))).partition("After")[2]
        return re.findall(r"= max_pool2d\(.*return_indices=(\w+)", after)

    assert pools(xo.value_and_grad(cost)) == ["True", "True"]
    assert pools(cost) == ["False", "False"]


X = np.ones(400)


@pytest.mark.parametrize("rng", [None, 3, np.random.default_rng(3)])
def test_every_evaluation_draws_afresh(rng):
    calls = [
        functools.partial(xo.jit(lambda x: xo.dropout(x, 0.5, rng=rng)), X),
        xo.jit(lambda: xo.dropout(X, 0.5, rng=rng)),
        xo.jit(lambda: xo.bernoulli(0.5, 400, rng=rng)),
        xo.dropout(xo.lazy(X), 0.5, rng=rng).eval,
        xo.bernoulli(xo.lazy(X) / 2, rng=rng).eval,
    ]
    for call in calls[3:] if rng == 3 else calls:  # a traced function repeats a seed's draw
        assert 100 < (call() != call()).sum() < 300


@pytest.mark.parametrize("rng", [None, np.random.default_rng(3)])
def test_two_draws_are_never_merged(rng):
    f = xo.jit(lambda x: xo.dropout(x, 0.5, rng=rng) - xo.dropout(x, 0.5, rng=rng))
    assert_array_equal(np.unique(f(X)), [-2, 0, 2])


def test_jit_draws_as_the_eager_code_does():
    def f(x, p, rng):
        first, mask = xo.dropout(x + 1, p, rng=rng, return_mask=True)
        return xo.bernoulli(p, x.shape, rng=rng), xo.dropout(first, 0.1, rng=rng), mask

    jitted = xo.jit(f)
    for seed, p in [(0, 0.5), (1, 0.25)]:
        ours, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
        for _ in range(2):
            assert_array_equal(jitted(X, p, ours), f(X, p, theirs))
        assert_array_equal(jitted(X, p, seed), f(X, p, seed))
    with pytest.raises(ValueError, match="p must be in"):
        jitted(X, 1.5, 0)


@pytest.mark.parametrize("wrap", [lambda f: f, xo.jit])
def test_the_gradient_uses_the_same_draw(wrap):
    weights = normal(400)
    for rng in (None, np.random.default_rng(0), np.random.default_rng(1)):
        f = wrap(xo.value_and_grad(lambda x, rng=rng: xo.dropout(x, 0.5, rng=rng) @ weights))
        (value, gradient), (_, other) = f(X), f(X)
        assert_allclose(value, gradient.sum())
        assert (gradient != other).any()


def test_cached_plans_follow_their_own_generator():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        found = xo.grad(lambda x, rng=rng: xo.dropout(x, 0.5, rng=rng).sum())(X)
        assert_array_equal(found, xo.dropout(X, 0.5, rng=seed))


def test_dropout_to_second_order():
    def cost(x, p):
        return (xo.dropout(x, p, rng=7) ** 3).sum()

    x, factors = normal(50), xo.dropout(np.ones(50), 0.2, rng=7)
    curvature = xo.grad(lambda x: xo.grad(cost)(x, 0.2).sum())(x)
    assert_allclose(curvature, 6 * x * factors**3)
    assert_allclose(xo.grad(cost, 1)(x, 0.2), (cost(x, 0.2 + 1e-7) - cost(x, 0.2)) / 1e-7, 1e-5)


def test_symbolic_draws():
    x = xo.placeholder("x", ("n", 5))
    mask = xo.bernoulli(0.5, x.shape, rng=2)
    assert_array_equal((x * mask).eval(x=np.ones((9, 5))), xo.bernoulli(0.5, (9, 5), rng=2))


def test_the_convolutional_network_learns(tmp_path):
    output = run("convnet.py", f"--plot={tmp_path / 'loss.png'}")
    assert float(re.search(r"([\d.]+)%", output)[1]) >= 97
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
