"""The binary loss and the KL divergence."""

import numpy as np

import xentops as xo

# Each is (shape, dtype, variant).
BINARY = [
    ((256,), "float32", "plain"),
    ((20_000,), "float64", "plain"),
    ((1_000_000,), "float32", "plain"),
    ((3000, 3000), "float32", "plain"),
    ((100_000, 14), "float32", "pos_weight"),
    ((2000, 500), "float64", "where"),
]
DIVERGENCE = [
    ((32, 10), "float32", "alike"),
    ((100_000, 10), "float32", "alike"),
    ((1000, 1000), "float64", "alike"),
    ((4096, 100), "float32", "unrelated"),
    ((128, 50_257), "float32", "alike"),
    ((16, 151_936), "float32", "unrelated"),
]
CASES = {
    name + ending: cases
    for name, cases in {"binary_cross_entropy": BINARY, "kl_divergence": DIVERGENCE}.items()
    for ending in ("", "_and_grad")
}


def make_inputs(shape, dtype, variant):
    """Return two seeded arrays, and the options."""
    rng = np.random.default_rng(0)
    a, b = (3 * rng.standard_normal((2, *shape), np.float32)).astype(dtype)
    if variant in ("alike", "unrelated"):
        return a, a + b / 4 if variant == "alike" else b, {"scale": 0.5}
    options = {"pos_weight": 1 + rng.random(shape[-1:], dtype), "where": rng.random(shape) < 0.8}
    return a, (b > 0).astype(dtype), {k: x for k, x in options.items() if k == variant}


def make_call(function, case):
    (a, b, options), run = make_inputs(*case), getattr(xo, function)
    return lambda: run(a, b, **options)


class BinaryLoss:
    params = (list(CASES)[:2], BINARY)
    param_names = ("function", "case")

    def setup(self, *case):
        self.call = make_call(*case)

    def time_call(self, *_):
        self.call()


class Divergence(BinaryLoss):
    params = (list(CASES)[2:], DIVERGENCE)
