"""Chains by the book: in log space with long doubles, and path by path with mpmath."""

import itertools

import mpmath
import numpy as np

from .reference import wide

add_logs = np.logaddexp.reduce


@np.errstate(all="ignore")
def logmatmulexp(a, b):
    terms = wide(a)[..., None] + wide(b) if np.ndim(a) == 1 < np.ndim(b) else None
    if np.ndim(b) == 1:
        return add_logs(wide(a) + wide(b), -1, initial=-np.inf)
    if terms is None:
        terms = wide(a)[..., None] + wide(b)[..., None, :, :]
    return add_logs(terms, -2, initial=-np.inf)


def _padded(emissions, transitions, initial, lengths):
    """Return the scores, with the initial ones added, and which steps count."""
    e = wide(emissions).copy()
    e[..., :1, :] += 0 if initial is None else wide(initial)
    lengths = np.broadcast_to(e.shape[-2] if lengths is None else lengths, e.shape[:-2])
    counts = (np.arange(e.shape[-2]) < lengths[..., None])[..., None]
    return np.where(counts, e, 0), wide(transitions), counts


def _shifted(x):
    top = x.max(-1, keepdims=True)
    return np.where(top == -np.inf, x, x - top), top


@np.errstate(all="ignore")
def chain_marginals(emissions, transitions, initial=None, lengths=None):
    e, a, counts = _padded(emissions, transitions, initial, lengths)
    forward, backward = e.copy(), np.zeros_like(e)
    log_z, pairs = np.zeros_like(e.sum((-2, -1))), np.zeros(e.shape[:-2] + a.shape, e.dtype)
    for t in range(e.shape[-2]):
        if t:
            forward[..., t, :] += add_logs(forward[..., t - 1, :, None] + a, -2)
        total = add_logs(forward[..., t, :], -1, keepdims=True)
        forward[..., t, :] -= np.where(total == -np.inf, 0, total)
        log_z = log_z + np.where(counts[..., t, :], total, 0)[..., 0]
    counts = counts & (log_z > -np.inf)[..., None, None]
    for t in range(e.shape[-2] - 1, 0, -1):
        onward = a + (e + backward)[..., t, None, :]
        backward[..., t - 1, :] = np.where(counts[..., t, :], _shifted(add_logs(onward, -1))[0], 0)
        joint = forward[..., t - 1, :, None] + onward
        joint -= add_logs(add_logs(joint, -1), -1)[..., None, None]
        pairs += np.where(counts[..., t, None, :], np.exp(joint), 0)
    both = forward + backward
    return log_z, np.where(counts, np.exp(both - add_logs(both, -1, keepdims=True)), 0), pairs


def chain_logsumexp(*args, **options):
    return chain_marginals(*args, **options)[0]


def chain_argmax(emissions, transitions, initial=None, lengths=None):
    e, a, counts = _padded(emissions, transitions, initial, lengths)
    score, path = np.zeros(e.shape[:-2], e.dtype), np.full(e.shape[:-1], -1)
    for at in np.ndindex(score.shape):
        best = e[at][: counts[at].sum()]
        for t in range(1, len(best)):
            best[t] += (best[t - 1, :, None] + a).max(0)
        score[at] = best[-1].max() if len(best) else 0
        for t in reversed(range(len(best) if score[at] > -np.inf else 0)):
            path[at][t] = np.argmax(best[t] + (a[:, path[at][t + 1]] if t + 1 < len(best) else 0))
    return score, path


@mpmath.workdps(60)
def by_enumeration(emissions, transitions, initial):
    """Return one sequence's log_z, states, pairs and best score."""
    steps, count = emissions.shape
    states, pairs = np.zeros((steps, count), object), np.zeros((count, count), object)
    scores = {}
    for path in itertools.product(range(count), repeat=steps):
        terms = [
            initial[path[0]],
            *emissions[range(steps), path],
            *transitions[path[:-1], path[1:]],
        ]
        scores[path] = mpmath.fsum(map(float, terms))
    if (best := max(scores.values())) == -np.inf:
        return -np.inf, states.astype(float), pairs.astype(float), -np.inf
    total = mpmath.fsum(mpmath.exp(score - best) for score in scores.values())
    for path, score in scores.items():
        share = mpmath.exp(score - best) / total
        states[range(steps), path] += share
        for move in itertools.pairwise(path):
            pairs[move] += share
    return float(best + mpmath.log(total)), states.astype(float), pairs.astype(float), float(best)
