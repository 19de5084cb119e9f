import numpy as np
import pytest
import scipy.special
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.core.broadcast import sum_to_shape

from . import reference
from .strategies import (
    BFLOAT16,
    DTYPES,
    FLOATS,
    any_layout,
    assert_close,
    broadcastable,
    generators,
    laid_out,
    random_axis,
    random_logits,
    random_options,
    random_shape,
    result_dtype,
)

pytestmark = pytest.mark.usefixtures("target")
INF, NAN = np.inf, np.nan
FAMILY = ["softmax", "log_softmax", "logsumexp"]


@pytest.mark.parametrize("name", FAMILY)
@given(rng=generators)
def test_matches_the_definition(name, rng):
    shape, dtype = random_shape(rng), DTYPES[rng.integers(8)]
    x, axis = random_logits(shape, dtype, rng), random_axis(len(shape), rng)
    options = random_options(shape, rng)
    if dtype.kind == "f" and rng.random() < 0.4:
        for special in rng.choice([-INF, -INF, INF, NAN], 2):
            x[rng.random(shape) < rng.choice([0.001, 0.05, 0.9])] = special
    expected = getattr(reference, name)(x, axis, **options)
    out = None
    if rng.random() < 0.4:
        out = any_layout(np.zeros(expected.shape, result_dtype(dtype)), rng)
    actual = getattr(xo, name)(x, axis, out=out, **options)
    assert actual.dtype == result_dtype(dtype) if out is None else actual is out
    assert_close(actual, expected, size=0.01 if name == "softmax" else 1)


@given(rng=generators)
def test_weighted_logsumexp_matches_scipy(rng):
    shape = random_shape(rng)
    x = random_logits(broadcastable(shape, rng, keep_rank=True), FLOATS[1], rng)
    b = any_layout(rng.choice([0.0, 0.5, 2.0, -1.0], broadcastable(shape, rng)), rng)
    axis, keepdims = random_axis(len(shape), rng), rng.random() < 0.5
    result, sign = xo.logsumexp(x, axis, b=b, keepdims=keepdims, return_sign=True)
    expected, size = (np.sum(w * np.exp(x), axis, keepdims=keepdims) for w in (b, np.abs(b)))
    assert np.all(np.abs(sign * np.exp(result) - expected) <= 1e-12 * size)
    positive = scipy.special.logsumexp(x, axis, np.abs(b), keepdims)
    assert_allclose(xo.logsumexp(x, axis, b=np.abs(b), keepdims=keepdims), positive, atol=1e-12)


@pytest.mark.parametrize("log", [False, True])
@given(rng=generators)
def test_gradients_match_the_definition(log, rng):
    shape, dtype = random_shape(rng), DTYPES[rng.integers(6)]
    axis = random_axis(len(shape), rng)
    forward = reference.log_softmax if log else reference.softmax
    y = any_layout(forward(rng.standard_normal(shape), axis).astype(float).astype(dtype), rng)
    dy = random_logits(shape, DTYPES[rng.integers(8)], rng)
    wide_y, wide_dy = reference.wide(y), reference.wide(dy)
    if log:
        expected = wide_dy - np.exp(wide_y) * wide_dy.sum(axis, keepdims=True)
    else:
        expected = wide_y * (wide_dy - (wide_y * wide_dy).sum(axis, keepdims=True))
    actual = (xo.log_softmax_grad if log else xo.softmax_grad)(y, dy, axis)
    assert actual.dtype == dtype
    assert_close(actual, expected, size=10)


@given(rng=generators)
def test_sum_to_shape(rng):
    shape = random_shape(rng)
    x, small = random_logits(shape, FLOATS[rng.integers(2)], rng), broadcastable(shape, rng)
    kept = (1,) * (len(shape) - len(small)) + small
    axes = tuple(i for i, n in enumerate(kept) if n == 1)
    assert_close(sum_to_shape(x, small), reference.wide(x).sum(axes).reshape(small), x.size**0.5)


@pytest.mark.parametrize("shape", [(300_000,), (3, 70_001), (70_001, 3), (3000, 70), (1100, 600)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_rows_with_empty_blocks_and_any_thread_count(shape, dtype, set_threads):
    rng = np.random.default_rng(0)
    x, axis = (rng.standard_normal(shape) * 3).astype(dtype), int(np.argmax(shape))
    np.moveaxis(x, axis, 0)[: max(shape) // 3] = -INF
    for name in FAMILY:
        results = []
        for threads in (1, 2, 3, 7):
            set_threads(threads)
            results.append(getattr(xo, name)(x, axis))
            assert_array_equal(results[0], results[-1])
        assert_close(results[0], getattr(reference, name)(x, axis), size=1e-6)


@pytest.mark.parametrize(
    "shape", [(9, 3, 4), (70, 5, 11), (41, 7, 17), (3, 9, 2, 250), (8, 1000, 4), (8, 2, 257)]
)
@pytest.mark.parametrize("dtype", DTYPES[2:6])
@pytest.mark.parametrize("layout", ["C", "sliced", "stepped"])
def test_classes_before_a_short_axis(shape, dtype, layout):
    rng = np.random.default_rng(0)
    x, bias = (laid_out(rng.standard_normal(shape).astype(dtype), layout, rng) for _ in range(2))
    labels = rng.integers(shape[-2], size=np.delete(shape, -2))
    for options in [{}, {"bias": bias, "where": rng.random(shape) < 0.8}, {"bias": bias[..., :1]}]:
        for name in FAMILY:
            expected = getattr(reference, name)(x, -2, **options)
            out = laid_out(np.zeros(expected.shape, dtype), layout, rng)
            assert_close(getattr(xo, name)(x, -2, out=out, **options), expected)
        options |= {"axis": len(shape) - 2, "reduction": "none"}
        expected = reference.cross_entropy(x, labels, **options)
        assert_close(xo.cross_entropy(x, labels, **options), expected)
    one_hot = np.arange(shape[-2])[:, None] == labels[..., None, :]
    gradient = xo.cross_entropy_and_grad(x, labels, axis=-2, reduction="sum")[1]
    assert_close(gradient, reference.softmax(x, -2) - one_hot)


@pytest.mark.parametrize("dtype", FLOATS)
def test_folds_of_every_length_fit_a_tile(dtype):
    for length in range(3, 530):
        x = np.random.default_rng(0).standard_normal((9, 1, length + 1)).astype(dtype)[..., 1:]
        assert_array_equal(xo.softmax(x, 1), np.ones(x.shape))
        assert_array_equal(xo.logsumexp(x, 1), x[:, 0])


def test_nan_makes_its_row_nan():
    assert np.isnan(xo.softmax([-INF, NAN, -INF])).all()
    assert np.isnan(xo.logsumexp([INF, NAN]))


def test_unsigned_input_does_not_wrap():
    assert_array_equal(xo.softmax(np.array([1, 2, 3], np.uint8)), xo.softmax([1.0, 2.0, 3.0]))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_sums_do_not_stall(dtype):
    result = xo.softmax(np.zeros(4096, dtype))
    assert result.dtype == dtype
    assert (result == 1 / 4096).all()


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16])
@pytest.mark.parametrize("step", [1, 2])
def test_every_half_precision_value_converts_exactly(dtype, step):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype).repeat(step)[::step, None]
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        expected = (exact * np.float32(0.7)).astype(dtype).astype(np.float32)
    out = np.zeros(2**16 * step, dtype)[::step]
    normal = ~(np.abs(exact[:, 0]) < 1e-37) | (exact[:, 0] == 0)
    result = xo.logsumexp(halves, 1, scale=0.7, out=out).astype(np.float32)
    assert_array_equal(result[normal], expected[normal, 0])


def test_very_long_columns_keep_their_digits():
    result = xo.softmax(np.ones((20_000_000, 2), np.float32), axis=0)
    assert result.min() == result.max() == pytest.approx(5e-8, rel=2e-7)


@pytest.mark.parametrize(
    ("x", "b", "expected"),
    [
        ([0, -40], None, 4.248354255291589e-18),
        ([-1000, -2], [1, 0], -1000),
        ([-1000, NAN, INF], [1, 0, 0], -1000),
        ([1000, 1000, 999], [1, -1, 1], 999),
        ([1000, 1000, 0], [1, -1, 1], 0),
        ([3000, 3000, 2000, 2000, -5], [1, -1, 2, -2, 1], -5),
        ([0, 0], [1e308, 1e308], np.log(1e308) + np.log(2)),
        ([0, -800], [1e-300, 1e300], np.log(1e300) - 800),
        ([0, -720], [1e-20, 1e300], np.log(1e-20 + np.exp(np.log(1e300) - 720))),
        ([0, 1, 1e4], [1.7e308, 1.7e308, 5e-324], 1e4 + np.log(5e-324)),
        ([0, 0, 1], [1.7e308, 1.7e308, 0], np.log(1.7e308) + np.log(2)),
        ([0, INF], [1, 5e-324], INF),
        ([0, INF, INF], [1, 1, -1], NAN),
        ([1, 1], [1, -1], -INF),
        ([1, 2], [1, -1], NAN),
        ([-INF, -INF], None, -INF),
        ([1, INF], None, INF),
        ([], None, -INF),
    ],
)
def test_logsumexp_values(x, b, expected):
    assert_allclose(xo.logsumexp(x, b=b), expected, rtol=1e-15)
    rows = np.broadcast_to(np.reshape(x, (-1, 1, 1)), (len(x), 3, 40))
    b = None if b is None else np.reshape(b, (-1, 1, 1))
    assert_allclose(xo.logsumexp(rows, 0, b=b), np.full((3, 40), expected), rtol=1e-15)


def test_b_promotes_as_in_scipy():
    x = np.ones(3, np.float32)
    for b in (2.0, 2, [1.0, 2.0, 3.0], np.ones(3, np.int64), np.ones(3, np.float16), 1j):
        assert xo.logsumexp(x, b=b).dtype == scipy.special.logsumexp(x, b=b).dtype


def test_rows_with_nothing_left():
    x, where = np.full((2, 3), NAN), np.zeros(3, bool)
    assert_array_equal(xo.softmax(x, where=where), np.zeros((2, 3)))
    assert_array_equal(xo.log_softmax(x, where=where), np.full((2, 3), -INF))
    assert_array_equal(xo.logsumexp(x, 1, where=where), [-INF, -INF])


def test_a_mask_acts_as_where():
    x = np.ma.array([1.0, NAN, 1.0, 5.0], mask=[0, 1, 0, 0])
    result = xo.softmax(x, where=[True, True, True, False])
    assert type(result) is np.ndarray
    assert_array_equal(result, [0.5, 0, 0.5, 0])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (0, 0), (2, 0, 3)])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_empty_input(shape, axis):
    x = np.zeros(shape)
    assert xo.softmax(x, axis).shape == xo.log_softmax_grad(x, x, axis).shape == shape
    assert_array_equal(xo.logsumexp(x, axis), np.full(x.sum(axis).shape, -INF), strict=True)


def test_scalars():
    results = xo.softmax(3.0), xo.log_softmax(3), xo.logsumexp(3.0), xo.softmax_grad(1.0, 2.0)
    assert results == (1, 0, 3, 0)
    assert all(type(result) is np.float64 for result in results)


def test_results_keep_the_memory_order():
    x = np.zeros((3, 4, 5), order="F")
    assert xo.softmax(x).flags.f_contiguous
    assert xo.logsumexp(x, 1).flags.f_contiguous
    assert xo.softmax(np.broadcast_to(np.zeros(5), (4, 5))).flags.c_contiguous


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, np.longdouble])
@pytest.mark.parametrize("name", FAMILY)
def test_complex_and_longdouble(name, dtype):
    real, imag = np.random.default_rng(0).standard_normal((2, 4, 5))
    x = (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)
    actual = getattr(xo, name)(x, 1, scale=0.5, bias=real[0])
    assert actual.dtype == dtype
    expected = getattr(scipy.special, name)(0.5 * x + real[0], axis=1)
    assert_allclose(actual, expected, atol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shift", [0, 1, -1, 700])
@pytest.mark.parametrize("length", [10, 700, 70_000])
def test_out_may_overlap_the_input(shift, length):
    memory = np.random.default_rng(0).standard_normal(3 * length + 1400)
    x, out = (memory[700 + i :][: 3 * length].reshape(3, length) for i in (0, shift))
    expected = xo.softmax(x, bias=x[0])
    assert xo.softmax(x, bias=x[0], out=out) is out
    assert_array_equal(out, expected)
    expected = xo.log_softmax(x)
    assert_array_equal(xo.log_softmax(x, out=x), expected)
    expected = xo.logsumexp(x, 0)
    assert_array_equal(xo.logsumexp(x, 0, out=x[1, ::-1]), expected[...])
