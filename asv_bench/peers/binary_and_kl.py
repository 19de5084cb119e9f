"""The binary loss and the KL divergence against their peers, whose results must match ours.

Run with `python -m asv_bench.peers.binary_and_kl`.
"""

import numpy as np

from ..benchmarks import binary_and_kl as suite
from .harness import Case, main

CASES = [
    Case(function, " ".join(map(str, case)), {"case": case})
    for function, cases in suite.CASES.items()
    for case in cases
]


def scipy_call(function, a, b, options):
    from scipy import special

    def binary():
        positive, mask = (
            b * options["pos_weight"] if "pos_weight" in options else b,
            options.get("where"),
        )
        losses = (1 - b) * a - (positive + 1 - b) * special.log_expit(a)
        loss = losses.mean() if mask is None else losses.mean(where=mask)
        if not function.endswith("grad"):
            return loss
        grad = (1 - b + positive) * special.expit(a) - positive
        return loss, grad / a.size if mask is None else grad * mask / mask.sum()

    def divergence():
        log_p, log_q = (special.log_softmax(x * options["scale"], -1) for x in (a, b))
        loss = ((p := np.exp(log_p)) * (log_p - log_q)).sum() / len(a)
        if not function.endswith("grad"):
            return loss
        return loss, (np.exp(log_q) - p) * (options["scale"] / len(a))

    return binary if function.startswith("binary") else divergence


def torch_call(function, a, b, options, compiled=False):
    import torch
    from torch.nn import functional

    a, b = map(torch.from_numpy, (a, b))
    options = {k: x if k == "scale" else torch.from_numpy(x) for k, x in options.items()}

    def binary(a, b):
        run, mask = functional.binary_cross_entropy_with_logits, options.get("where")
        if mask is None:
            return run(a, b, **options)
        return run(a, b, mask, reduction="sum") / mask.sum()

    def divergence(a, b):
        log_p, log_q = ((x * options["scale"]).log_softmax(-1) for x in (a, b))
        return functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    forward, trained = (binary, a) if function.startswith("binary") else (divergence, b)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    if not function.endswith("grad"):
        return lambda: forward(a, b)
    trained.requires_grad_()
    return lambda: ((loss := forward(a, b)).detach(), *torch.autograd.grad(loss, trained))


def jax_call(function, a, b, options):
    import jax

    jax.config.update("jax_enable_x64", True)

    def binary(a, b, arrays):
        losses = jax.nn.softplus(a) - a * b
        if "pos_weight" in arrays:
            losses = (1 - b) * a + (1 + (arrays["pos_weight"] - 1) * b) * jax.nn.softplus(-a)
        return losses.mean(where=arrays.get("where"))

    def divergence(a, b, _):
        log_p, log_q = (jax.nn.log_softmax(x * options["scale"]) for x in (a, b))
        return (jax.numpy.exp(log_p) * (log_p - log_q)).sum() / len(a)

    forward, trained = (binary, 0) if function.startswith("binary") else (divergence, 1)
    arguments = jax.device_put((a, b, {k: x for k, x in options.items() if k != "scale"}))
    if not function.endswith("grad"):
        run = jax.jit(forward)
        return lambda: run(*arguments).block_until_ready()
    run = jax.jit(jax.value_and_grad(forward, trained))
    return lambda: ((results := run(*arguments))[0], results[1].block_until_ready())


def checked(build, **options):
    def column(case):
        call = build(case.function, *suite.make_inputs(*case.settings["case"]), **options)
        results = call(), suite.make_call(case.function, case.settings["case"])()
        pairs = zip(*results, strict=True) if case.function.endswith("grad") else [results]
        for theirs, ours in pairs:
            np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-3 * abs(ours).max())
        return call

    return column


LIBRARIES = {
    "xentops": lambda case: suite.make_call(case.function, case.settings["case"]),
    "SciPy": checked(scipy_call),
    "PyTorch": checked(torch_call),
    "torch.compile": checked(torch_call, compiled=True),
    "JAX": checked(jax_call),
}

if __name__ == "__main__":
    main(__spec__.name)
