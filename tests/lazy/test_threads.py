"""Python threads share compiled functions, but never their buffers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xentops as xo


def network_loss(w, x, labels):
    hidden = np.tanh(x @ w) * 2 + 1
    exps = np.exp(hidden @ w.T)
    return -np.log(exps / exps.sum(1, keepdims=True))[np.arange(len(x)), labels].mean()


def arguments(seed):
    """Shapes repeat with other values, and some are large enough to release the GIL."""
    rng, rows = np.random.default_rng(seed), [3, 40, 40, 900][seed % 4]
    w, x = rng.standard_normal((64, 8)) / 8, rng.standard_normal((rows, 64))
    return w, x, rng.integers(0, 64, rows)


def with_named_sizes():
    w, x = xo.placeholder("w", (64, 8)), xo.placeholder("x", ("n", 64))
    labels = xo.placeholder("labels", ("n",), np.int64)
    loss = xo.cross_entropy(np.tanh(x @ w) @ w.T, labels)
    return xo.function([w, x, labels], (loss, xo.gradients(loss, w)))


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("restless_threads")
@pytest.mark.parametrize(
    "build",
    [
        lambda: xo.jit(xo.value_and_grad(network_loss)),
        lambda: xo.value_and_grad(network_loss),
        with_named_sizes,
    ],
    ids=["jit", "grad", "function"],
)
def test_eight_threads_share_a_function_from_its_first_call(build):
    calls, shared = [arguments(seed) for seed in range(160)], build()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: shared(*call), calls))
    alone = build()
    for call, (loss, gradient) in zip(calls, results, strict=True):
        expected = alone(*call)
        np.testing.assert_allclose(loss, expected[0], rtol=1e-13)
        np.testing.assert_allclose(gradient, expected[1], rtol=0, atol=1e-13)
