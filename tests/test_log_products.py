"""logmatmulexp over wide ranges, and the rewrites that lead to it."""

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

from . import reference_chains as reference
from .lazy.helpers import assert_gradients, assert_like_numpy, normal
from .reference import wide
from .strategies import any_layout, generators

SHAPES = [
    ((5, 7), (7, 3)),
    ((200, 3), (3, 21)),
    ((3, 2), (2, 410)),
    ((6, 1100), (1100, 9)),
    ((37, 2, 3), (37, 3, 2)),
    ((20, 1, 2, 140), (2, 140, 2)),
    ((9, 11), (3, 11, 1)),
    ((4, 1, 5), (5, 20)),
]


def hostile(rng, shape, dtype):
    x = rng.choice([1, 20, 1000]) * rng.standard_normal(shape)
    return any_layout(
        np.where(rng.random(shape) < rng.choice([0, 0.6]), -np.inf, x).astype(dtype), rng
    )


def bound(a, b):
    """That of docs/chains.md."""
    size = sum(np.max(abs(x), where=np.isfinite(x), initial=0) for x in (a, b))
    return 4 * np.finfo(a.dtype).eps * (4 + size)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("shapes", SHAPES)
@settings(max_examples=6)
@given(generators)
def test_values_and_gradients_over_any_range(shapes, rng):
    dtype = rng.choice(["f", "d"])
    a, b = (hostile(rng, shape, dtype) for shape in shapes)
    y = reference.logmatmulexp(a, b)
    assert_allclose(xo.logmatmulexp(a, b), y.astype(float), rtol=0, atol=bound(a, b))
    g = (rng.random(y.shape) * (rng.random(y.shape) < 0.8)).astype(dtype)
    found = xo.grad(
        lambda a, b: np.where(g > 0, xo.logmatmulexp(a, b), 0).ravel() @ g.ravel(), (0, 1)
    )
    terms = (
        wide(a)[..., None] + wide(b)[..., None, :, :] - np.where(y > -np.inf, y, 0)[..., None, :]
    )
    shares = np.exp(terms) * g[..., None, :]
    with np.errstate(invalid="ignore"):
        gradients = found(a, b)
    for x, wanted in zip(gradients, (shares.sum(-1), shares.sum(-3)), strict=True):
        wanted = wanted.sum(tuple(range(wanted.ndim - x.ndim)))
        wanted = wanted.sum(tuple(i for i, n in enumerate(x.shape) if n == 1), keepdims=True)
        assert_allclose(x, wanted.astype(float), rtol=bound(a, b), atol=1e4 * np.finfo(dtype).tiny)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("scale", [0.01, 5, 300])
def test_against_mpmath(dtype, scale):
    a, b = (scale * normal(2, 150)).astype(dtype), (scale * normal(150, 2)).astype(dtype)
    with mpmath.workdps(40):
        left, right = (mpmath.matrix(x.tolist()).apply(mpmath.exp) for x in (a, b))
        expected = np.array((left * right).apply(mpmath.log).tolist(), float)
    assert_allclose(xo.logmatmulexp(a, b), expected, rtol=0, atol=bound(a, b))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("copies", [1, 2])
def test_terms_that_a_shift_by_maxima_loses(copies):
    found = xo.logmatmulexp([[0, -1000]] * copies, [[-1000] * copies, [0] * copies])
    assert_allclose(found, np.full((copies, copies), -999.3068528194401), rtol=2e-16)


def test_a_million_float32_terms():
    a, b = np.zeros((2, 1_000_000), "f"), np.zeros((1_000_000, 2), "f")
    a[:, 0] = 0.3
    assert_allclose(xo.logmatmulexp(a, b), np.log(999_999 + np.exp(0.3)), atol=bound(a, b))


@pytest.mark.usefixtures("target")
def test_infinities_nan_and_empty_sums():
    a = np.array([[0, np.inf], [np.nan, 0], [-np.inf, -np.inf], [0, 1]])
    b = np.array([[0, 0, -np.inf], [1, -np.inf, -np.inf]])
    with np.errstate(all="ignore"):
        assert_allclose(xo.logmatmulexp(a, b), np.log(np.exp(a) @ np.exp(b)))
    for m in (1, 3):
        assert_array_equal(xo.logmatmulexp(np.ones((m, 0)), np.ones((0, 2))), [[-np.inf] * 2] * m)
    assert xo.logmatmulexp(np.ones((0, 3, 2)), np.ones((2, 4))).shape == (0, 3, 4)
    with pytest.raises(xo.ShapeError, match=r"logmatmulexp: shapes \(4, 2\) and \(4, 2\)"):
        xo.logmatmulexp(a, a)


def test_the_gradient_of_a_row_that_is_masked_with_a_large_number():
    a, b = np.full((2, 4), -1e9, "f"), 10 * normal(4, 3).astype("f")
    found = xo.grad(lambda b: xo.logmatmulexp(a, b).sum())(b)
    assert_allclose(found, 2 * xo.softmax(b, axis=0), rtol=1e-5)


def test_three_derivatives():
    assert_gradients(xo.logmatmulexp, normal(2, 3, 4), normal(4, 2), order=3)
    assert_gradients(xo.logmatmulexp, normal(3, 4), normal(2, 4, 2), order=3)


def fires(rule, f, *args):
    return rule in str(xo.explain(xo.jit(f), *args))


PRODUCTS = {
    "right": lambda a, b: np.log(np.exp(a) @ b),
    "left": lambda a, b: np.log(b.T @ np.exp(a).T),
    "vector": lambda a, b: np.log(np.exp(a[0]) @ b),
    "column": lambda a, b: np.log(np.dot(b.T, np.exp(a[0]))),
    "stack": lambda a, b: np.log(np.exp(a.reshape(2, 3, 5)) @ b),
    "both": lambda a, b: np.log(np.exp(a) @ np.exp(b)),
}


@pytest.mark.parametrize("f", PRODUCTS.values(), ids=PRODUCTS)
def test_log_of_a_product(f):
    a, b = normal(6, 5), np.abs(normal(5, 4)) + 3 * (np.arange(5) == 4)[:, None]
    b[0, 0], b[1, 1], b[2] = 0, -0.01, 0
    assert fires("fuse_logmatmulexp", f, a, b)
    assert_gradients(f, a, b)
    for shift in (-2000, 2000):
        assert_allclose(xo.jit(f)(a + shift, b), f(a, b) + shift, rtol=1e-14)
    b[:, 2], b[:, 3] = 0, -b[:, 3]
    with np.errstate(all="ignore"):
        assert_like_numpy(f, a, b)
        assert_like_numpy(f, a.astype("f"), np.sign(b).astype(np.int16))
        a[1, 2], a[2, 0], a[3], a[4, 2], b[3, 1] = np.nan, np.inf, -np.inf, np.inf, np.inf
        assert_like_numpy(f, a, b)


def test_a_zero_weight_hides_the_largest_exponent():
    a, b = np.array([[0.0, -1000], [0, -1]]), np.array([[0.0, 1], [2, -1]])
    expected = [[np.log(2) - 1000, 0], [np.log(2) - 1, np.log(1 - np.exp(-1))]]
    assert_allclose(xo.jit(PRODUCTS["right"])(a, b), expected, rtol=1e-15, atol=1e-15)


SUMS = {
    "matrices": lambda a, b: xo.logsumexp(a[..., None] + b, axis=-2),
    "by hand": lambda a, b: np.log(np.exp(b.T + a[:, None, :]).sum(-1, keepdims=True)),
    "first axis": lambda a, b: xo.logsumexp(b[:, :, None] + a.T[:, None, :], axis=0),
    "stacks": lambda a, b: xo.logsumexp(a.reshape(2, 12, 16, 1) + b[None, None], axis=2),
    "chain step": lambda a, b: xo.logsumexp(a[..., None] + b + a[:, None, :], axis=1),
}


@pytest.mark.parametrize("f", SUMS.values(), ids=SUMS)
def test_logsumexp_of_an_outer_sum(f):
    a, b = normal(24, 16), normal(16, 16)
    assert fires("logsumexp_as_product", f, a, b)
    assert_like_numpy(f, a, b)
    assert_gradients(f, a, b)


def test_sums_that_are_no_product_stay():
    a, b = normal(24, 16), normal(16, 16)
    for f in (
        lambda a, b: xo.logsumexp(a[..., None] + b, axis=-1),
        lambda a, b: xo.logsumexp(a[..., None] + b + a[..., None] ** 2, axis=1),
        lambda a, b: xo.logsumexp(np.tile(a, (20, 1)) + b[0], axis=1),
    ):
        assert not fires("logsumexp_as_product", f, a, b)
        assert_like_numpy(f, a, b, named=False)
