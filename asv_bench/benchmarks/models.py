"""Whole models as users write them, against a namespace, so that JAX can run the same source.

A model takes `xp` (NumPy's namespace), `sp` (scipy.special's), a `Data` and its sizes. It returns a
function and its arguments, of which the first is differentiated.
"""

import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import xentops as xo
import xentops.special

from .chains import chain_logsumexp

MODELS = {}


class Model(NamedTuple):
    build: object
    dtype: str
    limits: dict  # each size's (tiny, least, most)
    gradient: bool

    def sizes(self, scale):
        return tuple(
            tiny if scale == "tiny" else round(math.sqrt(least * most))
            for tiny, least, most in self.limits.values()
        )

    def prepare(self, library, sizes):
        """Return the function to jit and its NumPy arguments."""
        data = Data(self.dtype)
        function, *args = self.build(library.xp, library.sp, data, *sizes)
        return library.value_and_grad(function) if self.gradient else function, args


def model(dtype, gradient=True, **limits):
    def register(build):
        MODELS[build.__name__] = Model(build, dtype, limits, gradient)
        return build

    return register


XENTOPS = SimpleNamespace(xp=np, sp=xentops.special, value_and_grad=xo.value_and_grad)


class Data:
    """Seeded arrays of one dtype."""

    def __init__(self, dtype):
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def normal(self, *shape):
        return self.rng.standard_normal(shape, self.dtype)

    def weights(self, *shape):
        return self.normal(*shape) / math.sqrt(shape[0])

    def labels(self, classes, *shape):
        return self.rng.integers(0, classes, shape)

    def flags(self, share, *shape):
        return (self.rng.random(shape) < share).astype(self.dtype)

    def clusters(self, n, k, d):
        """Return points around k centres, and a rough guess of those."""
        centres = 2 * self.normal(k, d)
        return centres[self.labels(k, n)] + self.normal(n, d), centres + self.normal(k, d)

    def covariances(self, k, d):
        factors = self.normal(k, d, d) / math.sqrt(d)
        return factors @ factors.transpose(0, 2, 1) + np.eye(d, dtype=self.dtype)

    def sparse(self, n, d, per_row):
        from scipy.sparse import csr_array

        columns = (d ** self.rng.random(n * per_row)).astype(np.int32) - 1  # Zipf's law, as words
        rows = np.arange(n, dtype=np.int32).repeat(per_row)
        return csr_array((abs(self.normal(n * per_row)), (rows, columns)), (n, d))


LOG_2PI = math.log(2 * math.pi)
DIAGONAL = {"n": (50, 5000, 50_000), "k": (3, 3, 20), "d": (2, 4, 32)}
FULL = {"n": (50, 5000, 40_000), "k": (3, 3, 12), "d": (2, 3, 20)}


def diagonal_log_densities(xp, x, means, variances):
    distances = ((x[:, None, :] - means) ** 2 / variances).sum(axis=-1)
    return -0.5 * (distances + xp.log(variances).sum(axis=-1) + x.shape[1] * LOG_2PI)


def full_log_densities(xp, x, means, covariances):
    factors = xp.linalg.cholesky(covariances)
    whitened = xp.einsum("kij,nkj->nki", xp.linalg.inv(factors), x[:, None, :] - means)
    log_dets = 2 * xp.log(xp.diagonal(factors, axis1=1, axis2=2)).sum(axis=-1)
    return -0.5 * ((whitened**2).sum(axis=-1) + log_dets + x.shape[1] * LOG_2PI)


def expectation(xp, sp, x, log_joint):
    """Return the mean log-likelihood, the responsibilities, their totals and the new means."""
    log_likelihoods = sp.logsumexp(log_joint, axis=1, keepdims=True)
    shares = xp.exp(log_joint - log_likelihoods)
    counts = shares.sum(axis=0)
    return log_likelihoods.mean(), shares, counts, shares.T @ x / counts[:, None]


@model("float64", **DIAGONAL)
def diagonal_mixture(xp, sp, data, n, k, d):
    def loss(params, x):
        logits, means, log_variances = params
        log_densities = diagonal_log_densities(xp, x, means, xp.exp(log_variances))
        return -sp.logsumexp(sp.log_softmax(logits) + log_densities, axis=1).mean()

    x, means = data.clusters(n, k, d)
    return loss, (data.normal(k), means, 0.3 * data.normal(k, d)), x


@model("float64", gradient=False, **DIAGONAL)
def diagonal_mixture_em(xp, sp, data, n, k, d):
    def step(params, x):
        weights, means, variances = params
        log_joint = xp.log(weights) + diagonal_log_densities(xp, x, means, variances)
        score, shares, counts, means = expectation(xp, sp, x, log_joint)
        return score, (counts / n, means, shares.T @ x**2 / counts[:, None] - means**2 + 1e-6)

    x, means = data.clusters(n, k, d)
    return step, (np.full(k, 1 / k), means, np.exp(0.3 * data.normal(k, d))), x


@model("float64", **FULL)
def full_mixture(xp, sp, data, n, k, d):
    def loss(params, x):
        logits, means, factors = params
        covariances = factors @ xp.swapaxes(factors, 1, 2) + 1e-3 * xp.eye(d)
        log_densities = full_log_densities(xp, x, means, covariances)
        return -sp.logsumexp(sp.log_softmax(logits) + log_densities, axis=1).mean()

    x, means = data.clusters(n, k, d)
    return loss, (data.normal(k), means, np.linalg.cholesky(data.covariances(k, d))), x


@model("float64", gradient=False, **FULL)
def full_mixture_em(xp, sp, data, n, k, d):
    def step(params, x):
        weights, means, covariances = params
        log_joint = xp.log(weights) + full_log_densities(xp, x, means, covariances)
        score, shares, counts, means = expectation(xp, sp, x, log_joint)
        centred = x[:, None, :] - means
        scatter = xp.einsum("nki,nkj->kij", shares[:, :, None] * centred, centred)
        return score, (counts / n, means, scatter / counts[:, None, None] + 1e-6 * xp.eye(d))

    x, means = data.clusters(n, k, d)
    return step, (np.full(k, 1 / k), means, data.covariances(k, d)), x


@model("float64", n=(50, 20_000, 300_000), d=(4, 5, 100))
def binary_regression(xp, sp, data, n, d):
    def loss(params, x, y):
        w, b = params
        p = 1 / (1 + xp.exp(-(x @ w + b)))
        return -xp.mean(y * xp.log(p) + (1 - y) * xp.log(1 - p)) + 1e-3 * xp.sum(w**2)

    return loss, (data.weights(d), data.normal()), data.normal(n, d), data.flags(0.4, n)


@model("float32", n=(32, 5000, 50_000), d=(8, 16, 200), labels=(4, 8, 100))
def multilabel_regression(xp, sp, data, n, d, labels):
    def loss(params, x, y):
        w, b = params
        z = x @ w + b
        return xp.mean(xp.logaddexp(0, z) - y * z)

    params = data.weights(d, labels), data.normal(labels)
    return loss, params, data.normal(n, d), data.flags(0.1, n, labels)


def softmax_loss(xp, z, y):
    e = xp.exp(z - z.max(axis=1, keepdims=True))
    p = e / e.sum(axis=1, keepdims=True)
    return -xp.log(p[xp.arange(y.shape[0]), y]).mean()


def multinomial(xp, data, x, classes):
    def loss(params, x, y):
        w, b = params
        return softmax_loss(xp, x @ w + b, y) + 1e-4 * (w**2).sum()

    n, d = x.shape
    return loss, (data.weights(d, classes), data.normal(classes)), x, data.labels(classes, n)


@model("float32", n=(64, 5000, 100_000), d=(32, 10, 300), classes=(10, 3, 50))
def multinomial_regression(xp, sp, data, n, d, classes):
    return multinomial(xp, data, data.normal(n, d), classes)


@model(
    "float32", n=(32, 5000, 30_000), d=(100, 10**5, 10**6), words=(5, 20, 100), classes=(3, 2, 20)
)
def sparse_regression(xp, sp, data, n, d, words, classes):
    return multinomial(xp, data, data.sparse(n, d, words), classes)


@model("float64", n=(40, 10_000, 100_000), options=(3, 3, 12), d=(4, 4, 20))
def conditional_logit(xp, sp, data, n, options, d):
    def loss(beta, x, available, chosen):
        utilities = xp.where(available, x @ beta, -xp.inf)
        return -(utilities[xp.arange(n), chosen] - sp.logsumexp(utilities, axis=1)).sum()

    chosen, available = data.labels(options, n), data.flags(0.8, n, options) > 0
    available[np.arange(n), chosen] = True
    return loss, data.weights(d), data.normal(n, options, d), available, chosen


@model("float64", n=(10, 500, 4000), draws=(8, 50, 300), options=(3, 3, 8), d=(2, 3, 10))
def mixed_logit(xp, sp, data, n, draws, options, d):
    def loss(params, x, noise, chosen):
        mean, spread = params
        utilities = xp.einsum("njd,nrd->nrj", x, mean + spread * noise)
        p = sp.softmax(utilities, axis=-1)
        return -xp.log((p * chosen[:, None, :]).sum(axis=-1).mean(axis=1)).sum()

    params, chosen = (data.weights(d), data.weights(d)), np.eye(options)[data.labels(options, n)]
    return loss, params, data.normal(n, options, d), data.normal(n, draws, d), chosen


@model("float32", n=(16, 256, 8000), d=(8, 32, 784), hidden=(16, 32, 256), classes=(3, 2, 30))
def mlp(xp, sp, data, n, d, hidden, classes):
    def loss(layers, x, y):
        for w, b in layers[:-1]:
            x = xp.maximum(x @ w + b, 0)
        w, b = layers[-1]
        return softmax_loss(xp, x @ w + b, y)

    shapes = [(d, hidden), (hidden, hidden), (hidden, classes)]
    layers = [(data.weights(*shape), 0.1 * data.normal(shape[1])) for shape in shapes]
    return loss, layers, data.normal(n, d), data.labels(classes, n)


@model("float32", n=(16, 500, 8000), d=(8, 16, 128), classes=(5, 10, 1000))
def distillation(xp, sp, data, n, d, classes):
    def loss(params, x, teacher):
        w, b = params
        log_p, log_q = (sp.log_softmax(z / 2, axis=1) for z in (teacher, x @ w + b))
        return 4 * (xp.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()

    params = data.weights(d, classes), data.normal(classes)
    return loss, params, data.normal(n, d), 2 * data.normal(n, classes)


@model("float32", batch=(2, 4, 16), length=(4, 32, 192), heads=(2, 2, 6), width=(4, 16, 48))
def transformer_block(xp, sp, data, batch, length, heads, width):
    d = heads * width

    def layer_norm(x, gain, shift):
        centred = x - x.mean(axis=-1, keepdims=True)
        return gain * centred / xp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) + shift

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def loss(params, x, target):
        norms, attention, w_out, w_up, b_up, w_down = params
        h = layer_norm(x, *norms[0])
        q, k, v = (
            (h @ w).reshape(batch, length, heads, width).transpose(0, 2, 1, 3) for w in attention
        )
        scores = q @ k.transpose(0, 1, 3, 2) / math.sqrt(width)
        causal = xp.tril(xp.ones((length, length), bool))
        mixed = sp.softmax(xp.where(causal, scores, -1e9), axis=-1) @ v
        x = x + mixed.transpose(0, 2, 1, 3).reshape(batch, length, d) @ w_out
        x = x + gelu(layer_norm(x, *norms[1]) @ w_up + b_up) @ w_down
        return ((x - target) ** 2).mean()

    norms = [(1 + data.weights(d), data.weights(d)) for _ in range(2)]
    *attention, w_out = (data.weights(d, d) for _ in range(4))
    dense = data.weights(d, 4 * d), data.weights(4 * d), data.weights(4 * d, d)
    return loss, (norms, attention, w_out, *dense), *data.normal(2, batch, length, d)


@model("float32", n=(8, 256, 2048), d=(8, 32, 256))
def info_nce(xp, sp, data, n, d):
    def loss(embeddings):
        a, b = (e / xp.linalg.norm(e, axis=1, keepdims=True) for e in embeddings)
        logits = a @ b.T / 0.07
        by_row, by_column = (xp.diagonal(sp.log_softmax(logits, axis=i)) for i in (1, 0))
        return -(by_row.mean() + by_column.mean()) / 2

    a = data.normal(n, d)
    return loss, (a, a + 3 * data.normal(n, d))


@model("float32", n=(6, 150, 800), m=(5, 150, 800), d=(2, 2, 16))
def sinkhorn(xp, sp, data, n, m, d):
    def loss(x, y, epsilon=0.1 * d):
        cost = (x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1) - 2 * x @ y.T
        g = xp.zeros(m, x.dtype)
        for _ in range(20):
            f = -epsilon * (sp.logsumexp((g - cost) / epsilon, axis=1) - math.log(m))
            g = -epsilon * (sp.logsumexp((f[:, None] - cost) / epsilon, axis=0) - math.log(n))
        return (xp.exp((f[:, None] + g - cost) / epsilon) * cost).mean()

    return loss, data.normal(n, d), data.normal(m, d) + 1


@model("float64", batch=(2, 1, 30), steps=(10, 500, 5000), k=(3, 2, 20))
def gaussian_hmm(xp, sp, data, batch, steps, k):
    def loss(params, x):
        initial, transitions, means, log_variances = params
        distances = (x[..., None] - means) ** 2 * xp.exp(-log_variances)
        emissions = -0.5 * (distances + log_variances + LOG_2PI)
        scores = emissions, sp.log_softmax(transitions, axis=1), sp.log_softmax(initial)
        return -chain_logsumexp(xp, *scores).sum() / x.size

    params = data.normal(k), data.normal(k, k), 2 * data.normal(k), 0.3 * data.normal(k)
    return loss, params, 2 * data.normal(batch, steps)


@model("float32", batch=(2, 32, 512), steps=(5, 15, 60), d=(4, 16, 128), k=(3, 5, 40))
def linear_chain_crf(xp, sp, data, batch, steps, d, k):
    def loss(params, x, tags):
        w, transitions, initial = params
        emissions = x @ w
        own = xp.take_along_axis(emissions, tags[..., None], 2).sum() + initial[tags[:, 0]].sum()
        own += transitions[tags[:, :-1], tags[:, 1:]].sum()
        return (chain_logsumexp(xp, emissions, transitions, initial).sum() - own) / batch

    params = data.weights(d, k), data.normal(k, k), data.normal(k)
    return loss, params, data.normal(batch, steps, d), data.labels(k, batch, steps)


class Models:
    params = (list(MODELS), ["tiny", "usual"])
    param_names = ("model", "scale")

    def setup(self, name, scale):
        self.function, self.args = MODELS[name].prepare(XENTOPS, MODELS[name].sizes(scale))
        self.jitted = xo.jit(self.function)
        self.jitted(*self.args)

    def time_jit(self, *_):
        self.jitted(*self.args)

    def time_without_jit(self, *_):
        self.function(*self.args)

    def time_first_call(self, *_):
        xo.jit(self.function)(*self.args)

    def peakmem_jit(self, *_):
        self.jitted(*self.args)


@model("float64", n=(60, 20_000, 300_000), d=(3, 4, 30), alternatives=(3, 3, 30))
def ragged_logit(xp, sp, data, n, d, alternatives):
    choosers = n // alternatives

    def loss(w, x, chooser, chosen):
        e = xp.exp(x @ w)
        if xp is np:
            totals = np.bincount(chooser, e, minlength=choosers)
        else:  # JAX must be told that no id lies beyond
            totals = xp.bincount(chooser, e, length=choosers)
        return -(chosen * xp.log(e / totals[chooser])).sum()

    chooser = np.sort(data.labels(choosers, n))
    chosen = (np.diff(chooser, prepend=-1) > 0).astype(data.dtype)
    return loss, data.weights(d), data.normal(n, d), chooser, chosen


@model("float64", n=(50, 20_000, 300_000), d=(3, 4, 30))
def cox_regression(xp, sp, data, n, d):
    def loss(w, x, event):
        risk = x @ w
        return -(event * (risk - xp.log(xp.cumsum(xp.exp(risk)[::-1])[::-1]))).sum()

    return loss, data.weights(d), data.normal(n, d), data.flags(0.6, n)
