"""Hand-written binary losses, divergences and products of probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import xentops as xo

from .helpers import assert_gradients, assert_like_numpy, compiled, in_blocks_and_not, normal


def report(f, *arrays):
    return str(xo.explain(f, *arrays)).split("After:")[1].split("Rewrites:")[0]


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def softmax(z, axis=-1):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


BINARY = [
    lambda z, y: -(y * np.log(sigmoid(z)) + (1 - y) * np.log(1 - sigmoid(z))),
    lambda z, y: -y * np.log(special.expit(z)) - np.log1p(-special.expit(z)) * (1 - y),
    lambda z, y: (y - 1) * special.log_expit(-z) - y * special.log_expit(z),
    lambda z, y: -special.xlogy(y, sigmoid(z)) - special.xlog1py(1 - y, -sigmoid(z)),
    lambda z, y: np.logaddexp(0, z) - y * z,
    lambda z, y: -(z * y - np.log(1 + np.exp(z))),
    lambda z, y: (1 - y) * z + np.logaddexp(-z, 0),
    lambda z, y: y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z),
    lambda z, y: np.maximum(z, 0) - z * y + np.log1p(np.exp(-np.abs(z))),
    lambda z, y: np.log(1 + np.exp(-abs(z))) + (1 - y) * z - np.minimum(0, z),
]


@pytest.mark.parametrize("losses", BINARY)
def test_binary_losses(losses):
    z, y = normal(5, 3), normal(5, 3, seed=1)  # any labels will do, as in the formula
    assert_like_numpy(losses, z, y)
    assert_like_numpy(lambda z, y: losses(2 * z + z[0], y[0]).mean(), z, (y > 0).astype(int))
    assert_gradients(lambda z, y: losses(z, y).mean(), z, y)
    step = xo.value_and_grad(lambda z, y: losses(z, y).mean())
    assert report(step, z, y).count("binary_cross_entropy") == 1
    z, y = np.array([40.0, -40, 800, -800, 0]), np.array([1.0, 0, 0, 1, 1])
    for found, wanted in zip(step(z, y), xo.binary_cross_entropy_and_grad(z, y), strict=True):
        assert_allclose(found, wanted, rtol=1e-15)


def test_binary_labels_of_other_kinds():
    z, y = normal(40), normal(40, seed=1) > 0
    smoothed, numbers = (lambda z, y: BINARY[0](z, 0.9 * y + 0.05)), y.astype(float)
    for f, arrays in [
        (lambda z, y: y * np.log(sigmoid(z)) + ~y * np.log(sigmoid(-z)), (z, y)),
        (lambda z: -(numbers * np.log(sigmoid(z)) + (1 - numbers) * np.log(1 - sigmoid(z))), (z,)),
        (lambda z, y: BINARY[4](-z, y), (z, y.astype(np.uint8))),
        (smoothed, (z, numbers)),
    ]:
        assert_like_numpy(f, *arrays, named=False)
        assert "binary_cross_entropy" in report(f, *arrays)


@pytest.mark.parametrize(
    "f",
    [
        lambda z, y: np.logaddexp(0, z) - y * z * z,
        lambda z, y: np.logaddexp(1, z) - y * z,
        lambda z, y: y * np.logaddexp(0, z) - z,
        lambda z, y: 2 * y * np.log(sigmoid(z)) + (1 - y) * np.log(1 - sigmoid(z)),
        lambda z, y: np.maximum(z, 0) - z * y + np.log1p(np.exp(np.abs(z))),
        lambda z, y: np.maximum(-z, 0) - z * y + np.log1p(np.exp(-np.abs(z))),
        lambda z, y: np.logaddexp(0, z) - y[:, None] * z,
        lambda z, y: np.logaddexp(0, z) - y * z + y,
        lambda z, y: np.logaddexp(0, -np.maximum(z, 0)) + np.maximum(z, 0) - y * z,
    ],
)
def test_binary_look_alikes_keep_their_values(f):
    assert_like_numpy(f, normal(6), normal(6, seed=1))


DIVERGENCES = [
    lambda p, q: p * (np.log(p) - np.log(q)),
    lambda p, q: np.log(p / q) * p,
    lambda p, q: -(p * np.log(q) - p * np.log(p)),
    lambda p, q: special.xlogy(p, p) - special.xlogy(p, q),
    lambda p, q: special.xlogy(p, p / q),
    lambda p, q: -special.entr(p) - special.xlogy(p, q),
    special.rel_entr,
]


@pytest.mark.parametrize("terms", DIVERGENCES)
def test_divergences(terms):
    def mean(a, b):
        return terms(softmax(a / 2), softmax(b / 2)).sum(1).mean()

    a, b = normal(4, 5), normal(4, 5, seed=1)
    assert_like_numpy(mean, a, b)
    assert_like_numpy(lambda a, b: terms(softmax(a, 0), xo.softmax(b, 0, bias=a)).sum(), a, b)
    assert_gradients(mean, a, b)
    step = xo.jit(xo.value_and_grad(mean, 1))
    assert report(step, a, b).count("kl_divergence") == 1 and "softmax(" not in report(step, a, b)
    a[0, 0], a[1, 1], b[1, 1], b[2, 2] = -np.inf, -np.inf, -np.inf, -5000
    for found, wanted in zip(step(a, b), xo.kl_divergence_and_grad(a, b, scale=0.5), strict=True):
        assert_allclose(found, wanted, rtol=1e-15)


@pytest.mark.parametrize("terms", DIVERGENCES)
def test_a_divergence_from_given_probabilities_does_not_underflow(terms):
    a, b = normal(4, 5), normal(4, 5, seed=1)
    b[2, 2] = -5000
    found = xo.value_and_grad(lambda b: terms(softmax(a), softmax(b)).sum(1).mean())(b)
    for ours, wanted in zip(found, xo.kl_divergence_and_grad(a, b), strict=True):
        assert_allclose(ours, wanted, rtol=1e-12)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: special.rel_entr(softmax(a), softmax(b)).sum(0),
        lambda a, b: special.rel_entr(softmax(a), softmax(b, 0)).sum(),
        lambda a, b: special.rel_entr(softmax(a[0]), softmax(b)).sum(1),
        lambda a, b: special.rel_entr(np.exp(a), softmax(b)).sum(1),
        lambda a, b: (softmax(a) * (np.log(softmax(a)) + np.log(softmax(b)))).sum(1),
    ],
)
def test_divergence_look_alikes_keep_their_values(f):
    assert_like_numpy(f, normal(4, 4), normal(4, 4, seed=1))


PRODUCTS = [
    lambda z: sigmoid(z),
    lambda z: softmax(z)[..., :2],
    lambda z: sigmoid(z) ** (z > 1) * (1 - sigmoid(z)) ** (z <= 1),
    lambda z: np.where(z > 1, special.ndtr(z), 1 - special.ndtr(z)),
    lambda z: 0.3 + 0.1 * np.sin(z),
]


@pytest.mark.parametrize("probabilities", PRODUCTS)
def test_products_do_not_underflow(probabilities):
    def plain(z):
        return np.log(probabilities(z).prod(0))

    def over_draws(z):
        return np.log(probabilities(z).prod(0).mean(-1))

    def over_classes(z):
        p = probabilities(z).prod(0)
        return np.log(p @ np.ones(p.shape[-1], like=p)) + np.log((0.5 * p).sum(-1))

    for f in plain, over_draws, over_classes:
        assert_like_numpy(f, normal(4, 5, 3))
        assert_gradients(f, normal(4, 5, 3))
    z = normal(5000, 2, 3)
    logs = np.log(probabilities(z)).sum(0)
    assert_allclose(xo.jit(plain)(z), logs)
    total = special.logsumexp(logs, -1)
    assert_allclose(compiled(over_draws, [z], named=True)(z), total - np.log(logs.shape[-1]))
    assert_allclose(xo.jit(over_classes)(z), 2 * total - np.log(2))
    assert np.isfinite(xo.grad(lambda z: over_draws(z).sum())(z)).all()


def test_products_keep_their_signs_and_the_gradient_of_a_zero():
    p = np.array([[-2.0, -3, 1], [0, 2, 4], [-1, 1, 1]])
    with np.errstate(all="ignore"):
        assert_allclose(xo.jit(lambda p: np.log(p.prod(1)))(p), [np.log(6), -np.inf, np.nan])
    value, grad = xo.value_and_grad(lambda p: np.log(p.prod(1).mean()))(p)
    assert_allclose(value, np.log(5 / 3))
    assert_allclose(grad, np.array([[-3, -2, 6], [8, 0, 0], [1, -1, -1]]) / 5)


def test_the_logarithm_of_the_normal_distribution():
    z = np.array([-60.0, -1, 9, 60])
    assert_allclose(xo.jit(lambda z: np.log(special.ndtr(z)))(z), special.log_ndtr(z))
    assert_allclose(xo.jit(lambda z: np.log(1 - special.ndtr(z)))(z), special.log_ndtr(-z))
    slope = xo.grad(lambda z: np.log(special.ndtr(z)).sum())(z)
    assert_allclose(slope, np.exp(-z * z / 2 - special.log_ndtr(z)) / np.sqrt(2 * np.pi))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("with_options", [False, True])
def test_the_binary_loss_in_blocks(reduction, with_options):
    z, y = 20 * normal(50, 3), (normal(50, 3, seed=1) > 0).astype(float)
    options = {"reduction": reduction}
    if with_options:
        options |= {"pos_weight": 1 + abs(normal(3)), "label_smoothing": 0.1, "scale": -0.5}
        options |= {"sample_weight": abs(normal(50, 1)), "where": z < 30, "bias": normal(3)}

    def f(z, y):
        loss, grad = xo.binary_cross_entropy_and_grad(np.sinh(z / 50) * 50 + z, y, **options)
        return loss, grad * 2

    for found, wanted in zip(*in_blocks_and_not(f, z, y), strict=True):
        assert_allclose(found, wanted, rtol=1e-12)
    y[np.argmin(z) // 3, np.argmin(z) % 3] = 2
    with pytest.raises(ValueError, match="labels holds 2"):
        in_blocks_and_not(f, z, y)


def test_a_logistic_regression_stays_in_blocks():
    step = xo.value_and_grad(lambda w, x, y: BINARY[0](x @ w, y).mean())
    steps = report(step, normal(8), normal(100_000, 8), normal(100_000))
    assert steps.count("= blocks(") == 1 and "= matmul(" not in steps.split("= blocks(")[0]
