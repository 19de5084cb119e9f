"""Absent entries, and values at both ends of a dtype's range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

pytestmark = pytest.mark.usefixtures("target")
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
SHAPES = pytest.mark.parametrize(
    ("shape", "axis"), [((3000, 4), 1), ((70, 300), 1), ((300, 70), 0), ((2, 150_000), 1)]
)


@FLOATS
@SHAPES
def test_a_traced_sum_keeps_subnormals(dtype, shape, axis):
    x = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    x *= np.finfo(dtype).smallest_subnormal
    assert_array_equal(xo.jit(lambda x: x.sum(axis))(x), x.sum(axis))
    assert xo.jit(np.sum)(x) == x.sum() > 0


@FLOATS
@SHAPES
@pytest.mark.parametrize("junk", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("log", [False, True])
def test_gradients_skip_absent_entries(dtype, shape, axis, junk, log):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape)).astype(dtype)
    where = rng.random(shape) < 0.7
    y = (xo.log_softmax if log else xo.softmax)(x, axis, where=where)
    p = (np.exp(y) if log else y).astype(float)
    terms = where * (dy if log else p * dy)
    grad = (xo.log_softmax_grad if log else xo.softmax_grad)(y, np.where(where, dy, junk), axis)
    assert_allclose(grad, terms - p * terms.sum(axis, keepdims=True), atol=1e-5)
    assert not grad[~where].any()


@FLOATS
@SHAPES
@pytest.mark.parametrize("weighted", [False, True])
def test_smoothing_over_a_mask_of_the_lowest_number(dtype, shape, axis, weighted):
    rng, lowest, classes = np.random.default_rng(0), np.finfo(dtype).min, shape[axis]
    x = rng.standard_normal(shape).astype(dtype)
    np.moveaxis(x, axis, 0)[classes // 4 :] = lowest
    labels = np.zeros(shape[1 - axis], int)
    options = {"axis": axis, "label_smoothing": 0.1}
    if weighted:
        options |= {"class_weight": np.full(classes, 3), "sample_weight": labels + 100.0}
    loss, grad = xo.cross_entropy_and_grad(x, labels, **options)
    assert_allclose(loss, -0.1 * 0.75 * float(lowest), rtol=1e-5)
    _, expected = xo.cross_entropy_and_grad(np.maximum(x, -1e4), labels, **options)
    assert_allclose(grad, expected, rtol=1e-5)


@FLOATS
def test_logsumexp_looks_beneath_pairs_that_cancel(dtype):
    rng = np.random.default_rng(0)
    large = rng.uniform(100, 200, (500, 6))
    x = np.hstack([large, large, np.full((500, 1), 2)]).astype(dtype)
    b = np.array([1] * 6 + [-1] * 7, dtype)
    order = rng.permuted(np.tile(np.arange(13), (500, 1)), axis=1)
    value, sign = xo.logsumexp(np.take_along_axis(x, order, 1), 1, b=b[order], return_sign=True)
    assert_allclose(value, 2, rtol=1e-6)
    assert_array_equal(sign, -1)
