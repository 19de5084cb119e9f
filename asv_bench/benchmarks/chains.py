"""Chains and log-space products: time and peak memory."""

import numpy as np

import xentops as xo

FUNCTIONS = ["chain_logsumexp", "chain_marginals", "chain_argmax"]
# Each is (sequences, steps, states).
CHAINS = [
    (1, 100_000, 2),
    (1, 20_000, 12),
    (1, 500, 200),
    (4000, 25, 3),
    (256, 40, 17),
    (16, 30, 150),
]
# Each is (matrices, rows, terms, columns).
PRODUCTS = [
    (1, 8, 8, 8),
    (20_000, 2, 2, 2),
    (300, 16, 16, 16),
    (1, 5000, 20, 10),
    (1, 200, 200, 200),
]


def make_chain(shape, dtype, left_to_right=False):
    """Return seeded emissions, transitions and initial scores."""
    rng, count = np.random.default_rng(0), shape[-1]
    emissions = 3 * rng.standard_normal(shape, dtype)
    transitions, initial = rng.standard_normal((count, count), dtype), np.zeros(count, dtype)
    if left_to_right:
        transitions[np.eye(count) + np.eye(count, k=1) == 0] = initial[1:] = -np.inf
    return emissions, xo.log_softmax(transitions), xo.log_softmax(initial)


def make_factors(shape, dtype, scale=3):
    rng, (matrices, m, k, n) = np.random.default_rng(0), shape
    return [scale * rng.standard_normal((matrices, *own), dtype) for own in ((m, k), (k, n))]


def scanned_logsumexp(emissions, transitions, initial):
    """`chain_logsumexp` in JAX, for emissions of shape (steps, sequences, states)."""
    import jax

    def step(message, scores):
        return jax.nn.logsumexp(message[..., None] + transitions, 1) + scores, None

    return jax.nn.logsumexp(jax.lax.scan(step, initial + emissions[0], emissions[1:])[0], 1)


def chain_logsumexp(xp, emissions, *scores):
    """The one part of a whole model that the libraries spell differently."""
    if xp is np:
        return xo.chain_logsumexp(emissions, *scores)
    return scanned_logsumexp(emissions.swapaxes(0, 1), *scores)


def with_gradients(function):
    return xo.jit(xo.value_and_grad(lambda *args: function(*args).sum(), (0, 1)))


class Chains:
    params = ([*FUNCTIONS, "gradient"], CHAINS, [False, True])
    param_names = ("function", "shape", "left_to_right")

    def setup(self, function, shape, left_to_right):
        self.args = make_chain(shape, "float64", left_to_right)
        self.call = getattr(xo, function, None) or with_gradients(xo.chain_logsumexp)
        self.call(*self.args)

    def time_call(self, *_):
        self.call(*self.args)

    def peakmem_call(self, *_):
        self.call(*self.args)


class LogProducts(Chains):
    params = ([False, True], PRODUCTS, [3, 300])
    param_names = ("gradient", "shape", "scale")

    def setup(self, gradient, shape, scale):
        self.args = make_factors(shape, "float32", scale)
        self.call = with_gradients(xo.logmatmulexp) if gradient else xo.logmatmulexp
        self.call(*self.args)
