"""No derivative cancels, overflows, underflows or stalls where the true one is representable."""

import inspect
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sp

import xentops as xo

from .helpers import assert_same, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # values may overflow


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def density(x):
    return mp.exp(-x * x / 2) / mp.sqrt(2 * mp.pi)


def log_ndtr_slope(x):
    return -x - 1 / x if x < -1e9 else density(x) / mp.ncdf(min(x, 100))


def erfcx_slope(x):
    if x > 1e9:
        return -1 / mp.sqrt(mp.pi) / x**2
    return 2 * x * mp.exp(x * x) * mp.erfc(max(x, -100)) - 2 / mp.sqrt(mp.pi)


def beta_slope(a, b):
    return -b * mp.psi(1, a) if b < a * 1e-20 else mp.psi(0, a) - mp.psi(0, a + b)


INF = np.inf
# The function, its domain, and the derivative by its first argument.
RULES = {
    "sqrt": (np.sqrt, 0, INF, lambda x: 0.5 / mp.sqrt(x)),
    "cbrt": (np.cbrt, -INF, INF, lambda x: 1 / (3 * mp.cbrt(x * x))),
    "square": (np.square, -INF, INF, lambda x: 2 * x),
    "reciprocal": (np.reciprocal, -INF, INF, lambda x: -1 / x**2),
    "exp": (np.exp, -1e4, 1e4, mp.exp),
    "exp2": (np.exp2, -1e4, 1e4, lambda x: 2**x * mp.log(2)),
    "expm1": (np.expm1, -1e4, 1e4, mp.exp),
    "log": (np.log, 0, INF, lambda x: 1 / x),
    "log2": (np.log2, 0, INF, lambda x: 1 / x / mp.log(2)),
    "log10": (np.log10, 0, INF, lambda x: 1 / x / mp.log(10)),
    "log1p": (np.log1p, -1, INF, lambda x: 1 / (1 + x)),
    "sin": (np.sin, -INF, INF, mp.cos),
    "cos": (np.cos, -INF, INF, lambda x: -mp.sin(x)),
    "tan": (np.tan, -INF, INF, lambda x: mp.sec(x) ** 2),
    "sinh": (np.sinh, -1e4, 1e4, mp.cosh),
    "cosh": (np.cosh, -1e4, 1e4, mp.sinh),
    "tanh": (np.tanh, -INF, INF, lambda x: mp.sech(x) ** 2),
    "arcsin": (np.arcsin, -1, 1, lambda x: 1 / mp.sqrt(1 - x * x)),
    "arccos": (np.arccos, -1, 1, lambda x: -1 / mp.sqrt(1 - x * x)),
    "arctan": (np.arctan, -INF, INF, lambda x: 1 / (1 + x * x)),
    "arcsinh": (np.arcsinh, -INF, INF, lambda x: 1 / mp.sqrt(1 + x * x)),
    "arccosh": (np.arccosh, 1, INF, lambda x: 1 / mp.sqrt(x * x - 1)),
    "arctanh": (np.arctanh, -1, 1, lambda x: 1 / (1 - x * x)),
    "expit": (sp.expit, -INF, INF, lambda x: sigmoid(x) * sigmoid(-x)),
    "log_expit": (sp.log_expit, -INF, INF, lambda x: sigmoid(-x)),
    "logit": (sp.logit, 0, 1, lambda x: 1 / (x * (1 - x))),
    "erf": (sp.erf, -1e4, 1e4, lambda x: 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)),
    "erfc": (sp.erfc, -1e4, 1e4, lambda x: -2 / mp.sqrt(mp.pi) * mp.exp(-x * x)),
    "erfcx": (sp.erfcx, -1e4, INF, erfcx_slope),
    "ndtr": (sp.ndtr, -1e4, 1e4, density),
    "log_ndtr": (sp.log_ndtr, -INF, 1e4, log_ndtr_slope),
    "gamma": (sp.gamma, 0, 1e4, lambda x: mp.gamma(x) * mp.psi(0, x)),
    "gammaln": (sp.gammaln, 0, INF, lambda x: mp.psi(0, x)),
    "psi": (sp.psi, 0, INF, lambda x: mp.psi(1, x)),
    "entr": (sp.entr, 0, INF, lambda x: -1 - mp.log(x)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), -INF, INF, lambda x: sigmoid(x) * sigmoid(-x)),
    "softplus": (lambda x: np.log(1 + np.exp(x)), -INF, INF, sigmoid),
    "log1p(-sigmoid)": (lambda x: np.log1p(-sp.expit(x)), -INF, INF, lambda x: -sigmoid(x)),
    "log(1 - exp)": (lambda x: np.log(1 - np.exp(x)), -INF, 0, lambda x: -1 / mp.expm1(-x)),
    "log(expm1)": (lambda x: np.log(np.expm1(x)), 0, INF, lambda x: -1 / mp.expm1(-x)),
    "divide": (lambda b, a: a / b, -INF, INF, lambda b, a: -a / b**2),
    "power": (np.power, 0, 1e4, lambda a, b: b * a ** (b - 1)),
    "exponent": (lambda b, a: a**b, 0, 1e4, lambda b, a: a**b * mp.log(a)),
    "hypot": (np.hypot, -INF, INF, lambda a, b: a / mp.hypot(a, b)),
    "arctan2": (np.arctan2, -INF, INF, lambda a, b: b / (a * a + b * b)),
    "logaddexp": (np.logaddexp, -INF, INF, lambda a, b: sigmoid(a - b)),
    "logaddexp2": (np.logaddexp2, -INF, INF, lambda a, b: sigmoid((a - b) * mp.log(2))),
    "xlogy": (lambda b, a: sp.xlogy(a, b), 0, INF, lambda b, a: a / b),
    "rel_entr": (sp.rel_entr, 0, INF, lambda a, b: mp.log(a / b) + 1),
    "betaln": (sp.betaln, 0, INF, beta_slope),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", RULES)
def test_whole_range(name, dtype):
    f, low, high, slope = RULES[name]
    info, arity = np.finfo(dtype), len(inspect.signature(slope).parameters.keys() & {*"abx"})
    sizes = [*np.geomspace(8.0 * info.tiny, info.max / 8, 40 if arity == 1 else 8), 0.3, 3, 20, 80]
    sizes += [1 - info.eps, 1 + info.eps, 4.9, 5.1, 12, 40, 300, 700, 800] * (arity == 1)
    line = [x for size in sizes for x in (dtype(size), -dtype(size)) if low < x < high]
    points = np.array(list(itertools.product(line, repeat=arity)))
    found = xo.grad(lambda *xs: f(*xs).sum())(*points.T)
    assert found.dtype == dtype
    with mp.workdps(60):
        for point, value in zip(points.tolist(), found.tolist(), strict=True):
            true = slope(*map(mp.mpf, point))
            if abs(true) < float(info.max) / 4:
                # Rounding an exponent costs its size in eps.
                allowed = float(info.eps) * (64 + 4 * abs(mp.log(abs(true) + float(info.tiny))))
                assert abs(value - true) <= allowed * abs(true) + float(info.tiny), point


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.longdouble])
def test_slopes_of_tanh_and_sigmoid(target, dtype):
    x = np.linspace(-40, 40, 321).astype(dtype)
    expected = (np.cosh(x.astype(np.longdouble)) ** -2).astype(dtype)
    info = np.finfo(dtype)
    np.testing.assert_allclose(xo.grad(lambda x: np.tanh(x).sum())(x), expected, 6 * info.eps)
    if dtype is not np.longdouble:
        found = xo.grad(lambda x: (4 / (1 + np.exp(-x))).sum())(2 * x)
        np.testing.assert_allclose(found, expected, 6 * info.eps, info.smallest_subnormal)


def test_values_of_the_stable_logarithms():
    f = xo.jit(lambda z: (np.log1p(-1 / (1 + np.exp(-z))), np.log(1 - np.exp(-z))))
    found = f(np.array([800, 1e-20, 50]))
    expected = [-800, -np.log(2), -50], [0, np.log(1e-20), -np.exp(-50)]
    np.testing.assert_allclose(found, expected, 1e-15)


def test_mixed_derivative_of_a_power_at_exponent_zero():
    assert xo.grad(lambda b: xo.grad(lambda a: a**b)(4.0))(0.0) == 0.25


@pytest.mark.parametrize(
    "f",
    [
        lambda b: (np.zeros((4096, 2), b.dtype) + b).sum(),
        lambda b: b[np.arange(8192) % 2].sum(),
        lambda b: np.repeat(b, 4096).sum(),
        lambda b: 2048 * (b + np.zeros((2**17, 1), b.dtype)).mean(0).sum() * 2,
    ],
)
def test_half_precision_does_not_stall(f):
    assert_same(xo.grad(f)(np.zeros(2, np.float16)), np.full(2, 4096, np.float16), 1e-9)


def test_long_running_sums_do_not_drift():
    x, index = np.zeros(10**6, np.float32), np.zeros(10**6, int)
    assert_same(xo.grad(lambda x: x[index].mean())(x[:1]), np.float32([1]), 1e-6)
    assert_same(xo.grad(lambda x: x.cumsum().mean())(x)[0], np.float32(1), 1e-6)


@pytest.mark.parametrize("order", [2, 3, 0.5, -1])
@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1, 1e300])
def test_norms_at_any_scale(order, scale):
    x = np.array([3.0, -4.0])
    norm = np.linalg.norm(x, order)
    value, slope = xo.value_and_grad(lambda x: np.linalg.norm(x, order))(x * scale)
    assert_same(value / scale, norm, 1e-13)
    assert_same(slope, np.sign(x) * (abs(x) / norm) ** (order - 1), 1e-13)
    assert_same(xo.grad(np.std)(x * scale), [0.5, -0.5])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("order", [1, 1.5, 2, 3, 0.5, np.inf])
def test_norms_at_zero(order):
    assert_same(xo.grad(lambda x: np.linalg.norm(x, order))(np.zeros(2)), np.zeros(2))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([1e-200, -1e-200, 1e100], [-1e-100, 1e-100, 0]),
        ([1e200, 1e200, 1e-300], [1e-100, 1e-100, np.inf]),
        ([0, 1e200, 1e200, 1e-300], [1e100, 0, 0, 0]),
        ([np.inf, 2, -3], [-6, -np.inf, np.inf]),
        ([np.nan, 2, 3], [6, np.nan, np.nan]),
    ],
)
def test_products_out_of_range(x, expected):
    np.testing.assert_allclose(xo.grad(np.prod)(np.array(x)), expected, 1e-14)


def test_higher_derivatives_of_a_product():
    second = xo.grad(lambda x: xo.grad(np.prod)(x).sum())
    assert_same(second(np.array([1e-20, 1])), np.ones(2))
    assert_same(xo.grad(lambda x: second(x)[0])(np.zeros(3)), [0.0, 1, 1])


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_det_at_any_rank(rank):
    a = np.round(4 * normal(3, rank)) @ np.round(4 * normal(rank, 3, seed=1))
    slope = xo.grad(np.linalg.det)
    assert_same(slope(a), np.cross(a[[1, 2, 0]], a[[2, 0, 1]]), 1e-10)
    v = normal(3, 3)  # the cofactors are quadratic, so a central difference is exact
    assert_same(xo.grad(lambda a: (slope(a) * v).sum())(a), (slope(a + v) - slope(a - v)) / 2, 1e-9)


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_det_out_of_range(scale):
    slope = xo.grad(np.linalg.det)
    assert_same(slope(normal(3, 3) * scale) / scale**2, slope(normal(3, 3)), 1e-12)


def test_weighted_logsumexp_of_large_values():
    slope = xo.grad(lambda x: xo.logsumexp(x, b=[1.0, 3.0]))
    assert_same(slope(np.full(2, 1e17)), [0.25, 0.75])
