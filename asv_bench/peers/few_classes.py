"""The linear loss and its gradients with 2 to 32 classes and 8 to 1,000 features.

A classifier needs the gradients of w and the bias; a network's last layer that of x too.
torch.compile takes seconds per case, so it runs only when `-l` matches it, as `-l .` does.
"""

import functools

import numpy as np

import xentops as xo

from ..benchmarks.linear import make_inputs
from .draws import sizes
from .harness import Case, main, warm_up_blas
from .settings import TUNED_MALLOC

NAMES = ("w", "bias", "x")


def inputs_of(case):
    x, w, labels, _ = make_inputs(case.settings["shape"])
    return w, np.linspace(-1, 1, len(w), dtype=w.dtype), x, labels


def xentops_call(case):
    warm_up_blas()
    (w, bias, x, labels), wrt = inputs_of(case), NAMES[: case.settings["gradients"]]
    return lambda: xo.linear_cross_entropy_and_grad(x, w, labels, bias=bias, wrt=wrt)


def torch_call(case, compiled=False):
    import torch

    def loss(w, bias, x, labels):
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, w, bias), labels)

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)
    args = [torch.from_numpy(array) for array in inputs_of(case)]
    wrt = [tensor.requires_grad_() for tensor in args[: case.settings["gradients"]]]
    return lambda: ((value := loss(*args)).detach(), torch.autograd.grad(value, wrt))


def jax_call(case):
    import jax

    def loss(w, bias, x, labels):
        log_p = jax.nn.log_softmax(x @ w.T + bias)
        return -jax.numpy.take_along_axis(log_p, labels[:, None], 1).mean()

    run = jax.jit(jax.value_and_grad(loss, range(case.settings["gradients"])))
    args = jax.device_put(inputs_of(case))
    return lambda: jax.block_until_ready(run(*args))


# Each is (rows, features, classes): the corners of the range, then random ones.
SHAPES = [(100_000, 8, 2), (100_000, 8, 32), (8000, 1000, 2), (8000, 1000, 32)]
SHAPES += [sizes((5000, 200_000), (8, 1000), (2, 32), most=10**8) for _ in range(6)]
CASES = [
    Case(
        f"for {', '.join(NAMES[:count])}", f"float32 {shape}", {"shape": shape, "gradients": count}
    )
    for count in (2, 3)
    for shape in SHAPES
]
LIBRARIES = {
    "xentops": xentops_call,
    "PyTorch": torch_call,
    "torch.compile": functools.partial(torch_call, compiled=True),
    "JAX": jax_call,
    "JAX tuned malloc": jax_call,
}
USUAL_LIBRARIES = "xentops|PyTorch|JAX"
ENVIRONMENTS = {"JAX tuned malloc": TUNED_MALLOC}
CHECKED = True

if __name__ == "__main__":
    main(__spec__.name)
