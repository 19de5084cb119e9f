import inspect
import itertools

import mpmath
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops import special

NAMES = ["softmax", "log_softmax", "logsumexp"]
SPECIAL_VALUES = [0.0, 1.0, -np.inf, np.inf, np.nan]


def assert_as_scipy(name, *args, **options):
    with np.errstate(all="ignore"):
        expected = getattr(scipy.special, name)(*args, **options)
    actual = getattr(special, name)(*args, **options)
    assert type(actual) is type(expected)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for ours, theirs in pairs:
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        # SciPy rounds the phase of a clongdouble to float64.
        tolerance = 50 * np.finfo("d" if ours.dtype == "G" else ours.dtype).eps
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def sample(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 3j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_signatures(name):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(special, name), getattr(scipy.special, name))
    )
    assert ours == theirs


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", "lefdgFDG")
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
def test_values_and_types(name, dtype, axis):
    assert_as_scipy(name, sample((3, 4, 5), dtype), axis)


@pytest.mark.parametrize("dtype", "fdgFDG")
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("return_sign", [False, True])
def test_weights(dtype, keepdims, return_sign):
    a, b = sample((4, 1, 3), dtype), sample((2, 3), dtype, seed=1)
    assert_as_scipy("logsumexp", a, -1, b, keepdims, return_sign)


@pytest.mark.parametrize("dtype", "?blefdgFD")
def test_weights_promote(dtype):
    for b in [*(np.ones(3, d) for d in "?hlefdgF"), 2, 2.0, 2j, [1, 2, 3], np.float64(2)]:
        assert_as_scipy("logsumexp", np.array([1, 0, 1], dtype), b=b)
    for a in (1, 1.0, 1j):
        assert_as_scipy("logsumexp", a, b=np.ones(2, dtype))


@pytest.mark.parametrize("a", [3, 1.5, 2j, np.float32(2), np.array(2.0)])
@pytest.mark.parametrize("axis", [None, 0, -1, ()])
def test_scalars(a, axis):
    for name in NAMES:
        assert_as_scipy(name, a, axis)
    assert_as_scipy("logsumexp", a, axis, keepdims=True, return_sign=True)


@pytest.mark.parametrize("dtype", "fdg")
def test_infinity_and_nan(dtype):
    rows = np.array(list(itertools.product(SPECIAL_VALUES, repeat=2)), dtype)
    assert_as_scipy("softmax", rows, 1)
    assert_as_scipy("logsumexp", rows, 1)
    rows = rows[~(rows == np.inf).any(1)]
    assert_as_scipy("log_softmax", rows, 1)
    for b in itertools.product([1, -1], repeat=2):
        assert_as_scipy("logsumexp", rows, 1, np.array(b, dtype))
        assert_as_scipy("logsumexp", rows, 1, np.array(b, dtype), return_sign=True)


@pytest.mark.parametrize("dtype", "fdg")
def test_signs_of_infinite_sums(dtype):
    rows = np.array([[np.inf, 0], [0, np.inf], [np.inf, np.inf]], dtype)
    assert_array_equal(
        special.logsumexp(rows, 1, np.array([1, -1], dtype), return_sign=True),
        [[np.inf, np.inf, np.nan], [1, -1, np.nan]],
    )


@pytest.mark.parametrize("dtype", "efdg")
def test_infinities_of_opposite_weight_never_cancel(dtype):
    weights = np.array(list(itertools.product([2, 0, -1], repeat=3)), dtype)
    with np.errstate(invalid="ignore"):
        total = np.where(weights == 0, 0, weights * np.inf).sum(1)
    expected = np.where(total == 0, -np.inf, np.abs(total)), np.sign(total)
    a = np.full(3, np.inf, dtype)
    assert_array_equal(special.logsumexp(a, 1, weights, return_sign=True), expected)
    assert np.isnan(special.logsumexp(a, b=np.array([2, 2, -1], dtype)))


def test_complex_infinities():
    for other in (complex(-np.inf, 0), complex(-np.inf, 2), complex(np.inf, 0)):
        assert_as_scipy("logsumexp", [1 + 2j, other])
    assert special.logsumexp(np.full(2, -np.inf, complex)) == -np.inf


def test_empty_sums():
    assert_as_scipy("logsumexp", [])
    assert_as_scipy("logsumexp", np.zeros((3, 0), np.float32), 1)
    assert special.logsumexp([], return_sign=True) == (-np.inf, 0)


@pytest.mark.parametrize("dtype", "dgD")
def test_where_scipy_is_wrong(dtype):
    tiny = float(mpmath.log1p(mpmath.exp(-40)))
    assert_allclose(special.log_softmax(np.array([0, -40], dtype))[0], -tiny, rtol=1e-14)
    assert special.logsumexp(np.array([1000, 1000, 999], dtype), b=[1, -1, 1]) == 999
    assert special.logsumexp(np.array([np.nan, np.inf], dtype), b=[0, 0]) == -np.inf
    assert_array_equal(
        special.softmax(np.ma.array([0, 9, 0], dtype, mask=[0, 1, 0])), [0.5, 0, 0.5]
    )


def test_narrow_dtypes_neither_wrap_nor_overflow():
    assert_allclose(special.softmax(np.uint8([1, 2, 3])), scipy.special.softmax([1.0, 2.0, 3.0]))
    assert special.logsumexp(np.zeros(70_000, np.float16)) == np.float16(np.log(70_000))


def test_longdouble_keeps_its_digits():
    x = sample((50,), "g") / 3
    with mpmath.workprec(200):
        exact = mpmath.log(sum(mpmath.exp(mpmath.mpf(n) / d) for n, d in map(ratio, x)))
        n, d = ratio(special.logsumexp(x))
        assert abs(mpmath.mpf(n) / d / exact - 1) < 4 * float(np.finfo("g").eps)


def test_clongdouble_keeps_its_phase():
    x = sample((5,), "G")
    assert_allclose(special.logsumexp(x), np.log(np.exp(x).sum()), rtol=20 * np.finfo("g").eps)


def ratio(value):
    return value.as_integer_ratio()


@pytest.mark.parametrize("dtype", "gD")
def test_options_on_the_numpy_path(dtype):
    x, bias, where = sample((3, 4), dtype), sample((4,), dtype, 1), np.array([1, 0, 1, 1], bool)
    z = (x * -0.5 + bias)[:, where]
    options = {"scale": -0.5, "bias": bias, "where": where}
    assert_allclose(xo.softmax(x, **options)[:, where], scipy.special.softmax(z, 1))
    assert_allclose(xo.log_softmax(x, **options)[:, where], scipy.special.log_softmax(z, 1))
    assert_allclose(xo.logsumexp(x, 1, **options), scipy.special.logsumexp(z, 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_python_numbers_beyond_the_arrays_range_keep_their_value(dtype):
    ones = np.ones(2, dtype)
    for b in (1e300, 1e-300, 10**50):
        assert np.isclose(xo.special.logsumexp(ones, b=b), 1 + np.log(2.0 * b))
    assert xo.special.logsumexp(1e300, b=ones) == 1e300
    for b in (0, 1e-5, 2, np.inf):
        assert xo.special.logsumexp(ones, b=b).dtype == dtype
