"""Entropy, alone and with its gradient."""

import numpy as np

import xentops as xo


def make_call(function, x):
    if function == "entropy":
        return lambda: xo.entropy(x)
    both = xo.jit(xo.value_and_grad(lambda x: xo.entropy(x).sum()))
    return lambda: both(x)


def make_logits(shape, dtype):
    return 3 * np.random.default_rng(0).standard_normal(shape, dtype)


class Entropy:
    params = (
        ["entropy", "value_and_grad"],
        ["float32", "float64"],
        [(8, 10), (100_000, 10), (1024, 1000), (64, 50_257)],
    )
    param_names = ("function", "dtype", "shape")

    def setup(self, function, dtype, shape):
        self.call = make_call(function, make_logits(shape, dtype))
        self.call()

    def time_call(self, *_):
        self.call()
