"""A traced scale gives what the same number gives."""

import numpy as np
import pytest

import xentops as xo

from ..reference import wide
from ..strategies import BFLOAT16, assert_close, leaves

RNG = np.random.default_rng(0)
X, W, BIAS = RNG.random((3, 4)) * 30, RNG.random((5, 4)).astype(np.float32) / 4, RNG.random(4)
LABELS = np.array([0, 3, 1])
CALLS = {
    "softmax": lambda x, s: xo.softmax(x, scale=s, where=X > 2),
    "log_softmax": lambda x, s: xo.log_softmax(x, scale=s, bias=BIAS),
    "logsumexp": lambda x, s: xo.logsumexp(x, 1, scale=s, b=2, return_sign=True),
    "loss": lambda x, s: xo.cross_entropy_and_grad(x, LABELS, scale=s),
    "loss with bias": lambda x, s: xo.cross_entropy_and_grad(
        x, LABELS, scale=s, bias=BIAS, wrt=("bias", "logits"), return_argmax=True
    ),
    "linear loss": lambda x, s: xo.linear_cross_entropy_and_grad(x, W, LABELS, scale=s),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BFLOAT16, np.int8])
@pytest.mark.parametrize("name", CALLS)
def test_matches_the_eager_call(name, dtype):
    x, call = X.astype(dtype), CALLS[name]
    results = leaves(xo.jit(call)(x, np.array(0.7)))
    for actual, expected in zip(results, leaves(call(x, 0.7)), strict=True):
        assert actual.dtype == expected.dtype
        if expected.dtype.kind == "i":
            assert np.array_equal(actual, expected)
        else:
            assert_close(actual, wide(expected), 10)


SPOILED = np.where(np.eye(3, 4, 1), -np.inf, X / 10)
SPOILED[1] = np.nan
COSTS = {
    "ignored row": lambda s: xo.cross_entropy(SPOILED, LABELS, scale=s, ignore_index=3),
    "minus infinity": lambda s: xo.logsumexp(SPOILED[0], scale=s),
    "where": lambda s: xo.softmax(SPOILED, None, scale=s, where=SPOILED > 0)[0, 0],
    "weights": lambda s: xo.logsumexp(SPOILED, b=BIAS, scale=s, where=SPOILED > 0),
    "linear": lambda s: xo.linear_cross_entropy(
        SPOILED[:2, 2:], W[:, 2:], [0, 3], scale=s, ignore_index=3
    ),
    "one number": lambda s: xo.logsumexp(2.0, scale=s) * s,
}


@pytest.mark.parametrize("name", COSTS)
def test_what_the_cost_does_not_see_stays_out_of_the_derivatives(name):
    cost, step = COSTS[name], 1e-4
    below, middle, above = (cost(0.7 + i * step) for i in (-1, 0, 1))
    assert xo.grad(cost)(0.7) == pytest.approx((above - below) / (2 * step), abs=1e-6)
    curvature = (above - 2 * middle + below) / step**2
    assert xo.grad(xo.grad(cost))(0.7) == pytest.approx(curvature, abs=1e-5)


def test_half_precision_does_not_overflow():
    x = np.array([30000, 20000], np.float16)
    assert xo.softmax(x, scale=xo.lazy(np.array(4.0))).eval().tolist() == [1, 0]


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="softmax: scale has dtype complex128"):
        xo.softmax(X, scale=xo.lazy(np.array(2j)))
    with pytest.raises(xo.ShapeError, match="softmax: where has shape"):
        xo.softmax(X, scale=xo.lazy(np.array(2.0)), where=np.ones((2, 3, 4), bool))
