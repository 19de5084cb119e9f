"""Top-k and categorical draws."""

import numpy as np

import xentops as xo

SHAPES = [(100_000, 10), (2000, 1000), (1, 50_257), (8, 128_256)]
ORDERS = {"random": lambda x: x, "rising": np.sort, "flat": np.zeros_like}
FILTERS = {
    "none": {},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.9},
    "both": {"top_k": 50, "top_p": 0.9},
}


def make_logits(shape, dtype="float32", order="random"):
    return ORDERS[order](3 * np.random.default_rng(0).standard_normal(shape, dtype))


class TopK:
    params = (SHAPES, list(ORDERS))
    param_names = ("shape", "order")

    def setup(self, shape, order):
        self.x = make_logits(shape, order=order)

    def time_call(self, shape, _order):
        xo.log_softmax_top_k(self.x, min(shape[1] // 3, 50))


class Categorical:
    params = (SHAPES, list(ORDERS), list(FILTERS))
    param_names = ("shape", "order", "filter")

    def setup(self, shape, order, _filter):
        self.x, self.rng = make_logits(shape, order=order), np.random.default_rng(0)

    def time_call(self, _shape, _order, name):
        xo.categorical(self.x, rng=self.rng, **FILTERS[name])
