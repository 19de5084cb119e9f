"""Entropy's accuracy, special rows and rewrites. test_every_op.py has what all ops share."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr, xlogy

import xentops as xo

from .lazy.helpers import assert_gradients, assert_like_numpy, normal

INF, NAN = np.inf, np.nan
both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def value_and_gradient(x, axis=-1, upstream=1, **options):
    gradient = xo.grad(lambda x: (xo.entropy(x, axis, **options) * upstream).sum())
    return xo.entropy(x, axis, **options), gradient(x)


def exact(values, counts):
    """For a row that has each value `counts` times: the entropy, its slopes and their terms."""
    with mpmath.workdps(350):
        powers = [mpmath.exp(float(value)) for value in values]
        total = mpmath.fdot(powers, counts)
        p = [(power / total, mpmath.log(power / total)) for power in powers]
        h = -mpmath.fdot([q * log for q, log in p], counts)
        return float(h), *np.array([[-q * (log + h), q * (h - log)] for q, log in p], float).T


@both_precisions
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("repeats", [1, 30, 100_000])
@pytest.mark.parametrize("lead", [0, 0.25, 5, 30, 75])
def test_the_bound(dtype, lead, repeats):
    lead *= 8 if dtype is np.float64 and lead > 30 else 1
    values, counts = np.append(normal(4, seed=repeats), lead).astype(dtype), [repeats] * 4 + [1]
    h, slopes, sizes = exact(values, counts)
    bound = (8 + np.ptp(values)) * np.finfo(dtype).eps
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(5), counts))
    row, absent = values[order], np.arange(0, len(order), 3)
    padded = np.insert(row, absent, NAN)
    inside = ~np.isnan(padded)
    for x, axis, where, present in [
        (row, 0, None, ...),
        (np.stack([row] * 3, 1), 0, None, np.s_[:, 1]),
        (padded, 0, inside, inside),
        (np.where(inside, padded, -INF), 0, None, inside),
    ]:
        found, gradient = value_and_gradient(x, axis, where=where)
        assert_allclose(found, h, rtol=bound)
        assert np.all(abs(gradient[present] - slopes[order]) <= bound * sizes[order])
        assert present is not inside or not gradient[~inside].any()


@both_precisions
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("classes", [3, 200_000])
def test_special_rows(dtype, classes):
    x, top = np.full((7, classes), -INF, dtype), np.finfo(dtype).max
    x[:6, [0, -1]] = [[1, 1], [-INF, 3], [-top, top], [0, 0], [0, INF], [NAN, 0]]
    h, gradient = value_and_gradient(x, where=np.arange(7)[:, None] != 3)
    assert_allclose(h, [np.log(2), 0, 0, 0, NAN, NAN, NAN], rtol=2e-7)
    assert not np.signbit(h[:4]).any()
    assert not gradient[:4].any()
    assert np.isnan(gradient[4:6, [0, -1]]).all()
    assert not value_and_gradient(x, upstream=np.zeros(7, dtype))[1].any()
    assert_array_equal(xo.entropy(x[:, :0]), 0)


def test_what_is_absent_has_no_curvature():
    x, where = np.array([[0, NAN, 1, -INF], [NAN] * 4]), np.array([True, False, True, True])

    def curvature(x, **options):
        gradient = xo.grad(lambda x: xo.entropy(x, **options)[0])
        return xo.grad(lambda x: gradient(x)[0, 0])(x)

    expected = np.zeros((2, 4))
    expected[:1, ::2] = curvature(x[:1, ::2])
    assert_allclose(curvature(x, where=where), expected)


def test_three_derivatives_with_a_lazy_scale():
    arrays = normal(3, 4), normal(4), np.array(0.7)
    assert_gradients(lambda x, b, s: xo.entropy(x, bias=b, scale=s), *arrays, order=3)


@pytest.mark.parametrize("dtype", [np.float16, ">f4"])
def test_the_gradient_of_other_dtypes(dtype):
    x = normal(3, 4).astype(dtype)
    expected = value_and_gradient(x.astype(float), scale=2)[1]
    assert_allclose(value_and_gradient(x, scale=2)[1], expected, atol=1e-3)


def by_hand(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


SPELLINGS = [
    lambda x: -(by_hand(x) * np.log(by_hand(x))).sum(1),
    lambda x: (np.log(by_hand(x)) * -by_hand(x)).sum(-1, keepdims=True)[:, 0],
    lambda x: (-(xo.softmax(x) * xo.log_softmax(x, 1))).sum(1),
    lambda x: -(np.exp(xo.log_softmax(x)) * xo.log_softmax(x)).sum(1),
    lambda x: entr(by_hand(x - x.max(1, keepdims=True))).sum(1),
    lambda x: -xlogy(xo.softmax(x), xo.softmax(x)).sum(1),
]


@both_precisions
@pytest.mark.parametrize("f", SPELLINGS)
def test_every_spelling_is_as_stable_as_the_function(f, dtype):
    x = np.array([[1000, 960, -INF], [-1000, -1001, -3000]], dtype)
    h, gradient = value_and_gradient(x)
    assert_array_equal(xo.jit(f)(x), h)
    assert_array_equal(xo.grad(lambda x: f(x).sum())(x), gradient)


@pytest.mark.parametrize("classes", [0, 1, (0, 2), None])
@pytest.mark.parametrize("axes", [0, 1, (0, 1), (0, 2), (1, 2), None])
def test_sums_over_any_axes(classes, axes):
    assert_like_numpy(lambda x: entr(xo.softmax(x, classes)).sum(axes), normal(3, 3, 3))


def test_the_kernel_takes_in_scale_bias_and_mask():
    def f(x, b):
        return entr(xo.softmax(np.where([True, False, True], x / 2 + b, -INF))).sum(1)

    arrays = normal(4, 3), normal(3)
    assert {"absorb_mask", "absorb_bias", "absorb_scale"} <= set(xo.explain(f, *arrays).rewrites)
    assert_like_numpy(f, *arrays, named=False)
