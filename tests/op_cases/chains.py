"""Products and chains. test_chains.py and test_log_products.py try wide ranges."""

import numpy as np

import xentops as xo

from .. import reference_chains as reference
from ..strategies import broadcastable
from . import case, some


def sizes(rng, most, count):
    """Return so many sizes, whose product is about `most` at most."""
    shares = rng.dirichlet(np.ones(count) * 2) * (1 if most > 100_000 else rng.uniform(0.6, 1))
    return [round(most**share) for share in shares]


@case(xo.logmatmulexp, reference.logmatmulexp, data=("a", "b"))
def _(rng, most):
    *batch, m, k, n = sizes(rng, 4 * most, 3 + rng.integers(3))
    a, b = (*broadcastable(batch, rng), m, k), (*broadcastable(batch, rng), k, n)
    a, b = ((k,) if rng.random() < 0.15 else shape for shape in (a, b))
    return {"a": 3 * rng.standard_normal(a), "b": 3 * rng.standard_normal(b)}


def chain(rng, most):
    *batch, steps, count = sizes(rng, most, 2 + rng.integers(3))
    count = min(count, 70)
    return {
        "emissions": 3 * rng.standard_normal((*batch, steps, count)),
        "transitions": rng.standard_normal((count, count)),
    } | some(
        rng,
        initial=rng.standard_normal(count),
        lengths=np.array(rng.integers(0, steps + 1, broadcastable(batch, rng))),
    )


def with_exact_sums(rng, most):
    """Integer emissions make paths tie, and rounding must not decide between those."""
    arguments = chain(rng, most)
    for name in {"transitions", "initial"} & set(arguments):
        arguments[name] = np.round(arguments[name] * 2**20) / 2**20
    return arguments


case(xo.chain_logsumexp, reference.chain_logsumexp)(chain)
case(xo.chain_marginals, reference.chain_marginals)(chain)
case(xo.chain_argmax, reference.chain_argmax)(with_exact_sums)
