"""Cross-entropy, from logits and from a linear layer."""

import numpy as np

import xentops as xo

from .. import reference
from ..reference import wide
from ..strategies import FLOATS, broadcastable
from . import any_shape, case, some
from .softmax import logit_options


def labels_and_options(shape, axis, rng):
    classes, kept = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    given = logit_options(shape, rng) | some(
        rng,
        sample_weight=0.5 + rng.random(broadcastable(kept, rng, keep_rank=True)),
        class_weight=0.5 + rng.random(classes),
        label_smoothing=0.1,
        softcap=4.0,
        z_loss=0.01,
        return_argmax=True,
    )
    given["reduction"] = str(rng.choice(["none", "sum", "mean", "mean_nonzero"]))
    if classes > 1 and rng.random() < 0.4:
        given.pop("where", None)
        return given | {"labels": (0.1 + rng.random(shape)) / classes}
    labels = rng.integers(0, classes, kept)
    if "where" in given:  # keep the loss finite
        given["where"] = given["where"] | (labels == np.indices(shape, sparse=True)[axis])
    return given | {"labels": labels.squeeze(axis)} | some(rng, ignore_index=0)


def cross_entropy(logits, labels, axis=-1, return_argmax=False, wrt=(), upstream=1.0, **options):
    loss, dz = reference.cross_entropy(logits, labels, axis, gradient=True, **options)
    results = [loss, dz * upstream * options.get("scale", 1)] if wrt else [loss]
    if return_argmax:
        names = {"scale", "bias", "where"} & set(options)
        results.append(reference.logits(logits, **{n: options[n] for n in names}).argmax(axis))
    return tuple(results)


def linear_cross_entropy(x, w, wrt=(), **options):
    x, w = wide(x), wide(w)
    loss, *others = cross_entropy(x @ w.T, wrt=wrt, **options)
    if wrt:
        dz = others[0]
        others[0] = dz @ w, dz.reshape(-1, len(w)).T @ x.reshape(-1, x.shape[-1])
    return loss, *others


@case(xo.cross_entropy, cross_entropy)
def from_logits(rng, most):
    shape = any_shape(rng, most)
    axis = int(rng.integers(len(shape)))
    logits = 3 * rng.standard_normal(shape)
    return {"logits": logits, "axis": axis, **labels_and_options(shape, axis, rng)}


@case(xo.cross_entropy_and_grad, cross_entropy)
def _(rng, most):
    return from_logits(rng, most) | {"wrt": "logits"} | some(rng, upstream=np.array(2.5))


@case(xo.linear_cross_entropy, linear_cross_entropy, data=("x", "w"), dtypes=FLOATS)
def from_features(rng, most):
    shape, features = any_shape(rng, most), int(rng.integers(1, 6))
    x, w = (rng.standard_normal((*s, features)) for s in (shape[:-1], shape[-1:]))
    return {"x": x, "w": w, **labels_and_options(shape, len(shape) - 1, rng)}


@case(xo.linear_cross_entropy_and_grad, linear_cross_entropy, data=("x", "w"), dtypes=FLOATS)
def _(rng, most):
    return from_features(rng, most) | {"wrt": ("x", "w")} | some(rng, upstream=np.array(2.5))
