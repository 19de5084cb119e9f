"""log_softmax_top_k and categorical beside NumPy with SciPy, PyTorch and JAX.

Besides their own samplers, the peers get an inverse-CDF draw, which is quicker but cannot reach the
far tail. Each call's result is checked first: top-k against SciPy, and a draw by its mean rank.
"""

import numpy as np

from ..benchmarks.choosing import make_logits
from .draws import sizes
from .harness import Case, main


def cases(shape, k, dtype="float32", order="random", compiles=False):
    label = f"{shape[0]} x {shape[1]} {dtype}" + f" {order}" * (order != "random")
    inputs = {"inputs": (shape, dtype, order), "compiles": compiles}
    yield Case("log_softmax_top_k", f"{label} k={k}", inputs | {"top_k": k})
    for options in ({}, {"top_k": k}, {"top_p": 0.9}, {"top_k": k, "top_p": 0.9}):
        words = "".join(f" {name}={value}" for name, value in options.items())
        yield Case("categorical", label + words, inputs | options)


CASES = [
    *cases((50_000, 10), 3, compiles=True),
    *cases((1, 50_257), 50, compiles=True),
    *cases((4, 128_256), 40),
    *cases((4000, 100), 5, "float64"),
    *cases(sizes((100, 10_000), (30, 2000), most=500_000), 10),
    *cases((1, 32_000), 50, order="rising"),
]


def checked(case, x, call):
    import scipy.special

    k, p = case.settings.get("top_k"), case.settings.get("top_p", 1)
    ranked = -np.sort(-scipy.special.log_softmax(x.astype(float), 1))[:, :k]
    if case.function == "log_softmax_top_k":
        np.testing.assert_allclose(np.asarray(call()[0]), ranked, 1e-4, 1e-5)
        return call
    chances = scipy.special.softmax(ranked, 1)
    chances *= chances.cumsum(1) - chances < p
    chances /= chances.sum(1, keepdims=True)
    mean, square = (chances @ np.arange(chances.shape[1]) ** power for power in (1, 2))
    ranks = (x > np.take_along_axis(x, np.asarray(call()).reshape(-1, 1), 1)).sum(1)
    assert abs((ranks - mean).sum()) <= 30 * (square - mean**2).sum() ** 0.5 + 1, case.label
    return call


def xentops_call(case, x, k, p):
    import xentops as xo

    if case.function == "log_softmax_top_k":
        return lambda: xo.log_softmax_top_k(x, k)
    rng = np.random.default_rng(0)
    return lambda: xo.categorical(x, top_k=k, top_p=p, rng=rng)


def numpy_call(case, x, k, p):
    import scipy.special

    rng, take = np.random.default_rng(0), np.take_along_axis

    def leaders():
        if k is None or x.shape[1] < 200:
            return np.argsort(-x)[:, :k]
        some = np.argpartition(x, -k)[:, -k:]
        return take(some, np.argsort(-take(x, some, 1)), 1)

    def top_k():
        indices = leaders()
        return take(scipy.special.log_softmax(x, 1), indices, 1), indices

    def draw():
        indices = leaders() if k or p else None
        z = x if indices is None else take(x, indices, 1)
        sums = np.exp(z - z.max(1, keepdims=True)).cumsum(1)
        total = sums[:, -1:]
        if p:
            total = take(sums, (sums >= p * total).argmax(1, keepdims=True), 1)
        picks = (sums >= total * rng.random(total.shape, x.dtype)).argmax(1, keepdims=True)
        return picks if indices is None else take(indices, picks, 1)

    return top_k if case.function == "log_softmax_top_k" else draw


def torch_call(case, x, k, p, own_sampler=False, compiled=False):
    import torch

    def draw(z):
        if k or p:
            z, indices = z.topk(k) if k else z.sort(descending=True)
        chances = z.softmax(1)
        if own_sampler:
            kept = chances * (chances.cumsum(1) - chances < p) if p else chances
            picks = torch.multinomial(kept, 1)
        else:
            sums = chances.cumsum(1)
            total = sums.gather(1, (sums < p).sum(1, keepdim=True)) if p else sums[:, -1:]
            picks = torch.searchsorted(sums, total * torch.rand_like(total))
        return indices.gather(1, picks) if k or p else picks

    is_draw, x = case.function == "categorical", torch.from_numpy(x)
    run = draw if is_draw else lambda z: z.log_softmax(1).topk(k)
    if (own_sampler and not is_draw) or (compiled and not case.settings["compiles"]):
        return None
    if compiled:
        torch.compiler.reset()
        run = torch.compile(run, dynamic=False)
    return lambda: run(x)


def jax_call(case, x, k, p, own_sampler=False):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def draw(z, key):
        if k or p:
            z, indices = jax.lax.top_k(z, k or z.shape[1])
        chances = jax.nn.softmax(z)
        sums = chances.cumsum(1)
        kept = sums - chances < p if p else True
        if own_sampler:
            picks = jax.random.categorical(key, jnp.where(kept, z, -np.inf))[:, None]
        else:
            total = jnp.where(kept, sums, 0).max(1, keepdims=True) if p else sums[:, -1:]
            point = total * jax.random.uniform(key, total.shape, z.dtype)
            picks = (sums < point).sum(1, keepdims=True)
        return jnp.take_along_axis(indices, picks, 1) if k or p else picks

    is_draw, x, key = case.function == "categorical", jnp.asarray(x), jax.random.key(0)
    if own_sampler and not is_draw:
        return None
    run = jax.jit(draw if is_draw else lambda z, _: jax.lax.top_k(jax.nn.log_softmax(z), k))
    return lambda: jax.block_until_ready(run(x, key))


def library(prepare, **variant):
    def build(case):
        x, settings = make_logits(*case.settings["inputs"]), case.settings
        call = prepare(case, x, settings.get("top_k"), settings.get("top_p"), **variant)
        return call and checked(case, x, call)

    return build


LIBRARIES = {
    "xentops": library(xentops_call),
    "NumPy": library(numpy_call),
    "PyTorch": library(torch_call),
    "torch.multinomial": library(torch_call, own_sampler=True),
    "torch.compile": library(torch_call, compiled=True),
    "JAX": library(jax_call),
    "jax.random.categorical": library(jax_call, own_sampler=True),
}

if __name__ == "__main__":
    main(__spec__.name)
