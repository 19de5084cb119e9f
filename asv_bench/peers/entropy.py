"""Entropy from logits, alone and with its gradient. Each peer's results are checked too."""

import numpy as np

from ..benchmarks.entropy import make_call, make_logits
from .harness import Case, main

CASES = [
    Case(function, f"{dtype} {shape}", {"shape": shape, "dtype": dtype})
    for function in ("entropy", "value_and_grad")
    for dtype in ("float32", "float64")
    for shape in [(60_000, 7), (48, 50_257)]
]


def scipy_call(function, x):
    from scipy.special import log_softmax

    def run():
        log_p = log_softmax(x, -1)
        p = np.exp(log_p)
        h = -np.einsum("ij,ij->i", p, log_p)
        return h if function == "entropy" else (h.sum(), -p * (log_p + h[:, None]))

    return run


def torch_call(function, x, compiled=False):
    import torch

    def entropy(x):
        log_p = torch.log_softmax(x, -1)
        return -(log_p.exp() * log_p).sum(-1)

    f = torch.compile(entropy, dynamic=False) if compiled else entropy
    x = torch.from_numpy(x).requires_grad_(function != "entropy")

    def both():
        total = f(x).sum()
        return total.detach(), *torch.autograd.grad(total, x)

    return both if x.requires_grad else lambda: f(x)


def jax_call(function, x):
    import jax

    def entropy(x):
        log_p = jax.nn.log_softmax(x)
        return -(jax.numpy.exp(log_p) * log_p).sum(-1)

    jax.config.update("jax_enable_x64", True)
    both = jax.value_and_grad(lambda x: entropy(x).sum())
    f, x = jax.jit(entropy if function == "entropy" else both), jax.numpy.asarray(x)
    return lambda: jax.block_until_ready(f(x))


def checked(build, **options):
    def prepare(case):
        x = make_logits(**case.settings)
        call = build(case.function, x, **options)
        pair = call(), scipy_call(case.function, x)()
        results = [r if type(r) is tuple else (r,) for r in pair]
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
        return call

    return prepare


LIBRARIES = {
    "xentops": checked(make_call),
    "SciPy": checked(scipy_call),
    "PyTorch": checked(torch_call),
    "torch.compile": checked(torch_call, compiled=True),
    "JAX": checked(jax_call),
}

if __name__ == "__main__":
    main(__spec__.name)
