"""Top-k and categorical draws. test_choosing.py checks hard rows and frequencies."""

import numpy as np
import scipy.special

import xentops as xo

from ..reference import wide
from ..strategies import broadcastable
from . import any_shape, case, some


def z_of(logits, scale=1.0, bias=0.0, where=True):
    return np.where(where, wide(logits).astype(float) * scale + bias, -np.inf)


def logits_and_options(rng, most):
    """The bias is coarse, so that no rounding reorders z. Each row has a class inside `where`."""
    shape = tuple(max(n, 1) for n in any_shape(rng, most)) or (1,)
    axis = int(rng.integers(-len(shape), len(shape)))
    bias_shape, mask_shape = ((1,) * len(shape) + broadcastable(shape, rng) for _ in range(2))
    where = rng.random(mask_shape[-len(shape) :]) < 0.7
    where |= ~where.any(axis, keepdims=True)
    logits = rng.permutation(np.prod(shape)).reshape(shape) / np.prod(shape) * 12 - 6
    logits = np.round((logits + rng.random(shape) / 64) * 4096) / 4096
    bias = rng.integers(-2, 3, bias_shape[-len(shape) :]) * 1.0
    return {"logits": logits, "axis": axis} | some(rng, scale=-0.5, bias=bias, where=where)


def log_softmax_top_k(logits, k, axis, **options):
    z = z_of(logits, **options)
    indices = np.argsort(-z, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(scipy.special.log_softmax(z, axis), indices, axis), indices


@case(xo.log_softmax_top_k, log_softmax_top_k)
def _(rng, most):
    arguments = logits_and_options(rng, most)
    return arguments | {"k": int(rng.integers(arguments["logits"].shape[arguments["axis"]])) + 1}


def kept_classes(z, top_k=None, top_p=None):
    """Mark what `categorical` may draw along the last axis."""
    order = np.argsort(-z, -1, kind="stable")
    ranked = np.take_along_axis(z, order, -1).astype(float)
    ranked[..., top_k or z.shape[-1] :] = -np.inf
    kept = ranked > -np.inf
    if top_p is not None and top_p < 1:
        p = scipy.special.softmax(ranked, -1)
        kept &= np.cumsum(p, -1) - p < top_p
    return np.take_along_axis(kept, np.argsort(order, -1), -1)


def categorical(logits, axis, rng, drawn, top_k=None, top_p=None, **options):
    kept = kept_classes(np.moveaxis(z_of(logits, **options), axis, -1), top_k, top_p)
    return np.where(np.take_along_axis(kept, drawn[0][..., None], -1)[..., 0], drawn[0], -1)


@case(xo.categorical, categorical)
def _(rng, most):
    options = some(rng, top_k=int(rng.integers(1, 6)), top_p=rng.random())
    return logits_and_options(rng, most) | options | {"rng": int(rng.integers(99))}
