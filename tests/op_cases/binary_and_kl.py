"""The binary loss and the KL divergence."""

import numpy as np

import xentops as xo

from ..reference import wide
from ..strategies import FLOATS, broadcastable
from . import any_shape, case, some
from .softmax import logit_options


def reduced(losses, weights, reduction):
    """Return the loss, and its derivative by each row's."""
    weights = np.broadcast_to(weights, losses.shape)
    divisor = {"mean": weights.sum(), "mean_nonzero": np.count_nonzero(weights)}.get(reduction, 1)
    shares = weights / divisor if divisor else 0 * weights
    return (shares * losses if reduction == "none" else (shares * losses).sum()), shares


def binary_cross_entropy(
    logits, labels, reduction="mean", sample_weight=1.0, pos_weight=1.0, label_smoothing=0.0,
    scale=1.0, bias=0.0, where=True, wrt=None, upstream=1.0,
):  # fmt: skip
    z, t = scale * wide(logits) + bias, (1 - label_smoothing) * wide(labels) + label_smoothing / 2
    below, above = np.logaddexp(0, -z), np.logaddexp(0, z)
    losses = pos_weight * t * below + (1 - t) * above
    loss, shares = reduced(losses, wide(sample_weight) * where, reduction)
    slope = (1 - t) * np.exp(-below) - pos_weight * t * np.exp(-above)
    return (loss, slope * shares * upstream * scale) if wrt else (loss,)


def kl_divergence(
    p_logits, q_logits, axis=-1, reduction="mean", sample_weight=1.0, scale=1.0, where=True,
    wrt=(), upstream=1.0,
):  # fmt: skip
    def log_softmax(x):
        z = np.where(where, scale * wide(x), -1e30)
        z = z - z.max(axis, keepdims=True)
        return z - np.log(np.exp(z).sum(axis, keepdims=True))

    log_p, log_q = log_softmax(p_logits), log_softmax(q_logits)
    p, ratio = np.exp(log_p), np.where(where, log_p - log_q, 0)
    losses = (p * ratio).sum(axis, keepdims=True)
    loss, shares = reduced(losses, wide(sample_weight), reduction)
    slopes = {"q_logits": np.exp(log_q) - p, "p_logits": p * (ratio - losses)}
    loss = loss.squeeze(axis) if reduction == "none" else loss
    return (loss, tuple(slopes[x] * shares * upstream * scale for x in wrt)) if wrt else (loss,)


def weights_and_reduction(rows, rng):
    weights = 0.5 + rng.random(broadcastable(rows, rng, keep_rank=True))
    reduction = str(rng.choice(["none", "sum", "mean", "mean_nonzero"]))
    return some(rng, sample_weight=weights) | {"reduction": reduction}


@case(xo.binary_cross_entropy, binary_cross_entropy)
def binary(rng, most):
    shape = any_shape(rng, most)
    given = {"logits": 3 * rng.standard_normal(shape), "labels": rng.integers(0, 2, shape)}
    given |= some(
        rng,
        labels=rng.uniform(0.1, 0.9, shape),
        pos_weight=0.5 + rng.random(broadcastable(shape, rng)),
        label_smoothing=0.1,
    )
    return given | logit_options(shape, rng) | weights_and_reduction(shape, rng)


@case(xo.binary_cross_entropy_and_grad, binary_cross_entropy)
def _(rng, most):
    return binary(rng, most) | {"wrt": "logits"} | some(rng, upstream=np.array(2.5))


@case(xo.kl_divergence, kl_divergence, data=("p_logits", "q_logits"), dtypes=FLOATS)
def divergence(rng, most):
    shape = any_shape(rng, most)
    axis, p = int(rng.integers(len(shape))), 3 * rng.standard_normal(shape)
    q = p + rng.choice([0.3, 3]) * rng.standard_normal(shape)
    given = {"p_logits": p, "q_logits": q, "axis": axis, **logit_options(shape, rng)}
    given.pop("bias", None)
    return given | weights_and_reduction((*shape[:axis], 1, *shape[axis + 1 :]), rng)


@case(xo.kl_divergence_and_grad, kl_divergence, data=("p_logits", "q_logits"), dtypes=FLOATS)
def _(rng, most):
    wrt = [("q_logits",), ("p_logits", "q_logits")][rng.integers(2)]
    return divergence(rng, most) | {"wrt": wrt} | some(rng, upstream=np.array(2.5))
