"""Solve an optimal transport problem with SciPy's logsumexp, then with xentops' swapped in."""

import time

import numpy as np
import scipy.special
from arguments import new_parser, positive

import xentops.special


def sinkhorn(logsumexp, cost, epsilon, steps):
    """Return the entropic transport plan between uniform weights, found in the log domain."""
    n, m = cost.shape
    log_kernel, f, g = -cost / epsilon, np.zeros(n), np.zeros(m)
    for _ in range(steps):
        f = -np.log(n) - logsumexp(log_kernel + g, axis=1)
        g = -np.log(m) - logsumexp(log_kernel + f[:, None], axis=0)
    return np.exp(log_kernel + f[:, None] + g)


def main():
    parser = new_parser(__doc__)
    parser.add_argument(
        "--points", type=positive(int), default=1000, help="in each of the two clouds"
    )
    parser.add_argument("--steps", type=positive(int), default=100, help="of the solver")
    parser.add_argument(
        "--epsilon", type=positive(float), default=0.05, help="the entropy's weight"
    )
    args = parser.parse_args()
    source, target = np.random.default_rng(0).standard_normal((2, args.points, 2))
    cost = np.square(source[:, None] - (target + 1)).sum(axis=-1)

    plans, seconds = [], []
    for module in (scipy.special, xentops.special):
        start = time.perf_counter()
        plans.append(sinkhorn(module.logsumexp, cost, args.epsilon, args.steps))
        seconds.append(time.perf_counter() - start)
        print(f"{module.__name__:16} cost {np.vdot(plans[-1], cost):.12f} in {seconds[-1]:.2f} s")
    difference = np.abs(plans[0] - plans[1]).sum()
    print(f"{seconds[0] / seconds[1]:.1f}x faster; the plans differ by {difference:.1e} in all")


if __name__ == "__main__":
    main()
