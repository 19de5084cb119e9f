"""The promised bound, (8 + max - min) * eps, against mpmath on every CPU target."""

import mpmath
import numpy as np
import pytest

import xentops as xo

pytestmark = pytest.mark.usefixtures("target")
# Short rows, whole tiles, retained blocks and blocks that are computed twice.
LENGTHS = [2, 3, 10, 33, 1000, 70_001, 1_200_000]


def make_row(kind, length, dtype, rng):
    """A row of at most 150 distinct values, so that mpmath has little to do."""
    spread = {"flat": 1e-3, "normal": 1, "wide": 15, "rising": 3, "confident": 0.5, "offset": 2}
    values = rng.standard_normal(150) * spread[kind] + (1e4 if kind == "offset" else 0)
    row = rng.choice(values, length)
    if kind == "rising":
        row.sort()
    if kind == "confident":
        row[rng.integers(length)] = rng.uniform(15, 70)
    return row.astype(dtype)


@mpmath.workdps(60)
def exact(row):
    """Return log p, p and p - 1, each as the sum of two float64 arrays."""
    values, inverse, counts = np.unique(row, return_inverse=True, return_counts=True)
    shifted = [mpmath.mpf(float(value)) - float(values[-1]) for value in values]
    log_sum = mpmath.log(mpmath.fdot(map(mpmath.exp, shifted), counts.tolist()))
    return [
        np.array([[float(n), float(n - float(n))] for n in numbers])[inverse].T
        for function in (mpmath.mpf, mpmath.exp, mpmath.expm1)
        for numbers in [[function(value - log_sum) for value in shifted]]
    ]


def error_in_eps(actual, expected):
    info = np.finfo(actual.dtype)
    error = np.abs((actual - expected[0]) - expected[1])
    error = np.where(np.abs(expected[0]) < info.tiny, error - info.tiny, error)
    return np.max(error / np.maximum(np.abs(expected[0]), info.tiny)) / info.eps


def errors(kind, length, dtype, across, rng):
    """Return each result's largest error, and the bound."""
    row = make_row(kind, length, dtype, rng)
    log_p, p, p_minus_1 = exact(row)
    # One row of several, which lie side by side if the vectors are to run across them.
    copies = max(min(2_000_000 // length, 40), 2)
    x = np.tile(row, (copies, 1)).copy("F" if across else "C")
    found = {
        "softmax": error_in_eps(xo.softmax(x)[-1], p),
        "log_softmax": error_in_eps(xo.log_softmax(x)[-1], log_p),
    }
    labels = np.resize([row.argmin(), row.argmax()], copies)
    losses, grad = xo.cross_entropy_and_grad(x, labels, reduction="none")
    found["loss"], found["gradient"] = error_in_eps(-losses, log_p[:, labels]), 0
    for label, own_grad in zip(labels[:2], grad, strict=False):
        expected = np.where(np.arange(length) == label, p_minus_1, p)
        found["gradient"] = max(found["gradient"], error_in_eps(own_grad, expected))
    return found, 8 + float(np.ptp(row))


@pytest.mark.parametrize("kind", ["flat", "normal", "wide", "rising", "confident", "offset"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("across", [False, True])
def test_the_bound(kind, dtype, across):
    rng = np.random.default_rng(0)
    for length in LENGTHS if kind in ("flat", "rising") else LENGTHS[:-1]:
        found, bound = errors(kind, length, dtype, across, rng)
        assert max(found.values()) <= bound, (length, found)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_terms_too_small_to_be_normal_still_add_up(dtype):
    row = np.full(100_001, np.log(np.finfo(dtype).tiny) - 5, dtype)
    row[0] = 0
    with mpmath.workdps(30):
        expected = float(100_000 * mpmath.exp(float(row[1])))
    np.testing.assert_allclose(xo.cross_entropy(row, 0), expected, rtol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("depth", [*range(10, 100, 7), np.inf])
def test_the_smallest_normal_loss_beside_terms_far_below_it(dtype, depth):
    row = np.full(300_000, np.log(np.finfo(dtype).tiny) - depth, dtype)
    row[:2] = 0, np.log(np.finfo(dtype).tiny) + 0.5
    with mpmath.workdps(30):
        expected = float(mpmath.exp(float(row[1])) + (len(row) - 2) * mpmath.exp(float(row[2])))
    bound = (8 - row[1]) * np.finfo(dtype).eps
    np.testing.assert_allclose(xo.cross_entropy(row, 0), expected, rtol=bound)
    np.testing.assert_allclose(xo.log_softmax(row)[0], -expected, rtol=bound)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mean_of_many_rows_keeps_its_digits(dtype):
    x = np.tile(np.array([0.3, -1.1], dtype), (3_000_000, 1))
    weights = np.full(len(x), 0.1, dtype)
    expected = float(mpmath.log1p(mpmath.exp(mpmath.mpf(float(x[0, 1])) - float(x[0, 0]))))
    for options in ({}, {"sample_weight": weights}):
        loss = xo.cross_entropy(x, np.zeros(len(x), int), **options)
        np.testing.assert_allclose(loss, expected, rtol=8 * np.finfo(dtype).eps)
