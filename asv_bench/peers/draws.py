"""Random sizes, so that figures also cover cases that nobody tuned to. SWEEP_SEED sets the draw."""

import math
import os

import numpy as np

SEED = int(os.environ.get("SWEEP_SEED", 0))
rng = np.random.default_rng(SEED)


def own_rng(name):
    """Return a generator whose draws do not change when other cases are added."""
    return np.random.default_rng([SEED, *name.encode()])


def sizes(*limits, most, rng=rng):
    """Draw one size per (low, high) on a logarithmic scale, with a product of at most `most`."""
    while True:
        drawn = tuple(round(math.exp(rng.uniform(*np.log(pair)))) for pair in limits)
        if math.prod(drawn) <= most:
            return drawn
