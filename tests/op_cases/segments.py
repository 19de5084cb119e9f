"""Ragged groups and prefixes."""

import numpy as np

import xentops as xo

from .. import reference
from . import any_shape, case, some
from .softmax import logit_options


@np.errstate(all="ignore")
def _peaks_and_log_sums(z, ids, count):
    peak = np.full((count, *z.shape[1:]), np.finfo(z.dtype).min)
    np.maximum.at(peak, ids, z)
    sums = np.zeros_like(peak)
    np.add.at(sums, ids, np.exp(z - peak[ids]))
    return peak, np.log(sums)


def segment_logsumexp(x, segment_ids, num_segments, **options):
    return np.add(*_peaks_and_log_sums(reference.logits(x, **options), segment_ids, num_segments))


@np.errstate(all="ignore")
def segment_log_softmax(x, segment_ids, **options):
    z, (distinct, ids) = reference.logits(x, **options), np.unique(segment_ids, return_inverse=True)
    peak, log_sums = _peaks_and_log_sums(z, ids, len(distinct))
    return np.where(options.get("where", True), z - peak[ids] - log_sums[ids], -np.inf)


def segment_softmax(x, segment_ids, **options):
    return np.exp(segment_log_softmax(x, segment_ids, **options))


def grouped(rng, most, spacings=(1, 1, -3, 10**12)):
    shape = (any_shape(rng, most) or (5,)) if rng.random() < 0.6 else (int(rng.integers(most)),)
    ids = rng.integers(int(max(shape[0], 1) ** rng.random()) + 1, size=shape[0])
    ids = (np.sort(ids) if rng.random() < 0.5 else ids) * rng.choice(spacings)
    return {"x": 3 * rng.standard_normal(shape), "segment_ids": ids, **logit_options(shape, rng)}


case(xo.segment_softmax, segment_softmax)(grouped)
case(xo.segment_log_softmax, segment_log_softmax)(grouped)


@case(xo.segment_logsumexp, segment_logsumexp)
def _(rng, most):
    given = grouped(rng, most, (1, 1, 3))
    return given | {"num_segments": int(given["segment_ids"].max(initial=0) + rng.integers(1, 3))}


def logcumsumexp(x, axis, reverse=False):
    flipped = axis if reverse else ()
    return np.flip(np.logaddexp.accumulate(np.flip(reference.wide(x), flipped), axis), flipped)


@case(xo.logcumsumexp, logcumsumexp)
def _(rng, most):
    x = 3 * rng.standard_normal(any_shape(rng, most) or (5,))
    return {"x": x, "axis": int(rng.integers(-x.ndim, x.ndim))} | some(rng, reverse=True)
