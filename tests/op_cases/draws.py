"""Dropout and Bernoulli draws. test_sampling.py checks their frequencies."""

import numpy as np

import xentops as xo

from ..reference import wide
from ..strategies import broadcastable
from . import FRACTIONS, any_shape, case, some


def dropout_grad(dy, mask, p):
    return wide(dy) * mask / (1 - p)


def dropout(x, p, rng, drawn, return_mask=False):
    mask = drawn[1] if return_mask else drawn[0] != 0
    return (dropout_grad(x, mask, p), mask)[: 1 + return_mask]


@case(xo.dropout, dropout)
def _(rng, most):
    x = 3 * rng.standard_normal(any_shape(rng, most))
    return {"x": x, "p": 0.375, "rng": int(rng.integers(99))} | some(rng, return_mask=True)


@case(xo.dropout_grad, dropout_grad)
def _(rng, most):
    dy = 3 * rng.standard_normal(any_shape(rng, most))
    return {"dy": dy, "mask": np.array(rng.random(broadcastable(dy.shape, rng)) < 0.5), "p": 0.375}


def bernoulli(p, shape, rng, drawn):
    return np.where((p == 0) | (p == 1), p == 1, drawn[0])


@case(xo.bernoulli, bernoulli, dtypes=FRACTIONS, fixed=("p",))
def _(rng, most):
    shape = any_shape(rng, most)
    p = np.array(rng.choice([0, 0.3, 1], broadcastable(shape, rng)))
    return {"p": p, "shape": shape, "rng": int(rng.integers(99))}
