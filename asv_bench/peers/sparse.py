"""The linear loss of sparse text features, and its gradient for the weights.

SciPy is the two sparse products with a softmax between them, written by hand.
"""

import numpy as np

import xentops as xo

from ..benchmarks.models import Data
from .draws import sizes
from .harness import Case, main
from .settings import TUNED_MALLOC


def inputs_of(case):
    (rows, features, words, classes), data = case.settings["shape"], Data("float32")
    x = data.sparse(rows, features, words)
    return data.weights(features, classes), x, data.labels(classes, rows)


def xentops_call(case):
    w, x, labels = inputs_of(case)

    def call():
        loss, dw = xo.linear_cross_entropy_and_grad(x, w.T, labels, wrt="w")
        return loss, dw.T

    return call


def scipy_call(case):
    from scipy.special import log_softmax

    w, x, labels = inputs_of(case)
    picked = np.arange(len(labels)), labels

    def call():
        log_p = log_softmax(x @ w, axis=1)
        dz = np.exp(log_p)
        dz[picked] -= 1
        return -log_p[picked].mean(), x.T @ (dz / len(dz))

    return call


def jax_call(case, form="BCSR"):
    import jax
    from jax.experimental import sparse

    def loss(w, x, labels):
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(x @ w), labels[:, None], 1).mean()

    w, x, labels = inputs_of(case)
    args = jax.device_put((w, getattr(sparse, form).from_scipy_sparse(x), labels))
    run = jax.jit(jax.value_and_grad(loss))
    return lambda: jax.block_until_ready(run(*args))


# Each is (rows, features, words per row, classes).
SHAPES = [(20_000, 10**6, 50, 2), (20_000, 10**6, 50, 20)]
SHAPES += [sizes((5000, 30_000), (10**5, 10**6), (20, 100), (2, 20), most=10**15) for _ in range(2)]
CASES = [Case("sparse linear loss", f"float32 {shape}", {"shape": shape}) for shape in SHAPES]
LIBRARIES = {
    "xentops": xentops_call,
    "SciPy": scipy_call,
    "JAX BCSR": jax_call,
    "JAX BCOO": lambda case: jax_call(case, "BCOO"),
}
ENVIRONMENTS = dict.fromkeys(("JAX BCSR", "JAX BCOO"), TUNED_MALLOC)
CHECKED = True

if __name__ == "__main__":
    main(__spec__.name)
