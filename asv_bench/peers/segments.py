"""Ragged groups and prefixes, beside each library's stable form. Peers are told what is sorted."""

import math

import numpy as np

from ..benchmarks.segments import GROUPED, make_call, make_inputs
from .draws import sizes
from .harness import Case, main

CHECKED = True
USUAL_LIBRARIES = "xentops|NumPy|PyTorch$|JAX"  # compiling takes PyTorch seconds per case


def case(function, dtype, shape, gradient=False, **settings):
    detail = f"axis {settings.get('axis')}"
    if "group" in settings:
        detail = (
            f"{'sorted' if settings['is_sorted'] else 'shuffled'} groups of {settings['group']}"
        )
    label = f"{dtype} {shape} {detail}{', gradient' * gradient}"
    return Case(function, label, {"dtype": dtype, "shape": shape, "gradient": gradient, **settings})


def long_vector():
    return sizes((300_000, 2_000_000), most=math.inf)


CASES = [
    case(function, dtype, shape, gradient, group=group, is_sorted=is_sorted)
    for function in GROUPED
    for dtype, shape, group, is_sorted, gradient in [
        ("float64", (300,), 5, True, False),
        ("float32", long_vector(), 2, True, False),
        ("float64", long_vector(), 10, True, False),
        ("float32", long_vector(), 300, True, False),
        ("float64", long_vector(), 100_000, True, False),
        ("float64", long_vector(), 2, False, False),
        ("float32", long_vector(), 30, False, False),
        ("float64", long_vector(), 100_000, False, False),
        ("float32", (100_000, 8), 20, False, False),
        ("float32", (20_000, 100), 20, True, False),
        ("float64", long_vector(), 5, True, True),
        ("float32", long_vector(), 1000, False, True),
    ]
] + [
    case("logcumsumexp", dtype, shape, gradient, axis=axis)
    for dtype, shape, axis, gradient in [
        ("float64", (100,), 0, False),
        ("float32", long_vector(), 0, False),
        ("float64", long_vector(), 0, False),
        ("float32", (200_000, 4), 1, False),
        ("float64", (20_000, 30), 1, False),
        ("float32", (700, 1500), 1, False),
        ("float32", (1500, 700), 0, False),
        ("float64", (5, 200_000), 0, False),
        ("float64", (40, 5000, 3), 1, False),
        ("float64", long_vector(), 0, True),
        ("float32", (10_000, 50), 1, True),
    ]
]


def inputs_of(case):
    settings = {name: value for name, value in case.settings.items() if name != "gradient"}
    return make_inputs(case.function, **settings)


def grouped(function, xp, x, maxima, add, spread):
    """Write a function with a library's maximum and sum per group, and its way back to entries."""
    peaks = maxima(x)
    shifted = x - spread(peaks)
    exps = xp.exp(shifted)
    if function == "segment_softmax":
        return exps / spread(add(exps))
    log_sums = xp.log(add(exps))
    return log_sums + peaks if function == "segment_logsumexp" else shifted - spread(log_sums)


def numpy_call(case):
    x, (ids, *_), _ = inputs_of(case)
    if case.settings["gradient"]:
        return None
    if case.function == "logcumsumexp":
        return lambda: np.logaddexp.accumulate(x, case.settings["axis"])
    shape = (ids.max() + 1, *x.shape[1:])

    def in_runs():
        starts = np.append(0, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
        lengths = np.diff(starts, append=len(ids))
        steps = [lambda v, u=u: u.reduceat(v, starts) for u in (np.maximum, np.add)]
        return grouped(case.function, np, x, *steps, lambda v: v.repeat(lengths, 0))

    def scatter(ufunc, start, values):
        ufunc.at(table := np.full(shape, start, x.dtype), ids, values)
        return table

    steps = (lambda v: scatter(np.maximum, -np.inf, v), lambda v: scatter(np.add, 0, v))
    if case.settings["is_sorted"]:
        return in_runs
    return lambda: grouped(case.function, np, x, *steps, lambda v: v.take(ids, 0))


def torch_call(case, compiled=False):
    import torch

    x, (ids, *_), weights = inputs_of(case)
    x, weights = torch.from_numpy(x), torch.from_numpy(weights)
    if case.function != "logcumsumexp":
        shape, ids = (int(ids.max()) + 1, *x.shape[1:]), torch.from_numpy(ids)
        index = ids.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)

    def forward(x):
        if case.function == "logcumsumexp":
            return x.logcumsumexp(case.settings["axis"])
        return grouped(
            case.function,
            torch,
            x,
            lambda v: v.new_full(shape, -math.inf).scatter_reduce_(0, index, v.detach(), "amax"),
            lambda v: v.new_zeros(shape).scatter_add_(0, index, v),
            lambda v: v.index_select(0, ids),
        )

    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    if not case.settings["gradient"]:
        return lambda: forward(x)
    x.requires_grad_()
    return lambda: torch.autograd.grad(forward(x), x, weights)[0]


def jax_call(case):
    import jax

    jax.config.update("jax_enable_x64", True)
    x, (ids, *_), weights = inputs_of(case)
    hints = {"num_segments": np.max(ids) + 1, "mode": "promise_in_bounds"}
    hints["indices_are_sorted"] = case.settings.get("is_sorted")

    def forward(x, ids):
        if case.function == "logcumsumexp":
            return jax.lax.cumlogsumexp(x, case.settings["axis"])
        return grouped(
            case.function,
            jax.numpy,
            x,
            lambda v: jax.ops.segment_max(jax.lax.stop_gradient(v), ids, **hints),
            lambda v: jax.ops.segment_sum(v, ids, **hints),
            lambda v: v.at[ids].get(mode="promise_in_bounds"),
        )

    gradient = jax.grad(lambda x, ids, weights: (forward(x, ids) * weights).sum())
    run = jax.jit(gradient if case.settings["gradient"] else forward)
    arrays = jax.device_put((x, ids, weights)[: 2 + case.settings["gradient"]])
    return lambda: run(*arrays).block_until_ready()


LIBRARIES = {
    "xentops": lambda case: make_call(case.function, **case.settings),
    "NumPy": numpy_call,
    "PyTorch": torch_call,
    "PyTorch compiled": lambda case: torch_call(case, compiled=True),
    "JAX": jax_call,
}

if __name__ == "__main__":
    main(__spec__.name)
