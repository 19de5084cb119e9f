"""Linear cross-entropy beside PyTorch, JAX, the unfused calls and the bare matrix products."""

import numpy as np

import xentops as xo

from ..benchmarks.linear import FEW_CLASSES, FUNCTIONS, LARGE, make_call, make_inputs
from .draws import sizes
from .harness import Case, main


def has_gradients(case):
    return case.function.endswith("_and_grad")


def unfused_call(case):
    x, w, labels, options = make_inputs(**case.settings)
    if not has_gradients(case):
        return lambda: xo.cross_entropy(x @ w.T, labels, **options)

    def loss_and_grad():
        loss, dz = xo.cross_entropy_and_grad(x @ w.T, labels, **options)
        return loss, dz @ w, dz.T @ x

    return loss_and_grad


def floor_call(case):
    """The products alone, over all rows and into reused buffers."""
    x, w, _, _ = make_inputs(**case.settings)
    z, dx, dw = np.empty((len(x), len(w)), x.dtype), np.empty_like(x), np.empty_like(w)
    products = [(x, w.T, z), (z, w, dx), (z.T, x, dw)][: 3 if has_gradients(case) else 1]
    return lambda: [np.matmul(*product) for product in products]


def torch_call(case, chunked=False):
    import torch

    *arrays, options = make_inputs(**case.settings)
    x, w, labels = map(torch.from_numpy, arrays)
    if chunked:
        options["options"] = torch.nn.LinearCrossEntropyOptions()

    def forward():
        return torch.nn.functional.linear_cross_entropy(x, w, labels, **options)

    if not has_gradients(case):
        return forward
    parameters = x.requires_grad_(), w.requires_grad_()
    return lambda: torch.autograd.grad(forward(), parameters)


def jax_call(case):
    import jax
    import jax.numpy as jnp

    *arrays, options = make_inputs(**case.settings)

    def loss(x, w, labels):
        z = x @ w.T
        losses = jax.nn.logsumexp(z, 1) - jnp.take_along_axis(z, labels[:, None], 1)[:, 0]
        return losses.mean(where=labels >= 0 if options else None)

    run = jax.jit(jax.value_and_grad(loss, (0, 1)) if has_gradients(case) else loss)
    args = jax.device_put(arrays)
    return lambda: jax.block_until_ready(run(*args))


LIBRARIES = {
    "xentops": lambda case: make_call(case.function, **case.settings),
    "xentops unfused": unfused_call,
    "PyTorch": torch_call,
    "PyTorch chunked": lambda case: torch_call(case, chunked=True),
    "JAX": jax_call,
    "floor": floor_call,
}
CASES = [
    Case(function, f"float32 {shape}", {"shape": shape})
    for function in FUNCTIONS
    for shape in LARGE + FEW_CLASSES
] + [
    Case(FUNCTIONS[1], f"float32 {shape} half ignored", {"shape": shape, "variant": "half ignored"})
    for shape in LARGE
]
CASES += [
    Case(function, f"float32 {shape}, random", {"shape": shape})
    for function in FUNCTIONS
    for shape in [sizes((8, 10**5), (8, 1024), (2, 10**5), most=10**9) for _ in range(5)]
]

if __name__ == "__main__":
    main(__spec__.name)
