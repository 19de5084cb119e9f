"""Random sizes, so that figures also cover cases that nobody tuned to. SWEEP_SEED sets the draw."""

import math
import os

import numpy as np

rng = np.random.default_rng(int(os.environ.get("SWEEP_SEED", 0)))


def sizes(*limits, most):
    """Draw one size per (low, high) on a logarithmic scale, with a product of at most `most`."""
    while True:
        drawn = tuple(round(math.exp(rng.uniform(*np.log(pair)))) for pair in limits)
        if math.prod(drawn) <= most:
            return drawn
