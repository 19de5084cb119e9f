"""Whole models under jit beside jitted JAX, from the same source, with their results compared.

Each model runs on tiny inputs, and on sizes that SWEEP_SEED draws.
"""

import functools
from types import SimpleNamespace

import numpy as np

import xentops as xo

from ..benchmarks.models import MODELS, XENTOPS
from .draws import own_rng, sizes
from .harness import Case, main, warm_up_blas
from .settings import TUNED_MALLOC


def cases_of(name, model):
    limits = [limits[1:] for limits in model.limits.values()]
    drawn = sizes(*limits, most=3 * np.prod(model.sizes("usual")), rng=own_rng(name))
    for group, shape in [("tiny models", model.sizes("tiny")), ("models", drawn)]:
        named = " ".join(f"{size}={n}" for size, n in zip(model.limits, shape, strict=True))
        yield Case(group, f"{name} {model.dtype} {named}", {"name": name, "sizes": shape})


@functools.cache
def warm_up(jit, value_and_grad):
    """Keep a library's own start out of the first model's first call."""
    jit(value_and_grad(lambda x: (x * x).sum()))(np.ones(3))


def xentops_call(case):
    warm_up_blas()
    warm_up(xo.jit, xo.value_and_grad)
    function, args = MODELS[case.settings["name"]].prepare(XENTOPS, case.settings["sizes"])
    run = xo.jit(function)
    return lambda: run(*args)


def jax_call(case):
    import jax
    from jax.experimental.sparse import BCSR

    def on_device(array):
        return BCSR.from_scipy_sparse(array) if hasattr(array, "indptr") else jax.device_put(array)

    model = MODELS[case.settings["name"]]
    jax.config.update("jax_enable_x64", model.dtype == "float64")
    warm_up(jax.jit, jax.value_and_grad)
    library = SimpleNamespace(xp=jax.numpy, sp=jax.nn, value_and_grad=jax.value_and_grad)
    function, args = model.prepare(library, case.settings["sizes"])
    run, args = jax.jit(function), jax.block_until_ready(jax.tree.map(on_device, args))
    return lambda: jax.block_until_ready(run(*args))


CASES = [case for name, model in MODELS.items() for case in cases_of(name, model)]
LIBRARIES = {
    "xentops": xentops_call,
    "JAX": jax_call,
    "JAX tuned malloc": lambda case: jax_call(case) if case.function == "models" else None,
}
ENVIRONMENTS = {"JAX tuned malloc": TUNED_MALLOC}
CHECKED = True

if __name__ == "__main__":
    main(__spec__.name)
