"""The kernels' pullbacks, to second order, against finite differences."""

import numpy as np
import pytest
import scipy.optimize

import xentops as xo

from .helpers import assert_gradients, assert_like_numpy, assert_same, normal

X, BIAS = normal(2, 4, 3), normal(4, 1)
WHERE = normal(2, 4, 3, seed=3) > -0.8
WHERE[:, 0] = WHERE[..., 0] = True
LABELS = np.array([[0, 1, 3], [2, 0, 0]])


@pytest.mark.parametrize("function", [xo.softmax, xo.log_softmax, xo.logsumexp])
@pytest.mark.parametrize("axis", [-1, 1, (0, 2), None])
@pytest.mark.parametrize("masked", [False, True])
def test_softmax_family(function, axis, masked):
    def f(x, bias, scale):
        y = function(x, axis, scale=scale, bias=bias, where=WHERE if masked else None)
        return np.where(y == -np.inf, 0, y)

    assert_like_numpy(lambda x, bias: f(x, bias, -0.7), X, BIAS, named=False)
    assert_gradients(lambda x, bias: f(x, bias, -0.7), X, BIAS)
    assert_gradients(f, X, BIAS, np.array(1.3), order=1)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("shapes", [((4, 3), (4, 3)), ((3,), (4, 1)), ((4, 3), ())])
def test_weighted_logsumexp(keepdims, shapes):
    def f(x, b):
        return xo.logsumexp(x, -1, b=b, keepdims=keepdims, return_sign=True, scale=0.5)[0]

    assert_gradients(f, normal(*shapes[0]), normal(*shapes[1], seed=1) - 1)
    assert_gradients(lambda x, b: xo.logsumexp(x, b=b * b), *[normal(*s) for s in shapes])


def test_a_zero_weight_has_a_gradient():
    assert_gradients(lambda x, b: xo.logsumexp(x, b=b), normal(3), np.array([1.0, 0.0, 2.0]))


OPTIONS = [
    {},
    {"label_smoothing": 0.2, "where": WHERE | (LABELS[:, None] == np.arange(4)[:, None])},
    {"scale": -0.6, "softcap": 2.0, "z_loss": 0.1},
    {"ignore_index": 0, "return_argmax": True},
]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "mean_nonzero"])
@pytest.mark.parametrize("options", OPTIONS)
def test_cross_entropy(reduction, options):
    def f(x, bias, sample_weight, class_weight=None):
        arrays = {"bias": bias, "sample_weight": sample_weight, "class_weight": class_weight}
        loss = xo.cross_entropy(x, LABELS, axis=1, reduction=reduction, **arrays, **options)
        return loss[0] if options.get("return_argmax") else loss

    assert_gradients(f, X, BIAS, 1 + normal(1, 3) ** 2)
    assert_gradients(f, X, BIAS, 1 + normal(2, 1, 3) ** 2, 1 + normal(4) ** 2, order=1)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("class_weight", [None, np.arange(1.0, 5.0)])
def test_dense_labels(reduction, class_weight):
    options = {"axis": 1, "reduction": reduction, "class_weight": class_weight}
    assert_gradients(
        lambda x, t: xo.cross_entropy(x, t, label_smoothing=0.1, **options), X, X[::-1] ** 2
    )


def test_the_gradient_kernel_itself():
    def f(x, upstream):
        loss, g = xo.cross_entropy_and_grad(x, LABELS, axis=1, reduction="none", upstream=upstream)
        return loss[:, None] * g

    assert_gradients(f, X, normal(2, 3))


def test_what_the_loss_does_not_see_has_no_curvature():
    x = np.array([[np.nan, 1.0, 2.0], [0.0, -np.inf, 0.0], [0.0, np.nan, 0.0]])
    where = np.array([[True] * 3, [True] * 3, [True, False, True]])
    gradient = xo.grad(lambda x: xo.cross_entropy(x, [-1, 0, 0], ignore_index=-1, where=where))
    product = xo.grad(lambda x: gradient(x)[:, 0].sum())(x)
    assert_same(product, [[0, 0, 0], [0.125, 0, -0.125], [0.125, 0, -0.125]])


def test_logsumexp_of_nothing_has_no_gradient():
    x = np.array([[-np.inf, -np.inf], [0.0, 0.0]])
    assert_same(xo.grad(lambda x: xo.logsumexp(x, 1).sum())(x), [[0, 0], [0.5, 0.5]])


def test_newton_cg_with_hessian_vector_products():
    x, y = normal(40, 3), np.arange(40) % 4

    def loss(w):
        e = np.exp(x @ w.reshape(3, 4))
        return -np.log(e / e.sum(1, keepdims=True))[np.arange(40), y].mean() + 0.01 * w @ w

    hessp = xo.jit(xo.grad(lambda w, v: xo.grad(loss)(w) @ v))
    fit = scipy.optimize.minimize(
        xo.jit(xo.value_and_grad(loss)), np.ones(12), method="trust-ncg", jac=True, hessp=hessp
    )
    assert fit.success
    assert fit.nit < 15
    np.testing.assert_allclose(fit.fun, scipy.optimize.minimize(loss, np.ones(12)).fun, rtol=1e-6)
