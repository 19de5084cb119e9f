"""Pooling and patches."""

import numpy as np

import xentops as xo

from .. import reference_windows as reference
from . import case, some


def images(rng, most):
    """Return images, and a window that fits them even if dilated."""
    side = max(6, int((most / 40) ** 0.5))
    shape = (*rng.integers(1, 4, 2), *rng.integers(side - 1, 2 * side, 2))
    kernel = rng.integers(1, 4, 2)
    window = {"kernel": kernel, "stride": rng.integers(1, 4, 2), "padding": rng.integers(kernel)}
    return 3 * rng.standard_normal(shape), {k: reference.pair(v) for k, v in window.items()}


def max_pool(return_indices=False, **given):
    return reference.max_pool(**given)[: 1 + return_indices]


@case(xo.max_pool2d, max_pool)
def _(rng, most):
    x, window = images(rng, most)
    return {"x": x, **window, "ceil_mode": rng.random() < 0.5} | some(rng, return_indices=True)


@case(xo.max_pool2d_grad, reference.max_pool_grad)
def _(rng, most):
    x, window = images(rng, most)
    dy, indices = reference.max_pool(x, **window, ceil_mode=False)
    return {"dy": dy, "indices": indices, "shape": x.shape}


@case(xo.avg_pool2d, reference.avg_pool)
def averaged(rng, most):
    x, window = images(rng, most)
    flags = {name: rng.random() < 0.5 for name in ("ceil_mode", "count_include_pad")}
    return {"x": x, **window, **flags}


@case(xo.im2col, reference.im2col)
def patches(rng, most):
    x, window = images(rng, most)
    return {"x": x, **window, "dilation": reference.pair(rng.integers(1, 3, 2))}


def transposed(name, arguments, forward):
    def backward_arguments(rng, most):
        given = arguments(rng, most)
        upstream = rng.standard_normal(np.shape(forward(**given)))
        return {name: upstream, "shape": given.pop("x").shape, **given}

    return backward_arguments


case(xo.avg_pool2d_grad, reference.avg_pool_grad)(transposed("dy", averaged, reference.avg_pool))
case(xo.col2im, reference.col2im)(transposed("cols", patches, reference.im2col))
