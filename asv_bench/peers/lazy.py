"""Value and gradient of hand-written models beside jitted JAX, PyTensor and eager PyTorch.

JAX and PyTensor get the same formulas. PyTorch, which would not fuse them, gets its own fused
cross_entropy. Every library has its inputs in its own array type. A first call traces and
compiles a new function in a process that has already made one.
"""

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


def xentops_call(case):
    args, model = make_arguments(**case.settings), MODELS[case.settings["model"]]
    if case.function == "first call":
        return lambda: xo.jit(xo.value_and_grad(model))(*args)
    run = xo.jit(xo.value_and_grad(model))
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


def torch_call(case):
    import torch

    if case.function == "first call":
        return None
    params, x, y = make_arguments(**case.settings)
    params = [torch.from_numpy(p).requires_grad_() for p in params]
    x, y = torch.from_numpy(x), torch.from_numpy(y)

    def run():
        *hidden, w, b = params
        h = torch.relu(torch.addmm(hidden[1], x, hidden[0])) if hidden else x
        loss = torch.nn.functional.cross_entropy(torch.addmm(b, h, w), y)
        return loss, torch.autograd.grad(loss, params)

    return run


def floor_call(case):
    """The two matrix products that softmax regression needs."""
    if case.function != "softmax regression":
        return None
    (w, _), x, _ = make_arguments(**case.settings)
    return lambda: x.T @ (x @ w)


LIBRARIES = {
    "xentops": xentops_call,
    "JAX": jax_call,
    "PyTensor": pytensor_call,
    "PyTorch": torch_call,
    "floor": floor_call,
}

if __name__ == "__main__":
    main(__spec__.name)
