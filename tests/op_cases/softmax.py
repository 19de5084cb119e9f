"""The softmax family, and entropy."""

import numpy as np

import xentops as xo

from .. import reference
from ..reference import wide
from ..strategies import broadcastable, random_axis
from . import FRACTIONS, any_shape, case, some


def logit_options(shape, rng):
    bias = rng.standard_normal(broadcastable(shape, rng))
    if bias.ndim == 1 and len(shape) > 1:  # a vector might be ambiguous
        bias = bias[None]
    where = np.array(rng.random(broadcastable(shape, rng)) < 0.8)
    return some(rng, scale=float(rng.choice([0.5, -1.25, 2.0])), bias=bias, where=where)


def logits_and_options(rng, most, name="x"):
    shape = any_shape(rng, most)
    x = 3 * rng.standard_normal(shape)
    return {name: x, "axis": random_axis(len(shape), rng), **logit_options(shape, rng)}


case(xo.softmax, reference.softmax)(logits_and_options)
case(xo.log_softmax, reference.log_softmax)(logits_and_options)


def weighted_logsumexp(x, axis, b=1.0, return_sign=False, keepdims=False, **options):
    total = np.sum(b * np.exp(reference.logits(x, **options)), axis, keepdims=keepdims)
    return (np.log(abs(total)), np.sign(total)) if return_sign else np.log(total)


@case(xo.logsumexp, weighted_logsumexp)
def _(rng, most):
    given = logits_and_options(rng, most) | some(rng, keepdims=True, return_sign=True)
    b = np.array(0.5 + rng.random(broadcastable(given["x"].shape, rng)))
    return given | some(rng, b=np.array(-b) if "return_sign" in given else b)


def entropy(logits, axis, **options):
    log_p = reference.log_softmax(logits, axis, **options)
    return -np.sum(np.exp(log_p) * np.where(log_p == -np.inf, 0, log_p), axis)


case(xo.entropy, entropy)(lambda rng, most: logits_and_options(rng, most, "logits"))


def output_and_upstream(forward):
    def arguments(rng, most):
        shape = any_shape(rng, most)
        axis = random_axis(len(shape), rng)
        y = forward(rng.standard_normal(shape), axis).astype(float)
        dy = rng.standard_normal(shape if rng.random() < 0.7 else broadcastable(shape, rng))
        return {"y": y, "dy": dy, "axis": axis}

    return arguments


def softmax_grad(y, dy, axis):
    return wide(y) * (wide(dy) - np.sum(wide(y) * wide(dy), axis, keepdims=True))


def log_softmax_grad(y, dy, axis):
    dy = np.broadcast_to(wide(dy), y.shape)
    return dy - np.exp(wide(y)) * dy.sum(axis, keepdims=True)


for function, backward, forward in [
    (xo.softmax_grad, softmax_grad, reference.softmax),
    (xo.log_softmax_grad, log_softmax_grad, reference.log_softmax),
]:
    case(function, backward, data=("y", "dy"), dtypes=FRACTIONS)(output_and_upstream(forward))
