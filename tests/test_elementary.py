"""The vector functions against mpmath, and against NumPy and SciPy at special values."""

import functools

import mpmath as mp
import numpy as np
import pytest
from scipy import special

from xentops.runtime.settings import KERNELS

# name: (in mpmath, in NumPy or SciPy)
REFERENCES = {
    "exp": (mp.exp, np.exp),
    "expm1": (mp.expm1, np.expm1),
    "log": (mp.log, np.log),
    "log1p": (mp.log1p, np.log1p),
    "tanh": (mp.tanh, np.tanh),
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), special.expit),
    "softplus": (lambda x: mp.log1p(mp.exp(x)), lambda x: np.logaddexp(0, x)),
    "erf": (mp.erf, special.erf),
    "sqrt": (mp.sqrt, np.sqrt),
    "logaddexp": (lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))), np.logaddexp),
    "power": (mp.power, np.power),
}
BINARY = ("logaddexp", "power")

each_function = pytest.mark.parametrize("name", REFERENCES)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture
def apply(target, dtype):
    return KERNELS[dtype].elementary


def draw_operands(name, dtype, n):
    """Draw n values from each of several ranges: usual, up to overflow, and of any exponent."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    lowest, highest = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    exponents = rng.uniform(lowest, highest, n)
    signs = rng.choice([-1, 1], n)
    near_zero = signs * np.exp(rng.uniform(np.log(info.eps), 0, n))
    usual = [rng.uniform(-1, 1, n), rng.uniform(-7, 7, n), rng.uniform(-40, 40, n), near_zero]
    edges = [lowest + rng.uniform(-2, 40, n), highest - rng.uniform(0, 2, n)]
    if name in ("log", "log1p", "sqrt", "power"):
        x = [np.exp(v) for v in [*usual, exponents, *edges]]
        x = np.concatenate(x).clip(info.smallest_subnormal, info.max).astype(dtype)
        if name == "log1p":
            return [np.concatenate([x, -x[x < 1], (x - 1)[x > info.eps]])]
        if name != "power":
            return [x]
        x = x[x != 1]
        y = rng.choice(np.concatenate([*usual, exponents, *edges]), x.size) / np.log(x)
        negative = (rng.random(x.size) < 0.2) & (abs(y) > 100)
        return [np.where(negative, -x, x), np.where(negative, y.round(), y).astype(dtype)]
    x = np.concatenate([*usual, exponents, *edges, signs * np.exp(exponents)]).astype(dtype)
    return [x, rng.permutation(x)] if name == "logaddexp" else [x]


@functools.cache
def exact_results(name, dtype):
    """Return operands, and each result as a float64 and the ulps that this misses of it."""
    operands = draw_operands(name, dtype, 150)
    if name not in ("log", "log1p", "sqrt", "power"):  # mpmath is slow on exp(1e300)
        operands = [x.clip(-1e4, 1e4) for x in operands]
    with mp.workprec(100), np.errstate(over="ignore"):
        exact = [REFERENCES[name][0](*map(mp.mpf, row)) for row in np.transpose(operands).tolist()]
        nearest = np.array([float(value) for value in exact]).astype(dtype)
        sizes = abs(nearest)
        if name == "logaddexp":
            sizes = np.maximum(sizes, abs(np.maximum(*operands)))
        ulps = np.spacing(np.minimum(sizes, np.finfo(dtype).max * 0.75))
        rows = zip(exact, nearest.tolist(), ulps.tolist(), strict=True)
        return operands, nearest, ulps, np.array([float((e - n) / ulp) for e, n, ulp in rows])


def special_operands(name, dtype):
    info = np.finfo(dtype)
    odd = 2 / info.eps - 1
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 1e3, odd / 2, odd, odd + 1]
    x = np.array([*sizes, info.max, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x])
    return [grid.ravel() for grid in np.meshgrid(x, x)] if name in BINARY else [x]


@each_dtype
@each_function
def test_within_4_ulp_of_mpmath(name, dtype, apply):
    operands, nearest, ulps, missed = exact_results(name, dtype)
    result, finite = apply(name, *operands), np.isfinite(nearest)
    np.testing.assert_array_equal(result[~finite], nearest[~finite])
    assert abs((result[finite] - nearest[finite]) / ulps[finite] - missed[finite]).max() <= 4


@each_dtype
@each_function
def test_special_values_are_numpys(name, dtype, apply):
    operands = special_operands(name, dtype)
    with np.errstate(all="ignore"):
        expected = REFERENCES[name][1](*(x.astype(float) for x in operands)).astype(dtype)
    result, info = apply(name, *operands), np.finfo(dtype)
    np.testing.assert_allclose(result, expected, rtol=4 * info.eps, atol=0)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


@each_dtype
@each_function
def test_a_result_does_not_depend_on_its_neighbours(name, dtype, apply):
    operands = draw_operands(name, dtype, 150)
    rng = np.random.default_rng(1)
    among_special = [
        np.stack([x, rng.choice(unusual, x.size)], axis=1)
        for x, unusual in zip(operands, special_operands(name, dtype), strict=True)
    ]
    np.testing.assert_array_equal(apply(name, *among_special)[:, 0], apply(name, *operands))


@each_dtype
@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 7), (100_003,)])
def test_any_size_with_broadcasting(shape, dtype, apply):
    x = np.random.default_rng(2).uniform(0.5, 2, shape).T
    result = apply("power", x, 1.5)
    assert (result.shape, result.dtype) == (x.shape, dtype)
    np.testing.assert_allclose(result, x**1.5, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float64"])
@pytest.mark.parametrize("call", [("cos", 1.0), ("exp", 1.0, 2.0), ("power", 1.0)])
def test_unknown_function_or_wrong_operand_count(call, apply):
    with pytest.raises(ValueError, match="no elementary function"):
        apply(*call)
