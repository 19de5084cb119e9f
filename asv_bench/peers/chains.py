"""Chains and log-space products beside PyTorch, JAX, SciPy and hmmlearn.

Each peer's first result is checked against ours.
"""

from functools import partial

import numpy as np

import xentops as xo

from ..benchmarks.chains import (
    CHAINS,
    FUNCTIONS,
    PRODUCTS,
    make_chain,
    make_factors,
    scanned_logsumexp,
    with_gradients,
)
from .harness import Case, main

MOST_PYTHON_STEPS = 500  # a loop in Python is far behind on longer sequences


def inputs(case):
    return (make_chain if case.function in FUNCTIONS else make_factors)(**case.settings)


def our_call(case):
    function = getattr(xo, case.function, None) or with_gradients(xo.logmatmulexp)
    return partial(function, *inputs(case))


def checked(build):
    def build_and_check(case):
        if call := build(case):
            found, ours = (x[0] if isinstance(x, tuple) else x for x in (call(), our_call(case)()))
            np.testing.assert_allclose(np.asarray(found), ours, rtol=1e-3, atol=1e-3)
        return call

    return build_and_check


def scipy_call(case):
    from scipy.special import logsumexp

    def forward(e, a, initial):
        message = initial + e[:, 0]
        for t in range(1, e.shape[1]):
            message = logsumexp(message[..., None] + a, 1) + e[:, t]
        return logsumexp(message, 1)

    args = inputs(case)
    if case.function == "logmatmulexp":
        return lambda: logsumexp(args[0][..., None] + args[1][:, None], 2)
    is_short = case.function == "chain_logsumexp" and args[0].shape[1] <= MOST_PYTHON_STEPS
    return partial(forward, *args) if is_short else None


def torch_call(case, compiled=False):
    """For a chain, one step is compiled. The pairs are summed over the sequences."""
    import torch

    args = [torch.from_numpy(x) for x in inputs(case)]
    if case.function in FUNCTIONS and args[0].shape[1] > MOST_PYTHON_STEPS:
        return None
    torch.compiler.reset()
    prepare = partial(torch.compile, dynamic=False) if compiled else lambda f: f
    product = prepare(lambda a, b: torch.logsumexp(a[..., None] + b[:, None], 2))
    step = prepare(lambda message, a, e: torch.logsumexp(message[..., None] + a, 1) + e)
    best_step = prepare(lambda message, a: (message[..., None] + a).max(1))

    def forward(e, a, initial):
        first, *rest = e.unbind(1)
        message = initial + first
        for scores in rest:
            message = step(message, a, scores)
        return torch.logsumexp(message, 1)

    def viterbi(e, a, initial):
        message, choices = initial + e[:, 0], []
        for scores in e.unbind(1)[1:]:
            best, chosen = best_step(message, a)
            message = best + scores
            choices.append(chosen)
        score, *path = message.max(1, keepdim=True)
        for chosen in reversed(choices):
            path.append(chosen.gather(1, path[-1]))
        return score[:, 0], torch.cat(path[::-1], 1)

    def gradients(function, *args):
        y = function(*args)
        return y.detach(), torch.autograd.grad(y.sum(), args[:2])

    if case.function in ("chain_marginals", "logmatmulexp_and_grad"):
        args[:2] = [x.requires_grad_() for x in args[:2]]
    calls = {
        "chain_logsumexp": forward,
        "chain_marginals": partial(gradients, forward),
        "chain_argmax": viterbi,
        "logmatmulexp": product,
        "logmatmulexp_and_grad": partial(gradients, lambda a, b: product(a, b).sum()),
    }
    return partial(calls[case.function], *args)


def jax_call(case):
    import jax
    import jax.numpy as jnp
    from jax.nn import logsumexp

    jax.config.update("jax_enable_x64", True)

    def marginals(e, a, initial):
        log_z, pullback = jax.vjp(partial(scanned_logsumexp, initial=initial), e, a)
        return log_z, pullback(jnp.ones_like(log_z))

    def viterbi(e, a, initial):
        def step(message, scores):
            return (message[..., None] + a).max(1) + scores, message

        def back(state, message):
            return ((message + a.T[state]).argmax(1),) * 2

        last, messages = jax.lax.scan(step, initial + e[0], e[1:])
        return (
            last.max(1),
            last.argmax(1),
            jax.lax.scan(back, last.argmax(1), messages, reverse=True),
        )

    def product(a, b):
        return logsumexp(a[..., None] + b[:, None], 2)

    args = list(inputs(case))
    if case.function in FUNCTIONS:
        args[0] = args[0].swapaxes(0, 1)  # the layout that suits a scan
    calls = dict(
        zip(FUNCTIONS, (scanned_logsumexp, marginals, viterbi), strict=True), logmatmulexp=product
    )
    run = jax.jit(
        calls.get(case.function) or jax.value_and_grad(lambda *x: product(*x).sum(), (0, 1))
    )
    args = jax.device_put(args)
    return lambda: jax.block_until_ready(run(*args))


def hmmlearn_call(case, scaling=False):
    """Its compiled routines alone, in float64. Those with `scaling` lose states that underflow."""
    from hmmlearn import _hmmc

    if case.function not in FUNCTIONS:
        return None
    if scaling and (case.function == "chain_argmax" or case.settings["left_to_right"]):
        return None
    e, *logs = (x.astype(float) for x in inputs(case))
    a, initial = map(np.exp, logs)

    def in_logs(frames):
        if case.function == "chain_argmax":
            return _hmmc.viterbi(initial, a, frames)[0]
        log_z, forward = _hmmc.forward_log(initial, a, frames)
        if case.function == "chain_marginals":
            backward = _hmmc.backward_log(initial, a, frames)
            np.exp(forward + backward - log_z)
            np.exp(_hmmc.compute_log_xi_sum(forward, a, backward, frames))
        return log_z

    def scaled(frames):
        log_z, forward, factors = _hmmc.forward_scaling(initial, a, frames)
        if case.function == "chain_marginals":
            backward = _hmmc.backward_scaling(initial, a, frames, factors)
            np.divide(forward * backward, factors[:, None])
            _hmmc.compute_scaling_xi_sum(forward, a, backward, frames)
        return log_z

    return lambda: list(map(scaled, np.exp(e)) if scaling else map(in_logs, e))


PEERS = {
    "SciPy": scipy_call,
    "PyTorch": torch_call,
    "PyTorch compiled": partial(torch_call, compiled=True),
    "JAX": jax_call,
    "hmmlearn": hmmlearn_call,
    "hmmlearn scaling": partial(hmmlearn_call, scaling=True),
}
LIBRARIES = {"xentops": our_call} | {name: checked(build) for name, build in PEERS.items()}
CASES = [
    Case(
        function,
        f"{dtype} {shape}" + " left to right" * banded,
        {"shape": shape, "dtype": dtype, "left_to_right": banded},
    )
    for function in FUNCTIONS
    for shape, banded in [(shape, False) for shape in CHAINS]
    + [((1, 20_000, 5), True), ((64, 100, 30), True)]
    for dtype in ["float64" if shape[0] == 1 else "float32"]
] + [
    Case(
        function, f"float32 {shape} x {scale}", {"shape": shape, "dtype": "float32", "scale": scale}
    )
    for function in ("logmatmulexp", "logmatmulexp_and_grad")
    for shape, scale in [(shape, 3) for shape in PRODUCTS] + [(PRODUCTS[-1], 300)]
]

if __name__ == "__main__":
    main(__spec__.name)
