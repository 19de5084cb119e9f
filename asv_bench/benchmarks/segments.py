"""Ragged groups and prefixes, with their gradients."""

from functools import partial

import numpy as np

import xentops as xo

GROUPED = ("segment_logsumexp", "segment_softmax", "segment_log_softmax")


def make_inputs(function, shape, dtype, group=None, is_sorted=True, axis=-1):
    """Return x, the other arguments, and weights for the result. Groups have `group` on average."""
    rng = np.random.default_rng(0)
    x = 3 * rng.standard_normal(shape, dtype)
    if function == "logcumsumexp":
        return x, (axis,), rng.random(shape, dtype)
    count = max(shape[0] // group, 1)
    ids = np.sort(np.append(np.arange(count), rng.integers(count, size=shape[0] - count)))
    ids = ids if is_sorted else rng.permutation(ids)
    if function == "segment_logsumexp":
        return x, (ids, count), rng.random((count, *shape[1:]), dtype)
    return x, (ids,), rng.random(shape, dtype)


def make_call(function, gradient=False, **settings):
    (x, others, weights), run = make_inputs(function, **settings), getattr(xo, function)
    if not gradient:
        return partial(run, x, *others)
    return partial(xo.jit(xo.grad(lambda x, w, *a: (run(x, *a) * w).sum())), x, weights, *others)


class Groups:
    params = (GROUPED, ["float32", "float64"], [2, 30, 100_000], [True, False], [False, True])
    param_names = ("function", "dtype", "group", "is_sorted", "gradient")

    def setup(self, function, dtype, group, is_sorted, gradient):
        settings = {"dtype": dtype, "group": group, "is_sorted": is_sorted}
        self.call = make_call(function, gradient, shape=(1_000_000,), **settings)
        self.call()

    def time_call(self, *_):
        self.call()


class Prefixes:
    params = ([(1_000_000, 1), (1000, 1000), (10, 100_000)], [0, 1], [False, True])
    param_names = ("shape", "axis", "gradient")

    def setup(self, shape, axis, gradient):
        self.call = make_call("logcumsumexp", gradient, shape=shape, dtype="float64", axis=axis)
        self.call()

    def time_call(self, *_):
        self.call()
