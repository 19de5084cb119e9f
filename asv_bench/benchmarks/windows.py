"""Pooling, patches and dropout."""

import numpy as np

import xentops as xo

POOLS = ["max_pool2d", "max_pool2d indices", "max_pool2d_grad", "avg_pool2d", "avg_pool2d_grad"]
PATCHES = ["im2col", "col2im"]
DRAWS = ["dropout", "dropout_grad", "bernoulli"]
RATE = 0.3


def make_input(function, shape, window=(), dtype="float32", layout="C"):
    """Return the images, and the seeded main input of `function` for images like them."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32).astype(dtype)
    if layout == "NHWC":
        x = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    if function == "col2im":
        return x, xo.im2col(x, *window)
    return x, xo.avg_pool2d(x, *window) if function.endswith("2d_grad") else x


def make_call(function, shape, window=(), **settings):
    x, main = make_input(function, shape, window, **settings)
    run, rng = getattr(xo, function.split()[0]), np.random.default_rng(1)
    if function == "max_pool2d indices":
        return lambda: run(x, *window, return_indices=True)
    if function == "max_pool2d_grad":
        indices = xo.max_pool2d(x, *window, return_indices=True)[1]
        return lambda: run(main, indices, shape)
    if function in ("avg_pool2d_grad", "col2im"):
        return lambda: run(main, shape, *window)
    if function == "dropout":
        return lambda: run(x, RATE, rng=rng)
    if function == "dropout_grad":
        mask = xo.dropout(x, RATE, rng=rng, return_mask=True)[1]
        return lambda: run(x, mask, RATE)
    if function == "bernoulli":
        return lambda: run(RATE, shape, rng=rng)
    return lambda: run(x, *window)


class Windows:
    params = (
        POOLS + PATCHES + DRAWS,
        [(1, 1, 8, 8), (64, 16, 8, 8), (8, 64, 56, 56), (1, 1, 1500, 1500)],
        ["float32", "float64"],
        ["C", "NHWC"],
    )
    param_names = ("function", "shape", "dtype", "layout")

    def setup(self, function, shape, dtype, layout):
        self.call = make_call(function, shape, (3, 2, 1), dtype=dtype, layout=layout)

    def time_call(self, *_):
        self.call()

    def peakmem_call(self, *_):
        self.call()
