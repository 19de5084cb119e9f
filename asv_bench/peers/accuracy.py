"""The largest relative errors of xentops and its peers, against a longdouble reference."""

import jax
import numpy as np
import scipy.special
import torch

import xentops as xo

from ..benchmarks.inputs import make_inputs
from .harness import table_line

jax.config.update("jax_enable_x64", True)
LIBRARIES = {
    "xentops": lambda name, x, axis: getattr(xo, name)(x, axis),
    "SciPy": lambda name, x, axis: getattr(scipy.special, name)(x, axis),
    "PyTorch": lambda name, x, axis: getattr(torch, name)(torch.from_numpy(x), axis),
    "JAX": lambda name, x, axis: getattr(jax.nn, name)(x, axis),
}
# Each is a shape, its class axis, and what is added to each row's largest logit.
CASES = [((20_000, 10), 1, 0), ((20, 50_000), 1, 0), ((500_000, 4), 0, 0), ((2000, 100), 1, 15)]


def exact_log_softmax(x, axis):
    shifted = x.astype(np.longdouble) - x.max(axis, keepdims=True)
    others = np.where(shifted < 0, np.exp(shifted), 0).sum(axis, keepdims=True)
    return shifted - np.log1p(others + ((shifted == 0).sum(axis, keepdims=True) - 1))


def main():
    print("Largest relative error, in units of the dtype's eps: softmax / log_softmax.\n")
    print(table_line("Case", "Bound", *LIBRARIES))
    print(table_line("---", *["---:"] * (len(LIBRARIES) + 1)))
    for dtype in ("float32", "float64"):
        for shape, axis, lead in CASES:
            x, _ = make_inputs(shape, axis, dtype)
            x += lead * (x == x.max(axis, keepdims=True))
            log_p = exact_log_softmax(x, axis)
            cells = []
            for run in LIBRARIES.values():
                errors = [
                    np.abs(np.asarray(run(name, x, axis)) / exact - 1).max() / np.finfo(dtype).eps
                    for name, exact in (("softmax", np.exp(log_p)), ("log_softmax", log_p))
                ]
                cells.append(" / ".join(f"{e:,.{int(e < 100)}f}" for e in errors))
            label = f"{dtype} {shape} axis {axis}" + (f", winner ahead by {lead}" if lead else "")
            print(table_line(label, f"{8 + np.ptp(x, axis).max():.0f}", *cells))


if __name__ == "__main__":
    main()
