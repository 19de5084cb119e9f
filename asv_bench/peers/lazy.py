"""Value and gradient of hand-written models beside jitted JAX, PyTensor and eager PyTorch.

Every library gets the same formulas, and its inputs in its own array type. "PyTorch fused" is the
model rewritten by hand with addmm and cross_entropy. A first call traces and compiles a new
function in a process that has already made one.
"""

import functools
import time

import numpy as np

import xentops as xo

from ..benchmarks.lazy import MODELS, SIZES, make_arguments
from .harness import Case, main

CASES = [
    Case(model, f"{dtype} {size}", {"model": model, "size": size, "dtype": dtype})
    for model in MODELS
    for dtype in ("float32", "float64")
    for size in SIZES
]
CASES.append(Case("first call", CASES[0].label, CASES[0].settings))


@functools.cache
def warm_up_blas():
    """A new process's BLAS threads can share one CPU until the scheduler has seen them busy."""
    matrix, end = np.ones((500, 500)), time.perf_counter() + 1.5
    while time.perf_counter() < end:
        matrix @ matrix


def xentops_call(case, jitted=True):
    warm_up_blas()
    args, model = make_arguments(**case.settings), MODELS[case.settings["model"]]
    if case.function == "first call":
        return (lambda: xo.jit(xo.value_and_grad(model))(*args)) if jitted else None
    run = xo.jit(xo.value_and_grad(model)) if jitted else xo.value_and_grad(model)
    return lambda: run(*args)


def jax_call(case):
    import jax

    jax.config.update("jax_enable_x64", True)
    args = jax.device_put(make_arguments(**case.settings))
    model = MODELS[case.settings["model"]]

    def compiled():
        return jax.jit(jax.value_and_grad(lambda *args: model(*args, jax.numpy)))

    if case.function == "first call":
        return lambda: jax.block_until_ready(compiled()(*args))
    run = compiled()
    return lambda: jax.block_until_ready(run(*args))


def pytensor_call(case):
    import pytensor
    import pytensor.tensor as pt

    if case.function == "first call":
        return None
    params, x, y = make_arguments(**case.settings)
    arrays = (*params, x, y)
    inputs = [pt.tensor(dtype=a.dtype.name, shape=a.shape) for a in arrays]
    loss = MODELS[case.function](inputs[:-2], *inputs[-2:], pt)
    run = pytensor.function(inputs, [loss, *pytensor.grad(loss, inputs[:-2])], trust_input=True)
    return lambda: run(*arrays)


def torch_call(case, fused=False):
    import torch

    if case.function == "first call":
        return None
    params, x, y = make_arguments(**case.settings)
    params = [torch.from_numpy(p).requires_grad_() for p in params]
    x, y = torch.from_numpy(x), torch.from_numpy(y)

    def run():
        *hidden, w, b = params
        if fused:
            h = torch.relu(torch.addmm(hidden[1], x, hidden[0])) if hidden else x
            loss = torch.nn.functional.cross_entropy(torch.addmm(b, h, w), y)
        else:
            z = (torch.relu(x @ hidden[0] + hidden[1]) if hidden else x) @ w + b
            e = torch.exp(z - z.amax(1, keepdim=True))
            loss = -torch.log((e / e.sum(1, keepdim=True))[torch.arange(len(y)), y]).mean()
        return loss, torch.autograd.grad(loss, params)

    return run


def floor_call(case):
    """The two matrix products that softmax regression needs."""
    if case.function != "softmax regression":
        return None
    warm_up_blas()
    (w, _), x, _ = make_arguments(**case.settings)
    return lambda: x.T @ (x @ w)


LIBRARIES = {
    "xentops": xentops_call,
    "xentops grad": functools.partial(xentops_call, jitted=False),
    "JAX": jax_call,
    "PyTensor": pytensor_call,
    "PyTorch": torch_call,
    "PyTorch fused": functools.partial(torch_call, fused=True),
    "floor": floor_call,
}
INTERFACES = ["xentops", "xentops grad"]

if __name__ == "__main__":
    main(__spec__.name)
