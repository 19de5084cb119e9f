import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import xentops as xo
from xentops.graph.rules import linear as rules

from .strategies import FLOATS, generators
from .test_linear import definition, random_call, tiny_chunks

RNG = np.random.default_rng(0)
# All sizes are equal, so that a rule which mixes up axes gives wrong values, not a shape error.
X, W, B = RNG.standard_normal((6, 6, 6)), RNG.standard_normal((6, 6)), RNG.standard_normal(6)
Y = RNG.integers(0, 6, (6, 6))


@pytest.fixture
def _any_size(monkeypatch):
    monkeypatch.setattr(rules, "FEWEST_LOGITS", 0)
    with tiny_chunks(1000):
        yield


def by_hand(z, y):
    z = z - z.max(axis=1, keepdims=True)
    p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    return -np.log(p[np.arange(len(y)), y]).mean()


def reused_logits(x, w, b):
    z = x @ w + b
    return xo.cross_entropy(z, Y) + z.mean()


def reused_product(x, w, b):
    z = x @ w
    return xo.cross_entropy((z + b).reshape(36, 6), Y.ravel()) + z.mean()


def masked_mean(x, w, b):
    losses = xo.cross_entropy(x @ w.T + b, Y, reduction="none")
    return (losses * (Y > 1)).sum() / (Y > 1).sum()


FUSED = {
    "x @ w + b": lambda x, w, b: xo.cross_entropy(x @ w + b, Y),
    "b + x @ w.T": lambda x, w, b: xo.cross_entropy(b + x @ w.T, Y, ignore_index=0, z_loss=0.1),
    "by hand": lambda x, w, b: by_hand(np.dot(x[0], w) + b, Y[0] - 6),
    "dense": lambda x, w, b: -(np.eye(6)[Y] * xo.log_softmax(x @ w.T - b)).sum(-1).mean(),
    "flattened": lambda x, w, b: by_hand((x @ w.T + b[None, None]).reshape(-1, 6), Y.ravel()),
    "shifted": lambda x, w, b: by_hand((x @ w + b)[:, :-1].reshape(-1, 6), Y[:, 1:].ravel()),
    "picked rows": lambda x, w, b: xo.cross_entropy((x @ w / 2 + b)[[4, 0]], Y[:2]),
    "temperature": lambda x, w, b: xo.cross_entropy((x @ w + b) / 2, Y, softcap=3.0),
    "masked mean": masked_mean,
    "squared losses": lambda x, w, b: (xo.cross_entropy(x @ w, Y, reduction="none") ** 2).sum(),
    "learned labels": lambda x, w, b: xo.cross_entropy(x @ w, xo.softmax(x * b)),
    "learned weights": lambda x, w, b: xo.cross_entropy(x @ w, Y, class_weight=np.exp(b)),
    "bias gradient": lambda x, w, b: xo.cross_entropy_and_grad(x @ w, Y, bias=b, wrt="bias")[1][0],
}
LEFT_ALONE = {
    "reused logits": reused_logits,
    "reused product": reused_product,
    "classes first": lambda x, w, b: xo.cross_entropy(x @ w + b, Y, axis=1),
    "stack of matrices": lambda x, w, b: xo.cross_entropy(w @ x + b, Y),
    "reversed classes": lambda x, w, b: xo.cross_entropy((x @ w + b)[..., ::-1], Y),
    "one class's rows": lambda x, w, b: xo.cross_entropy((x @ w + b)[..., 0], Y[0]),
    "regrouped classes": lambda x, w, b: xo.cross_entropy((x @ w + b).reshape(6, 36), Y[0]),
    "bias per row": lambda x, w, b: xo.cross_entropy((x @ w + w * b).reshape(36, 6), Y.ravel()),
    "logits' gradient": lambda x, w, b: xo.cross_entropy_and_grad(x @ w + b, Y)[1][0, 0, 0],
}


def is_fused(function, *arguments):
    return "fuse_linear_loss" in str(xo.explain(function, *arguments))


def check_slope(cost, arguments, gradients, rng):
    directions = [rng.standard_normal(np.shape(a)) for a in arguments]
    after, before = (
        cost(*(a + step * d for a, d in zip(arguments, directions, strict=True)))
        for step in (1e-6, -1e-6)
    )
    terms = [np.sum(g * d) for g, d in zip(gradients, directions, strict=True)]
    assert_allclose(sum(terms), (after - before) / 2e-6, rtol=1e-6, atol=1e-8 * (1 + abs(after)))


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_the_rewrite_keeps_values_and_gradients(name):
    cost = (FUSED | LEFT_ALONE)[name]
    step = xo.jit(xo.value_and_grad(cost, (0, 1, 2)))
    value, gradients = step(X, W, B)
    assert is_fused(step, X, W, B) == (name in FUSED)
    assert_allclose(value, cost(X, W, B), rtol=1e-12)
    check_slope(cost, (X, W, B), gradients, np.random.default_rng(1))


@pytest.mark.usefixtures("_any_size")
def test_logits_that_are_differentiated_by_stay():
    z = xo.lazy(X) @ W
    gradient = xo.gradients(xo.cross_entropy(z, Y), z)
    assert not is_fused(gradient)
    assert_allclose(gradient.eval(), xo.cross_entropy_and_grad(X @ W, Y)[1])


@pytest.mark.usefixtures("_any_size")
def test_a_bad_label_still_raises():
    with pytest.raises(IndexError):
        xo.jit(lambda x, w, y: by_hand(x @ w, y))(X[0], W, Y[0] + 6)


def test_small_logits_are_not_fused():
    assert not is_fused(xo.jit(FUSED["x @ w + b"]), X, W, B)


@settings(max_examples=40)
@given(rng=generators)
def test_first_and_second_derivatives_match_finite_differences(rng):
    x, w, labels, options = random_call(rng, FLOATS[1], FLOATS[1])
    options.pop("bias", None)
    arguments = np.array(x, float), np.array(w, float), rng.standard_normal(len(w))
    upstream = rng.standard_normal(np.shape(definition(x, w, labels, **options)))
    probes = [rng.standard_normal(a.shape) for a in arguments]

    def cost(x, w, b, loss=xo.linear_cross_entropy):
        return np.sum(upstream * loss(x, w, labels, bias=b, **options))

    def slope(x, w, b):
        _, gradients = xo.linear_cross_entropy_and_grad(
            x, w, labels, bias=b, wrt=("x", "w", "bias"), upstream=upstream, **options
        )
        return sum((g * probe).sum() for g, probe in zip(gradients, probes, strict=True))

    gradients = xo.grad(cost, (0, 1, 2))(*arguments)
    check_slope(lambda *moved: cost(*moved, definition), arguments, gradients, rng)
    check_slope(slope, arguments, xo.grad(slope, (0, 1, 2))(*arguments), rng)


@pytest.mark.parametrize("options", [{"ignore_index": 9}, {"sample_weight": [0, 1, 1, 1, 1, 1]}])
def test_weightless_rows_do_not_reach_second_derivatives(options):
    def curvature(x):
        labels = np.r_[options.get("ignore_index", 0), Y[0, 1:]]
        gradient = xo.grad(lambda w: xo.linear_cross_entropy(x, w, labels, **options))
        return xo.grad(lambda w: (gradient(w) * W).sum())(W)

    assert_allclose(curvature(np.vstack([B * np.nan, X[0, 1:]])), curvature(X[0]), equal_nan=False)


def test_named_sizes_and_a_lazy_scale():
    x, w = xo.placeholder("x", ("n", "d")), xo.placeholder("w", ("c", "k"))
    y, scale = xo.placeholder("y", ("n",), int), xo.placeholder("scale", ())
    loss, gradients = xo.linear_cross_entropy_and_grad(x, w, y, scale=scale)
    run = xo.function([x, w, y, scale], [loss, *gradients, xo.gradients(loss, scale)])
    expected, (dx, dw) = xo.linear_cross_entropy_and_grad(X[0], W, Y[0], scale=0.5)
    for actual, value in zip(
        run(X[0], W, Y[0], 0.5), (expected, dx, dw, 2 * np.sum(dw * W)), strict=True
    ):
        assert_allclose(actual, value)
    with pytest.raises(xo.ShapeError):
        run(X[0], W[:, :5], Y[0], 0.5)


def test_hessian_vector_product_of_a_large_softmax_regression():
    rng = np.random.default_rng(2)
    x, y = rng.standard_normal((6000, 5)), rng.integers(0, 200, 6000)
    w, v = rng.standard_normal((2, 5, 200))
    gradient = xo.grad(lambda w: by_hand(x @ w, y))
    product = xo.jit(xo.grad(lambda w, v: (gradient(w) * v).sum()))
    p = xo.softmax(x @ w)
    change = p * (x @ v - (p * (x @ v)).sum(1, keepdims=True))
    assert is_fused(product, w, v)
    assert_allclose(product(w, v), x.T @ change / len(x), atol=1e-14)


def test_a_hand_written_loss_runs_once_and_in_bounded_memory():
    rng = np.random.default_rng(3)
    x, w = rng.standard_normal((8000, 4), np.float32), np.zeros((4, 10_000), np.float32)
    y, b = rng.integers(0, 10_000, len(x)), np.zeros(10_000, np.float32)
    step = xo.jit(xo.value_and_grad(lambda w, b: by_hand(x @ w + b, y), (0, 1)))
    tracemalloc.start()
    loss, (dw, _) = step(w, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 << 20  # the logits take 305 MiB
    assert "merge_losses" in str(xo.explain(step, w, b))
    assert_allclose(loss, np.log(10_000), rtol=1e-6)
    assert dw.flags.c_contiguous
