import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal
from scipy import stats

import xentops as xo

from .strategies import DTYPES, any_layout, broadcastable, generators, random_shape, result_dtype


def philox(counter, key):
    """Philox4x32-10 on arrays of 32-bit words, held as uint64."""
    (a, b, c, d), (k0, k1) = map(np.uint64, counter), map(int, key)
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (right >> half) ^ b ^ np.uint64(k0), (left >> half) ^ d ^ np.uint64(k1)
        b, d = right & low, left & low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def uniforms(seed, shape):
    """The numbers that a draw compares with p."""
    key = np.random.default_rng(seed).random(2).view(np.uint32)
    size = int(np.prod(shape))
    counters = np.arange((size // 32 + 1) * 8)
    words = np.array(philox((counters, 0 * counters, key[2], key[3]), key[:2]))
    ordered = words.reshape(2, 2, -1, 8).transpose(2, 0, 3, 1).ravel()
    return (ordered[:size].reshape(shape) + 0.5) / 2**32


def test_reference_is_the_published_generator():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


def any_shape(rng):
    return random_shape(rng) if rng.random() < 0.8 else tuple(rng.integers(1, 5, 7).tolist())


def expected_dropout(x, keep, p):
    dtype = result_dtype(x.dtype)
    compute = np.float64 if dtype.itemsize == 8 else np.float32
    with np.errstate(all="ignore"):
        return np.where(keep, x.astype(compute) / compute(1 - p), 0).astype(dtype)


@given(rng=generators)
def test_dropout_and_its_gradient(target, rng):
    shape, p, seed = any_shape(rng), rng.choice([0, 0.1, 0.5, 0.93, 1]), rng.integers(2**40)
    x = (rng.random(shape) * 100).astype(rng.choice(DTYPES))
    keep = uniforms(seed, shape) >= p
    y, mask = xo.dropout(any_layout(x, rng), p, rng=seed, return_mask=True)
    assert_array_equal(mask, keep, strict=True)
    assert_array_equal(y, expected_dropout(x, keep, p), strict=True)
    assert_array_equal(xo.dropout(any_layout(x, rng), p, rng=seed), y)
    assert_array_equal(xo.dropout_grad(any_layout(x, rng), any_layout(mask, rng), p), y)
    mask = any_layout(rng.random(broadcastable(shape, rng)) < 0.5, rng)
    expected = expected_dropout(x, mask & (p < 1), p)
    assert_array_equal(xo.dropout_grad(any_layout(x, rng), mask, p), expected)


@given(rng=generators)
def test_bernoulli(target, rng):
    shape, seed = any_shape(rng), rng.integers(2**40)
    p = np.asarray(rng.random(broadcastable(shape, rng)) * 2).clip(0, 1).astype(rng.choice(DTYPES))
    expected = uniforms(seed, shape) < p.astype(float)
    assert_array_equal(xo.bernoulli(any_layout(p, rng), shape, rng=seed), expected, strict=True)
    assert_array_equal(xo.bernoulli(np.broadcast_to(p, shape), rng=seed), expected)


def test_draws_look_independent():
    rng = np.random.default_rng(0)
    draws = np.array([xo.bernoulli(0.5, 1 << 18, rng=rng) for _ in range(2)]) * 2.0 - 1
    products = [draws[0], draws[0] * draws[1]]
    products += [draws[0] * np.roll(draws[0], lag) for lag in (1, 2, 16, 32, 1024)]
    assert np.abs(np.mean(products, axis=1)).max() < 4 / 2**9
    for p in (1e-4, 0.3, 0.999):
        assert stats.binomtest(int(xo.bernoulli(p, 10**6, rng=rng).sum()), 10**6, p).pvalue > 1e-4


def test_generators_advance_and_seeds_repeat():
    x = np.ones(200)
    rng = np.random.default_rng(5)
    first, second = xo.dropout(x, 0.5, rng=rng), xo.dropout(x, 0.5, rng=rng)
    assert (first != second).any()
    for same in (5, np.random.SeedSequence(5), np.random.PCG64(5), [5]):
        assert_array_equal(xo.dropout(x, 0.5, rng=same), first)
    assert (xo.dropout(x, 0.5) != xo.dropout(x, 0.5)).any()


def test_same_draw_for_any_thread_count(set_threads):
    x = np.ones((300, 1001), np.float32)
    for threads in (1, 3):
        set_threads(threads)
        for order in "CF":
            y, mask = xo.dropout(x.copy(order), 0.5, rng=1, return_mask=True)
            assert y.flags[order] and mask.flags[order]
            assert_array_equal(y, 2 * (uniforms(1, x.shape) >= 0.5))


def test_special_values(target):
    tiny = np.finfo(np.float32).smallest_subnormal
    x = np.tile(np.float32([np.nan, np.inf, -1, tiny]), 50)
    y, mask = xo.dropout(x, 0.5, rng=0, return_mask=True)
    assert not y[~mask].view(np.int32).any()
    assert_array_equal(y[mask], 2 * x[mask])
    assert not xo.dropout(x, 1).view(np.int32).any()


def test_scalars_and_empty_arrays():
    assert xo.dropout(3, 0.0, return_mask=True) == (3, True)
    assert type(xo.dropout(np.float32(3), 0.5)) is np.float32
    assert type(xo.dropout_grad(1.0, True, 0.5)) is np.float64
    assert xo.bernoulli(1) is np.True_
    assert xo.dropout(np.zeros((0, 3)), 0.5).shape == xo.bernoulli([], (3, 0)).shape[::-1] == (0, 3)


def test_no_hidden_copies():
    x = np.zeros((50, 60, 70), np.float16, "F")[:, ::2]
    tracemalloc.start()
    xo.dropout(x, 0.5, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("dropout", ([1.0], -0.1), ValueError, r"p must be in \[0, 1\], got -0.1"),
        ("dropout", ([1.0], 2), ValueError, "got 2"),
        ("dropout", ([1.0], np.nan), ValueError, "got nan"),
        ("dropout", ([1.0], [0.5, 0.5]), xo.ShapeError, "one number"),
        ("dropout", ([1.0], "half"), TypeError, "p has dtype"),
        ("dropout", ([1j], 0.5), TypeError, "x has dtype complex128"),
        ("bernoulli", ([[0.5, 1.5]],), ValueError, r"got 1.5 at \(0, 1\)"),
        ("bernoulli", ([0.5, np.nan],), ValueError, r"got nan at \(1,\)"),
        ("bernoulli", ([0.5, 0.5], 3), xo.ShapeError, "does not broadcast"),
        ("bernoulli", (0.5, -1), ValueError, "negative"),
        ("bernoulli", (0.5, 2.5), TypeError, "shape must be"),
        ("bernoulli", (0.5, (2**40, 2**40)), ValueError, "larger than any array"),
    ],
)
def test_errors_come_before_the_draw(name, arguments, error, message):
    rng = np.random.default_rng(0)
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(xo, name)(*arguments, rng=rng)
    assert rng.random() == np.random.default_rng(0).random()


def test_other_errors():
    with pytest.raises(TypeError, match=r"^dropout: rng must be"):
        xo.dropout([1.0], 0.5, rng=0.5)
    with pytest.raises(TypeError, match=r"^dropout_grad: mask has dtype float64"):
        xo.dropout_grad([1.0], [1.0], 0.5)
    with pytest.raises(xo.ShapeError, match=r"^dropout_grad: mask has shape"):
        xo.dropout_grad([1.0], [True, True], 0.5)
    with pytest.raises(ValueError, match=r"^dropout_grad: p must be"):
        xo.dropout_grad(np.ones(1), np.ones(1, bool), 1.5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_chances_at_the_edges(dtype):
    assert xo.bernoulli(np.array([-0.0, 0, 1], dtype)).tolist() == [False, False, True]
    zero, one = dtype(0), dtype(1)
    for bad in (np.nextafter(zero, -one), np.nextafter(one, 2 * one), np.nan, -np.nan, np.inf):
        with pytest.raises(ValueError, match=r"p must be in .* at \(1,\)"):
            xo.bernoulli(np.array([0.5, bad], dtype))


def test_chances_of_unknown_shape():
    p = pytest.importorskip("dask.array").ones(4)
    with pytest.raises(ValueError, match=r"^bernoulli: p has chunks of unknown size"):
        xo.bernoulli(p[p > 0])
