"""The entropy kernel, through its entry point."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from xentops.runtime.settings import KERNELS

pytestmark = [pytest.mark.usefixtures("target"), pytest.mark.parametrize("dtype", ["f4", "f8"])]
SHAPES = [((300, 5), 1), ((20, 700), 1), ((9000, 40), 0), ((50, 7, 12), 1), ((1, 500_000), 1)]


def entropy(x, axis=1, scale=1.0, bias=None, where=None, upstream=None):
    out, grad = np.empty(np.delete(x.shape, axis), x.dtype), np.empty_like(x)
    KERNELS[x.dtype.name].entropy(x, bias, where, upstream, out, grad, 1 << axis, scale, scale)
    return out, grad


def exact(values, counts):
    """Return the entropy and gradient of a row that has each value `counts` times."""
    with mpmath.workdps(400):
        powers = [mpmath.exp(float(value)) for value in values]
        p = [power / mpmath.fdot(powers, counts) for power in powers]
        h = -mpmath.fdot([q * mpmath.log(q) for q in p], counts)
        return float(h), [float(-q * (mpmath.log(q) + h)) for q in p]


@pytest.mark.parametrize("repeats", [1, 100_000])
@pytest.mark.parametrize("lead", [0.25, 5, 30, 80])
def test_a_dominant_logit_keeps_its_digits(dtype, lead, repeats):
    values, counts = np.array([-1, 0, lead, -0.5], dtype), [repeats, repeats, 1, repeats]
    h, slopes = exact(values, counts)
    out, grad = entropy(np.repeat(values, counts)[None])
    eps = np.finfo(dtype).eps
    assert_allclose(out, h, rtol=8 * eps)
    assert_allclose(grad[0], np.repeat(slopes, counts), rtol=50 * eps)


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_options_layouts_and_threads(dtype, shape, axis, set_threads):
    rng = np.random.default_rng(0)
    x = np.sort(rng.integers(-99, 99, shape) / 8, axis).astype(dtype)  # the maximum keeps rising
    bias, where = (rng.integers(0, 8, shape) / 8).astype(dtype), rng.random(shape) < 0.8
    upstream = rng.normal(size=np.delete(shape, axis))
    z = (0.5 * x + bias).astype(np.longdouble)
    e = np.exp(z) * where
    p = e / np.maximum(e.sum(axis, keepdims=True), 1e-300)
    terms = -p * np.log(np.where(where, p, 1))
    slopes = (terms - p * terms.sum(axis, keepdims=True)) * 0.5 * np.expand_dims(upstream, axis)
    x[~where] = np.nan
    set_threads(1)
    out, grad = entropy(x, axis, 0.5, bias, where, upstream)
    eps = np.finfo(dtype).eps
    assert_allclose(out, terms.sum(axis), rtol=16 * eps, atol=eps)
    assert_allclose(grad, slopes, rtol=16 * eps, atol=16 * eps * abs(slopes).max())
    set_threads(3)
    for ours, threaded in zip(
        (out, grad), entropy(x, axis, 0.5, bias, where, upstream), strict=True
    ):
        assert_array_equal(ours, threaded)


@pytest.mark.parametrize("classes", [3, 200_000])
def test_special_rows(dtype, classes):
    x = np.full((7, classes), -np.inf, dtype)
    top = np.finfo(dtype).max
    x[:6, [0, -1]] = [[1, 1], [-np.inf, 3], [-top, top], [0, 0], [0, np.inf], [np.nan, 0]]
    out, grad = entropy(x, where=np.arange(7)[:, None] != 3)
    assert_allclose(out, [np.log(2), 0, 0, 0, np.nan, np.nan, np.nan], rtol=2e-7)
    assert not np.signbit(out[:4]).any()
    assert not grad[:4].any()
    assert np.isnan(grad[4:6, [0, -1]]).all()
    assert not entropy(x, upstream=np.zeros(7))[1].any()
    assert_array_equal(entropy(x[:, :0])[0], 0)
